"""Runs a native program on tensors."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._runtime import planning, private
from dilconv._runtime.library import native

_DTYPES = [getattr(torch, name) for name in native.DTYPES]
_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}
_timings: list[list[tuple[str, str, float]]] = []


@contextlib.contextmanager
def timing() -> Iterator[list[tuple[str, str, float]]]:
    """Collects the op, layer and seconds of each kernel that a region runs."""
    found: list[tuple[str, str, float]] = []
    _timings.append(found)
    try:
        yield found
    finally:
        _timings.pop()


def _address(tensor: Tensor) -> int:
    """Unlike `data_ptr`, it does not count as a write to a watched weight."""
    return private.storage_address(tensor) + tensor.storage_offset() * tensor.itemsize


class Region:
    """`layers` names each step's. `packing_bytes` is its share of the room for packed weights."""

    def __init__(
        self,
        words: bytes,
        layers: Sequence[str] = (),
        packing_bytes: int = native.SHARED_PACKING_BYTES,
    ) -> None:
        self.model, self._layers = native.Model(words, packing_bytes), layers

    def bind(self, constants: Sequence[Tensor]) -> "Region":
        """A region that can run. The constants may never change, and each owns its packed forms."""
        bound: Any = copy.copy(self)
        packed = [vars(c).setdefault("packed_weights", native.PackedWeights()) for c in constants]
        bound.model = self.model.with_constants(
            [*zip(map(_address, constants), packed, strict=True)]
        )
        bound.constants = constants
        return bound

    def run(self, *inputs: Tensor) -> list[Tensor]:
        inputs = tuple(x.resolve_neg() if x.is_neg() else x for x in inputs)
        schedule = self.model.schedule([(_NUMBERS[x.dtype], x.shape, x.stride()) for x in inputs])
        outputs = [
            torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device="cpu")
            for dtype, shape, strides in schedule.outputs
        ]
        addresses = [*map(_address, inputs)], [*map(_address, outputs)]
        seconds = self.model.run(schedule, *addresses, bool(_timings))
        if planning.recordings or seconds:
            self._report(schedule.notes, seconds)
        return outputs

    def _report(self, calls: list[list[tuple]], seconds: list[float]) -> None:
        for number, notes in enumerate(calls):
            for step, op, problem, algorithm, variant in notes:
                layer = self._layers[step] if 0 <= step < len(self._layers) else ""
                if algorithm:  # only convolutions and pools have a choice
                    planning.record(planning.Choice(op, problem, algorithm, variant, layer=layer))
                for found in _timings if seconds else ():
                    found.append((op, layer, seconds[number] / len(notes)))
