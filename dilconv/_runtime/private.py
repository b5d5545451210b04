"""Every private name of torch that dilconv uses, so that a new release of torch is one file's work.

Each is looked up when it is first wanted, since importing Dynamo or Inductor takes seconds.
"""

import pkgutil
from typing import Any

from torch import Tensor

NAMES = {
    # Tensors and storages.
    "lazy_clone": "torch:_lazy_clone",
    "plain_tensors": "torch._C:DisableTorchFunction",
    "storage_address": "torch._C:_data_address",
    "storage_use_count": "torch._C:_storage_Use_Count",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    return globals().setdefault(name, pkgutil.resolve_name(NAMES[name]))


def has_other_views(tensor: Tensor) -> bool:
    """Whether any other tensor has its storage. The storage's Python object counts as one."""
    return __getattr__("storage_use_count")(tensor.untyped_storage()._cdata) > 2


def has_native_holders(tensor: Tensor) -> bool:
    """Whether C++ code holds this very tensor, as a DLPack export and a running op do."""
    return tensor._use_count() > 1
