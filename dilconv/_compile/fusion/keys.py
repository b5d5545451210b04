"""Saves and loads folded weights for a fused model that keeps its own layers.

Release 0.1.0 made a graph module of every model that it could trace whole, and saved each chain's
folded weights as `<node>_fused.weight` and `.bias`. Such a model saves the same keys today. Any
fused model loads them, by taking the folded weight and setting its norm to add just the bias.
"""

import dataclasses
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from dilconv._compile.fusion.chains import has_fixed_statistics, is_plain_convolution
from dilconv._compile.fusion.layers import Chain, fold, placeholder_keys

State = dict[str, Any]


class Source(NamedTuple):
    """The paths of the layers that one chain's keys stand for."""

    conv: str
    norm: str | None
    is_residual: bool

    def layers(self, model: nn.Module) -> tuple[Any, Any]:
        return model.get_submodule(self.conv), self.norm and model.get_submodule(self.norm)


def _is_under(key: str, paths: Any) -> bool:
    return key.startswith(tuple(f"{path}." for path in paths if path))


def _take(state: State, prefix: str) -> State:
    return {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}


def _only_adding(norm: Any, path: str, shift: Tensor) -> State:
    """The state in which the norm adds `shift` and does no more."""
    ones = torch.ones_like(shift, dtype=norm.running_var.dtype)
    values = {"running_mean": -shift * ones, "running_var": ones - norm.eps}
    values |= {"weight": ones, "bias": ones * 0} if norm.affine else {}
    return {f"{path}.{name}": value for name, value in values.items()}


def _are_equal(first: Any, second: Any) -> bool:
    return all(
        a is b or (a is not None and b is not None and not b.is_meta and a.to(b).equal(b))
        for a, b in zip(first, second, strict=True)
    )


