"""Loads the state dicts of fused models of formats 1 and 2, whose batch norms were folded away.

Those hold each convolution's folded weight and bias under the name of its node in a graph, as
`<node>_fused.weight` or `<node>_fused.conv.weight`. The convolution takes the weight, and its
norm is set to add just the bias.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from dilconv._convert.copying import independent_copy

State = dict[str, Any]


class _LayerTracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, _ConvNd) or super().is_leaf_module(module, name)


def _layer_calls(model: nn.Module) -> list[fx.Node]:
    """Empty if it does not trace. A model may raise anything when it is given proxies."""
    with contextlib.suppress(Exception):
        nodes = _LayerTracer().trace(independent_copy(model)).nodes
        return [node for node in nodes if node.op in ("call_module", "get_attr")]
    return []


def _chains(model: nn.Module, calls: list[Any]) -> dict[str, tuple[str, str | None]]:
    """By node, the paths of a convolution and, where a trace shows one, of the norm after it."""
    layers = dict(model.named_modules(remove_duplicate=False))
    convs = [path for path, layer in layers.items() if path and isinstance(layer, _ConvNd)]
    found: dict[str, Any] = {fx.Graph().call_module(path).name: (path, None) for path in convs}
    for node in calls:
        if node.target in convs:
            reader = _next_layer(node, layers)
            found[node.name] = (
                node.target,
                reader if isinstance(layers.get(reader), _BatchNorm) else None,
            )
    return found


def _next_layer(node: Any, layers: dict[str, nn.Module]) -> Any:
    while len(node.users) == 1 and (node := next(iter(node.users))).op == "call_module":
        if not isinstance(layers[node.target], nn.Identity | nn.modules.dropout._DropoutNd):
            return node.target
    return None


def _take(state: State, prefix: str) -> State:
    return {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}


def _only_adding(norm: Any, path: str, shift: Tensor) -> State:
    """The state in which the norm adds `shift` and does no more."""
    ones = torch.ones_like(shift, dtype=norm.running_var.dtype)
    values = {"running_mean": -shift * ones, "running_var": ones - norm.eps}
    values |= {"weight": ones, "bias": ones * 0} if norm.affine else {}
    return {f"{path}.{name}": value for name, value in values.items()}


def _unfolded(model: Any, path: str, norm: str | None, weight: Tensor, bias: Any) -> State:
    conv = model.get_submodule(path)
    for name in list(conv.parametrizations) if parametrize.is_parametrized(conv) else ():
        parametrize.remove_parametrizations(conv, name)
    state = {f"{path}.weight": weight}
    if bias is None:
        return state
    if norm:
        state |= _only_adding(model.get_submodule(norm), norm, bias)
        bias = torch.zeros_like(bias)
    elif conv.bias is None:
        conv.bias = nn.Parameter(conv.weight.new_zeros(bias.shape), requires_grad=False)
    return state if conv.bias is None else state | {f"{path}.bias": bias}


def _unfold(model: nn.Module, given: State, errors: list[str]) -> None:
    unfolded: State = {}
    calls = _layer_calls(model)
    for node, (path, norm) in _chains(model, calls).items():
        folded = _take(given, f"{node}_fused.")
        inner = "conv." if "conv.weight" in folded else ""
        if f"{inner}weight" not in folded:
            continue
        norm = None if f"{norm}.running_var" in given else norm
        operands = folded[f"{inner}weight"], folded.get(f"{inner}bias")
        for key, value in _unfolded(model, path, norm, *operands).items():
            unfolded.setdefault(key, value)
            if not torch.equal(value, (unfolded | given)[key]):
                errors.append(
                    f"{key} was folded in more than one way: "
                    "load the weights into the stock model, and then fuse it"
                )
    given |= unfolded
    for path, norm in model.named_modules():
        if isinstance(norm, _BatchNorm) and norm.running_mean is not None:
            if f"{path}.running_var" not in given:
                given |= _only_adding(norm, path, torch.zeros_like(norm.running_mean))
            given.setdefault(f"{path}.num_batches_tracked", norm.num_batches_tracked)
    # A graph module saved every tensor attribute that it read, and no layer that it did not call.
    own = model.state_dict()
    for key in [key for key in given if key not in own]:
        owner, _, name = key.rpartition(".")
        with contextlib.suppress(AttributeError):
            getattr(model.get_submodule(owner), name).copy_(given[key])
            del given[key]
    used = tuple(f"{node.target}." for node in calls)
    for key, value in own.items() if calls else ():
        if not f"{key}.".startswith(used):
            given.setdefault(key, value)


@torch.no_grad()
def unfold(model: nn.Module, state: State, prefix: str, *rest: Any) -> None:
    """A hook of `load_state_dict`, which pickles name. It leaves a stock state dict as it is."""
    given = _take(state, prefix)
    # Format 1 saved a partly fused model's own weights, and then folded copies.
    if not hasattr(model, "fused_model") and any(key.startswith("fused_model.") for key in given):
        _take(given, "fused_graphs.")
        given |= _take(given, "fused_model.")
    tops = {key.partition(".")[0] for key in given}
    if any(top.endswith("_fused") and not hasattr(model, top) for top in tops):
        _unfold(model, given, errors=rest[4])
    state.update((prefix + key, value) for key, value in given.items())
