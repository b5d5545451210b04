"""One node of the graph, as the rule that lowers it sees it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from dilconv._stream.builder import Builder, Frames
from dilconv._stream.graph import Node, NotStreamable, defaults_of
from dilconv._stream.lengths import Length
from dilconv._stream.survey import Sizes, Survey


@dataclasses.dataclass
class Call:
    node: Node
    builder: Builder
    survey: Survey
    values: dict[str, Any]  # the arguments, with Frames, Settings and constants for tensors
    index: int  # the result that is wanted
    axis: int  # its time axis
    sizes: Sizes  # along that axis
    formula: Callable[[Node, Sizes, Length | None], Length]

    def __getitem__(self, name: str) -> Any:
        if not self.survey.is_fixed(self.node, name):
            raise self.refusal(f"has an argument `{name}` that depends on the length of the input")
        return self.values[name] if name in self.values else self.defaults.get(name)

    @property
    def defaults(self) -> dict[str, Any]:
        """Of all that the op takes."""
        return defaults_of(self.node.op) if self.node.op else {}

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's, with 1 for time."""
        shape = self.node.shapes[self.index]
        return tuple(1 if axis == self.axis else size for axis, size in enumerate(shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtypes[self.index]

    def refusal(self, why: str) -> NotStreamable:
        return self.node.refusal(why)

    def length(self, like: Length | None = None) -> Length:
        """The result's length, as it was seen. `like` is one that it may be close to."""
        return self.formula(self.node, self.sizes, like)

    def signal(self, name: str) -> Frames:
        """An argument, whose time axis must hold time alone."""
        x = self[name]
        if not isinstance(x, Frames):
            raise self.refusal(f"has a time axis in its result but none in `{name}`")
        if x.cells.shape[x.axis] > 1:
            raise self.refusal("works along an axis that holds both time and another axis")
        return x


# A rule returns None to leave the call to torch, if that is known to be safe.
Rule = TypeVar("Rule", bound=Callable[[Call], Frames | None])
RULES: dict[str, Callable[[Call], Frames | None]] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
