"""Keeps the memory of an inference graph's intermediate results from one call to the next.

The C allocator hands large freed blocks back to the system, and faulting them in again costs as
much as a narrow layer. A block is reused only when no tensor refers to it.
"""

import bisect
import math
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from dilconv._runtime.library import memory_holders, native

_LEAST_BYTES = 32 << 10  # the C allocator keeps smaller blocks by itself
_HUGE_BYTES = 4 << 20
_empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def _allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """New memory. In training there is no other, and huge pages make it cheap to fault in."""
    tensor = _empty(shape, strides, dtype)
    if tensor.nbytes >= _HUGE_BYTES:
        native.prefer_huge_pages(tensor.data_ptr(), tensor.untyped_storage().nbytes())
    return tensor


class _Block:
    def __init__(self, size: int, dtype: torch.dtype) -> None:
        self.size, self.tensor = size, _allocate((size,), (1,), dtype)
        self._storage = self.tensor.untyped_storage()
        self._own_references = torch._C._storage_Use_Count(self._storage._cdata)

    def is_free(self) -> bool:
        return torch._C._storage_Use_Count(self._storage._cdata) == self._own_references


class _Blocks(threading.local):
    """Each thread's blocks of each dtype, smallest first."""

    def __init__(self) -> None:
        self.by_dtype: dict[torch.dtype, list[_Block]] = {}


class _Pool:
    def __init__(self) -> None:
        self.release_memory()
        memory_holders.add(self)

    def release_memory(self) -> None:
        self.blocks = _Blocks()

    def take(self, size: int, dtype: torch.dtype) -> Tensor:
        blocks = self.blocks.by_dtype.setdefault(dtype, [])
        fits = bisect.bisect_left(blocks, size, key=operator.attrgetter("size"))
        if block := next(filter(_Block.is_free, blocks[fits:]), None):
            return block.tensor
        # Growing a block, not adding one, keeps many input sizes from multiplying the memory.
        outgrown = next((i for i in reversed(range(fits)) if blocks[i].is_free()), None)
        blocks.insert(fits, block := _Block(size, dtype))
        if outgrown is not None:
            del blocks[outgrown]
        return block.tensor


class _Call:
    """Numbers the allocations of one run of a graph."""

    def __init__(self, pool: _Pool, results: frozenset[int] | None) -> None:
        self.pool, self.results = pool, results
        self.count = 0
        self.watched: dict[int, StorageWeakRef] = {}


class _Running(threading.local):
    call: _Call | None = None


_running = _Running()
_pools: weakref.WeakSet[_Pool] = weakref.WeakSet()  # one, for as long as any graph lives


def empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Stands in for the allocator of Inductor's generated code."""
    call = _running.call
    if call is None:
        return _allocate(shape, strides, dtype)
    call.count += 1
    if call.results is None:
        tensor = _allocate(shape, strides, dtype)
        call.watched[call.count] = StorageWeakRef(tensor.untyped_storage())
        return tensor
    if call.count in call.results or math.prod(shape) * dtype.itemsize < _LEAST_BYTES:
        return _allocate(shape, strides, dtype)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return _reinterpret(call.pool.take(extent, dtype), shape, strides, 0)


class Recycler:
    """Runs a compiled graph. Its first run shows which allocations go to the caller."""

    def __init__(self, compiled: Callable[..., Any]) -> None:
        self._compiled = compiled
        self._results: frozenset[int] | None = None
        self._pool = next(iter(_pools), None) or _Pool()
        _pools.add(self._pool)

    def __call__(self, *args: Any) -> Any:
        outer, call = _running.call, _Call(self._pool, self._results)
        _running.call = call
        try:
            outputs = self._compiled(*args)
        finally:
            _running.call = outer
        if call.watched:
            self._results = frozenset(i for i, ref in call.watched.items() if not ref.expired())
        return outputs
