"""Removes the nodes that give back their input: copies, dropout in eval mode, whole slices."""

from typing import Any

from torch import fx

from dilconv._passes import edges, nodes

_IDENTITIES_AT_ONE_SHAPE = ("clone", "alias", "detach", "slice", "expand", "view", "_unsafe_view")


def remove_identities(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if nodes.name(node) == "_assert_tensor_metadata":
            if nodes.arguments(node)["stride"] is not None or node.args[0].op != "placeholder":
                graph.erase_node(node)  # it holds by construction, and would count as a reader
        elif _is_identity(node):
            nodes.replace(node, node.args[0])


def _is_identity(node: Any) -> bool:
    if not (nodes.name(node) in _IDENTITIES_AT_ONE_SHAPE or nodes.is_cast(node)):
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
