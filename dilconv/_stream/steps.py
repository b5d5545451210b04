"""A program for the native engine. csrc/cpu/stream/program.h says what the fields mean.

The enumerations are in the order of those there and in stream_kernels.h.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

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


class Padding(enum.IntEnum):
    NONE = 0
    CONSTANT = enum.auto()
    REPLICATE = enum.auto()
    REFLECT = enum.auto()


class Function(enum.IntEnum):
    ADD = 0
    SUBTRACT = enum.auto()
    SUBTRACT_FROM = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    DIVIDE_INTO = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    LEAKY_RELU = enum.auto()
    ELU = enum.auto()
    KEEP = enum.auto()
    POWER = enum.auto()
    ABS = enum.auto()
    SQUARE = enum.auto()
    SQRT = enum.auto()
    EXP = enum.auto()
    LOG = enum.auto()
    LOG1P = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    TANH = enum.auto()
    SIGMOID = enum.auto()
    SILU = enum.auto()
    GELU = enum.auto()
    HARDSWISH = enum.auto()


# The function that gives the same with its arguments swapped.
SWAPPED = {
    **{f: f for f in (Function.ADD, Function.MULTIPLY, Function.MAXIMUM, Function.MINIMUM)},
    Function.SUBTRACT: Function.SUBTRACT_FROM,
    Function.SUBTRACT_FROM: Function.SUBTRACT,
    Function.DIVIDE: Function.DIVIDE_INTO,
    Function.DIVIDE_INTO: Function.DIVIDE,
}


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


class Instruction(NamedTuple):
    function: Function
    operand: Operand = Operand()


class Part(NamedTuple):
    segments: tuple[tuple[int, int, int], ...]  # tap, offset, depth
    matrix: int
    offset: int


@dataclasses.dataclass(eq=False)
class Step:
    kind: Kind
    rows: Length
    sources: list[Source]
    result: int = -1
    frames: int = 1
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    shape: Sequence[int] = ()
    parts: Sequence[Part] = ()
    moves: Sequence[tuple[int, int, int, int, bool]] = ()  # tap, from, to, count, repeat
    first: Operand = Operand()  # noqa: RUF009
    start: float = 0
    slope: float = 0
    compute: Callable[..., Any] | None = None
    # Not for the engine: which of the first source's taps each frame of a row reads, if not all,
    # and where the step came from.
    phase_taps: Sequence[Sequence[int]] = ()
    layer: str = ""
    ops: list[str] = dataclasses.field(default_factory=list)

    @property
    def tap_count(self) -> int:
        return sum(len(source.taps) for source in self.sources)
