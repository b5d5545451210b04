"""Keeps the tensors between convolutions channels-last, and the eager strides at every edge.

A convolution reads any strides and writes any, so it converts for free where a region begins or
ends. The ops in between follow their inputs. This pass brings every fake value up to date.
"""

from typing import Any

import torch
from torch import Tensor, fx

from dilconv._rewrite.passes import edges, nodes
from dilconv._rewrite.passes.chain import OP
from dilconv._rewrite.passes.nodes import aten

_ours = torch.ops.dilconv
_LEAST_CHANNELS = 8  # fewer leave most of a vector empty, so vectors had better run along rows


def choose_layouts(graph: fx.Graph, *, compiled: bool) -> None:
    moved: set[fx.Node] = set()  # those whose strides may differ from the eager model's
    copies: dict[tuple, fx.Node] = {}
    for node in list(graph.nodes):
        follows = not moved.isdisjoint(node.all_input_nodes)
        stale = node.meta.pop(nodes.MOVED, False) or follows
        if node.target is edges.edge:
            _restore(node, certain=compiled or not follows)
            continue
        if not (stale or nodes.is_ours(node)) or not edges.takes_any_strides(node):
            continue
        _choose(node)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        if edges.is_pointwise(node) or node.target is aten.cat.default:
            node = _align_operands(node, moved, copies)
        nodes.evaluate(node)
        moved.add(node)


def _last(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim()), 1]


def preferred_order(ndim: int, channels: int) -> list[int]:
    return [0, *range(2, ndim), 1] if channels >= _LEAST_CHANNELS else list(range(ndim))


def _is_wide(tensor: Any) -> bool:
    is_image = isinstance(tensor, Tensor) and 3 <= tensor.dim() <= 5
    return is_image and nodes.example(tensor.shape[1]) >= _LEAST_CHANNELS


def _is_last(tensor: Tensor) -> bool:
    return _is_wide(tensor) and nodes.example(tensor.stride(1)) == 1


def _set(node: fx.Node, argument: str, setting: Any) -> None:
    node.update_arg(list(nodes.arguments(node)).index(argument), setting)


def _choose(node: fx.Node) -> None:
    """Sets the layout of an op that is told which to write."""
    result = nodes.value(node)
    if node.target in (OP, _ours.conv_input_grad.default):
        reader, *others = node.users
        if reader.target is edges.edge and not others:
            _set(node, "dim_order", nodes.order(nodes.value(reader)))
        else:
            _set(node, "dim_order", preferred_order(result.dim(), nodes.example(result.shape[1])))
    elif node.target is _ours.avg_pool_backward.default:
        _set(node, "channels_last", _is_wide(result))


def _align_operands(node: fx.Node, moved: set[fx.Node], copies: dict[tuple, fx.Node]) -> fx.Node:
    """Where operands disagree, ATen follows the first. This keeps the region's layout instead."""
    result = nodes.value(node)
    if not _is_wide(result) or all(reader.target is edges.edge for reader in node.users):
        return node
    joins = node.target is aten.cat.default
    operands = [
        operand
        for operand in node.all_input_nodes
        if isinstance(tensor := nodes.value(operand), Tensor)
        if (tensor.dim() == result.dim() if joins else nodes.same_shape(tensor, result))
    ]
    if not any(operand in moved and _is_last(nodes.value(operand)) for operand in operands):
        return node
    build, axes = nodes.Builder(node), _last(result)
    if joins:  # which copies anyway, and knows no channels-last for 1D
        axis = axes.index(nodes.arguments(node)["dim"] % len(axes))
        parts = [build.permuted(part, axes) for part in node.args[0] if part in operands]  # type: ignore[union-attr,arg-type]
        joined = build.unpermuted(build(aten.cat.default, parts, axis), axes)
        nodes.replace(node, joined)
        return joined
    first = operands[0]
    if not _is_last(nodes.value(first)) and 0 not in map(
        nodes.example, nodes.value(first).stride()
    ):
        key = first, node.meta.get("partitioner_tag")
        if key not in copies:
            copies[key] = build.laid_out(first, axes)
        node.replace_input_with(first, copies[key])
    return node


def _restore(mark: fx.Node, *, certain: bool) -> None:
    """`certain` says that the fake strides are the real ones. ATen's kernels do not promise it."""
    source: Any = mark.args[0]
    strides = [list(map(nodes.example, nodes.value(each).stride())) for each in (mark, source)]
    if strides[0] != strides[1] or not (certain or nodes.is_ours(source)):
        axes = nodes.order(nodes.value(mark))
        source = nodes.Builder(mark).laid_out(source, axes, copy=strides[0] != strides[1])
    mark.replace_all_uses_with(source)
    mark.graph.erase_node(mark)
