"""Gathers maps and sums into expressions, each of which is one pass over memory."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dilconv._engine.sizes import bits
from dilconv._engine.steps import IDENTITY, VIEWS, Value, dtype_number, is_sum
from dilconv._runtime.library import native

# Of one expression: inside csrc/cpu/steps/steps.h's limits, and its registers stay in cache.
_MOST_INPUTS, _MOST_RESULTS, _MOST_MEMBERS = 10, 6, 32
_MOST_SKIPPED = 48  # steps between two expressions that merge
_MOST_REPEATED = 4  # maps in a row
_ARITHMETIC = {
    *map(native.FUNCTIONS.index, ("none", "add", "subtract", "multiply", "multiply_add"))
}

Readers = dict[Value, list[Any]]  # None stands for the caller


@dataclasses.dataclass(eq=False)
class _Unit:
    """An expression over `shape`, or else with None any other step."""

    shape: Any
    members: list[Value]  # each after its inputs
    inputs: set[Value]
    results: list[Value]  # the members that may have to be stored

    @classmethod
    def of(cls, value: Value) -> "_Unit":
        is_map = value.kind == "map"
        shape = value.inputs[0].shape if is_sum(value) else value.shape if is_map else None
        return cls(shape, [value], set(value.tensors), [value])

    @property
    def is_cheap(self) -> bool:
        return self.shape is not None or self.members[0].kind in VIEWS

    def then(self, later: "_Unit") -> "_Unit | None":
        """One expression for both, unless it is too large, or needs a result that comes late."""
        read = later.inputs.intersection(self.members)
        inputs, members = self.inputs | (later.inputs - read), self.members + later.members
        fits = len(inputs) <= _MOST_INPUTS and len(members) <= _MOST_MEMBERS
        if not fits or self.shape != later.shape or any(is_sum(x) or x.is_rounded for x in read):
            return None
        return _Unit(self.shape, members, inputs, self.results + later.results)


def _share_views(values: Sequence[Value]) -> None:
    first: dict[Any, Value] = {}
    same: dict[Any, Value] = {}
    for value in values:
        value.inputs = [same.get(x, x) for x in value.inputs]
        if value.kind in VIEWS:
            key = value.kind, *value.inputs, tuple(value.numbers), tuple(value.sizes)
            same[value] = first.setdefault(key, value)


def _repeat_cheap_maps(values: Sequence[Value], readers: Readers) -> list[Value]:
    """A little arithmetic on one stored tensor is done by each reader, and so is never stored."""
    depths: dict[Value, int] = {}

    def depth_of(value: Value) -> int:
        return depths.get(value, _MOST_REPEATED) if value.kind == "map" else 0

    for value in (x for x in values if x.kind == "map" and x.numbers[0] in _ARITHMETIC):
        whole = [x for x in value.tensors if x.shape == value.shape]
        if len(whole) == 1 and (depth := depth_of(whole[0])) < _MOST_REPEATED:
            depths[value] = depth + 1
    result = []
    for value in reversed(values):
        result.append(value)
        first, *others = dict.fromkeys(readers[value])
        is_cheap = others and value in depths and not value.is_rounded
        if is_cheap and all(x and _Unit.of(x).shape == value.shape for x in readers[value]):
            readers[value] = [first]
            for reader in others:
                result.append(copy := dataclasses.replace(value))
                reader.inputs = [copy if x is value else x for x in reader.inputs]
                readers[copy] = [reader]
                for source in copy.tensors:
                    readers[source].append(copy)
    return result[::-1]


def _trees(values: Sequence[Value], readers: Readers) -> list[_Unit]:
    """A map joins its readers' expression if they have just one, and is then never stored."""
    units: list[_Unit] = []
    homes: dict[Any, _Unit] = {}
    for value in reversed(values):
        unit = _Unit.of(value)
        host, *others = {homes.get(reader) for reader in readers[value]} or {None}
        if value.kind == "map" and host and not others and (joined := unit.then(host)):
            host.members, host.inputs, unit = joined.members, joined.inputs, host
        else:
            units.append(unit)
        homes[value] = unit
    return units[::-1]


