"""Steps that call torch on each stretch of frames, for ops that the engine lacks."""

import ctypes
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._runtime.private import pytree
from dilconv._stream.builder import Frames, detached, in_order, shape_of
from dilconv._stream.call import Call
from dilconv._stream.graph import edges_in, replaced
from dilconv._stream.lengths import Length
from dilconv._stream.steps import Kind, Setting, Step

# The time axis of these ops' results shows that they did not sum over time.
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "bilinear", "cdist", "one_hot"}
# Pointwise, though some releases of torch do not tag them so.
_POINTWISE = {
    *("_to_copy", "hardsigmoid", "hardswish", "hardshrink", "softshrink", "hardtanh", "threshold"),
    *("softplus", "mish", "celu", "elu", "leaky_relu", "gelu", "log_sigmoid_forward", "rsub"),
    *("floor_divide", "_prelu_kernel", "masked_fill", "__and__", "__or__"),
}
# Their first argument is a table, and the others pick from it.
_LOOKUPS = {"embedding", "index", "index_select"}


def why_not(call: Call) -> str | None:
    """Why the call is not known to treat each moment by itself."""
    node, name = call.node, call.node.name
    leaves = pytree.tree_leaves(call.values, is_leaf=_is_value)
    timed = [x for x in leaves if isinstance(x, Frames)]
    unknown = "is not known to treat each moment by itself"
    if "attention" in name:
        queries = [x for x in timed if x.axis < x.cells.dim() - 2]
        if len(queries) == len(timed):  # within each frame
            return None
        return "is attention, in which every moment reads every other"
    if node.op is not None and torch.Tag.nondeterministic_seeded in node.op.tags:
        return "draws random numbers, of which only normal, uniform and Bernoulli ones stream"
    if node.op is None or node.op.namespace not in ("aten", "dilconv") or not timed:
        return unknown
    if torch.Tag.pointwise in node.op.tags or name in _POINTWISE | _PRODUCTS:
        return None
    first = next(iter(call.values.values()))
    if name in _LOOKUPS and not isinstance(first, Frames):
        return None
    if name == "index":
        indexed = [axis for axis, index in enumerate(call["indices"]) if index is not None]
        return "reorders time" if len(timed) > 1 or first.axis in indexed else None
    if name == "einsum":
        terms = call["equation"].replace(" ", "").partition("->")[0]
        pairs = zip(terms.split(","), call["tensors"], strict=True)
        letters = {_letter(term, x) for term, x in pairs if isinstance(x, Frames)}
        return None if len(letters) == 1 else "sums over time"
    names = set(call.defaults) & {"dim", "dims"}
    if not names or name.startswith(("diag", "_fft")):
        return unknown
    axes = call[names.pop()]
    axes = [axes] if isinstance(axes, int) else axes
    if not axes or any(x.axis == axis % x.cells.dim() for x in timed for axis in axes):
        return "works along time"
    return None


def _letter(term: str, x: Frames) -> str | int:
    """What an einsum calls the time axis: a letter, or its place from the end of the ellipsis."""
    head, dots, tail = term.partition("...")
    hidden = range(len(head) + len(tail) - x.cells.dim(), 0) if dots else ()
    return [*head, *hidden, *tail][x.axis]


def _is_value(value: Any) -> bool:
    return isinstance(value, Frames | Setting)


class _Argument(NamedTuple):
    """Where in the taps of a step one tensor lies."""

    tap: int
    start: int
    shape: tuple[int, ...]  # at one moment
    axis: int | None  # None for a setting
    dtype: torch.dtype


def _frames(
    place: tuple[int, int], start: int, rows: int, width: int, dtype: torch.dtype
) -> Tensor:
    address, step = place
    memory = (ctypes.c_char * ((start + (rows - 1) * step + width) * dtype.itemsize)).from_address(
        address
    )
    return torch.frombuffer(memory, dtype=dtype).as_strided((rows, width), (step, 1), start)


