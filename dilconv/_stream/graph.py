"""The graph of one run of a model.

Models trim or extend the end of a signal at some lengths and not at others. So that every length
gives the same nodes, such a change belongs to the edge, and is no node of its own.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._ops.arguments import ArgumentError
from dilconv._runtime import private

Shape = tuple[int, ...]
Fill = float | str  # a number, or a mode of torch.nn.functional.pad

LONGEST = 1 << 40  # no signal is taken to reach it
FIXED_STRETCH = "takes a fixed number of samples from one end of the signal"


class NotStreamable(ArgumentError):
    """The model does something that a stream cannot."""


class Origin(enum.IntEnum):
    """What a tensor depends on. A result takes the highest among its arguments."""

    CONSTANT = 0
    COUNT = 1  # torch.arange, which may count time, or windows over a constant
    SETTING = 2  # an input without a time axis
    SIGNAL = 3


class Result(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    value: Tensor | None = None  # known for all but signals


class Cut(NamedTuple):
    """A slice of a signal, as the model wrote it."""

    layer: str
    axis: int
    start: int | None
    end: int | None
    step: int


@dataclasses.dataclass(eq=False)
class Node:
    name: str
    op: Any  # None for the forms made here
    arguments: dict[str, Any]  # an Edge stands for each tensor
    shapes: list[Shape]
    dtypes: list[torch.dtype]
    origin: Origin
    layer: str
    order: int

    def edges(self) -> list[Edge]:
        return list(edges_in(list(self.arguments.values())))

    def refusal(self, why: str) -> NotStreamable:
        return refusal(self.layer, self.name, why)


@dataclasses.dataclass(eq=False)
class Edge:
    """The first `kept` cells along each axis of a node's result, extended to `shape` by `fill`."""

    node: Node
    index: int
    shape: Shape
    kept: Shape
    fill: Fill | None
    value: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtypes[self.index]


def refusal(layer: str, name: str, why: str) -> NotStreamable:
    return NotStreamable(f"cannot stream {layer}: {name.strip('_')} {why}")


@functools.cache
def defaults_of(op: Any) -> dict[str, Any]:
    """Of each argument of an op, in order. None where it has no default."""
    return {argument.name: argument.default_value for argument in private.schema_of(op).arguments}


def edges_in(value: Any) -> Iterator[Edge]:
    if isinstance(value, Edge):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from edges_in(item)


def replaced(sizes: Sequence[int], axis: int, size: int) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _uniform_value(edge: Edge) -> float | None:
    if edge.node.origin != Origin.CONSTANT or edge.value is None or edge.value.is_complex():
        return None
    first = edge.value.flatten()[0]
    return float(first) if bool((edge.value == first).all()) else None


_IDENTITIES = {"alias", "clone", "detach", "lift_fresh", "lift_fresh_copy", "_to_copy"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}


