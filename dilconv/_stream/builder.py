"""Builds steps on signals, and describes tensors as views of them.

A signal is a sequence of frames, each a flat list of numbers. Transposing, slicing or padding a
tensor only changes its view. Numbers move when a step needs them in another order.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._runtime.private import pytree
from dilconv._stream.graph import Fill, NotStreamable, replaced
from dilconv._stream.lengths import Length, Lengths
from dilconv._stream.steps import (
    Fixed,
    Instruction,
    Kind,
    Move,
    Operand,
    Padding,
    Setting,
    Signal,
    Source,
    Step,
)

# A gather names an element as tap * TAP + its place in the frame.
TAP = 1 << 40


class Border(NamedTuple):
    """Frames [begin, end) of a signal, padded out to [padded_begin, padded_end)."""

    fill: Fill
    begin: int
    end: Length
    padded_begin: int
    padded_end: Length


@dataclasses.dataclass(frozen=True, eq=False)
class Frames:
    """A tensor with a time axis. Its moment t is frame t + offset of a signal.

    `cells` has the tensor's shape at one moment, and gives each element's place in the frame. Along
    `axis` its size is 1, unless the model has folded an outer axis, such as the batch, into time.
    """

    signal: int
    cells: Tensor
    axis: int
    length: Length
    offset: int = 0
    border: Border | None = None

    def viewed(self, cells: Tensor, axis: int | None = None) -> Frames:
        return dataclasses.replace(self, cells=cells, axis=self.axis if axis is None else axis)

    def cropped(self, start: int, length: Length) -> Frames:
        return dataclasses.replace(self, offset=self.offset + start, length=length)

    def with_rank(self, rank: int) -> Frames:
        added = rank - self.cells.dim()
        return self.viewed(self.cells[(None,) * added], self.axis + added)


@dataclasses.dataclass(frozen=True, eq=False)
class Stretch:
    """A few moments of a tensor, counted from its start or, if negative, from its end."""

    of: Frames
    moments: list[int]
    refusal: NotStreamable  # of the op that took them, for a use that does not stream


Value = Frames | Fixed


def in_order(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape)).view(tuple(shape))


def _moves(names: Sequence[int]) -> list[Move]:
    """Runs of evenly spaced elements."""
    moves, start = [], 0
    while start < len(names):
        tap, place = divmod(names[start], TAP)
        end = start + 1
        step = names[end] - names[start] if end < len(names) and names[end] // TAP == tap else 1
        while end < len(names) and names[end] == names[end - 1] + step:
            end += 1
        moves.append(Move(tap, place, start, end - start, step))
        start = end
    return moves


def detached(value: Any) -> Any:
    """With copies of its tensors, which later changes to the model do not reach."""
    return pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), value, is_leaf=_is_setting)


def _is_setting(value: Any) -> bool:
    return isinstance(value, Setting)


def with_settings(value: Any, read: Callable[[Setting], Tensor]) -> Any:
    return pytree.tree_map_only(Setting, read, value, is_leaf=_is_setting)


class Builder:
    def __init__(self, lengths: Lengths) -> None:
        self.lengths = lengths
        self.signals = [Signal(0)]  # zeros, for a source without padding whose signal ends early
        self.steps: list[Step] = []
        self.matrices: list[Tensor] = []
        # A setting is an input's position, or a function and its arguments.
        self.settings: list[int | tuple[Callable[..., Tensor], Any]] = []
        # Lengths that the model needs to be equal, and the layer that does.
        self.joins: dict[tuple[Length, Length], str] = {}
        self.layer = self.op = ""
        self._fills: dict[tuple[int, float], int] = {}

    def derive(self, function: Callable[..., Tensor], *arguments: Any) -> Fixed:
        """Calls it now, and again whenever a setting among its arguments changes."""
        value = function(*with_settings(arguments, lambda setting: setting.example))
        if not any(map(_is_setting, pytree.tree_leaves(arguments, is_leaf=_is_setting))):
            return value
        self.settings.append((function, detached(arguments)))
        return Setting(len(self.settings) - 1, value)

    def constant(self, value: Fixed, layout: Tensor, axis: int, length: Length) -> Frames:
        """`value`, broadcast to the shape of `layout`, at every moment."""
        order = layout.flatten().argsort()
        frame = self.derive(lambda x: x.expand(layout.shape).flatten()[order], value)
        self.signals.append(Signal(layout.numel(), frame))
        return Frames(len(self.signals) - 1, layout, axis, length)

    def add(self, step: Step, layout: Tensor, axis: int) -> Frames:
        """`layout` orders one frame of the step's result."""
        step.result = len(self.signals)
        step.layer, step.ops = self.layer, [self.op]
        self.signals.append(Signal(layout.numel()))
        self.steps.append(step)
        return Frames(step.result, layout, axis, self.lengths.times(step.rows, step.frames))

    def source(self, x: Frames, taps: Sequence[int] = (0,), stride: int = 1) -> Source:
        source = Source(x.signal, tuple(x.offset + tap for tap in taps), stride)
        if x.border is None:
            return source
        fill, begin, end, padded_begin, padded_end = x.border
        key = self.signals[x.signal].width, 0.0 if isinstance(fill, str) else fill
        if key not in self._fills:
            self._fills[key] = len(self.signals)
            self.signals.append(Signal(key[0], torch.full(key[:1], key[1], dtype=torch.float64)))
        longest = self.lengths.band(padded_end).high - self.lengths.band(end).low
        return source._replace(
            padding=Padding[fill.upper()] if isinstance(fill, str) else Padding.CONSTANT,
            begin=begin,
            padded_begin=padded_begin,
            end=end,
            padded_end=padded_end,
            fill=self._fills[key],
            reach=math.ceil(longest) if fill == "reflect" else 0,
        )

    def join(self, values: Sequence[Frames]) -> Length:
        length = values[0].length
        for x in values[1:]:
            if x.length != length:
                self.joins.setdefault((length, x.length), self.layer)
                length = self.lengths.lesser(length, x.length)
        return length

    def gather(self, sources: list[Source], rows: Length, names: Tensor, axis: int) -> Frames:
        """`names` has one entry for each frame of a row, and that names the frame's elements."""
        step = Step(Kind.GATHER, rows, sources, frames=len(names))
        step.details = (_moves(names.flatten().tolist()),)
        return self.add(step, in_order(names.shape[1:]), axis)

    def copied(self, x: Frames, layout: Tensor) -> Frames:
        names = x.cells.expand(layout.shape).flatten()[layout.flatten().argsort()]
        return self.gather([self.source(x)], x.length, names[None], 0).viewed(layout, x.axis)

    def arranged(self, x: Frames, layout: Tensor) -> tuple[Frames, int]:
        """`x` with its elements in the order of `layout`, from some place in the frame on."""
        distances = x.cells - layout
        start = int(distances.flatten()[0])
        whole = (
            self.signals[x.signal].value is None or self.signals[x.signal].width == layout.numel()
        )
        if whole and bool((distances == start).all()):
            return x.viewed(layout + start), start
        return self.copied(x, layout), 0

    def layout_for(self, values: Sequence[Frames], shape: Sequence[int]) -> Tensor:
        """The order that one of them is already in, or else that of a convolution's result."""
        for x in values:
            if x.cells.shape == tuple(shape):
                layout = x.cells - x.cells.min()
                if torch.equal(layout.flatten().sort().values, torch.arange(layout.numel())):
                    return layout
        return in_order(shape)

    def padded(self, x: Frames, before: int, length: Length, fill: Fill) -> Frames:
        """`length` is that of the result."""
        if not before and length == x.length:
            return x
        if x.border is not None:
            x = self.copied(x, self.layout_for([x], x.cells.shape))
        first = x.offset - before
        border = Border(fill, x.offset, x.length.more(x.offset), first, length.more(first))
        return dataclasses.replace(x, offset=first, length=length, border=border)

    def map(self, function: str, *given: Value | float) -> Frames:
        """A function of each element, with torch's broadcasting."""
        values = [
            torch.tensor(x, dtype=torch.float64) if isinstance(x, int | float) else x for x in given
        ]
        shape = torch.broadcast_shapes(*map(shape_of, values))
        timed = [x.with_rank(len(shape)) for x in values if isinstance(x, Frames)]
        layout, axis, length = self.layout_for(timed, shape), timed[0].axis, self.join(timed)
        step = Step(Kind.MAP, length, [])
        operands = []
        for x in values:
            x = (
                x.with_rank(len(shape))
                if isinstance(x, Frames)
                else self.constant(x, layout, axis, length)
            )
            x, start = self.arranged(x, layout)
            if (source := self.source(x)) not in step.sources:
                step.sources.append(source)
            operands.append(Operand(step.sources.index(source), start))
        step.instructions = [Instruction(function, tuple(operands))]
        return self.add(step, layout, axis)

    def dense(self, x: Frames, tap: int = 0) -> tuple[Source, Operand]:
        """For a step that reads `x` in the order of its axes."""
        x, start = self.arranged(x, in_order(x.cells.shape))
        return self.source(x), Operand(tap, start)

    def matrix(self, bias: Tensor, *weights: Tensor) -> int:
        self.matrices.append(torch.cat([bias[None], *weights]))
        return len(self.matrices) - 1

    def combined(
        self, values: Sequence[Value], axis: int, arrange: Callable[[list[Tensor]], Tensor]
    ) -> Frames:
        """Picks elements from several values, as `arrange` does from tensors of their shapes.

        `axis` is the result's time axis.
        """
        length = self.join([x for x in values if isinstance(x, Frames)])
        timed = [
            x if isinstance(x, Frames) else self.constant(x, in_order(shape_of(x)), axis, length)
            for x in values
        ]
        sources = list(dict.fromkeys(map(self.source, timed)))
        names = arrange([x.cells + TAP * sources.index(self.source(x)) for x in timed])
        if len(sources) == 1:
            return timed[0].viewed(names, axis).cropped(0, length)
        # Each source's elements stay in their order, so that they move in long runs.
        distinct, layout = names.unique(return_inverse=True)
        return self.gather(sources, length, distinct[None], 0).viewed(layout, axis)

    def padded_across(self, x: Frames, axis: int, before: int, after: int, fill: Fill) -> Frames:
        """Pads an axis other than time."""
        size = x.cells.shape[axis]
        if isinstance(fill, str):
            places = torch.arange(size, dtype=torch.float64).view(1, 1, -1)
            places = torch.nn.functional.pad(places, (before, after), fill)
            return x.viewed(x.cells.index_select(axis, places.flatten().long()))

        def surround(names: list[Tensor]) -> Tensor:
            ends = [names[1].expand(replaced(x.cells.shape, axis, n)) for n in (before, after)]
            return torch.cat([ends[0], names[0], ends[1]], axis)

        return self.combined([x, torch.tensor(fill, dtype=torch.float64)], x.axis, surround)


def shape_of(value: Value) -> torch.Size:
    """At one moment."""
    if isinstance(value, Frames):
        return value.cells.shape
    return value.example.shape if isinstance(value, Setting) else value.shape
