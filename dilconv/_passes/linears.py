"""Turns linear layers into chains of one tap, so that what follows them folds too.

A chain has its channels on axis 1, and a linear layer last. The permutation that puts them back
moves down past pointwise ops, where it usually meets its inverse.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from dilconv._passes import edges, nodes
from dilconv._passes.chain import OP, Chain, chains
from dilconv._passes.nodes import aten


def adopt_linears(graph: fx.Graph) -> None:
    results = []
    for node in list(graph.nodes):
        if node.target in (aten.linear.default, aten.mm.default, aten.addmm.default):
            results += [_adopt(node)] if _suits(node) else []
    for result in results:
        _sink(result)
    graph.eliminate_dead_code()


def sink_permutations(graph: fx.Graph) -> None:
    """For training, where a linear layer is traced as a chain."""
    for chain in chains(graph):
        if not nodes.is_backward(chain) and (reader := nodes.sole_reader(chain)):
            _sink(reader)
    graph.eliminate_dead_code()


def _operands(node: fx.Node) -> tuple[Any, Any, Any]:
    """The input, the weight and the bias."""
    if node.target is aten.addmm.default:
        return node.args[1], node.args[2], node.args[0]
    return node.args[0], node.args[1], nodes.arguments(node).get("bias")


def _suits(node: fx.Node) -> bool:
    result, (_, weight, bias) = nodes.value(node), map(nodes.value, _operands(node))
    if not nodes.is_native(result) or not nodes.suits_kernels(node) or weight.dim() != 2:
        return False
    if node.kwargs.keys() - {"bias"} or None in map(nodes.static, weight.shape):
        return False
    return bias is None or list(map(nodes.static, bias.shape)) == [nodes.static(result.shape[-1])]


def _adopt(node: fx.Node) -> fx.Node:
    build, (input, weight, bias) = nodes.Builder(node), _operands(node)
    if node.target is not aten.linear.default:
        weight = build(aten.t.default, weight)
    leading = build.sizes(input)[:-1]
    is_reshaped = not 2 <= len(leading) <= 4
    if is_reshaped:
        input = build(aten.reshape.default, input, [1, -1, build.sizes(weight)[1]])
    rank = nodes.value(input).dim() - 2
    channels_last = [0, *range(2, rank + 2), 1]
    chain = Chain(
        input=_permuted(build, input, [0, rank + 1, *range(1, rank + 1)]),
        weight=build(aten.reshape.default, weight, build.sizes(weight) + [1] * rank),
        bias=bias,
        **{key: [1] * rank for key in ("stride", "dilation", "causal")},  # type: ignore[arg-type]
        padding=[0, 0] * rank,
        output_padding=[0] * rank,
        groups=1,
        dim_order=channels_last,
    )
    result = moved = build.permuted(build(OP, *chain.args), channels_last)
    if is_reshaped:
        result = build(aten.reshape.default, moved, [*leading, build.sizes(weight)[0]])
    nodes.replace(node, result)
    return moved


def _permuted(build: nodes.Builder, node: Any, axes: Sequence[int]) -> fx.Node:
    if node.target is aten.permute.default:
        node, axes = node.args[0], [node.args[1][axis] % len(axes) for axis in axes]
    return build.permuted(node, axes)


def _sink(moved: Any) -> None:
    while moved.target is aten.permute.default:
        readers = [reader for reader in moved.users if not nodes.is_backward(reader)]
        if len(readers) != 1:
            return
        (reader,) = readers
        build, axes = nodes.Builder(reader), [a % len(moved.args[1]) for a in moved.args[1]]
        if reader.target is aten.permute.default:
            result = _permuted(build, moved, reader.args[1])  # type: ignore[arg-type]
        elif (
            edges.is_pointwise(reader)
            and edges.takes_any_strides(reader)
            and nodes.alike(reader, moved)
        ):
            back = [axes.index(axis) for axis in range(len(axes))]
            args = [_as_operand(build, argument, back) for argument in reader.args]
            if any(isinstance(v, fx.Node) for v in reader.kwargs.values()):
                return
            result = build.permuted(build(reader.target, *args, **reader.kwargs), axes)
        else:
            return
        nodes.replace(reader, result)
        if not moved.users:
            moved.graph.erase_node(moved)
        if result.target is not aten.permute.default or result is moved:
            return
        moved = result


def _as_operand(build: nodes.Builder, argument: Any, axes: list[int]) -> Any:
    tensor = nodes.value(argument)
    if not isinstance(tensor, Tensor) or tensor.dim() == 0:
        return argument
    for _ in range(len(axes) - tensor.dim()):
        argument = build(aten.unsqueeze.default, argument, 0)
    return _permuted(build, argument, axes)
