"""Enters our layers in the tables by which FLOP counters and attribution tools match exact types.

Such a tool skips a subclass without a word, or refuses it. None of them is ever imported here.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch

_TABLES = (
    ("thop.profile", "register_hooks"),
    ("ptflops.pytorch_ops", "MODULES_MAPPING"),
    ("captum.attr._core.deep_lift", "SUPPORTED_NON_LINEAR"),
    ("captum.attr._core.lrp", "SUPPORTED_LAYERS_WITH_RULES"),
)


def _enter_ops_in_ptflops() -> None:
    """Its second backend counts by op."""
    table = getattr(sys.modules.get("ptflops.aten_ops"), "ATEN_OPS_MAPPING", None)
    if table is None:
        return
    count = table[torch.ops.aten.convolution]

    def counter(transposed: bool) -> Any:
        return lambda args, outputs: count((*args[:3], 1, 0, 1, transposed, 0, 1), outputs)

    for name in ("conv", "conv_bias_activation", "conv_transpose"):
        table.setdefault(getattr(torch.ops.dilconv, name), counter(name == "conv_transpose"))


class KnownToTools:
    """A mixin for layers.

    Each tool walks `children` before it looks a layer up. By then it is loaded, whether it was
    imported before dilconv or after.
    """

    def children(self: Any) -> Iterator[torch.nn.Module]:
        cls = type(self)
        # A converted subclass stands for that subclass, which the user may have entered.
        stock = vars(cls).get("_stock_class")
        if cls.__module__ == "dilconv.nn":
            stock = getattr(torch.nn, cls.__name__, None)
        for module, name in _TABLES:
            table = getattr(sys.modules.get(module), name, None)
            if isinstance(table, dict) and stock in table:
                table.setdefault(cls, table[stock])
        _enter_ops_in_ptflops()
        return super().children()  # type: ignore[misc]
