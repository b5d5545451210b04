"""Writes a graph of steps as the 64-bit words that csrc/engine/program.cpp reads."""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dilconv._engine.expressions import arrange
from dilconv._engine.sizes import Sizes, bits
from dilconv._engine.steps import Size, Value, ancestors, dtype_number
from dilconv._passes import nodes
from dilconv._runtime.library import native


class Output(NamedTuple):
    name: str
    value: Value
    order: Sequence[int]  # its axes, from outermost to innermost in memory; or none, for any


class Written(NamedTuple):
    words: bytes
    constants: list[Value]
    layers: list[str]  # of each step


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
    constants = [value for value in values if value.kind == "constant"]
    stored = dict(arrange(values, results))
    numbers = {v: i for i, v in enumerate([*(value for _, value in inputs), *constants, *stored])}
    sizes = Sizes([value.shape for _, value in inputs])

    def listed_sizes(given: Sequence[Size]) -> list[int]:
        return _listed([sizes(size) for size in given])

    def step(value: Value) -> list[int]:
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
        *_listed([step(value) for value in stored.values()]),
        *_listed([[*_text(name), numbers[v], *_listed(order)] for name, v, order in outputs]),
    ]
    data = array.array("q", _listed(list(sizes.rules)) + words).tobytes()
    return Written(data, constants, [value.layer or "" for value in stored.values()])
