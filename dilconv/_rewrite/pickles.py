"""The addresses that pickles name, and the classes that only those of release 0.1.0 need.

`ADDRESSES` is a promise: an entry may point somewhere new, but never goes away.
"""

import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from dilconv._ops.arguments import ArgumentError
from dilconv._ops.conv import activations
from dilconv._rewrite import conversion
from dilconv._rewrite.fuse import fuse
from dilconv._runtime.explain import Report, Row, explain
from dilconv._runtime.options import Options


class State(NamedTuple):
    """Part of a pickled `dilconv.options`."""

    algorithm: str | None
    winograd: bool
    vendor: bool
    autotune: bool | None
    isa: str
    variant: str | None
    dot_products: bool


class Shortcut:
    """Stands in for `module.forward`: runs `graph` on calls that give just the inputs `names`."""

    module: torch.nn.Module
    graph: fx.GraphModule
    names: list[str]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [*args, *(kwargs.get(name) for name in self.names[len(args) :])]
        if len(args) + len(kwargs) == len(self.names) and all(i is not None for i in inputs):
            return self.graph(*inputs)
        return type(self.module).forward(self.module, *args, **kwargs)


class PartlyFused(torch.nn.Module):
    """Runs `fused_model`, parts of which take shortcuts through `fused_graphs`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.fused_model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith(("_", "fused_")):
                raise
            return getattr(self.fused_model, name)


class FusedResidual(torch.nn.Module):
    """`activation(plain(input) + side)`, which `conv` does in one pass when the sum is plain."""

    conv: Any
    plain: Any

    def forward(self, input: Tensor, side: Any) -> Tensor:
        conv = self.conv
        if isinstance(side, Tensor) and self._fits(input, side):
            return conv(input, side)
        total = self.plain(input) + side
        return activations.FUNCTIONS[conv.activation](total, conv.negative_slope)

    def _fits(self, input: Tensor, side: Tensor) -> bool:
        weight = self.conv.weight
        rank = weight.dim() - 2
        # The tracer of torch.jit gives sizes as tensors, and would bake in the answer.
        if torch.jit.is_tracing():
            return False
        size = self.conv.descriptor.output_size(input.shape[-rank:], weight.shape[2:])
        device = input.device.type
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return (
            side.shape == (*input.shape[: -rank - 1], weight.shape[0], *size)
            and side.dtype == (torch.get_autocast_dtype(device) if autocast else input.dtype)
            and side.device == input.device
        )


class _InPlaceProxy(fx.Proxy):
    """Records `+=` as itself, where fx records `+`."""


def _recorder(function: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(_InPlaceProxy, f"__i{_name}__", _recorder(getattr(operator, f"i{_name}")))


class Tracer(fx.Tracer):
    """Torch loads a graph module by tracing its stored code with the tracer that it names."""

    proxy_buffer_attributes = True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _InPlaceProxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, dict) and type(a) is not dict:
            return self.create_node("call_function", type(a), (self.create_arg([*a.items()]),), {})
        return super().create_arg(a)


ADDRESSES: dict[str, list[Any]] = {
    "dilconv._arguments": [ArgumentError],
    "dilconv._convert": [conversion._blank_converted, conversion.convert, conversion.revert],
    "dilconv._explain": [Report, Row, explain],
    "dilconv._fuse": [PartlyFused, Shortcut, fuse],
    "dilconv._fuse_graph": [FusedResidual],
    "dilconv._options": [Options, State],
    "dilconv._tracing": [Tracer],
}


def publish() -> None:
    """Makes each address importable, and has new pickles use it too."""
    for address, members in ADDRESSES.items():
        module = sys.modules[address] = types.ModuleType(address)
        for member in members:
            setattr(module, member.__name__, member)
            member.__module__ = address
