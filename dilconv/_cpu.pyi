# The native library. Its interface is in csrc/bindings.
from typing import Any

def __getattr__(name: str) -> Any: ...
