"""Recurrent layers, Fourier transforms, noise and tables."""

import torch
from torch import Tensor

from dilconv._runtime.library import native
from dilconv._stream.builder import Frames, in_order
from dilconv._stream.call import Call, rule
from dilconv._stream.graph import replaced
from dilconv._stream.steps import CELLS, Kind, Matrix, Step

_MOST_CLASSES = 1024  # of a one-hot code, whose table is square


def _first_state(call: Call, name: str, gates: Frames) -> Frames:
    """Sequences by values."""
    state, builder = call[name], call.builder
    if not isinstance(state, Frames):
        shape = call.node.arguments[name].shape
        return builder.constant(state, in_order(shape), 0, gates.length)
    if builder.signals[state.signal].value is not None and state.border is None:
        state = state.cropped(0, gates.length)  # its batch is not folded as the gates' is
    builder.join([gates, state])
    return state.viewed(state.cells.expand(gates.cells.shape[1], -1))


@rule("recurrence")
def recurrence(call: Call) -> Frames:
    """One direction of one layer. `self` is the input's share of the gates, by steps and batch."""
    builder, along_time = call.builder, call.axis == 0
    gates = call.signal("self") if along_time else call["self"]
    weight, bias, projection = call["weight"], call["bias"], call["projection"]
    if along_time and call["backwards"]:
        raise call.refusal("runs backwards along time. Make it with bidirectional=False")
    if not isinstance(gates, Frames) or not all(
        isinstance(x, Tensor | None) for x in (weight, bias, projection)
    ):
        raise call.refusal("has weights that come from an input")
    inputs = [gates, *(_first_state(call, name, gates) for name in ("result", "memory"))]
    sources, operands = zip(*(builder.dense(x, tap) for tap, x in enumerate(inputs)), strict=True)
    matrices = [
        Matrix(builder.matrix(w.new_zeros(len(w)) if b is None else b, w.t()))
        for w, b in [(weight, bias), (projection, None)]
        if w is not None
    ]
    positions, count, _ = gates.cells.shape
    step = Step(Kind.RECUR, gates.length, list(sources), remembers=along_time)
    layer = CELLS.index(call["cell"]), matrices[0], matrices[1:]
    step.details = (*layer, along_time, call["backwards"], count, *operands)
    builder.op = call["cell"]
    return builder.add(step, in_order((positions, count, call.shape[2])), gates.axis)


@rule("fourier")
def fourier(call: Call) -> Frames:
    """Along the last axis of the samples. A spectrum has one more, for its two parts."""
    x, builder, inverse = call["self"], call.builder, call["inverse"]
    if x.axis == x.cells.dim() - 1 - inverse:
        raise call.refusal("transforms the whole signal. Transform its frames, as stft does")
    size = call["size"]
    if not native.takes_fourier_size(size):
        raise call.refusal(f"has size {size}. The limits are 65536, and 4096 for a prime factor")
    source, operand = builder.dense(x.viewed(x.cells.mT) if inverse else x)
    step = Step(Kind.FOURIER, x.length, [source], details=(size, inverse, operand))
    shape = replaced(call.shape, x.axis, x.cells.shape[x.axis])
    return builder.add(
        step, in_order(shape) if inverse else in_order((*shape[:-2], 2, shape[-2])).mT, x.axis
    )


@rule("noise")
def noise(call: Call) -> Frames:
    """Its seed is drawn when the stream is made."""
    step = Step(Kind.NOISE, call.length(), [], details=(call["is_uniform"],))
    return call.builder.add(step, in_order(call.shape), call.axis)


@rule("embedding", "index")
def lookup(call: Call) -> Frames | None:
    """Rows of a constant, or else constant places of a signal."""
    if call.node.name == "embedding":
        return look_up(call, call["weight"], call["indices"])
    x, indices = call["self"], call["indices"]
    if not isinstance(x, Frames):
        is_plain = len(indices) == 1 and call.node.arguments["indices"][0].dtype.itemsize > 1
        return look_up(call, x, indices[0], wraps=True) if is_plain else None
    if any(
        not isinstance(i, Tensor | None) or (i is not None and i.dtype.itemsize == 1)
        for i in indices
    ):
        return None
    if x.axis < len(indices) and indices[x.axis] is not None:
        return None
    return x.viewed(torch.ops.aten.index(x.cells, indices), call.axis)


@rule("one_hot")
def one_hot(call: Call) -> Frames | None:
    classes = call["num_classes"]
    return look_up(call, torch.eye(classes), call["self"]) if classes <= _MOST_CLASSES else None


def look_up(call: Call, table: object, indices: object, wraps: bool = False) -> Frames | None:
    if not isinstance(table, Tensor) or not isinstance(indices, Frames):
        return None
    source, operand = call.builder.dense(indices)
    step = Step(Kind.LOOKUP, indices.length, [source])
    step.details = (len(table), table[0].numel(), wraps, operand, table)
    return call.builder.add(step, in_order((*indices.cells.shape, *table.shape[1:])), indices.axis)
