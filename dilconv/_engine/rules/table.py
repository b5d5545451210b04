"""The rule for each op that has native steps.

A rule takes the op's arguments by their names in its schema, with `Value`s for tensors, and as
`result` the `Type` that torch gives, or a list of them. It returns the same in `Value`s, with None
for a result that it cannot give, or raises `UnsupportedError`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from dilconv._engine.steps import HALVES, Size, Value, require

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}  # by the op's name


class Type(NamedTuple):
    shape: tuple[Size, ...]
    dtype: torch.dtype


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def require_floats(*tensors: Value | Type | None) -> None:
    for tensor in filter(None, tensors):
        require(tensor.dtype == torch.float32, f"it computes in {str(tensor.dtype)[6:]}")


def require_computed(*tensors: Value | Type | None) -> None:
    """As `require_floats`, for steps that take half types too."""
    require_floats(*(tensor for tensor in tensors if tensor and tensor.dtype not in HALVES))


def known(numbers: Sequence[Any]) -> list[int]:
    require(all(isinstance(n, int) for n in numbers), "an argument varies with the input's size")
    return list(numbers)
