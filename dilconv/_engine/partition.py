"""Cuts a rewritten graph into native regions, with torch running what has no step between them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dilconv._engine import lowering, steps, words
from dilconv._engine.region import Region
from dilconv._engine.sizes import linear_symbol
from dilconv._passes import edges, nodes
from dilconv._passes.chain import WEIGHT_GRAD, Chain, chains
from dilconv._passes.nodes import aten
from dilconv._runtime import planning
from dilconv._runtime.library import native

_SILENT = ("copy_", "set_", "_assert", "sym_constrain")  # bookkeeping, not worth a row in `explain`
# A region holds all its inputs until it ends. So a backward pass is cut into about this many, each
# of which holds at least so many elements.
_BACKWARD_REGIONS, _FEWEST_HELD = 12, 1 << 20


def laid_out(tensor: Tensor, order: list[int]) -> Tensor:
    dense = tensor.permute(order)
    back = [order.index(axis) for axis in range(len(order))]
    return tensor if dense.is_contiguous() else dense.contiguous().permute(back)


def _pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj())


def _of_length(length: int) -> Tensor:
    """Gives a region a size that none of its tensors has."""
    return torch.empty(0, length, dtype=torch.uint8, device="cpu")


class Partition:
    """`run(bind(constants), inputs)` computes the graph. `constants` are its first placeholders.

    It empties the list of inputs, so that a backward pass frees what was saved as it goes.
    Views and arithmetic on sizes belong to no side: each is done wherever it is read.
    """

    def __init__(
        self, module: fx.GraphModule, constants: Sequence[fx.Node], *, is_native: bool
    ) -> None:
        self._constants = {node: number for number, node in enumerate(constants)}
        self._source, self._graph = module.graph, fx.Graph()
        self._bound = self._graph.placeholder("bound")
        self._binders: list[Callable[[Sequence[Tensor]], Any]] = []
        self._copies: dict[fx.Node, fx.Node] = {}
        self._done: set[fx.Node] = set()
        self._orders: dict[Any, list[int]] = {}  # of the regions' results
        self._region = lowering.Lowering(self._constants)
        self._reports: list[planning.Choice] = []
        self._weights = sum(map(_element_count, {Chain.of(n).weight for n in chains(self._source)}))
        given = [n for n in self._source.find_nodes(op="placeholder") if n not in self._constants]
        inputs = self._graph.placeholder("inputs")
        for number, node in enumerate(sorted(given)):
            self._copies[node] = self._graph.call_function(operator.getitem, (inputs, number))
        self._graph.call_method("clear", (inputs,))
        most_held = max(sum(map(_element_count, given)) // _BACKWARD_REGIONS, _FEWEST_HELD)
        for node in self._source.nodes:
            if node in self._constants or node in self._done or lowering.is_free(node):
                continue
            is_op = node.op == "call_function" and node.target is not operator.getitem
            if not (is_native and is_op and self._adds(node)):
                self._leave_to_torch(node)
            self._done.add(node)
            if (
                node.target is WEIGHT_GRAD
                and sum(map(_element_count, self._region.stored)) > most_held
            ):
                self._end_region()
        self._run = fx.GraphModule(module, self._graph).forward

    def bind(self, constants: Sequence[Tensor]) -> list[Any]:
        return [binder(constants) for binder in self._binders]

    def run(self, bound: list[Any], inputs: list[Any]) -> Any:
        for left in self._reports if planning.recordings else ():
            planning.record(left)
        return self._run(bound, inputs)

    def _adds(self, node: fx.Node) -> bool:
        count = len(self._region.added)
        try:
            self._region.add(node)
        except steps.UnsupportedError as reason:
            if not (nodes.name(node).startswith(_SILENT) or _reports_itself(node)):
                fakes = filter(torch.is_tensor, map(nodes.value, node.all_input_nodes))
                shapes = ", ".join("x".join(map(str, fake.shape)) for fake in fakes)
                name, layer = nodes.name(node) or str(node.target), lowering.layer_of(node)
                self._reports.append(
                    planning.Choice(name, shapes, "torch", layer=layer, reason=str(reason))
                )
            return False
        self._done.update(self._region.added[count:])
        return True

    def _leave_to_torch(self, node: fx.Node) -> None:
        if node.op == "call_function" and node.is_impure():  # it may write what the region reads
            self._end_region()
        self._copy(node)

    def _bind(self, binder: Callable[[Sequence[Tensor]], Any]) -> fx.Node:
        self._binders.append(binder)
        return self._graph.call_function(operator.getitem, (self._bound, len(self._binders) - 1))

    def _copy(self, node: fx.Node) -> fx.Node:
        """The node as torch has it."""
        if node not in self._copies and node in self._region.added:
            self._end_region()
        if node in self._copies:
            return self._copies[node]
        if node in self._constants:
            copy = self._bind(operator.itemgetter(self._constants[node]))
        elif node.target is edges.edge:
            copy, order = self._copy(node.args[0]), nodes.order(nodes.value(node))  # type: ignore[arg-type]
            if self._orders.get(node.args[0]) != order:
                copy = self._graph.call_function(laid_out, (copy, order))
        else:
            copy = self._graph.node_copy(node, self._copy)
            copy.meta = {}
            if node.target in (aten.view.default, aten._unsafe_view.default):
                copy.target = aten.reshape.default
        self._copies[node] = copy
        return copy

    def _is_read_later(self, node: fx.Node) -> bool:
        return any(
            self._is_read_later(reader) if lowering.is_free(reader) else reader not in self._done
            for reader in node.users
        )

    def _end_region(self) -> None:
        region, self._region = self._region, lowering.Lowering(self._constants)
        results = [node for node in region.added if self._is_read_later(node)]
        if not results:
            return
        self._orders |= {node: _order_of(node) for node in results}
        outputs = [region.output(node, node.name, self._orders[node]) for node in results]
        values = steps.ancestors([output.value for output in outputs])
        inputs = {value: self._given(value.source) for value in values if value.kind == "input"}
        inputs |= self._missing_sizes(values, inputs)
        data, constants, layers = words.write([("", value) for value in inputs], outputs)
        own = {value.inputs[1] for value in values if value.kind == "convolve"}
        share = sum(_element_count(value.source) for value in own) / max(self._weights, 1)
        unbound = Region(data, layers, int(share * native.SHARED_PACKING_BYTES))
        sources: list[Any] = [
            self._constants.get(value.source, value.source) for value in constants
        ]
        bound = self._bind(
            lambda given: unbound.bind([given[s] if type(s) is int else s for s in sources])
        )
        call = self._graph.call_method("run", (bound, *inputs.values()))
        for number, node in enumerate(results):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, number))
            if lowering.is_complex(node):
                self._copies[node] = self._graph.call_function(
                    torch.view_as_complex, (self._copies[node],)
                )

    def _given(self, node: fx.Node) -> fx.Node:
        copy = self._copy(node)
        return self._graph.call_function(_pairs, (copy,)) if lowering.is_complex(node) else copy

    def _missing_sizes(self, values: list[steps.Value], inputs: Any) -> dict[steps.Value, fx.Node]:
        sizes = [size for value in values for size in (*value.sizes, *value.shape)]
        missing = {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}
        missing -= {linear_symbol(size) for value in inputs for size in value.shape}
        found = {}
        for node in self._source.find_nodes(op="placeholder") if missing else ():
            fake = nodes.value(node)
            for axis, size in enumerate(fake.shape if isinstance(fake, Tensor) else [fake]):
                if (
                    isinstance(size, torch.SymInt)
                    and (symbol := linear_symbol(size.node.expr)) in missing
                ):
                    missing.remove(symbol)
                    length = self._copy(node)
                    if isinstance(fake, Tensor):
                        length = self._graph.call_method("size", (length, axis))
                    value = steps.Value("input", (0, size.node.expr), torch.uint8)
                    found[value] = self._graph.call_function(_of_length, (length,))
        return found


def _element_count(node: Any) -> int:
    fake = nodes.value(node)
    return (
        nodes.example(fake.numel())
        if isinstance(fake, Tensor) and not nodes.has_data_dependent_size(fake)
        else 0
    )


def _reports_itself(node: fx.Node) -> bool:
    return nodes.is_ours(node) and nodes.name(node) != "interpolate"


def _order_of(node: fx.Node) -> list[int]:
    marks = [reader for reader in node.users if reader.target is edges.edge]
    is_free = not marks and edges.takes_any_strides(node) and not lowering.is_complex(node)
    return [] if is_free else nodes.order(nodes.value([*marks, node][0]))