@dataclasses.dataclass
class FoldedKeys:
    """A model's two `state_dict` hooks."""

    sources: dict[str, Source]  # by the chain's name; empty if the model has no graph
    saved: list[str] = dataclasses.field(default_factory=list)  # empty to save the model's own keys
    untouched: list[str] = dataclasses.field(default_factory=list)  # its own keys outside chains

    @classmethod
    def of(cls, model: nn.Module, chains: dict[str, Chain], saved: list[str]) -> "FoldedKeys":
        """`saved` is kept only if a model can be rebuilt from those keys."""
        paths: dict[int, Any] = {id(layer): path for path, layer in model.named_modules()}
        sources = {
            name: Source(paths[id(chain.conv)], paths.get(id(chain.norm)), chain.sum is not None)
            for name, chain in chains.items()
        }
        keys = cls(sources)
        pairs = {source[:2] for source in sources.values()}
        members = [path for pair in pairs for path in pair if path]
        rescaled = [path for pair in pairs if pair[1] for path in pair]
        is_shared = len(set(members)) < len(members) or any(_is_under(k, rescaled) for k in saved)
        if not is_shared and set(keys._outside_chains(dict(model.named_parameters()))) <= {*saved}:
            keys.saved, keys.untouched = saved, keys._outside_chains(model.state_dict())
        return keys

    def attach(self, model: nn.Module) -> None:
        model._register_state_dict_hook(self.save)  # the public form cannot take a method
        model.register_load_state_dict_pre_hook(self.load)

    def _outside_chains(self, state: State) -> list[str]:
        paths = [path for source in self.sources.values() for path in source[:2]]
        return [key for key in state if not _is_under(key, paths)]

    def _still_fits(self, model: nn.Module, own: State) -> bool:
        """False once someone has changed which layers the model has."""
        layers = dict(model.named_modules())
        return self._outside_chains(own) == self.untouched and all(
            is_plain_convolution(layers.get(conv)) and (not norm or f"{norm}.running_var" in own)
            for conv, norm, _ in self.sources.values()
        )

    @torch.no_grad()
    def save(self, model: nn.Module, state: State, prefix: str, _: Any) -> None:
        own = _take(state, prefix)
        # Tracers ask for the parameters themselves, and need the real ones.
        is_live = any(isinstance(value, nn.Parameter) for value in own.values())
        if self.saved and not is_live and self._still_fits(model, own):
            for name, source in self.sources.items():
                weight, bias = fold(*source.layers(model))
                inner = f"{name}.conv" if source.is_residual else name
                own |= {f"{inner}.weight": weight, f"{inner}.bias": bias}
                own |= placeholder_keys(weight, bias, f"{name}.")
            # The graph module also saved each tensor attribute that it read.
            own = {k: own[k] if k in own else operator.attrgetter(k)(model) for k in self.saved}
        state.update((prefix + key, value) for key, value in own.items())

    @torch.no_grad()
    def load(self, model: nn.Module, state: State, prefix: str, *rest: Any) -> None:
        given = _take(state, prefix)
        # Release 0.1.0 saved a partly fused model's own weights, and then folded copies.
        if not hasattr(model, "fused_model") and any(_is_under(k, ["fused_model"]) for k in given):
            _take(given, "fused_graphs.")
            given |= _take(given, "fused_model.")
        if any("_fused" in key.partition(".")[0] for key in given):
            self._unfold(model, given, missing=rest[2], errors=rest[4], prefix=prefix)
        state.update((prefix + key, value) for key, value in given.items())

    def _guessed_sources(self, model: nn.Module) -> dict[str, Source]:
        """For code that was traced once and is not now. Which norm followed is then unknown."""
        return {
            f"{fx.Graph().call_module(path).name}_fused": Source(path, None, False)
            for path, layer in model.named_modules()
            if path and is_plain_convolution(layer)
        }

    def _unfold(
        self, model: nn.Module, given: State, missing: list[str], errors: list[str], prefix: str
    ) -> None:
        """Rewrites `given` in the model's own keys."""
        optional = (".plain.weight", ".plain.bias", ".num_batches_tracked")
        absent = [key for key in self.saved if key not in given and not key.endswith(optional)]
        sources = self._guessed_sources(model) | self.sources
        found: dict[str, tuple[Any, Any]] = {}
        for name in [n for n in sources if given.keys() & {f"{n}.weight", f"{n}.conv.weight"}]:
            _take(given, f"{name}.plain.")
            inner = f"{name}.conv" if f"{name}.conv.weight" in given else name
            found[name] = given.pop(f"{inner}.weight"), given.pop(f"{inner}.bias", None)
        if not found:
            return
        missing += [prefix + key for key in absent]
        if found.keys() - self.sources.keys():
            paired = {source.norm for source in self.sources.values()}
            for path, norm in model.named_modules():
                was_folded = path not in paired and f"{path}.running_var" not in given
                if has_fixed_statistics(norm) and was_folded:
                    given |= _only_adding(norm, path, torch.zeros_like(norm.running_mean))  # type: ignore[arg-type]
        if all(_are_equal(found[n], fold(*sources[n].layers(model))) for n in found):
            found.clear()  # the layers hold these weights already, and unfolded
        for name, operands in found.items():
            for key, value in _unfolded(model, sources[name], *operands).items():
                if not _are_equal([given.setdefault(key, value)], [value]):
                    errors.append(
                        f"{prefix}{key} was folded in more than one way: "
                        "load the weights into the stock model, and then fuse it"
                    )
        own = nn.Module.state_dict(model, keep_vars=True)
        attributes = {*self.saved, *dict(model.named_buffers())} - own.keys()
        for key in attributes & given.keys():
            operator.attrgetter(key)(model).copy_(given.pop(key))
        for key, value in own.items():  # a graph module saved only what it used
            given.setdefault(key, value)


def _unfolded(model: nn.Module, source: Source, weight: Tensor, bias: Tensor | None) -> State:
    conv, norm = source.layers(model)
    if parametrize.is_parametrized(conv):
        for name in list(conv.parametrizations):
            parametrize.remove_parametrizations(conv, name)
    state = {f"{source.conv}.weight": weight}
    if bias is None:
        return state
    if norm is not None:
        state |= _only_adding(norm, str(source.norm), bias)
        bias = torch.zeros_like(bias)
    elif conv.bias is None:
        conv.bias = nn.Parameter(conv.weight.new_zeros(bias.shape), requires_grad=False)
    return state if conv.bias is None else state | {f"{source.conv}.bias": bias}
