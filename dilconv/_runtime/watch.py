"""Tells whether a weight still has the values that it had, however it may have been written.

The version counter misses writes through `.data`, and an address is reused. So a watch holds a
copy-on-write clone: the weight's memory is then *pinned*, and any write moves the weight elsewhere.
Memory that something outside torch can reach is compared by its digest instead.
"""

from typing import Any

import torch
from torch import Tensor

from dilconv._runtime import private
from dilconv._runtime.library import native


def _may_pin(weight: Tensor, in_op: bool) -> bool:
    """NumPy, DLPack and other processes keep a bare address, which a move would leave dangling."""
    storage = weight.untyped_storage()
    if not storage.resizable() or (weight.is_cpu and (storage.is_shared() or weight.is_pinned())):
        return False
    return not private.has_other_views(weight) and (in_op or not private.has_native_holders(weight))


def _digest(weight: Tensor) -> Any:
    spans = ((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
    count = 1 + sum(spans) if weight.numel() else 0
    start = private.storage_address(weight) + weight.storage_offset() * weight.itemsize
    return native.digest(start, count * weight.itemsize)


class Watch:
    """Of tensors with the first one's shape, strides, dtype and device."""

    __slots__ = "_address", "_copy", "_digest", "_offset", "pinned"

    def __init__(self, weight: Tensor, *, in_op: bool = False) -> None:
        self.pinned = _may_pin(weight, in_op)
        self._copy = self._digest = self._address = self._offset = None
        with private.plain_tensors():
            if self.pinned:
                self._copy = private.lazy_clone(weight)
                self._address = private.storage_address(self._copy)
                self._offset = weight.storage_offset()
            elif weight.is_cpu:
                self._digest = _digest(weight)
            else:
                self._copy = weight.clone()

    def matches(self, weight: Tensor) -> bool:
        if self.pinned:
            address = private.storage_address(weight)
            return address == self._address and weight.storage_offset() == self._offset
        if self._copy is None:
            return _digest(weight) == self._digest
        return torch.equal(weight, self._copy)

    def has_values_of(self, weight: Tensor) -> bool:
        """A pinned weight also moves when something only might write it, as `torch.save` might."""
        if self._copy is not None and self.pinned and weight.is_cpu and not self.matches(weight):
            return _digest(weight) == _digest(self._copy)
        return self.matches(weight)
