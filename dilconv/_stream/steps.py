"""A program for the native engine. csrc/cpu/stream/program.h says what the fields mean.

The enumerations are in the order of those there and in stream_kernels.h.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._runtime.library import native
from dilconv._stream.lengths import Length


class Kind(enum.IntEnum):
    INPUT = 0
    OUTPUT = enum.auto()
    PRODUCT = enum.auto()
    DEPTHWISE = enum.auto()
    GATHER = enum.auto()
    MAP = enum.auto()
    ACCUMULATE = enum.auto()
    RAMP = enum.auto()
    TORCH = enum.auto()
    LOOKUP = enum.auto()
    EXTREME = enum.auto()
    RECUR = enum.auto()
    FOURIER = enum.auto()
    NOISE = enum.auto()


class Padding(enum.IntEnum):
    NONE = 0
    CONSTANT = enum.auto()
    REPLICATE = enum.auto()
    REFLECT = enum.auto()


CELLS = ("rnn_tanh", "rnn_relu", "gru", "lstm")
EXTREMES = ("max", "min", "argmax", "argmin")
LIMITS: dict[str, int] = native.STREAM_LIMITS


class Setting(NamedTuple):
    """A tensor that follows from the inputs without a time axis."""

    place: int  # among the program's settings
    example: Tensor


Fixed = Tensor | Setting


class Signal(NamedTuple):
    width: int
    value: Fixed | None = None  # a constant's one frame


class Source(NamedTuple):
    signal: int
    taps: tuple[int, ...]
    stride: int = 1
    padding: Padding = Padding.NONE
    begin: int = 0
    padded_begin: int = 0
    end: Length = Length()
    padded_end: Length = Length()
    fill: int = 0
    reach: int = 0


class Operand(NamedTuple):
    tap: int = 0
    offset: int = 0


OWN_ROW = Operand(-1)  # what the step has computed so far


class Instruction(NamedTuple):
    function: str  # of csrc/core/functions.h
    operands: tuple[Operand, ...]


class Part(NamedTuple):
    segments: tuple[tuple[int, int, int], ...]  # tap, offset, depth
    matrix: int
    offset: int
    repeats: int = 1
    source_step: int = 0
    result_step: int = 0


class Move(NamedTuple):
    tap: int
    start: int
    to: int
    size: int
    step: int


class Matrix(NamedTuple):
    place: int  # among the builder's matrices


class Port(NamedTuple):
    """An input or output. The engine sees a complex one with a last axis of 2."""

    shape: tuple[int, ...]  # with -1 for time
    dtype: torch.dtype

    @property
    def axis(self) -> int:
        return self.shape.index(-1)


@dataclasses.dataclass(eq=False)
class Step:
    kind: Kind
    rows: Length
    sources: list[Source]
    result: int = -1
    frames: int = 1
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    is_integer: bool = False
    port: Port | None = None
    parts: Sequence[Part] = ()
    # Whatever else its kind has, in the order of its words. A list is written with its count.
    details: tuple[Any, ...] = ()
    compute: Callable[..., Any] | None = None
    # Not for the engine: which of the first source's taps each frame of a row reads, if not all,
    # whether a row depends on all before it, and where the step came from.
    phase_taps: Sequence[Sequence[int]] = ()
    remembers: bool = False
    layer: str = ""
    ops: list[str] = dataclasses.field(default_factory=list)

    @property
    def tap_count(self) -> int:
        return sum(len(source.taps) for source in self.sources)
