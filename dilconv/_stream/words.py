"""Writes steps as the words that the engine reads. docs/stream-format.md describes them."""

import ctypes
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dilconv._runtime.library import native
from dilconv._stream import schedule
from dilconv._stream.builder import Builder
from dilconv._stream.graph import NotStreamable
from dilconv._stream.steps import LIMITS, Fixed, Kind, Matrix, Port, Setting, Signal, Step

_WORD = 8


def dense(value: Fixed, dtype: torch.dtype) -> Tensor:
    tensor = value.example if isinstance(value, Setting) else value
    return tensor.detach().to(dtype).resolve_neg().contiguous()


def _pieces(value: Any, dtype: torch.dtype, matrices: Mapping[int, int]) -> Iterator[bytes]:
    if isinstance(value, Matrix):
        yield struct.pack("q", matrices[value.place])
    elif isinstance(value, int | float):
        yield struct.pack("d" if isinstance(value, float) else "q", value)
    elif isinstance(value, str):
        letters = value.encode(errors="replace")
        yield struct.pack("q", len(letters)) + letters + bytes(-len(letters) % _WORD)
    elif isinstance(value, Tensor):
        values = dense(value, dtype)
        yield bytes((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))
        yield bytes(-values.nbytes % _WORD)
    else:
        for item in [len(value), *value] if isinstance(value, list) else value:
            yield from _pieces(item, dtype, matrices)


def encoded(
    value: Any, dtype: torch.dtype = torch.float32, matrices: Mapping[int, int] | None = None
) -> bytes:
    """A list is its count and then its items, and a tuple is its items alone."""
    return b"".join(_pieces(value, dtype, matrices or {}))


def _port(port: Port) -> tuple[Any, ...]:
    dtype = str(port.dtype.to_real()).removeprefix("torch.")
    if dtype not in native.DTYPES:
        raise NotStreamable(f"cannot stream the model: it takes or returns {port.dtype}")
    return native.DTYPES.index(dtype), [*port.shape, *[2] * port.dtype.is_complex]


def _matrices(step: Step) -> Iterator[int]:
    yield from (part.matrix for part in step.parts)
    for item in step.details if step.kind == Kind.RECUR else ():
        listed = item if isinstance(item, list) else [item]
        yield from (each.place for each in listed if isinstance(each, Matrix))


def _check_size(builder: Builder, capacities: Mapping[int, int], size: int) -> None:
    def ring(step: Step) -> int:
        return capacities.get(step.result, 0) * builder.signals[step.result].width * size

    def padding(step: Step) -> float:
        frames = builder.lengths.band(step.rows).high * step.frames
        return frames * builder.signals[step.result].width * size if step.result >= 0 else 0

    for total, measure in (sum, ring), (max, padding):
        if total(map(measure, builder.steps)) > LIMITS["bytes"] // 2:
            step = max(builder.steps, key=measure)
            readers = [s for s in builder.steps if any(x.signal == step.result for x in s.sources)]
            raise NotStreamable(
                f"cannot stream {(readers[0] if readers else step).layer or 'the model'}: the "
                f"stream would hold more than {LIMITS['bytes'] >> 21} MiB of its signal"
            )


def program(builder: Builder, dtype: torch.dtype, seeds: Mapping[Step, int] | None) -> bytes:
    """Without `seeds` for its noise, that is a half throughout."""
    used = sorted({index for step in builder.steps for index in _matrices(step)})
    matrices = [builder.matrices[index] for index in used]
    weight_bytes = dtype.itemsize * sum(matrix.numel() for matrix in matrices)
    capacities = schedule.capacities(builder, dtype.itemsize, weight_bytes)
    _check_size(builder, capacities, dtype.itemsize)
    spare = schedule.spare_frames(builder)
    outside = [step for step in builder.steps if step.compute]

    def signal(index: int, width: int, value: Fixed | None) -> tuple[Any, ...]:
        if index in capacities:
            return width, capacities[index]
        # A constant, or a signal that fusion did away with.
        frame = dense(torch.zeros(1) if value is None else value, dtype)
        return frame.numel(), 0, frame

    def particulars(step: Step) -> tuple[Any, ...]:
        if step.port is not None:
            return _port(step.port), step.details
        if step.kind == Kind.NOISE:
            return step.details, (0.5, 0.0, 0) if seeds is None else (0.0, 1.0, seeds[step])
        if step.kind in (Kind.PRODUCT, Kind.DEPTHWISE):
            return (
                [
                    (Matrix(p.matrix), p[3:], p.offset, [(n, tap, at) for tap, at, n in p.segments])
                    for p in step.parts
                ],
            )
        return (outside.index(step),) if step.compute else step.details

    def whole(step: Step) -> tuple[Any, ...]:
        sources = [(s.signal, s.stride, list(s.taps), s[3:]) for s in step.sources]
        head = step.kind, step.layer or "the model", step.rows, sources
        if step.kind == Kind.OUTPUT:
            return head, particulars(step), spare[step]
        instructions = [(native.FUNCTIONS.index(f), operands) for f, operands in step.instructions]
        return head, step.result, step.frames, particulars(step), instructions, step.is_integer

    widest = max(width for width, _ in builder.signals)
    signals = [Signal(widest, torch.zeros(widest)), *builder.signals[1:]]
    parts = (
        dtype == torch.float64,
        builder.lengths.inputs,
        builder.lengths.rules,
        [(pair, layer) for pair, layer in builder.joins.items()],
        [(len(matrix) - 1, matrix.shape[1], matrix) for matrix in matrices],
        [signal(index, *each) for index, each in enumerate(signals)],
        [whole(step) for step in builder.steps],
    )
    return encoded(parts, dtype, {index: new for new, index in enumerate(used)})
