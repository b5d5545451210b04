"""Turns ATen's convolutions and their gradients, and those of a converted model, into our ops.

A forward or transposed pass becomes a chain, and so does an input gradient, which is one of those.
"""

import operator
from typing import Any

import torch
from torch import fx

from dilconv._passes import nodes
from dilconv._passes.chain import Chain

_ours = torch.ops.dilconv
_GEOMETRY = ("stride", "padding", "dilation", "groups", "padding_rule")


def adopt_convolutions(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        adopt = _ADOPTERS.get(nodes.name(node))
        if adopt and nodes.suits_kernels(node):
            adopt(node, nodes.arguments(node))
    for node in graph.find_nodes(op="call_function", target=_ours.conv_input_grad.default):
        if nodes.suits_kernels(node):
            _input_gradient(node, nodes.arguments(node))


def _aten_geometry(given: dict[str, Any]) -> dict[str, Any] | None:
    """As our ops take it, with the output padding. None if it is not the same on every call."""
    rank = nodes.value(given["weight"]).dim() - 2
    lists: dict[str, Any] = {
        key: [nodes.static(entry) for entry in nodes.per_axis(given[key], rank)]
        for key in ("stride", "padding", "dilation", "output_padding")
    }
    groups = nodes.static(given["groups"])
    if not 1 <= rank <= 3 or groups is None or any(None in entries for entries in lists.values()):
        return None
    lists["padding"] = [cells for cells in lists["padding"] for _ in ("lo", "hi")]
    if not given["transposed"]:
        lists["output_padding"] = [0] * rank
    return {**lists, "groups": groups, "padding_rule": "explicit"}


def _convolution(node: fx.Node, given: dict[str, Any]) -> None:
    if geometry := _aten_geometry(given):
        operands = {key: given[key] for key in ("input", "weight", "bias", "transposed")}
        Chain(**operands, **geometry).replace(node)


def _convolution_backward(node: fx.Node, given: dict[str, Any]) -> None:
    found = _aten_geometry(given)
    # Output padding of a whole stride makes room for cells that the input never had.
    if not found or any(map(operator.ge, found["output_padding"], found["stride"])):
        return
    geometry = {key: found[key] for key in _GEOMETRY}
    grad, input, weight = given["grad_output"], given["input"], given["weight"]
    for result in list(node.users):
        build, wanted = nodes.Builder(result, node), nodes.value(result)
        if wanted is None:
            continue
        if result.args[1] == 2:
            build = nodes.Builder(node)  # first, while the gradient is being written
            pair = build(_ours.epilogue_grad.default, grad, None, "none", 0.0, True)
            nodes.replace(result, build.cast(build(operator.getitem, pair, 1), wanted.dtype))
        elif result.args[1] == 1:
            operands = (grad, input) if given["transposed"] else (input, grad)
            args = *operands, *geometry.values(), build.sizes(weight), nodes.order(wanted)
            nodes.replace(result, build(_ours.conv_weight_grad.default, *args))
        elif given["transposed"]:
            Chain(input=grad, weight=weight, **geometry).replace(result, node)
        else:
            args = grad, weight, *geometry.values(), build.sizes(input), nodes.order(wanted)
            nodes.replace(result, build(_ours.conv_input_grad.default, *args))
    for result in list(node.users):
        if nodes.value(result) is None:
            result.replace_all_uses_with(None)  # type: ignore[arg-type]
            node.graph.erase_node(result)
    node.graph.erase_node(node)


def _input_gradient(node: fx.Node, given: dict[str, Any]) -> None:
    """As a transposed chain, it can add another branch's gradient and crop as it writes."""
    geometry = {key: given[key] for key in _GEOMETRY}
    grad, weight = given["grad_output"], given["weight"]
    sizes = (nodes.value(each).shape[2:] for each in (node, grad, weight))
    unread: list[Any] = []
    for axis, (size, outputs, taps) in enumerate(zip(*sizes, strict=True)):
        reach = (outputs - 1) * given["stride"][axis] + (taps - 1) * given["dilation"][axis] + 1
        unread.append(nodes.static(size + sum(given["padding"][2 * axis : 2 * axis + 2]) - reach))
    if given["padding_rule"] == "explicit" and None not in unread:
        chain = Chain(input=grad, weight=weight, transposed=True, output_padding=unread, **geometry)
        chain.replace(node)


def _converted(node: fx.Node, given: dict[str, Any]) -> None:
    if nodes.is_ours(node):
        Chain(**given, transposed=nodes.name(node) == "conv_transpose").replace(node)


def _converted_fused(node: fx.Node, given: dict[str, Any]) -> None:
    unused_side = given["side_input"] is None or given["side_scale"] == 0
    readers = list(node.users)
    if (
        [reader.args[1] for reader in readers] != [0]
        or given["side_scale_tensor"] is not None
        or not (unused_side or given["side_scale"] == 1)
        or (given["conv_scale_tensor"] is None and given["conv_scale"] != 1)
    ):
        return
    Chain(
        **{key: given[key] for key in ("input", "weight", "bias", "activation", "negative_slope")},
        **{key: given[key] for key in _GEOMETRY},
        side_input=None if unused_side else given["side_input"],
        conv_scale=given["conv_scale_tensor"],
    ).replace(readers[0], node)
    node.graph.erase_node(node)


_ADOPTERS = {
    "convolution": _convolution,
    "_convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "conv": _converted,
    "conv_transpose": _converted,
    "conv_bias_activation": _converted_fused,
}