def _merge_into_earlier(units: list[_Unit], unit: _Unit) -> bool:
    """Finds an expression that has a whole operand of `unit` in cache. Cheap steps may move up."""
    moved: list[_Unit] = []
    indirect: set[Value] = set()  # what those read
    whole = {x for x in unit.inputs if x.shape == unit.shape}
    for at in reversed(range(max(len(units) - _MOST_SKIPPED, 0), len(units))):
        other = units[at]
        shares = not (whole.isdisjoint(other.inputs) and whole.isdisjoint(other.results))
        fits = len(other.results) < _MOST_RESULTS and indirect.isdisjoint(other.results)
        if shares and fits and (merged := other.then(unit)):
            units[at:] = [*moved, merged, *(u for u in units[at + 1 :] if u not in moved)]
            return True
        is_needed = any(x in unit.inputs or x in indirect for x in other.results)
        # A large result that is made early would take room for longer.
        if not other.is_cheap and (is_needed or not is_sum(unit.results[0])):
            return False
        if is_needed:
            moved.insert(0, other)
            indirect |= other.inputs
    return False


def _steps_of(unit: _Unit, readers: Readers) -> Iterator[tuple[Value, Value]]:
    """A map, and the takes that follow it."""
    members = unit.members
    inputs = list(dict.fromkeys(x for m in members for x in m.tensors if x in unit.inputs))
    reals = {bits(x): x for m in members for x in m.inputs if not isinstance(x, Value)}
    operands: dict[Any, int] = {key: number for number, key in enumerate([*inputs, *reals])}
    first = len(operands)
    instructions: dict[tuple[int, ...], int] = {}

    def computed(function: int, given: list[int]) -> int:
        return instructions.setdefault((function, *(given * 3)[:3]), first + len(instructions))

    for member in members:
        given = [operands[x if isinstance(x, Value) else bits(x)] for x in member.inputs]
        is_copy = is_sum(member) or member.numbers[0] == IDENTITY
        operands[member] = given[0] if is_copy else computed(member.numbers[0], given)
    stored = {
        x: (operands[x] if operands[x] >= first else computed(IDENTITY, [operands[x]])) - first
        for x in unit.results
        if any(reader not in members for reader in readers[x])
    }
    numbers = [number for instruction in instructions for number in instruction]
    layer = members[-1].layer
    step = Value(
        "map", unit.shape, torch.float32, inputs, numbers, (), [*reals.values()], None, layer
    )
    own = [
        x
        for x, instruction in stored.items()
        if instruction == len(instructions) - 1 and x.kind == "map" and x.dtype == step.dtype
    ]
    if len(stored) == len(own) == 1:
        yield own[0], step
        return
    yield step, step
    for x, instruction in stored.items():
        averages, axes = x.numbers if is_sum(x) else (0, 0)
        taken = instruction, dtype_number(x.dtype), axes, averages
        yield x, Value("take", x.shape, x.dtype, [step], taken, layer=x.layer)


def arrange(values: Sequence[Value], results: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
    """Each value that is stored, and the step that gives it, in the order in which they run."""
    _share_views(values)
    readers: Readers = {value: [] for value in values}
    for value in results:
        readers[value].append(None)
    for value in reversed(values):
        for source in value.tensors if readers[value] else ():
            readers[source].append(value)
    made = [x for x in values if readers[x] and x.kind not in ("input", "constant")]
    units: list[_Unit] = []
    for unit in _trees(_repeat_cheap_maps(made, readers), readers):
        if unit.shape is None or not _merge_into_earlier(units, unit):
            units.append(unit)
    for unit in units:
        first, *others = unit.members
        is_plain_sum = is_sum(first) and not others and first.inputs[0].dtype == torch.float32
        if unit.shape is None or is_plain_sum:
            yield first, first
        else:
            yield from _steps_of(unit, readers)
