"""Replaces, in Dynamo's graph, the calls that tracing would take apart into something slow."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from dilconv._compile.inductor import resampling
from dilconv._passes import nodes, resizing
from dilconv._runtime import private


def instance_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """ATen's merges batch and channels into one axis, which channels-last data cannot have."""
    return F.group_norm(input, input.shape[1], weight, bias, eps).contiguous()


FUNCTIONS = (instance_norm, resampling.interpolate)


def respell(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.target is F.interpolate or node.target is F.instance_norm:
            bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
            bound.apply_defaults()
            _respell(node, bound.arguments)
    module.recompile()


def _respell(node: fx.Node, given: dict[str, Any]) -> None:
    input = given["input"].meta.get("example_value")
    result: Any = node.meta.get("example_value")
    if (
        type(input) is not private.FakeTensor
        or not input.is_cpu
        or not nodes.static(input.shape[1])
    ):
        return
    if any(isinstance(size, int) and size == 0 for size in input.shape):
        return
    if node.target is F.instance_norm:
        if given["use_input_stats"] and given["running_mean"] is None:
            node.target, node.kwargs = instance_norm, {}
            node.args = tuple(given[key] for key in ("input", "weight", "bias", "eps"))
        return
    factors = nodes.per_axis(given["scale_factor"], input.dim() - 2)
    is_plain = given["mode"] != "area" and not (
        given["antialias"] or given["recompute_scale_factor"]
    )
    if (
        is_plain
        and all(isinstance(f, int | float) for f in factors)
        and resizing.is_ambiguous(input.shape, factors)
    ):
        node.target, node.kwargs = torch.ops.dilconv.interpolate_in_aten.default, {}
        node.args = (
            given["input"],
            None,
            [*map(float, factors)],
            given["mode"],
            given["align_corners"],
        )
        return
    with private.unset_fake_temporarily():
        found = resampling.tables(input, result, given)
    if found and not nodes.has_data_dependent_size(result):
        node.target, node.kwargs = resampling.interpolate, {}
        node.args = given["input"], found, nodes.order(result)
