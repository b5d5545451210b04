"""Finds the norms that a model writes out by hand, and takes their statistics from `moments`."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from dilconv._passes import nodes
from dilconv._passes.nodes import aten

_SPREADS = (aten.var.correction, aten.std.correction, aten.var_mean.correction)
Axes = frozenset[int]


def adopt_statistics(graph: fx.Graph) -> None:
    """A mean alone stays as it is, since a plain sum is cheaper."""
    means: dict[tuple[fx.Node, Axes], list[fx.Node]] = {}
    variances: dict[tuple[fx.Node, Axes], list[fx.Node]] = {}
    for node in graph.nodes:
        if node.target in _SPREADS:
            variances.setdefault((node.args[0], _axes(node)), []).append(node)
        elif node.target is aten.mean.dim:
            source, axes = _averaged(node)
            centred = _deviation(source, axes)
            (variances if centred else means).setdefault((centred or source, axes), []).append(node)
    for (source, axes), found in variances.items():
        if _has_moments(source, axes):
            _adopt(source, axes, means.get((source, axes), []), found)
    graph.eliminate_dead_code()


def _axes(node: fx.Node) -> Axes:
    ndim = max(nodes.value(node.args[0]).dim(), 1)
    return frozenset(axis % ndim for axis in nodes.arguments(node)["dim"] or range(ndim))


def _keeps_axes(node: Any) -> bool:
    return getattr(node, "target", None) is aten.mean.dim and nodes.arguments(node)["keepdim"]


def _averaged(node: Any) -> tuple[Any, Axes]:
    """What a mean, or a mean of means, is taken of."""
    source, axes = node.args[0], _axes(node)
    while _keeps_axes(source):
        source, axes = source.args[0], axes | _axes(source)
    return source, axes


def _deviation(squares: Any, axes: Axes) -> fx.Node | None:
    """The `x` of `(x - mean(x)) ** 2`."""
    difference = nodes.squared(squares)
    if nodes.name(difference) != "sub" or difference.kwargs or len(difference.args) != 2:
        return None
    source, mean = difference.args
    return source if _keeps_axes(mean) and _averaged(mean) == (source, axes) else None


def _has_moments(source: fx.Node, axes: Axes) -> bool:
    tensor = nodes.value(source)
    if not nodes.is_native(tensor) or not 3 <= tensor.dim() <= 5 or nodes.depends_on_data(source):
        return False
    has_sizes = nodes.static(tensor.numel()) != 0 and nodes.static(tensor.shape[1]) is not None
    return has_sizes and axes >= {*range(2, tensor.dim())}


def _adopt(source: fx.Node, axes: Axes, means: list[Any], variances: list[Any]) -> None:
    if not all(
        node.target is aten.var_mean.correction or nodes.is_native(nodes.value(node))
        for node in (*means, *variances)
    ):
        return
    groups = 1 if 1 in axes else nodes.static(nodes.value(source).shape[1])
    build = nodes.Builder(min(*means, *variances, variances[0]))
    moments = build(torch.ops.dilconv.moments.default, source, groups, 0 not in axes)

    def statistic(which: int, like: fx.Node) -> fx.Node:
        shape = [-1 if (n := nodes.static(size)) is None else n for size in nodes.value(like).shape]
        return build(aten.reshape.default, build(aten.select.int, moments, 0, which), shape)

    replaced = {node: statistic(0, node) for node in means}
    for node in variances:
        results = (
            {r.args[1]: r for r in node.users} if "var_mean" in nodes.name(node) else {0: node}
        )
        if 1 in results:
            replaced[results[1]] = statistic(0, results[1])
        if 0 not in results:
            continue
        spread, correction = statistic(1, results[0]), nodes.arguments(node).get("correction", 0)
        if correction != 0:
            sizes = [size for axis, size in enumerate(build.sizes(source)) if axis in axes]
            count = functools.reduce(functools.partial(build.arithmetic, operator.mul), sizes)
            free = build.arithmetic(operator.sub, count, 1 if correction is None else correction)
            spread = build(aten.div.Tensor, build(aten.mul.Tensor, spread, count), free)
        replaced[results[0]] = (
            build(aten.sqrt.default, spread) if nodes.name(node) == "std" else spread
        )
    for old, new in replaced.items():
        for reader in old.replace_all_uses_with(new):
            reader.meta[nodes.MOVED] = True
