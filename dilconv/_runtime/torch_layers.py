"""Facts about torch's convolution and pool layers that both `convert` and `explain` need."""

import dis
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from dilconv._runtime import private

_KINDS = ("Conv", "ConvTranspose", "MaxPool", "AvgPool")
STOCK_CLASSES = tuple(getattr(torch.nn, f"{kind}{rank}d") for kind in _KINDS for rank in (1, 2, 3))
AVERAGE_POOLS = (torch.nn.AvgPool1d, torch.nn.AvgPool2d, torch.nn.AvgPool3d)
# What a dilconv layer adds to torch's, and would hide or be hidden by.
_ADDED_NAMES = ("dilations", "descriptor", "_ndims", "_function", "_padded")


class Obstacle(NamedTuple):
    reason: str
    remedy: str


def is_converted(layer: torch.nn.Module) -> bool:
    """Whether this is one of torch's layers in its `dilconv.nn` form."""
    bases = type(layer).__mro__
    return isinstance(layer, STOCK_CLASSES) and any(b.__module__ == "dilconv.nn" for b in bases)


def own_classes(cls: type) -> list[type]:
    """The bases of a module's class that are neither torch's layers nor dilconv's."""
    libraries = ("torch.nn.", "torch.fx.", "dilconv.", "builtins.", "typing.", "abc.")
    return [base for base in cls.__mro__ if not f"{base.__module__}.".startswith(libraries)]


def own_names(module: torch.nn.Module) -> set[str]:
    """What the module's class defines beyond torch's and ours."""
    return {name for base in own_classes(type(module)) for name in vars(base)}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def own_functions(cls: type) -> list[FunctionType]:
    members = (member for base in own_classes(cls) for member in vars(base).values())
    functions = (getattr(member, "__func__", member) for member in members)
    return [function for function in functions if isinstance(function, FunctionType)]


def _asks_super_by_runtime_class(cls: type) -> bool:
    """`super(type(self), self)` calls itself for ever once the class has a subclass."""
    for function in own_functions(cls):
        loads = (i for i in dis.get_instructions(function) if i.opcode in dis.hasname)
        pairs = set(itertools.pairwise(i.argval for i in loads))
        if function.__name__ != "__init__" and pairs & {("super", "type"), ("super", "__class__")}:
            return True
    return False


def pads_its_own_way(layer: Any) -> bool:
    """Torch fills other padding than zeros by a private list, which `padding` may contradict."""
    if getattr(layer, "padding_mode", "zeros") == "zeros" or layer.transposed:
        return False
    if layer.padding == "same":
        totals = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=False)]
        pairs = [(total // 2, total - total // 2) for total in totals]
    else:
        padding = 0 if layer.padding == "valid" else layer.padding
        each = padding if isinstance(padding, tuple | list) else [padding] * len(layer.kernel_size)
        pairs = [(pad, pad) for pad in each]
    sides = [side for pair in reversed(pairs) for side in pair]
    return sides != list(private.padding_sides(layer))


def obstacle(layer: torch.nn.Module) -> Obstacle | None:
    """Why this unconverted layer would compute something else once converted."""
    cls = type(layer)
    for name in ("forward", "_conv_forward"):
        if name in vars(layer):
            return Obstacle(f"has its own {name}", f"convert it before {name} is assigned")
    for name in (*_ADDED_NAMES, *["dilation"] * isinstance(layer, AVERAGE_POOLS)):
        if hasattr(layer, name):
            return Obstacle(f"has its own {name}", "rename that attribute")
    if _asks_super_by_runtime_class(cls):
        return Obstacle("passes its run-time class to super", "write super()")
    if not own_classes(cls) and pads_its_own_way(layer):
        return Obstacle("ignores its padding, which was set late", "build it with that padding")
    return None
