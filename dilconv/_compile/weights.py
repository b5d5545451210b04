"""Keeps what a graph computes from its weights alone, until one of them changes.

Dynamo passes weights as inputs, and runs one graph for every model of a class. So there is one
snapshot for each set of parameters, which dies with any of them.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from dilconv._passes import constants
from dilconv._runtime import private
from dilconv._runtime.watch import Watch

# Graphs for other input sizes compute the same constants.
_shared: weakref.WeakValueDictionary[tuple, Tensor] = weakref.WeakValueDictionary()


def find_stored(module: fx.GraphModule, example_inputs: Sequence[Any]) -> dict[int, bool]:
    """The positions, among a Dynamo graph's inputs, of the tensors that its modules hold.

    True marks a parameter. Taking a tensor for a weight is never wrong, since weights are watched.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    return {
        position: isinstance(input, torch.nn.Parameter)
        for position, (node, input) in enumerate(zip(placeholders, example_inputs, strict=True))
        if type(input) in (Tensor, torch.nn.Parameter) and private.is_held_by_module(node)
    }


def _share(constant: Tensor) -> Tensor:
    """An equal constant that exists already, or else this one."""
    flat = constant.as_strided([constant.numel()], [1])
    key = constant.shape, constant.stride(), constant.dtype, constant.device
    known = _shared.setdefault((*key, *flat[:: len(flat) // 16 + 1].tolist()), constant)
    same = torch.equal(known.as_strided(flat.shape, [1]).view(torch.uint8), flat.view(torch.uint8))
    return known if same else constant


class _Snapshot(NamedTuple):
    watches: list[Watch]
    constants: list[Tensor]
    bound: Any
    owners: list[weakref.ref]


class Weights:
    """Takes a graph's weights out of its inputs. `placeholders` stand for its constants instead."""

    def __init__(self, graph: fx.Graph, stored: dict[int, bool], *, greedy: bool) -> None:
        """`stored` is from `find_stored`."""
        inputs, changing = graph.find_nodes(op="placeholder"), constants.changing_inputs(graph)
        weights = {
            position: stored[source.idx]
            for position, node in enumerate(inputs)
            if isinstance(source := node.meta.get("desc"), private.PlainAOTInput)
            and source.idx in stored
            if node not in changing and constants.can_hold(node) and constants.is_dense(node)
        }
        self._weights, self._others = (
            list(weights),
            [i for i in range(len(inputs)) if i not in weights],
        )
        self._owners = [i for i in weights if weights[i]] or self._weights
        self._folded = constants.split_constants(graph, [inputs[i] for i in weights], greedy=greedy)
        self._snapshots: dict[tuple[int, ...], _Snapshot] = {}
        self.placeholders = self._folded.placeholders

    def others(self, inputs: Sequence[Any]) -> list[Any]:
        return [inputs[i] for i in self._others]

    def current(self, inputs: Sequence[Any], bind: Callable[[list[Tensor]], Any]) -> Any:
        """`bind(constants)` for the weights among these inputs, which is kept too."""
        weights, key = (
            [inputs[i] for i in self._weights],
            tuple([id(inputs[i]) for i in self._owners]),
        )
        old = self._snapshots.get(key)
        if old and all(map(Watch.matches, old.watches, weights)):
            return old.bound
        changed = {
            i for i, w in enumerate(weights) if not (old and old.watches[i].has_values_of(w))
        }
        values = [
            old.constants[number]
            if old and changed.isdisjoint(self._folded.sources(number))
            else _share(self._folded.compute(number, weights))
            for number in range(len(self.placeholders))
        ]
        weak_self = weakref.ref(self)

        def forget(_: object) -> None:
            if alive := weak_self():
                alive._snapshots.pop(key, None)

        owners = [weakref.ref(inputs[i], forget) for i in self._owners]
        new = self._snapshots[key] = _Snapshot([*map(Watch, weights)], values, bind(values), owners)
        return new.bound
