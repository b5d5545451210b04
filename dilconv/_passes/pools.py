"""Turns ATen's pools and their gradients into our ops."""

import operator
import re
from typing import Any

import torch
from torch import fx

from dilconv._passes import nodes

_ours = torch.ops.dilconv
# A 1D pool reaches the graph as a 2D one.
NAME = re.compile(r"(max|avg|_adaptive_avg)_pool([23])d(?:_with_indices)?(_backward)?")


def adopt_pools(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        found = NAME.fullmatch(nodes.name(node))
        if not found or not nodes.suits_kernels(node):
            continue
        kind, rank, backward = found[1], int(found[2]), bool(found[3])
        given = nodes.arguments(node)
        window = _adaptive_window(node, given, rank) if "adaptive" in kind else _window(given, rank)
        if window is None:
            continue
        if kind == "max":
            (_max_backward if backward else _max)(node, given, window)
        else:
            _average(node, given, window, backward)


def _window(given: dict[str, Any], rank: int) -> tuple | None:
    """Kernel size, stride, padding, dilation and ceil mode."""
    stride = given["stride"] or given["kernel_size"]
    lists = given["kernel_size"], stride, given["padding"], given.get("dilation", 1)
    window = [[nodes.static(n) for n in nodes.per_axis(entries, rank)] for entries in lists]
    return None if any(None in entries for entries in window) else (*window, given["ceil_mode"])


def _adaptive_window(node: fx.Node, given: dict[str, Any], rank: int) -> tuple | None:
    """An adaptive pool is an ordinary one where its outputs divide its inputs evenly."""
    sizes: Any = [
        [nodes.static(size) for size in nodes.value(each).shape[-rank:]]
        for each in (given["self"], given.get("grad_output", node))
    ]
    if not all(sizes[0] + sizes[1]) or any(map(operator.mod, *sizes)):
        return None
    kernel = list(map(operator.floordiv, *sizes))
    return kernel, kernel, [0] * rank, [1] * rank, False


def _max(node: fx.Node, given: dict[str, Any], window: tuple) -> None:
    build = nodes.Builder(node)
    if not isinstance(nodes.value(node), tuple | list):
        nodes.replace(node, build(_ours.max_pool.default, given["self"], *window))
    elif any(reader.args[1] == 1 for reader in node.users):
        nodes.replace(node, build(_ours.max_pool_with_indices.default, given["self"], *window))
    else:
        pooled = build(_ours.max_pool.default, given["self"], *window)
        for reader in list(node.users):
            nodes.replace(reader, pooled)
        node.graph.erase_node(node)


def _max_backward(node: fx.Node, given: dict[str, Any], window: tuple) -> None:
    kernel, stride, padding, dilation, ceil_mode = window
    pairs = []
    for taps, step, pad, gap in zip(kernel, stride, padding, dilation, strict=True):
        # With ceil_mode a last, partial window counts if it starts before the input's end.
        partial = min(pad + step - 1, (taps - 1) * gap) if ceil_mode else 0
        pairs += [pad, max(pad, partial)]
    build = nodes.Builder(node)
    size = build.sizes(given["self"])[-len(kernel) :]
    args = given["grad_output"], given["indices"], size, kernel, stride, [1] * len(kernel)
    nodes.replace(node, build(_ours.window_scatter.default, *args, dilation, pairs))


def _average(node: fx.Node, given: dict[str, Any], window: tuple, backward: bool) -> None:
    build = nodes.Builder(node)
    args = *window, given.get("count_include_pad", True), given.get("divisor_override")
    if backward:
        size = build.sizes(given["self"])[-len(window[0]) :]
        pooled = build(_ours.avg_pool_backward.default, given["grad_output"], size, False, *args)
    else:
        pooled = build(_ours.avg_pool.default, given["self"], *args)
    nodes.replace(node, pooled)