@dataclasses.dataclass
class Compute:
    """Called by the engine with the address and step of the result's rows, and then the taps'."""

    function: Callable[..., Tensor]
    arguments: Sequence[_Argument]
    result: _Argument

    def __call__(self, dtype: torch.dtype, rows: int, places: list[tuple[int, int]]) -> None:
        def view(x: _Argument) -> Tensor:
            count = 1 if x.axis is None else rows
            flat = _frames(places[x.tap + 1], x.start, count, math.prod(x.shape), dtype)
            return (
                flat.view(x.shape)
                if x.axis is None
                else flat.view(rows, *x.shape).movedim(0, x.axis + 1)
            )

        def tensor(x: _Argument) -> Tensor:
            return (view(x) if x.axis is None else view(x).flatten(x.axis, x.axis + 1)).to(x.dtype)

        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            target = view(self.result)
            target.copy_(self.function(*map(tensor, self.arguments)).reshape(target.shape))


def _add(
    call: Call,
    rows: Length,
    function: Callable[[dict[str, Any]], Any],
    taps: Sequence[int] = (0,),
    stride: int = 1,
) -> Frames:
    """`function` gets the call's arguments, with a list for each signal if there are many taps."""
    builder = call.builder
    leaves, structure = pytree.tree_flatten(
        {name: call[name] for name in call.values}, is_leaf=_is_value
    )
    tensors = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Frames | Setting | Tensor)]
    edges = edges_in(list(call.node.arguments.values()))
    step, spans, folded = Step(Kind.TORCH, rows, []), {}, 1
    arguments: list[_Argument] = []
    for position, edge in zip(tensors, edges, strict=True):
        x, first = leaves[position], len(arguments)
        if isinstance(x, Tensor):
            leaves[position] = detached(x)
            continue
        layout = in_order(shape_of(x))
        if isinstance(x, Setting):
            step.sources.append(builder.source(builder.constant(x, layout, 0, rows)))
            arguments.append(_Argument(first, 0, tuple(layout.shape), None, edge.dtype))
        else:
            folded = layout.shape[x.axis]
            x, start = builder.arranged(x, layout)
            step.sources.append(builder.source(x, taps, stride))
            for tap in range(first, first + len(taps)):
                arguments.append(_Argument(tap, start, tuple(layout.shape), x.axis, edge.dtype))
        leaves[position], spans[position] = None, range(first, len(arguments))
    index = call.index

    def evaluate(*given: Tensor) -> Tensor:
        filled = list(leaves)
        for position, span in spans.items():
            filled[position] = given[span[0]] if len(span) == 1 else [given[i] for i in span]
        result = function(pytree.tree_unflatten(filled, structure))
        return result if isinstance(result, Tensor) else result[index]

    shape = replaced(call.shape, call.axis, folded)
    step.compute = Compute(evaluate, arguments, _Argument(-1, 0, shape, call.axis, call.dtype))
    return builder.add(step, in_order(shape), call.axis)


def step(call: Call) -> Frames:
    """For a call that treats each moment by itself."""
    leaves = pytree.tree_leaves(call.values, is_leaf=_is_value)
    op = call.node.op
    rows = call.builder.join([x for x in leaves if isinstance(x, Frames)])
    return _add(call, rows, lambda arguments: op(**arguments))


def convolution(call: Call, taps: range, stride: int, rows: Length) -> Frames:
    """For weights that come from an input: lays each row's taps side by side, and strides over."""
    op, axis, rank = call.node.op, call.axis, len(call.shape) - 2

    def convolve(arguments: dict[str, Any]) -> Tensor:
        x = arguments["input"]
        x = torch.stack(x, axis + 1).flatten(axis, axis + 1) if len(taps) > 1 else x
        for name, value in ("stride", len(taps)), ("dilation", 1):
            given = list(arguments[name]) * (rank // len(arguments[name]))
            arguments[name] = replaced(given, axis - 2, value)
        return op(**{**arguments, "input": x})

    return _add(call, rows, convolve, taps, stride)
