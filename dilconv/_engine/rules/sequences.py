"""Recurrent layers and noise."""

from typing import Any

import torch

from dilconv._engine import steps
from dilconv._engine.rules.table import Type, require_floats, rule
from dilconv._engine.steps import Value, concatenate, narrow, permute, require, reshape

_CELLS = ("rnn_tanh", "rnn_relu", "gru", "lstm")
# Only a saved model draws its own noise. Elsewhere torch does, so that seeds keep their meaning.
NOISES = {"randn": 0, "randn_like": 0, "normal": 0, "normal_functional": 0}
NOISES |= {"rand": 1, "rand_like": 1, "uniform": 1}


def _picked(x: Value, index: Any) -> Value:
    return reshape(narrow(x, 0, index, 1), x.shape[1:])


def _register_recurrent(name: str) -> None:
    @rule(name)
    def lower(result: list[Type], hx: Any, params: list[Value], **given: Any) -> list[Value]:
        require("input" in given, "it takes packed sequences")
        require(not (given["train"] and given["dropout"]), "it drops values at random")
        first_results, first_memories = hx if name == "lstm" else (hx, hx)
        x = permute(given["input"], (1, 0, 2)) if given["batch_first"] else given["input"]
        require_floats(x, *params)
        require(0 not in x.shape, "it is empty")
        (length, count, _), width, hidden = x.shape, first_results.shape[2], first_memories.shape[2]
        weights, results, memories = iter(params), list[Value](), []
        for _ in range(given["num_layers"]):
            parts = []
            for backwards in range(1 + given["bidirectional"]):
                entry, weight = next(weights), next(weights)
                entry_bias, bias = (next(weights) if given["has_biases"] else None for _ in "ab")
                projection = next(weights) if width != hidden else None
                states = (_picked(each, len(results)) for each in (first_results, first_memories))
                inputs = [x, entry, entry_bias, weight, bias, projection, *states]
                size = length * count * width
                numbers = _CELLS.index(name), backwards
                both = Value("recur", (size + count * hidden,), x.dtype, inputs, numbers)
                parts.append(reshape(narrow(both, 0, 0, size), (length, count, width)))
                results.append(narrow(parts[-1], 0, 0 if backwards else length - 1, 1))
                memories.append(reshape(narrow(both, 0, size, count * hidden), (1, count, hidden)))
            x = concatenate(parts, 2)
        x = permute(x, (1, 0, 2)) if given["batch_first"] else x
        return [x, concatenate(results, 0), concatenate(memories, 0)][: len(result)]


for _name in _CELLS:
    _register_recurrent(_name)


def noise(name: str, result: Type, **given: Any) -> Value:
    require_floats(result)
    numbers = NOISES[name], int(torch.randint(1 << 39, (), device="cpu"))
    draws = Value("noise", result.shape, result.dtype, (), numbers, result.shape)
    if name == "uniform":
        return steps.apply("multiply_add", draws, given["to"] - given["from"], given["from"])
    if "std" in given:
        return steps.apply("multiply_add", draws, given["std"], given["mean"])
    return draws
