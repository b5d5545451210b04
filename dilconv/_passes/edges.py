"""Marks where a tensor must have the eager model's strides, so that others may have any.

Those are the graph's results, and the inputs of every op not known to ignore strides. The mark
sits on the tensor that owns the memory, so a view of it keeps its strides and offset too. Nothing
folds across a mark, and the layout pass removes them all.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from dilconv._passes import nodes, resizing

_UNTAGGED_POINTWISE = {
    *("elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu6", "softplus"),
    *("_prelu_kernel", "threshold", "silu", "gelu"),
}
# Besides the pointwise ops, these give the same values for any strides. A `view` becomes a reshape.
_ANY_STRIDES = {
    *("alias", "detach", "expand", "permute", "select", "slice", "squeeze", "t", "transpose"),
    *("unsqueeze", "unbind", "split", "split_with_sizes", "view", "_unsafe_view", "reshape"),
    *("sym_size", "sym_numel", "clone", "_to_copy", "convert_element_type", "cat", "stack"),
    *("flip", "rev", "index", "_unsafe_index", "index_select", "_unsafe_index_put"),
    *("slice_scatter", "select_scatter", "pixel_shuffle", "pixel_unshuffle"),
    *("sum", "mean", "var", "var_mean", "std", "amax", "amin", "argmax", "argmin", "max", "min"),
    *("glu", "linalg_vector_norm", "softmax", "_softmax", "log_softmax", "_log_softmax"),
    *(
        "mm",
        "bmm",
        "addmm",
        "linear",
        "matmul",
        "layer_norm",
        "native_layer_norm",
        "constant_pad_nd",
    ),
    *("convolution", "_convolution", "convolution_backward", "_assert_tensor_metadata"),
    *("glu_backward", "_softmax_backward_data", "_log_softmax_backward_data"),
}
_ANY_STRIDES_FAMILIES = (
    *("reflection_pad", "replication_pad"),
    *("max_pool", "avg_pool", "adaptive_avg_pool", "_adaptive_avg_pool"),
)


def edge(tensor: Tensor) -> Tensor:
    """The mark. Its node's fake value has the strides that the tensor must have."""
    return tensor


def is_pointwise(node: Any) -> bool:
    name = nodes.name(node)
    is_listed = name.removesuffix("_backward") in _UNTAGGED_POINTWISE
    return is_listed or (bool(name) and torch.Tag.pointwise in node.target.tags)


def writes(node: fx.Node) -> bool:
    return nodes.is_op(node) and node.target._schema.is_mutable  # type: ignore[union-attr]


def is_functional(graph: fx.Graph) -> bool:
    """Whether nothing is written in place but the graph's inputs, by a final copy."""
    return all(
        nodes.name(node) in ("copy_", "set_") and nodes.base(node.args[0]).op == "placeholder"
        for node in graph.nodes
        if writes(node)
    )


def is_ambiguous_resizing(node: fx.Node) -> bool:
    if nodes.name(node) == "interpolate":
        given = nodes.arguments(node)
        smaller = nodes.value(node if given["is_gradient"] else given["input"])
        return resizing.is_ambiguous(smaller.shape, given["factors"])
    if "upsample_" not in nodes.name(node) or "backward" in nodes.name(node):
        return False
    given = nodes.arguments(node)
    factors = given.get("scale_factors") or [v for key, v in given.items() if "scales" in key]
    return resizing.is_ambiguous(nodes.value(node.args[0]).shape, factors)


def takes_any_strides(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return takes_any_strides(node.args[0])  # type: ignore[arg-type]
    if not nodes.name(node) or writes(node) or nodes.depends_on_data(node):
        return False
    if nodes.is_ours(node):
        return not is_ambiguous_resizing(node)
    if node.target is torch.ops.aten.view.dtype:
        return False
    name = nodes.name(node)
    if "upsample_" in name:
        return not is_ambiguous_resizing(node)
    return is_pointwise(node) or name in _ANY_STRIDES or name.startswith(_ANY_STRIDES_FAMILIES)


def mark_edges(graph: fx.Graph) -> None:
    marked: dict[fx.Node, fx.Node] = {}

    def exact(node: fx.Node) -> fx.Node:
        if node not in marked:
            marked[node] = mark(node)
        return marked[node]

    def mark(node: fx.Node) -> fx.Node:
        if not takes_any_strides(node):  # its own inputs are marked, so it stays as it is
            return node
        build = nodes.Builder(node.next, node)
        if nodes.is_view(node):
            source = exact(node.args[0])  # type: ignore[arg-type]
            if source is node.args[0]:
                return node
            return build.add(node.target, (source, *node.args[1:]), node.kwargs, nodes.value(node))
        if not isinstance(nodes.value(node), Tensor):
            return node
        return build.add(edge, (node,), {}, nodes.value(node))

    for node in list(graph.nodes):
        if node.target is not operator.getitem and not takes_any_strides(node):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), exact)
    graph.eliminate_dead_code()
