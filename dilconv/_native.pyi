# The native library. Its interface is in csrc/torch.
from typing import Any

def __getattr__(name: str) -> Any: ...
