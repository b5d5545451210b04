"""Watches the dispatcher for `explain`: which layer made a call, and which calls torch served."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Sized
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from dilconv._runtime.torch_layers import STOCK_CLASSES, is_converted, obstacle

_WATCHED = re.compile(r"conv(?!ert|.*pack)|(?<!un)pool")
_OURS_TOO = re.compile(r"(conv|conv_transpose|max_pool|avg_pool)[123]d")
_GEOMETRY = ("kernel_size", "output_size", "stride", "padding", "dilation", "groups")
_ADAPTIVE_MEANS = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
_BACKEND = 'torch.compile(model, backend="dilconv")'


@dataclasses.dataclass(frozen=True)
class TorchCall:
    position: int  # how many of dilconv's kernels ran before it
    layer: str
    op: str
    problem: str
    reason: str
    remedy: str


def _frames() -> Iterator[FrameType]:
    """The callers of the op, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _running_modules() -> Iterator[nn.Module]:
    """Innermost first. Hooks would tell too, but fused and compiled models react to those."""
    for frame in _frames():
        if frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if issubclass(type(first), nn.Module):
                yield first  # type: ignore[misc]


def _call_site() -> str:
    for frame in _frames():
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "dilconv"):
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return "?"


def _is_adaptive_mean() -> bool:
    """An adaptive average of a whole map reaches the dispatcher as a plain mean."""
    callers = (frame.f_code.co_name for frame in _frames())
    return isinstance(next(_running_modules(), None), _ADAPTIVE_MEANS) or any(
        name.startswith("adaptive_avg_pool") for name in callers
    )


def _op_name(op: Any, arguments: dict[str, Any]) -> str:
    """As `torch.nn.functional` spells it."""
    name = op.overloadpacket.__name__.strip("_").replace("_with_indices", "")
    if op.namespace != "aten":
        return f"{op.namespace}::{name}"
    if name in ("convolution", "convolution_backward"):
        kind = "conv_transpose" if arguments["transposed"] else "conv"
        return name.replace("convolution", f"{kind}{arguments['weight'].dim() - 2}d")
    if (
        "pool2d" in name
        and arguments["self"].shape[-2] == 1 == arguments.get("kernel_size", [1])[0]
    ):
        return name.replace("2d", "1d")  # torch gives a 1D pool an axis of size 1
    return f"adaptive_avg_pool{len(arguments['dim'])}d" if name == "mean" else name


def _problem(arguments: dict[str, Any]) -> str:
    tensors = {
        "input" if name == "self" else name: value
        for name, value in arguments.items()
        if isinstance(value, Tensor) and name not in ("bias", "grad_output", "indices")
    }
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()][:1]
    sizes = [f"{name} {'x'.join(map(str, tensor.shape))}" for name, tensor in tensors.items()]
    geometry = [f"{name} {arguments[name]}" for name in _GEOMETRY if arguments.get(name)]
    return ", ".join(dtypes + sizes + geometry)


def why_unconverted(layer: nn.Module) -> tuple[str, str]:
    """The reason and the remedy."""
    reason, remedy = obstacle(layer) or ("is not converted", "call dilconv.convert(model)")
    return f"{type(layer).__name__} {reason}", remedy


def _why(name: str) -> tuple[str, str]:
    if not _OURS_TOO.fullmatch(name.removesuffix("_backward")):
        return "dilconv has no such op", "none: leave it to torch"
    if name.endswith("_backward"):
        return "torch ran its forward pass", "that of the forward pass"
    layer = next(_running_modules(), None)
    if isinstance(layer, STOCK_CLASSES) and not is_converted(layer):
        return why_unconverted(layer)
    if isinstance(layer, torch.jit.ScriptModule):
        return "it is part of a TorchScript module", "convert the model, then torch.jit.trace it"
    if isinstance(layer, torch.fx.GraphModule):
        return "it is an op of a captured graph", f"convert before the capture, or use {_BACKEND}"
    reason = f"a torch function is called directly, at {_call_site()}"
    return reason, f"call dilconv.functional.{name} there, or use {_BACKEND}"


class Watcher(TorchDispatchMode):
    """Fills `calls`, and `layers` at the position in `choices` of each of dilconv's kernels."""

    supports_higher_order_operators = True

    def __init__(self, names: dict[nn.Module, str], choices: Sized) -> None:
        super().__init__()
        self._names = {id(module): name for module, name in names.items()}
        self._choices = choices
        self.calls: list[TorchCall] = []
        self.layers: dict[int, str] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled model would run eagerly while it is watched."""
        return True

    def _layer(self) -> str:
        known = (self._names.get(id(module)) for module in _running_modules())
        return next((name for name in known if name is not None), "")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = len(self._choices)
        result = func(*args, **(kwargs or {}))
        if len(self._choices) > start:
            self.layers.update(dict.fromkeys(range(start, len(self._choices)), self._layer()))
        elif isinstance(func, torch._ops.OpOverload) and func.namespace != "dilconv":
            is_mean = func is torch.ops.aten.mean.dim
            if _WATCHED.search(func.__name__) or (is_mean and _is_adaptive_mean()):
                names = (argument.name for argument in func._schema.arguments)
                arguments = dict(zip(names, args, strict=False)) | (kwargs or {})
                op = _op_name(func, arguments)
                self.calls.append(
                    TorchCall(start, self._layer(), op, _problem(arguments), *_why(op))
                )
        return result
