"""The facts about Python objects on which a graph depends, in a form that is quick to check."""

import dataclasses
import enum
import operator
from collections.abc import Callable, Iterable, Mapping
from types import CellType
from typing import Any

MISSING = object()


class Note(enum.Enum):
    """What a trace met besides arithmetic on tensors."""

    SETTING = enum.auto()  # it read a Python value that someone may change
    OPAQUE_CALL = enum.auto()  # it calls code that may do, and return, anything
    NONE_TEST = enum.auto()  # it ran code that has an `is None`
    NEEDS_MODEL = enum.auto()  # something else that a graph holds only beside the model


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _holds(container: Any, members: list[Any]) -> bool:
    now = _members(container)
    return len(now) == len(members) and all(map(operator.is_, now, members))


def _has_entry(mapping: Mapping[str, Any], key: str) -> bool:
    return mapping.get(key) is not None


def _is_exactly(value: Any, cls: type) -> bool:
    return type(value) is cls


def _refers_to(cell: CellType, value: Any) -> bool:
    return cell.cell_contents is value


def _still_answers(question: Callable[[], bool], answer: bool) -> bool:
    return question() == answer


@dataclasses.dataclass
class Guards:
    entries: list[tuple[Mapping[str, Any], str, Any]] = dataclasses.field(default_factory=list)
    empty: list[Any] = dataclasses.field(default_factory=list)
    others: list[tuple[Callable[..., bool], Any, Any]] = dataclasses.field(default_factory=list)
    notes: list[Note] = dataclasses.field(default_factory=list)

    def entry(self, mapping: Mapping[str, Any], key: str) -> Any:
        """`mapping[key]` or MISSING, which must stay that very object."""
        value = mapping.get(key, MISSING)
        self.entries.append((mapping, key, value))
        return value

    def presence(self, mapping: Mapping[str, Any], key: str) -> None:
        """For a tensor, which a graph looks up on every call."""
        self.others.append((_has_entry, mapping, key))

    def contents(self, container: Iterable[Any]) -> None:
        if container:
            self.others.append((_holds, container, _members(container)))
        else:
            self.empty.append(container)

    def class_of(self, value: Any) -> type:
        self.others.append((_is_exactly, value, type(value)))
        return type(value)

    def cell(self, cell: CellType) -> None:
        self.others.append((_refers_to, cell, cell.cell_contents))

    def answer(self, question: Callable[[], bool]) -> bool:
        self.others.append((_still_answers, question, question()))
        return question()

    def mark(self) -> list[int]:
        return [len(facts) for facts in vars(self).values()]

    def forget_since(self, mark: list[int]) -> None:
        for facts, length in zip(vars(self).values(), mark, strict=True):
            del facts[length:]

    def drop_repeats(self) -> None:
        self.entries[:] = {(id(fact[0]), fact[1]): fact for fact in self.entries}.values()
        self.others[:] = {tuple(map(id, fact)): fact for fact in self.others}.values()

    def hold(self) -> bool:
        # Plain loops: this runs on every call of a fused module.
        for mapping, key, value in self.entries:
            if mapping.get(key, MISSING) is not value:
                return False
        for check, subject, expected in self.others:
            if not check(subject, expected):
                return False
        return not any(self.empty)
