"""Keeps the tensors between convolutions channels-last, and the eager strides at every edge.

A convolution reads any strides and writes any, so it converts for free where a region begins or
ends. The ops in between follow their inputs. This pass brings every fake value up to date.
"""

from typing import Any

import torch
from torch import Tensor, fx

from dilconv._passes import edges, nodes
from dilconv._passes.chain import OP
from dilconv._passes.nodes import aten

_ours = torch.ops.dilconv
_LEAST_CHANNELS = 8  # fewer leave most of a vector empty, so vectors had better run along rows


def choose_layouts(graph: fx.Graph, *, compiled: bool) -> None:
    moved: set[fx.Node] = set()  # those whose strides may differ from the eager model's
    copies: dict[tuple, fx.Node] = {}
    for node in list(graph.nodes):
        follows = not moved.isdisjoint(node.all_input_nodes)
        stale = node.meta.pop(nodes.MOVED, False) or follows
        if node.target is edges.edge:
            _restore(node, compiled=compiled, follows=follows)
            continue
        if not (stale or nodes.is_ours(node)) or not edges.takes_any_strides(node):
            continue
        _choose(node)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        if edges.is_pointwise(node) or node.target is aten.cat.default:
            node = _align_operands(node, moved, copies, compiled)
        nodes.evaluate(node)
        moved.add(node)


def choose_written_layouts(graph: fx.Graph) -> None:
    """For the engine, which follows the strides that it is given, and leaves some of our ops."""
    for node in filter(nodes.is_ours, graph.nodes):
        _choose(node)


def preferred_order(ndim: int, channels: int) -> list[int]:
    return [0, *range(2, ndim), 1] if channels >= _LEAST_CHANNELS else list(range(ndim))


def _is_wide(tensor: Any) -> bool:
    is_image = isinstance(tensor, Tensor) and 3 <= tensor.dim() <= 5
    return is_image and nodes.example(tensor.shape[1]) >= _LEAST_CHANNELS


def _choose(node: fx.Node) -> None:
    """Sets the layout of an op that is told which to write."""
    result = nodes.value(node)
    if node.target in (OP, _ours.conv_input_grad.default):
        reader, *others = node.users
        if reader.target is edges.edge and not others:
            nodes.update(node, dim_order=nodes.order(nodes.value(reader)))
        else:
            nodes.update(
                node, dim_order=preferred_order(result.dim(), nodes.example(result.shape[1]))
            )
    elif node.target is _ours.avg_pool_backward.default:
        nodes.update(node, channels_last=_is_wide(result))


def _align_operands(
    node: fx.Node, moved: set[fx.Node], copies: dict[tuple, fx.Node], compiled: bool
) -> fx.Node:
    """Where operands disagree, ATen follows the first. This keeps the region's layout instead."""
    result = nodes.value(node)
    if not isinstance(result, Tensor) or all(reader.target is edges.edge for reader in node.users):
        return node
    joins = node.target is aten.cat.default
    operands = [
        operand
        for operand in node.all_input_nodes
        if isinstance(tensor := nodes.value(operand), Tensor)
        if (tensor.dim() == result.dim() if joins else nodes.same_shape(tensor, result))
    ]
    leader = next((o for o in operands if o in moved and _is_permuted(nodes.value(o))), None)
    if leader is None:
        return node
    build, axes = nodes.Builder(node), nodes.order(nodes.value(leader))
    if joins:  # which copies anyway, and knows no channels-last for 1D
        axis = axes.index(nodes.arguments(node)["dim"] % len(axes))
        parts = [build.permuted(part, axes) for part in node.args[0] if part in operands]  # type: ignore[union-attr,arg-type]
        joined = build.unpermuted(build(aten.cat.default, parts, axis), axes)
        nodes.replace(node, joined)
        return joined
    for operand in operands if compiled else operands[:1]:
        strides = _strides(operand)
        if strides[axes[-1]] == 1 or 0 in strides or _is_permuted(nodes.value(operand)):
            continue
        source = _same_tensor(operand)
        key = source, tuple(axes), node.meta.get("partitioner_tag")
        if key not in copies:
            shared = compiled and (source is not operand or len(source.users) > 1)
            copy = build.laid_out(source, axes)  # which Inductor would redo for each reader
            copies[key] = _stored(build, copy) if shared else copy
        node.replace_input_with(operand, copies[key])
    return node


def _is_permuted(tensor: Tensor) -> bool:
    """Whether vectors run along another axis than the last, as they do in channels-last data."""
    strides = [nodes.example(stride) for stride in tensor.stride()]
    inner = [n for n, stride in zip(tensor.shape[:-1], strides, strict=False) if stride == 1]
    is_wide = any(nodes.example(size) >= _LEAST_CHANNELS for size in inner)
    return tensor.dim() >= 3 and is_wide and strides[-1] > 1 and 0 not in strides


def _same_tensor(node: fx.Node) -> fx.Node:
    """The owner of a view that changes nothing, as the gradient of a stack's sum has many."""
    owner = nodes.base(node)
    same = nodes.alike(node, owner) and _strides(node) == _strides(owner)
    return owner if same and nodes.value(owner).is_contiguous() else node


def _strides(node: fx.Node) -> list[int]:
    return [nodes.example(stride) for stride in nodes.value(node).stride()]


def _stored(build: nodes.Builder, node: fx.Node) -> fx.Node:
    """Has Inductor write the tensor, with the strides of its fake value."""
    strides = [
        build(aten.sym_stride.int, node, axis) if stride is None else stride
        for axis, stride in enumerate(map(nodes.static, nodes.value(node).stride()))
    ]
    return build(nodes.prims.inductor_force_stride_order.default, node, strides)


def _restore(mark: fx.Node, *, compiled: bool, follows: bool) -> None:
    source: Any = mark.args[0]
    build, differs = nodes.Builder(mark), _strides(mark) != _strides(source)
    # Given new strides, ATen's kernels do not always write those that their fake forms promise.
    if differs or (follows and not compiled and not nodes.is_ours(source)):
        source = build.laid_out(source, nodes.order(nodes.value(mark)), copy=differs)
    if compiled and any(nodes.name(reader) == "set_" for reader in mark.users):
        source = _stored(build, source)  # Inductor keeps the strides of results, but not of these
    mark.replace_all_uses_with(source)
    mark.graph.erase_node(mark)
