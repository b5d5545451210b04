"""Splits a large reduction over channels-last data in two, so that Inductor reads memory in order.

Inductor loops over the kept axes outside the reduced ones. For a batch norm it would cross the
whole tensor once per vector of channels. Reducing short runs of cells first stays in cache.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from dilconv._passes import nodes
from dilconv._passes.nodes import aten

_LEAST_ELEMENTS = 1 << 16  # a smaller tensor stays in cache anyway
_RUNS = range(64, 11, -1)  # Inductor unrolls short reductions, and long ones leave the cache
_OPS = (aten.sum.dim_IntList, aten.mean.dim, aten.var_mean.correction)


def split_reductions(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _OPS and (plan := _plan(node)):
            _split(node, *plan)


def _plan(node: fx.Node) -> tuple[list[int], int, int] | None:
    """The reduced axes, the one to cut into runs, and their length."""
    given = nodes.arguments(node)
    input = nodes.value(given["self"])
    if not given["dim"] or given.get("dtype") or given.get("correction", 0) != 0:
        return None
    if not input.is_cpu or input.dtype not in (torch.float32, torch.float64):
        return None
    if nodes.depends_on_data(node) or nodes.example(input.numel()) < _LEAST_ELEMENTS:
        return None
    reduced = sorted(axis % input.dim() for axis in given["dim"])
    inner_first = [a for a in nodes.order(input)[::-1] if nodes.example(input.shape[a]) > 1]
    kept = [i for i, axis in enumerate(inner_first) if axis not in reduced]
    outer = [axis for axis in inner_first[kept[0] :] if axis in reduced] if kept else []
    if not outer or math.prod(nodes.example(input.shape[a]) for a in outer) <= _RUNS.start:
        return None
    size = nodes.static(input.shape[outer[0]])
    run = next((n for n in _RUNS if size and size % n == 0), -1)  # -1: the whole axis
    return (reduced, outer[0], run) if run > 0 or len(outer) > 1 else None


def _split(node: Any, reduced: list[int], axis: int, run: int) -> None:
    build, given = nodes.Builder(node), nodes.arguments(node)
    runs, shape = given["self"], build.sizes(given["self"])
    if run > 0:
        shape[axis : axis + 1] = shape[axis] // run, run
        runs, axis = build(aten.reshape.default, runs, shape), axis + 1

    def along_runs(op: Any, tensor: fx.Node) -> fx.Node:
        return build(op, tensor, [axis], run < 0)

    def across_runs(op: Any, tensor: fx.Node) -> fx.Node:
        return build(op, tensor, reduced, given["keepdim"])

    if node.target is not aten.var_mean.correction:
        _replace(node, across_runs(node.target, along_runs(node.target, runs)))
        return
    # Measured from a run's first value, a mean of squares loses little to cancellation.
    first = build(aten.slice.Tensor, runs, axis, 0, 1)
    offsets = build(aten.sub.Tensor, runs, first)
    offset = along_runs(aten.mean.dim, offsets)
    squares = along_runs(aten.mean.dim, build(aten.mul.Tensor, offsets, offsets))
    within = build(aten.sub.Tensor, squares, build(aten.mul.Tensor, offset, offset))
    means = build(aten.add.Tensor, offset, along_runs(aten.mean.dim, first))
    between = build(node.target, means, reduced, correction=0, keepdim=given["keepdim"])
    spread, mean = (build(operator.getitem, between, i) for i in range(2))
    variance = build(aten.add.Tensor, across_runs(aten.mean.dim, within), spread)
    for reader in list(node.users):
        _replace(reader, (variance, mean)[reader.args[1]])
    node.graph.erase_node(node)


def _replace(old: fx.Node, new: fx.Node) -> None:
    """Layouts are settled by now, so the result keeps its strides."""
    axes = nodes.order(nodes.value(old))
    if not nodes.value(new).permute(axes).is_contiguous():
        new = nodes.Builder(old).laid_out(new, axes)
    nodes.replace(old, new)
