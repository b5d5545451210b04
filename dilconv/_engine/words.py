"""Writes a graph of steps as the 64-bit words that csrc/engine/program.cpp reads."""

import array
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dilconv._engine.sizes import Sizes, bits
from dilconv._engine.steps import Size, Value, ancestors, dtype_number
from dilconv._passes import nodes
from dilconv._runtime.library import native

# Of one map: well inside csrc/cpu/steps/steps.h's limits, so that its registers stay in cache.
_MOST_INPUTS, _MOST_INSTRUCTIONS = 8, 24


class Output(NamedTuple):
    name: str
    value: Value
    order: Sequence[int]  # its axes, from outermost to innermost in memory


class Written(NamedTuple):
    words: bytes
    constants: list[Value]
    layers: list[str]  # of each step


@dataclasses.dataclass
class _Expression:
    """Maps that run as one step, of which only the last is stored."""

    members: list[Value]  # last first
    inputs: set[Value]


def _tensors(value: Value) -> list[Value]:
    return [x for x in value.inputs if isinstance(x, Value)]


def _expressions(values: list[Value], results: Sequence[Value]) -> dict[Value, _Expression]:
    """By member. A map joins its readers' expression if they have just one, of its own shape."""
    readers: dict[Value, list[Any]] = {value: [None] * (value in results) for value in values}
    found: dict[Any, _Expression] = {}
    for value in reversed(values):
        for source in _tensors(value):
            readers[source].append(value)
        if value.kind != "map":
            continue
        host, *others = (found.get(reader) for reader in readers[value])
        if host and all(other is host for other in others) and host.members[0].shape == value.shape:
            inputs = (host.inputs - {value}) | {*_tensors(value)}
            if len(inputs) <= _MOST_INPUTS and len(host.members) < _MOST_INSTRUCTIONS:
                host.members.append(value)
                found[value], host.inputs = host, inputs
                continue
        found[value] = _Expression([value], {*_tensors(value)})
    return found


def _as_one_step(expression: _Expression) -> Value:
    members = expression.members[::-1]
    inputs = list(dict.fromkeys(x for m in members for x in _tensors(m) if x in expression.inputs))
    reals = {bits(x): x for m in members for x in m.inputs if not isinstance(x, Value)}
    operands = {key: number for number, key in enumerate([*inputs, *reals, *members])}
    numbers = []
    for member in members:
        given = [operands[x if isinstance(x, Value) else bits(x)] for x in member.inputs]
        numbers += [member.numbers[0], *(given * 3)[:3]]
    return dataclasses.replace(members[-1], inputs=inputs, numbers=numbers, reals=[*reals.values()])


def _listed(items: Sequence[Any]) -> list[int]:
    """Each item is a word or a list of them."""
    return [len(items), *(w for item in items for w in ([item] if isinstance(item, int) else item))]


def _text(text: str) -> list[int]:
    data = text.encode(errors="replace")
    return [len(data), *array.array("q", data + bytes(-len(data) % 8))]


def _constant(value: Value) -> list[int]:
    tensor = value.source if isinstance(value.source, Tensor) else nodes.value(value.source)
    return [dtype_number(value.dtype), *_listed(value.shape), *_listed(nodes.order(tensor))]


def write(
    inputs: Sequence[tuple[str, Value]],
    outputs: Sequence[Output],
    requirements: Sequence[Size] = (),
) -> Written:
    """Every symbol must follow from one size of an input. `requirements` may not be negative."""
    results = [output.value for output in outputs]
    values = ancestors(results)
    expressions = _expressions(values, results)
    constants = [value for value in values if value.kind == "constant"]
    stored = [
        value
        for value in values
        if value.kind not in ("input", "constant")
        if value.kind != "map" or expressions[value].members[0] is value
    ]
    numbers = {v: i for i, v in enumerate([*(value for _, value in inputs), *constants, *stored])}
    sizes = Sizes([value.shape for _, value in inputs])

    def listed_sizes(given: Sequence[Size]) -> list[int]:
        return _listed([sizes(size) for size in given])

    def step(value: Value) -> list[int]:
        value = _as_one_step(expressions[value]) if value.kind == "map" else value
        return [
            native.STEPS.index(value.kind),
            *_text(value.layer or ""),
            *_listed([numbers.get(x, -1) for x in value.inputs]),
            *_listed([int(number) for number in value.numbers]),
            *listed_sizes(value.sizes),
            *_listed([bits(real) for real in value.reals]),
        ]

    words = [
        *listed_sizes(requirements),
        *_listed([[*_text(n), dtype_number(v.dtype), *listed_sizes(v.shape)] for n, v in inputs]),
        *_listed([_constant(value) for value in constants]),
        *_listed([step(value) for value in stored]),
        *_listed([[*_text(name), numbers[v], *_listed(order)] for name, v, order in outputs]),
    ]
    data = array.array("q", _listed(list(sizes.rules)) + words).tobytes()
    return Written(data, constants, [value.layer or "" for value in stored])
