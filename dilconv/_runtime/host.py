"""What the executor asks of Python. csrc/torch/host_bindings.cpp calls these by name."""

import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import OutOfMemoryError, Tensor  # noqa: F401

from dilconv._runtime import cuda_library, planning, private
from dilconv._runtime.library import native
from dilconv._runtime.watch import Watch

_library = torch.library.Library("dilconv_host", "DEF")
_failure = threading.local()


class ArgumentError(ValueError, RuntimeError):
    """A bad argument. torch's layers raise the first base for these, and its ops the second."""


def flags() -> tuple[bool, bool, bool]:
    return (
        torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
        bool(torch.backends.cudnn.benchmark),
        torch.are_deterministic_algorithms_enabled(),
    )


def load_library(index: int) -> bool:
    return cuda_library.serves(torch.device("cuda", index))


def record(*fields: Any) -> None:
    planning.record(planning.Choice(*fields))


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def take_op_failure() -> BaseException | None:
    return vars(_failure).pop("error", None)


def define_op(schema: str, function: Callable[..., Any]) -> None:
    """Defines an op in dilconv_host, which is how tensors get from the executor to Python.

    A result that is None stands for an empty one.
    """
    name = _library.define(schema)
    count = len(private.schema_of(getattr(torch.ops.dilconv_host, name).default).returns)

    def kernel(*args: Any) -> Any:
        try:
            return function(*args)
        except BaseException as error:  # the executor raises it
            _failure.error = error
            return (None,) * count if count > 1 else None

    _library.impl(name, private.hide_from_dynamo(kernel), "CompositeExplicitAutograd")


class _Owner:
    """Keeps an op's packed weights for as long as the weight has the values that they came from."""

    def __init__(self, weight: Tensor) -> None:
        self.watch = Watch(weight, in_op=True)
        self.packed = native.take_packed_weights(self.watch.pinned)

    def __del__(self) -> None:
        self.packed = None  # before the watch frees the memory that they are known by


def _own_packed_weights(weight: Tensor) -> None:
    """The storage owns them. Those of the values that this part of it had before are dropped."""
    owners = vars(weight.untyped_storage()).setdefault("_dilconv_packed", {})
    owners[weight.storage_offset(), weight.shape, weight.stride()] = _Owner(weight)


define_op("own_packed_weights(Tensor weight) -> ()", _own_packed_weights)
native.set_host(sys.modules[__name__])
