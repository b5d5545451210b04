"""Removes the nodes that give back their input: copies, dropout in eval mode, whole slices."""

from typing import Any

import torch
from torch import fx

from dilconv._passes import edges, nodes

_IDENTITIES_AT_ONE_SHAPE = ("clone", "alias", "detach", "slice", "expand", "view", "_unsafe_view")
_PADS = ("reflection_pad", "replication_pad")  # and their gradients


def remove_restridings(graph: fx.Graph) -> None:
    """ATen's global average gives its axes of size 1 new strides, which moves nothing."""
    for node in graph.find_nodes(op="call_function", target=nodes.aten.as_strided.default):
        old, new = nodes.value(node.args[0]), nodes.value(node)
        steps = zip(new.shape, old.stride(), new.stride(), strict=False)
        is_same = all(nodes.static(n) == 1 or nodes.static(a - b) == 0 for n, a, b in steps)
        if (
            nodes.alike(node, node.args[0])
            and is_same
            and nodes.arguments(node)["storage_offset"] is None
        ):
            nodes.replace(node, node.args[0])


def remove_identities(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if nodes.name(node) == "_assert_tensor_metadata":
            if nodes.arguments(node)["stride"] is not None or node.args[0].op != "placeholder":
                graph.erase_node(node)  # it holds by construction, and would count as a reader
        elif _is_identity(node):
            nodes.replace(node, node.args[0])


def read_sizes_at_their_source(graph: fx.Graph) -> None:
    """A pointwise result that is asked for its size could not fold into its reader."""
    for node in graph.find_nodes(op="call_function", target=nodes.aten.sym_size.int):
        while edges.is_pointwise(result := node.args[0]):
            operands = (x for x in result.all_input_nodes if torch.is_tensor(nodes.value(x)))
            alike = (x for x in operands if nodes.same_shape(nodes.value(x), nodes.value(result)))
            if (source := next(alike, None)) is None:
                break
            node.update_arg(0, source)


def _is_identity(node: Any) -> bool:
    name = nodes.name(node)
    pads_nothing = name.startswith(_PADS) and all(nodes.static(n) == 0 for n in node.args[-1])
    if not (name in _IDENTITIES_AT_ONE_SHAPE or pads_nothing or nodes.is_cast(node)):
        return False
    owner = nodes.base(node.args[0])
    return (
        nodes.alike(node, node.args[0])
        and edges.takes_any_strides(node)
        and owner.target is not edges.edge
        # A copy may keep an input's old value, or keep two results apart.
        and owner.op == "call_function"
        and edges.takes_any_strides(owner)
        and not any(reader.target is edges.edge for reader in node.users)
    )
