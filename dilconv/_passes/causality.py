"""Records on each convolution the axes along which it must not read ahead, even by rounding.

An op infers them from its padding, which later passes change, and cannot see a model's own.
"""

from typing import Any

import torch
from torch import fx

from dilconv._ops.descriptor import resolve_pads
from dilconv._passes import edges, nodes
from dilconv._passes.chain import OP, WEIGHT_GRAD

_PADS = ("constant_pad_nd", "reflection_pad", "replication_pad")


def mark_causal_axes(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target is torch.ops.dilconv.conv_weight_grad.default:
            node.target, node.args = WEIGHT_GRAD, (*node.args, [], "none", 0.0)
        if node.target in (OP, WEIGHT_GRAD):
            _mark(node, nodes.arguments(node))


def _mark(node: fx.Node, given: dict[str, Any]) -> None:
    weight = nodes.value(given.get("weight", node))
    kernel = [nodes.example(taps) for taps in weight.shape[2:]]
    own: list[Any] = [nodes.example(nodes.value(n)) for n in given["padding"]]
    added = _added_cells(given["input"], len(kernel))
    if given["padding_rule"] == "applied":
        added, own = own, [0] * len(own)
        nodes.update(node, padding=own, padding_rule="explicit")
    elif given["padding_rule"] != "explicit":
        geometry: Any = [
            given[k] for k in ("stride", "padding", "dilation", "groups", "padding_rule")
        ]
        pairs = resolve_pads(geometry, nodes.value(given["input"]).shape[2:], weight.shape[2:])
        own = [nodes.static(cells) for pair in pairs for cells in pair]
        if None in own:
            return
        nodes.update(node, padding=own, padding_rule="explicit")
    if given.get("transposed") or given["causal"]:
        return
    total = [mine + theirs for mine, theirs in zip(own, added, strict=True)]
    causal = []
    for axis, taps in enumerate(kernel):
        lo, hi = total[2 * axis : 2 * axis + 2]
        # A model that pads evenly by itself means what the op's own padding would.
        pads = total if hi >= lo else own
        is_bare = pads[2 * axis : 2 * axis + 2] == [0, 0] and (len(kernel) == 1 or any(total))
        causal.append(int(lo >= (taps - 1) * given["dilation"][axis] or is_bare))
    nodes.update(node, causal=causal)


def _added_cells(node: Any, rank: int) -> list[int]:
    """What the model put before and after each axis, in the traced call."""
    cells = [0] * (2 * rank)
    while isinstance(node, fx.Node) and nodes.value(node).dim() == rank + 2:
        name, given = nodes.name(node), nodes.arguments(node) if nodes.name(node) else {}
        if name.startswith(_PADS):
            for i, count in enumerate(given["pad" if "pad" in given else "padding"][: 2 * rank]):
                cells[2 * (rank - 1 - i // 2) + i % 2] += max(nodes.example(nodes.value(count)), 0)
            node = given["self"]
        elif name == "_unsafe_index" and "_pad" in str(node.meta.get("original_aten")):
            source = given["self"]  # Inductor's spelling, by positions that start before 0
            for axis, index in enumerate(given["indices"][2:]):
                while index and nodes.name(index) != "iota":
                    index = next(
                        n for n in index.all_input_nodes if torch.is_tensor(nodes.value(n))
                    )
                if index:
                    lo = -nodes.example(nodes.value(index.kwargs["start"]))
                    grown = nodes.value(node).shape[axis + 2] - nodes.value(source).shape[axis + 2]
                    cells[2 * axis] += lo
                    cells[2 * axis + 1] += nodes.example(grown) - lo
            node = source
        elif name == "cat" and (axis := given["dim"] % (rank + 2)) >= 2:
            # State comes in front of the signal, and circular padding surrounds it.
            parts = [part for part in given["tensors"] if nodes.value(part).dim() == rank + 2]
            signal = 1 if len(parts) == 3 and parts[0].args[:1] == (parts[1],) else len(parts) - 1
            for i, part in enumerate(parts):
                if i != signal:
                    cells[2 * (axis - 2) + (i > signal)] += nodes.example(
                        nodes.value(part).shape[axis]
                    )
            node = parts[signal]
        elif node.target is edges.edge or nodes.is_cast(node) or edges.is_pointwise(node):
            shape = nodes.value(node)
            tensors = (n for n in node.all_input_nodes if isinstance(nodes.value(n), torch.Tensor))
            node = next((n for n in tensors if nodes.same_shape(nodes.value(n), shape)), None)
        else:
            break
    return cells