class Graph:
    """Adds calls in a form that does not depend on the input's length."""

    def __init__(self) -> None:
        self.layer = ""
        self.count = 0
        self.calls = collections.Counter[tuple[str, str]]()  # by layer and name
        self.cuts: dict[Cut, int] = {}  # with the size that each is taken from

    def add(
        self,
        name: str,
        arguments: dict[str, Any],
        results: Sequence[Result],
        origin: Origin = Origin.CONSTANT,
        op: Any = None,
    ) -> list[Edge]:
        origin = max([origin, *(edge.node.origin for edge in edges_in(list(arguments.values())))])
        shapes, dtypes = [r.shape for r in results], [r.dtype for r in results]
        node = Node(name, op, arguments, shapes, dtypes, origin, self.layer, self.count)
        self.count += 1
        self.calls[self.layer, name] += 1
        return [Edge(node, i, r.shape, r.shape, None, r.value) for i, r in enumerate(results)]

    def constant(self, value: Tensor) -> Edge:
        return self.add("constant", {}, [Result(tuple(value.shape), value.dtype, value)])[0]

    def call(
        self, op: Any, arguments: dict[str, Any], results: Sequence[Result], origin: Origin
    ) -> list[Edge]:
        name = op.overloadpacket.__name__
        edge = self._simple_form(name, arguments, results[0]) if len(results) == 1 else None
        if edge is None:
            return self.add(name, arguments, results, origin, op)
        return [dataclasses.replace(edge, value=results[0].value)]

    def _simple_form(self, name: str, arguments: dict[str, Any], result: Result) -> Edge | None:
        x: Any = arguments.get("self")
        if name in _IDENTITIES and x.dtype == result.dtype:
            return x
        if name == "neg" == x.node.name and x.kept == x.shape == x.node.shapes[0]:
            return x.node.arguments["self"]
        if name in _RESHAPES and x.dtype == result.dtype:
            return self._form("reshape", x, result.shape)
        if name == "slice":
            axis, step = arguments.get("dim", 0) % len(x.shape), arguments.get("step", 1)
            if x.node.origin == Origin.SIGNAL:
                end = arguments.get("end")
                end = None if end is None or end >= LONGEST else end
                self.cuts[Cut(self.layer, axis, arguments.get("start"), end, step)] = x.shape[axis]
            start = slice(arguments.get("start"), None).indices(x.shape[axis])[0]
            return self._slice(x, axis, start, result.shape[axis], step)
        if name == "pad" and arguments.get("mode", "constant") != "constant":
            return self._pad_axes(x, arguments["pad"], arguments["mode"])
        if name in ("pad", "constant_pad_nd"):
            return self._pad_axes(x, arguments["pad"], float(arguments.get("value") or 0))
        if name == "cat":
            return self._cat(arguments["tensors"], arguments.get("dim", 0), result)
        return None

    def _form(self, name: str, x: Edge, shape: Shape, **arguments: Any) -> Edge:
        return self.add(name, {"self": x, **arguments}, [Result(shape, x.dtype)])[0]

    def _slice(self, x: Edge, axis: int, start: int, size: int, step: int = 1) -> Edge:
        shape = replaced(x.shape, axis, size)
        if start or step > 1:
            return self._form("slice", x, shape, dim=axis, start=start, step=step)
        kept = replaced(x.kept, axis, min(x.kept[axis], size))
        return Edge(x.node, x.index, shape, kept, x.fill, None)

    def _pad_axes(self, x: Edge, sides: Sequence[int], fill: Fill) -> Edge:
        for back, (before, after) in enumerate(zip(sides[::2], sides[1::2], strict=True)):
            axis = len(x.shape) - 1 - back
            total = x.shape[axis] + before + after
            x = self._pad(x, axis, max(before, 0), max(after, 0), fill)
            x = self._slice(x, axis, max(-before, 0), total)
        return x

    def _pad(self, x: Edge, axis: int, before: int, after: int, fill: Fill) -> Edge:
        shape = replaced(x.shape, axis, before + x.shape[axis] + after)
        if before:
            return self._form("pad", x, shape, dim=axis, before=before, fill=fill)
        if x.fill is not None and (x.fill != fill or isinstance(fill, str)):
            x = self._form("reshape", x, x.shape)  # an edge has room for one fill
        return Edge(x.node, x.index, shape, x.kept, fill, None)

    def _cat(self, pieces: list[Edge], dim: int, result: Result) -> Edge:
        """Uniform constants at either end are padding."""
        axis = dim % len(result.shape)
        pieces = [piece for piece in pieces if 0 not in piece.shape] or pieces[:1]
        fills = [_uniform_value(piece) if 0 not in piece.shape else None for piece in pieces]
        inner = [i for i, fill in enumerate(fills) if fill is None] or [0]
        first, last = inner[0], inner[-1]
        x = pieces[first]
        if last > first or x.dtype != result.dtype:
            middle = pieces[first : last + 1]
            shape = replaced(result.shape, axis, sum(piece.shape[axis] for piece in middle))
            (x,) = self.add("cat", {"tensors": middle, "dim": axis}, [Result(shape, result.dtype)])
        for i in [*range(first - 1, -1, -1), *range(last + 1, len(pieces))]:
            size, fill = pieces[i].shape[axis], fills[i]
            assert fill is not None
            x = self._pad(x, axis, size * (i < first), size * (i > last), fill)
        return x
