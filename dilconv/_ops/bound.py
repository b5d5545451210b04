"""Ops that are given all their arguments but the tensors beforehand. See csrc/torch/bound.h."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._ops import dispatch
from dilconv._runtime.library import native

# Steps name tensors by slot. A call fills the first four, and returns those from here on.
RESULT = 4

_library = torch.library.Library("dilconv", "FRAGMENT")
_library.impl("bound", torch.library.fallthrough_kernel, "Autograd")
_library.impl("bound_tuple", torch.library.fallthrough_kernel, "Autograd")
run, run_tuple = torch.ops.dilconv.bound.default.op, torch.ops.dilconv.bound_tuple.default.op


class Step(NamedTuple):
    op: dispatch.Op
    arguments: tuple  # those after the tensors
    reads: Sequence[int | None]  # None passes None
    writes: Sequence[int | None] = (RESULT,)  # None drops a result


class Handle:
    """Its number stands for its steps for as long as it lives."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, unbind: Callable[[int], None] = native.unbind) -> None:
        unbind(self.number)


def bind(*steps: Step) -> Handle | None:
    """None if an integer is too large for any op."""
    number = native.bind([(dispatch.name_of(s.op), s.reads, s.writes, s.arguments) for s in steps])
    return None if number is None else Handle(number)


def run_as_ops(steps: Sequence[Step], *tensors: Tensor | None) -> tuple[Any, ...]:
    """As `run_tuple` does, but an op at a time, so that autograd and tracers see each."""
    slots: dict[int | None, Any] = dict(enumerate(tensors))
    for op, arguments, reads, writes in steps:
        made = dispatch.call(op, *[slots.get(slot) for slot in reads], *arguments)
        for slot, result in zip(writes, made if len(writes) > 1 else [made], strict=True):
            if slot is not None:
                slots[slot] = result
    return tuple([slots.get(RESULT + position) for position in range(4)])


def apply_of(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for calls on this route. What it skips only prepares for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
