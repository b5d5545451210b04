"""Builds an inference model in which each convolution also does the work that follows it.

A model whose `forward` is a function of its tensors alone becomes a graph module of folded
weights. Any other keeps its classes, layers and code, and its inner modules get shortcuts.
"""

import inspect
from typing import Any

import torch
from torch import fx, nn

from dilconv._compile.fusion import tracing
from dilconv._compile.fusion.chains import folded_module, merge_chains
from dilconv._compile.fusion.copying import independent_copy
from dilconv._compile.fusion.guards import Guards
from dilconv._compile.fusion.keys import FoldedKeys
from dilconv._compile.fusion.shortcut import Shortcut, add_shortcuts
from dilconv._convert import conversion


def _whole_trace(model: nn.Module) -> tracing.Trace | None:
    """A trace that stands for every way of calling the model."""
    trace = tracing.trace(model) if tracing.runs_only_forward(model, Guards()) else None
    if trace is None:
        return None
    parameters = inspect.signature(type(model).forward).parameters
    return trace if len(parameters) == 1 + len(tracing.required_inputs(model)) else None


def _has_shortcuts(model: nn.Module) -> bool:
    return any(isinstance(vars(module).get("forward"), Shortcut) for module in model.modules())


def _fuse_module(original: nn.Module) -> nn.Module:
    for name, parameter in original.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name!r} is uninitialised: run the model once before fuse")
    model = conversion.convert(independent_copy(original))
    model.eval()  # an override of train need not return the model
    for parameter in model.parameters():
        parameter.requires_grad_(False)
    if not any(isinstance(m, nn.modules.conv._ConvNd) for m in [*model.modules()][1:]):
        return model

    trace = _whole_trace(model)
    chains = merge_chains(model, trace.graph) if trace else {}
    folded = folded_module(model, trace.graph, chains) if trace and chains else None
    keys = FoldedKeys.of(model, chains, list(folded.state_dict()) if folded else [])
    # Folding a convolution once for each of its uses would hold its weight several times.
    repeats = len({id(chain.conv) for chain in chains.values()}) < len(chains)
    if trace and folded and trace.is_always_right and not (repeats and keys.saved):
        return folded.eval()

    add_shortcuts(model, {})
    if folded and _has_shortcuts(folded):  # code that is called whole has chains of its own
        keys.saved = []
    if not isinstance(model, fx.GraphModule):
        keys.attach(model)
    return model


def fuse(model: Any) -> Any:
    """A converted, eval-mode copy of the model, for inference, with its layers merged.

    Batch norm, a residual add and an activation run in the pass of the convolution before them.
    A value that something else reads, a hook included, is kept. The model's own `forward` goes on
    running wherever a graph cannot be shown to do the same.

    Given a `torch.export.ExportedProgram`, it returns one, with the weights as constants.
    """
    if isinstance(model, torch.export.ExportedProgram):
        from dilconv._compile.program import fuse_program  # which imports torch's tracers

        return fuse_program(model)
    conversion.check_model(model)
    return _fuse_module(model)
