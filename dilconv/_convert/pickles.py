"""The addresses that pickles name, and the classes that only those of release 0.1.0 need.

`ADDRESSES` is a promise: an entry may point somewhere new, but never goes away.
"""

import sys
import types
from typing import Any, NamedTuple

import torch
from torch import fx

from dilconv._compile.fuse import fuse
from dilconv._compile.fusion.layers import FusedResidual
from dilconv._compile.fusion.values import Tracer
from dilconv._convert import conversion
from dilconv._ops.arguments import ArgumentError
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
