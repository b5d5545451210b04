"""The addresses that stored pickles name, and the classes that only those need.

`ADDRESSES` is a promise: an entry may point somewhere new, but never goes away.
"""

import collections
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from dilconv import functional
from dilconv._convert import conversion, folded_weights
from dilconv._convert.fuse import Captured, fuse
from dilconv._ops.arguments import ArgumentError
from dilconv._ops.conv import activations
from dilconv._runtime.explain import Report, Row, explain
from dilconv._runtime.options import Options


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
    """`activation(conv(input) + side)`, where the fused layer `conv` names the activation."""

    conv: Any
    sum = "conv + side"

    def forward(self, input: Tensor, side: Any) -> Tensor:
        conv = self.conv
        input, padding = conv._padded(input, conv.weight)
        operands = conv.weight, conv.bias, conv.stride, padding, conv.dilation, conv.groups
        result = functional.conv_bias_activation(
            input, *operands, activation=None, conv_scale=conv.conv_scale
        )
        add = operator.iadd if self.sum == "conv += side" else operator.add
        total = side + result if self.sum == "side + conv" else add(result, side)
        return activations.apply(activations.parse(conv.activation), total, conv.negative_slope)


def keep_keys(*_: Any) -> None:
    """Takes the place of the hooks with which `state_dict` wrote folded weights."""


def drop_plain_keys(_: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A residual layer's weights were saved under a second pair of keys too."""
    for name in ("weight", "bias"):
        state.pop(f"{prefix}plain.{name}", None)


class FoldedKeys:
    """Pickles hold its two methods as hooks."""

    save, load = staticmethod(keep_keys), staticmethod(folded_weights.unfold)


class Tracer(fx.Tracer):
    """Torch unpickles a graph module by tracing its stored code with the tracer that it names."""

    proxy_buffer_attributes = True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _WritableProxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if type(a) is collections.OrderedDict:
            return self.create_node("call_function", type(a), (self.create_arg([*a.items()]),), {})
        return super().create_arg(a)


class _WritableProxy(fx.Proxy):
    """Torch's own takes `a += b` for `a = a + b`, and refuses `a[i] = b`."""


def _recorder(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: args[0].tracer.create_proxy("call_function", function, args, {})


for _name in (
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "imatmul",
    "iand",
    "ior",
    "ixor",
    "ilshift",
    "irshift",
    "setitem",
):
    setattr(_WritableProxy, f"__{_name}__", _recorder(getattr(operator, _name)))


def _fields(name: str, count: int) -> type:
    return collections.namedtuple(name, [f"field{i}" for i in range(count)])


def _named(*members: Any) -> dict[str, Any]:
    return {member.__name__: member for member in members}


ADDRESSES: dict[str, dict[str, Any]] = {
    "dilconv._arguments": _named(ArgumentError),
    "dilconv._convert": _named(conversion._blank_converted, conversion.convert, conversion.revert),
    "dilconv._explain": _named(Report, Row, explain),
    "dilconv._fuse": _named(PartlyFused, Shortcut, fuse),
    "dilconv._fuse_graph": _named(FusedResidual),
    "dilconv._options": _named(Options, _fields("State", 7)),
    "dilconv._tracing": _named(Tracer),
    "dilconv._rewrite": {},
    "dilconv._rewrite.fusion.keys": _named(FoldedKeys, _fields("Source", 3)),
    "dilconv._rewrite.fusion.layers": {
        "_add_placeholders": keep_keys,
        "_drop_placeholders": drop_plain_keys,
    },
    "dilconv._rewrite.fusion.shortcut": {"Shortcut": Captured},
}


def publish() -> None:
    """Makes each address importable."""
    for address, members in ADDRESSES.items():
        vars(sys.modules.setdefault(address, types.ModuleType(address))).update(members)
