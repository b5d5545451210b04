"""The option `freeze`: what depends on the weights alone is computed once, on the first call.

Dynamo passes weights as inputs, and runs one graph for every model of a class. So the constants
are inputs too, kept for each compiled model and set of weights, until one of those dies.
"""

import re
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import eval_frame
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._inductor.compile_fx import compile_fx_inner

from dilconv._passes import constants, nodes
from dilconv._passes.chain import OP

# Constants are never written, so their addresses tell them apart. With one token for all, graphs
# share packed weights, and their code is the same in every process, as Inductor's cache needs.
_TOKEN = 1
_STATISTIC = re.compile(r"_buffers_(weight|bias|running_mean|running_var)_(\d+)?$")
# Graphs for other input sizes compute the same constants.
_shared: weakref.WeakValueDictionary[tuple, Tensor] = weakref.WeakValueDictionary()


def find_weights(module: fx.GraphModule) -> dict[int, bool]:
    """The positions of parameters and buffers among a Dynamo graph's inputs.

    True marks a weight. Any other buffer may be state, which code outside the graph updates.
    """
    found = {}
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        is_parameter = "_parameters_" in node.name  # of a module: an argument is no weight
        if is_parameter or "_buffers_" in node.name:
            found[position] = is_parameter or bool(_STATISTIC.search(node.name))
    return found


def _weights_among(graph: fx.Graph, stored: dict[int, bool]) -> list[fx.Node]:
    """The weights, and the buffers that only make a convolution's weight, such as pruning masks."""
    makes_weight: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        readers = [reader for reader in node.users if reader.op != "output"]
        as_weight = (r in makes_weight or (r.target is OP and r.args[1] is node) for r in readers)
        if readers and all(as_weight):
            makes_weight.add(node)
    changing = constants.changing_inputs(graph)
    return [
        node
        for node in graph.find_nodes(op="placeholder")
        if isinstance(source := node.meta.get("desc"), PlainAOTInput) and source.idx in stored
        if stored[source.idx] or node in makes_weight
        if node not in changing and constants.can_hold(node) and constants.is_dense(node)
    ]


def _share(constant: Tensor) -> Tensor:
    """An equal constant that exists already, or else this one."""
    sample = constant.as_strided([constant.numel()], [1])[:: constant.numel() // 16 + 1]
    key = constant.shape, constant.stride(), constant.dtype, constant.device, *sample.tolist()
    known = _shared.setdefault(key, constant)
    return known if torch.equal(known, constant) else constant


def _compiled_model() -> object:
    """What stands for the `torch.compile` call whose result is running.

    Dynamo runs one graph for all of those, but compiling again must see the weights of the day.
    """
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_filename == eval_frame.__file__:
            context = frame.f_locals.get("self")
            if isinstance(context, eval_frame.OptimizeContext):
                return context
        frame = frame.f_back
    return torch


class _Frozen:
    """Called as AOTAutograd calls a compiled graph: with a list of inputs, which it empties."""

    _boxed_call = True

    def __init__(self, compiled: Any, folded: constants.Constants, is_weight: list[bool]) -> None:
        self._compiled, self._folded = compiled, folded
        self._weights = [i for i, weight in enumerate(is_weight) if weight]
        self._others = [i for i, weight in enumerate(is_weight) if not weight]
        self._snapshots: dict[tuple[int, ...], tuple[list[Tensor], list[weakref.ref]]] = {}

    def __call__(self, args: list[Any]) -> Any:
        owners = [_compiled_model(), *(args[i] for i in self._weights)]
        key = tuple(map(id, owners))
        values, _ = self._snapshots.get(key) or self._take_snapshot(key, owners)
        inputs = values + [args[i] for i in self._others]
        args.clear()
        return self._compiled(inputs)

    def _take_snapshot(self, key: tuple[int, ...], owners: list[Any]) -> tuple[list, list]:
        weak_self = weakref.ref(self)

        def forget(_: object) -> None:
            if frozen := weak_self():
                frozen._snapshots.pop(key, None)

        values = [_share(value) for value in self._folded.compute(owners[1:])]
        return self._snapshots.setdefault(key, (values, [weakref.ref(o, forget) for o in owners]))


def compile_frozen(
    stored: dict[int, bool], module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """Stands in for Inductor's compiler of one ATen graph. `stored` is from `find_weights`."""
    graph = module.graph
    weights = _weights_among(graph, stored)
    is_weight = [node in weights for node in graph.find_nodes(op="placeholder")]
    folded = constants.split_constants(graph, weights, _TOKEN)
    module.recompile()
    live = [x for x, weight in zip(example_inputs, is_weight, strict=True) if not weight]
    inputs = [*map(nodes.value, folded.placeholders), *live]
    settings["static_input_idxs"] = list(range(len(folded.placeholders)))
    return _Frozen(compile_fx_inner(module, inputs, **settings), folded, is_weight)
