"""Replaces, in Dynamo's graph, the calls that tracing would take apart into something slow."""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily

from dilconv._compile.inductor import resampling
from dilconv._passes import nodes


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
    if type(input) is not FakeTensor or not input.is_cpu or not nodes.static(input.shape[1]):
        return
    if any(isinstance(size, int) and size == 0 for size in input.shape):
        return
    if node.target is F.instance_norm:
        if given["use_input_stats"] and given["running_mean"] is None:
            node.target, node.kwargs = instance_norm, {}
            node.args = tuple(given[key] for key in ("input", "weight", "bias", "eps"))
        return
    with unset_fake_temporarily():
        found = resampling.tables(input, result, given)
    if found and not nodes.has_data_dependent_size(result):
        node.target, node.kwargs = resampling.interpolate, {}
        node.args = given["input"], found, nodes.order(result)
