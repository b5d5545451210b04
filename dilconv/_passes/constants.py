"""Splits off the part of a graph that depends on its weights alone, to be computed once."""

import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from dilconv._passes import edges, nodes
from dilconv._passes.chain import Chain, chains
from dilconv._runtime import private
from dilconv._runtime.library import native

_SMALL = 1 << 16  # elements: a larger constant is kept only if it is no larger than its sources


class Constants(NamedTuple):
    """Each of `results`, in a graph of its own that takes `weights`, is one of `placeholders`."""

    placeholders: list[fx.Node]
    weights: dict[fx.Node, int]  # with their positions
    results: list[fx.Node]

    def sources(self, number: int) -> set[int]:
        """The positions of the weights that a constant depends on."""
        return {self.weights[n] for n in _ancestors(self.results[number]) if n in self.weights}

    def compute(self, number: int, weights: Sequence[Tensor]) -> Tensor:
        """A tensor that shares no memory with the weights, and holds no subnormal."""
        known: dict[fx.Node, Any] = {}
        with torch.inference_mode(False), torch.no_grad(), private.without_autocast():
            for node in _ancestors(self.results[number]):
                if node in self.weights:
                    known[node] = weights[self.weights[node]]
                else:
                    args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
                    known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            return _own_copy(known[self.results[number]], nodes.value(self.placeholders[number]))


def _ancestors(result: fx.Node) -> list[fx.Node]:
    """With itself, in the graph's order."""
    found = [result]
    for node in found:
        found += [source for source in node.all_input_nodes if source not in found]
    return sorted(found)


def _own_copy(tensor: Tensor, fake: Tensor) -> Tensor:
    shape, strides = ([*map(nodes.static, sizes)] for sizes in (fake.shape, fake.stride()))
    copy = torch.empty_strided(shape, strides, dtype=fake.dtype, device=tensor.device)  # type: ignore[arg-type]
    copy.copy_(tensor)
    if copy.dtype in nodes.FLOATS:  # float16 is computed in float32, where it is never subnormal
        tiny = torch.finfo(torch.promote_types(copy.dtype, torch.float32)).tiny
        copy.masked_fill_(copy.abs() < tiny, 0)
    return copy


def _tensors(node: fx.Node) -> list[Any]:
    return private.tree_leaves(nodes.value(node))


def can_hold(node: fx.Node) -> bool:
    """Whether the node's value is plain tensors of fixed sizes."""
    return all(
        isinstance(tensor, Tensor)
        and tensor.layout == torch.strided
        and None not in map(nodes.static, (*tensor.shape, *tensor.stride()))
        for tensor in _tensors(node)
    )


def is_dense(node: fx.Node) -> bool:
    tensor = nodes.value(node)
    return isinstance(tensor, Tensor) and tensor.permute(nodes.order(tensor)).is_contiguous()


def _is_foldable(node: Any) -> bool:
    if node.target in (operator.getitem, edges.edge):
        return can_hold(node)
    if (
        not nodes.name(node)
        or node.is_impure()
        or torch.Tag.nondeterministic_seeded in node.target.tags
    ):
        return False
    if "empty" in nodes.name(node) or "inductor" in nodes.name(node) or not can_hold(node):
        return False
    read = sum(t.numel() for each in node.all_input_nodes for t in _tensors(each))
    return nodes.is_view(node) or sum(t.numel() for t in _tensors(node)) <= max(read, _SMALL)


def changing_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory the graph writes, or hands to its caller, who may write it."""
    written = [node.args[0] for node in graph.nodes if edges.writes(node)]
    handed = [node.args[1] for node in graph.nodes if nodes.name(node) == "set_"]
    return set(map(nodes.base, (*written, *handed, *graph.output_node().all_input_nodes)))


def _hand_out_copy(node: fx.Node) -> bool:
    """Frees a result to be a constant. Hooks for weight norm and pruning make weights results."""
    output = node.graph.output_node()
    others = [reader for reader in node.users if reader is not output]
    if not (others and is_dense(node)) or nodes.is_view(node):
        return False
    if any(nodes.is_view(reader) or edges.writes(reader) for reader in others):
        return False
    output.replace_input_with(node, nodes.Builder(output, node)(nodes.aten.clone.default, node))
    return True


def split_constants(graph: fx.Graph, weights: Sequence[fx.Node], *, greedy: bool) -> Constants:
    """Replaces `weights`, placeholders that seldom change, by ones for what is computed from them.

    The new placeholders come first. Indices and masks that need no weight become constants too if
    we read them, or if `greedy`: generated code computes them faster than it loads them.
    """
    changing = changing_inputs(graph)
    constant, weighted = set(weights), set(weights)
    for node in list(graph.nodes):
        inputs = node.all_input_nodes
        if not (constant.issuperset(inputs) and _is_foldable(node)):
            continue
        if nodes.base(node) not in changing or _hand_out_copy(node):
            constant.add(node)
            if not weighted.isdisjoint(inputs):
                weighted.add(node)
    for node in chains(graph):
        chain = Chain.of(node)
        if chain.weight in constant and node not in constant and is_dense(chain.weight):
            nodes.update(node, frozen=1)

    kept: dict[fx.Node, None] = {}

    def keep(node: Any) -> None:
        if is_dense(node):
            kept[node] = None
        else:
            for source in node.all_input_nodes:
                keep(source)

    for node in graph.nodes:
        if node not in constant:
            for source in node.all_input_nodes:
                if source in (constant if greedy or nodes.is_ours(node) else weighted):
                    keep(source)

    recipe, copies = fx.Graph(), {}
    for node in weights:
        copies[node] = recipe.placeholder(node.name)
    for node in graph.nodes:
        if node in constant and node not in copies:
            copies[node] = recipe.node_copy(node, copies.__getitem__)

    placeholders = []
    first = next(iter(graph.nodes))
    for node in kept:
        with graph.inserting_before(first):
            placeholder = graph.placeholder(f"frozen_{node.name}")
        placeholder.target = placeholder.name
        fake = nodes.value(node)
        with fake.fake_mode:
            placeholder.meta["val"] = fake.new_empty_strided(fake.shape, fake.stride())
        node.replace_all_uses_with(placeholder)
        placeholders.append(placeholder)
    graph.eliminate_dead_code()
    for node in weights:
        graph.erase_node(node)
    positions = {copies[node]: position for position, node in enumerate(weights)}
    return Constants(placeholders, positions, [copies[node] for node in kept])


def share_packing_bytes(graph: fx.Graph) -> None:
    """Gives each frozen chain the room for packed weights that pays best at the traced sizes."""

    def example(node: fx.Node) -> Any:
        fake = nodes.value(node)
        if not isinstance(fake, Tensor):
            return nodes.example(fake)
        shape, strides = ([*map(nodes.example, sizes)] for sizes in (fake.shape, fake.stride()))
        return SimpleNamespace(
            shape=shape,
            stride=lambda: strides,
            dtype=fake.dtype,
            device=fake.device,
            layout=fake.layout,
        )

    frozen = [node for node in chains(graph) if Chain.of(node).frozen and nodes.value(node).is_cpu]
    shares = native.share_packing_bytes(
        [tuple(fx.map_arg(Chain.of(node).args, example)) for node in frozen]
    )
    for node, share in zip(frozen, shares, strict=True):
        nodes.update(node, packing_bytes=share)
