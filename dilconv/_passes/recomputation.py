"""Has the backward pass compute again what is cheap, so that the forward pass saves less.

Whatever a node of the backward pass reads of the forward pass is saved. Between a convolution and
the next that is one tensor: norms and activations follow from it while it is in cache.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from dilconv._passes import edges, nodes
from dilconv._passes.chain import OP, WEIGHT_GRAD

_MOST_NODES = 8  # that are computed again for one reader
# A tensor that is compared with another, as for the gradient of a maximum, must keep its last bit.
_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")


def recompute_in_backward(graph: fx.Graph) -> None:
    forward = [node for node in graph.nodes if node.op != "output" and not nodes.is_backward(node)]
    for node in reversed(forward):
        is_view = nodes.is_op(node) and nodes.is_view(node) and edges.takes_any_strides(node)
        if (
            is_view
            and isinstance(nodes.value(node), Tensor)
            and (readers := nodes.backward_readers(node))
        ):
            copy = _copied([node], min(readers))
            for reader in readers:
                reader.replace_input_with(node, copy)
    saved = {
        node.args[0]
        for node in forward
        if nodes.name(node) == "moments" and nodes.may_be_saved(node.args[0])
    }
    for node in forward:
        readers = nodes.backward_readers(node)
        cheap = [reader for reader in readers if _computes_in_passing(reader)]
        is_needed = node in saved or (len(cheap) < len(readers) and not _may_fold(node))
        recipe = _recipe(node, saved) if cheap and not is_needed else []
        for reader in cheap if recipe else ():
            reader.replace_input_with(node, _copied(recipe, reader))
        if is_needed or (cheap and not recipe):
            saved.add(node)
    graph.eliminate_dead_code()


def steady_inputs(graph: fx.Graph) -> set[fx.Node]:
    """Those that eager mode saves too, so that a model may not write them before its backward pass.

    The graph is not yet rewritten.
    """
    writers = [n for n in graph.nodes if edges.writes(n) and not nodes.is_backward(n)]
    return _saved_inputs(graph) - {nodes.base(node.args[0]) for node in writers}


def copy_changing_inputs(graph: fx.Graph, steady: set[fx.Node]) -> None:
    """The backward pass gets copies of the inputs that may be written before it runs."""
    forward = [node for node in graph.nodes if not nodes.is_backward(node)]
    changing = _saved_inputs(graph) - steady
    first = next(node for node in graph.nodes if node.op != "placeholder")
    copies: dict[fx.Node, fx.Node] = {}
    for node in (each for each in forward if nodes.base(each) in changing):
        if node in changing:
            build = nodes.Builder(first)
            copy = build(nodes.aten.clone.default, node)
            copies[node] = build.add(edges.edge, (copy,), {}, nodes.value(copy))
        else:
            args = copies[node.args[0]], *node.args[1:]
            copies[node] = nodes.Builder(node).add(
                node.target, args, node.kwargs, nodes.value(node)
            )
        for reader in nodes.backward_readers(node):
            if not edges.writes(reader):
                reader.replace_input_with(node, copies[node])


def keep_readers_of_changing_inputs(graph: fx.Graph, steady: set[fx.Node]) -> None:
    """The splitter that follows checkpoints would compute them again, if they are cheap."""
    for node in filter(nodes.is_op, graph.nodes):
        sources = {nodes.base(each) for each in node.all_input_nodes} - steady
        if any(map(_is_input, sources)) and not (nodes.is_view(node) or nodes.is_backward(node)):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _is_input(node: fx.Node) -> bool:
    return node.op == "placeholder" and isinstance(nodes.value(node), Tensor)


def _saved_inputs(graph: fx.Graph) -> set[fx.Node]:
    read = {nodes.base(node) for node in graph.nodes if nodes.backward_readers(node)}
    return set(filter(_is_input, read))


def _computes_in_passing(reader: fx.Node) -> bool:
    if nodes.name(reader) in _COMPARISONS and isinstance(reader.args[1], fx.Node):
        return False
    return edges.is_pointwise(reader) and edges.takes_any_strides(reader)


def _may_fold(node: fx.Node) -> bool:
    """Whether it is likely to become the prologue of a convolution and of its weight gradient."""
    return edges.is_pointwise(node) and all(
        (reader.target in (OP, WEIGHT_GRAD) and reader.args[0] is node)
        or (nodes.is_backward(reader) and _computes_in_passing(reader))
        for reader in node.users
    )


def _recipe(result: fx.Node, saved: set[Any]) -> list[fx.Node]:
    """The pointwise nodes that give it from one saved tensor of its shape and smaller ones."""
    found, sources = [result], set()
    for node in found:
        if not _is_repeatable(node) or len(found) > _MOST_NODES:
            return []
        for operand in node.all_input_nodes:
            tensor = nodes.value(operand)
            if isinstance(tensor, Tensor) and nodes.same_shape(tensor, nodes.value(result)):
                if operand in saved:
                    sources.add(operand)
                elif operand not in found:
                    found.append(operand)
    return sorted(found) if len(sources) == 1 else []


def _is_repeatable(node: Any) -> bool:
    if not (_computes_in_passing(node) or nodes.name(node) == "convert_element_type"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return not is_random and nodes.is_computed(nodes.value(node))


def _copied(recipe: list[fx.Node], reader: fx.Node) -> fx.Node:
    build, copies = nodes.Builder(reader), dict[fx.Node, fx.Node]()
    for node in recipe:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
        copies[node] = build.add(node.target, args, kwargs, nodes.value(node))
    return copies[recipe[-1]]
