"""Runs a subclass's direct calls, such as `F.conv2d(x, self.weight, ...)`, on dilconv's kernels."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from dilconv import functional
from dilconv._runtime.torch_layers import STOCK_CLASSES, nested_code, own_functions

_NAMES = [
    f"{kind}{rank}d"
    for kind in ("conv", "conv_transpose", "max_pool", "avg_pool")
    for rank in (1, 2, 3)
]


def _with_indices(pool: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: pool(*args, **kwargs | {"return_indices": True})


_OURS = {getattr(F, name): getattr(functional, name) for name in _NAMES} | {
    getattr(F, f"{name}_with_indices"): _with_indices(getattr(functional, name))
    for name in _NAMES
    if name.startswith("max")
}
# A class's name gives away `nn.Conv2d._conv_forward(self, ...)`, which steps over our class.
_TELLTALES = {*_NAMES, *(cls.__name__ for cls in STOCK_CLASSES)}


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _OURS.get(func, func)(*args, **(kwargs or {}))


def _is_torch_s(value: Any) -> bool:
    return any(value is function for function in _OURS)


def is_needed(cls: type) -> bool:
    """Whether the class's code, or a function that it names, may call torch's functions itself.

    The redirection costs a few microseconds an op, so other classes go without. A wrong guess
    costs only speed, and `explain` shows it.
    """
    pending = [f for f in own_functions(cls) if f.__name__ != "__init__"]
    setup = [f for f in own_functions(cls) if f.__name__ == "__init__"]
    if any(set(_NAMES).intersection(f.__code__.co_names) for f in setup):
        return True  # self.convolve = F.conv2d
    if any(_is_torch_s(getattr(cls, name, None)) for name in dir(cls)):
        return True
    seen = set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if function in seen or not isinstance(function, FunctionType):
            continue
        seen.add(function)
        names = {name for code in nested_code(function.__code__) for name in code.co_names}
        values = [function.__globals__.get(name) for name in names]
        if names & _TELLTALES or any(map(_is_torch_s, values)):
            return True
        pending += [
            value
            for value in values
            if isinstance(value, FunctionType) and not (value.__module__ or "").startswith("torch.")
        ]
    return False


def forward_of(cls: Any) -> Callable[..., Any]:
    @functools.wraps(cls.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _Redirect():
            return cls.forward(self, *args, **kwargs)

    return forward
