"""Builds an inference model out of fused graphs, for as much of a model as traces."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from dilconv._rewrite import conversion, tracing
from dilconv._rewrite.fuse_graph import fuse_graph


class Shortcut:
    """Stands in for a module's forward: its fused graph, for calls like the one that was traced.

    The module keeps its class and layers, since code that did not trace may reach inside it.
    """

    def __init__(self, module: nn.Module, graph: fx.GraphModule) -> None:
        self.module = module
        self.graph = graph
        self.names = tracing.required_inputs(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [*args, *(kwargs.get(name) for name in self.names[len(args) :])]
        if len(args) + len(kwargs) == len(self.names) and all(i is not None for i in inputs):
            return self.graph(*inputs)
        return type(self.module).forward(self.module, *args, **kwargs)


class PartlyFused(nn.Module):
    """Runs `model`, parts of which take shortcuts, and owns their graphs for `.to` to find."""

    def __init__(self, model: nn.Module, graphs: list[fx.GraphModule]) -> None:
        super().__init__()
        self.fused_model = model
        self.fused_graphs = nn.ModuleList(graphs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.fused_model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith(("_", "fused_")):
                raise
            return getattr(self.fused_model, name)


def _copy(model: nn.Module) -> nn.Module:
    # Pruning and the old weight norm leave computed tensors on a layer, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)


def _fused_parts(
    module: nn.Module, seen: set[nn.Module]
) -> Iterator[tuple[nn.Module, fx.GraphModule]]:
    """The outermost modules that trace and gain by it, each with its fused graph."""
    if module in seen or isinstance(module, torch.jit.ScriptModule):
        return
    seen.add(module)
    if not any(isinstance(m, nn.modules.conv._ConvNd) for m in [*module.modules()][1:]):
        return
    graph = tracing.trace(module)
    inner = list(module.children())
    if graph is not None:
        calls = [node.target for node in graph.graph.nodes if node.op == "call_module"]
        inner = [graph.get_submodule(target) for target in calls]
        if (fused := fuse_graph(graph)) is not None:
            yield module, fused
    for child in inner:
        yield from _fused_parts(child, seen)


def _takes_only_inputs(module: nn.Module) -> bool:
    forward = inspect.signature(type(module).forward)
    return len(forward.parameters) == 1 + len(tracing.required_inputs(module))


def fuse(model: Any) -> Any:
    """A converted, eval-mode copy of the model, for inference, with its layers merged.

    Batch norm is folded into the convolution before it, and a residual add and an activation run
    in that convolution's one pass. A value that something else reads, a hook included, is kept.
    Where a forward does not trace, the modules inside it are fused one by one.

    Given a `torch.export.ExportedProgram`, it returns one, with the weights as constants.
    """
    if isinstance(model, torch.export.ExportedProgram):
        from dilconv._rewrite.program import fuse_program  # which imports torch's tracers

        return fuse_program(model)
    conversion.check_model(model)
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name!r} is uninitialised: run the model once before fuse")
    model = conversion.convert(_copy(model)).eval().requires_grad_(False)
    parts = dict(_fused_parts(model, set()))
    if not parts:
        return model
    if list(parts) == [model] and _takes_only_inputs(model) and not tracing.has_hooks(model):
        return parts[model]
    for module, graph in parts.items():
        module.forward = Shortcut(module, graph)
    return PartlyFused(model, list(parts.values())).eval()
