"""Makes the gradient of a ReLU or leaky ReLU and the bias's sum one pass.

It reads the sign off the activation's value, so that nothing needs its argument, and the forward
convolution can take the activation in.
"""

import operator
from typing import Any

import torch
from torch import fx

from dilconv._passes import nodes

_OP = torch.ops.dilconv.epilogue_grad.default


def fuse_activation_gradients(graph: fx.Graph) -> None:
    for sums in graph.find_nodes(op="call_function", target=_OP):
        gated, saved = sums.args[:2]
        found = _gate(gated) if saved is None and nodes.name(gated) == "where" else None
        if found and all(nodes.alike(gated, tensor) for tensor in found[:2]):
            build = nodes.Builder(gated)
            pair = build(_OP, *found, True)
            nodes.replace(sums, pair)
            nodes.replace(gated, build(operator.getitem, pair, 0))
    graph.eliminate_dead_code()


def _compared_with_zero(test: Any, name: str) -> Any:
    return test.args[0] if nodes.name(test) == name and test.args[1] == 0 else None


def _is_zero(node: Any) -> bool:
    position = {"scalar_tensor": 0, "full": 1}.get(nodes.name(node))
    return position is not None and node.args[position] == 0


def _slope(where: Any) -> float | None:
    """Of `where(test, x, x * slope)`."""
    _, kept, leaked = where.args
    if nodes.name(leaked) != "mul" or leaked.args[0] is not kept:
        return None
    return leaked.args[1] if isinstance(leaked.args[1], float) else None


def _gate(where: Any) -> tuple[fx.Node, fx.Node, str, float] | None:
    """The incoming gradient, the activation's value, its name and its slope."""
    test, first, second = where.args
    activated = _compared_with_zero(test, "le")
    if nodes.name(activated) == "relu" and _is_zero(first):
        return second, activated, "relu", 0.0
    argument, slope = _compared_with_zero(test, "gt"), _slope(where)
    if argument is None or slope is None or slope <= 0:
        return None
    for reader in argument.users:
        if nodes.name(reader) != "where" or reader.args[1] is not argument or reader is where:
            continue
        if _compared_with_zero(reader.args[0], "gt") is argument and _slope(reader) == slope:
            return (first, reader, "leaky_relu", slope) if reader < where else None
    return None
