"""Leaves uncomputed the cells that only a later crop would have read.

A *margin* is the number of cells that nothing needs, before and after each spatial axis in turn.
Margins flow backwards through crops, pointwise ops and chains, and each of those then shrinks.
"""

import math
from typing import Any

from torch import Tensor, fx

from dilconv._passes import edges, nodes, padding
from dilconv._passes.chain import OP, Chain
from dilconv._passes.nodes import aten

Margin = list[int]
_PADDING = "dilconv_padding"  # in a chain's meta, until it shrinks
_MOST_KEPT = 0.9  # of a result that is filled up again, or the filling costs more than is saved


def skip_cropped_cells(graph: fx.Graph) -> None:
    if not any(map(_crop, graph.nodes)):
        return
    margins: dict[fx.Node, Margin] = {}
    reads: dict[fx.Node, dict[fx.Node, Margin]] = {}  # by reader: the margin of each operand
    for node in reversed(graph.nodes):
        if not _is_image(node) or not node.users:
            continue
        none = [0] * (2 * nodes.value(node).dim() - 4)
        wanted = [reads.get(reader, {}).get(node, none) for reader in node.users]
        margin = [min(cells) for cells in zip(*wanted, strict=True)]
        if (any(margin) or _crop(node)) and (found := _operand_margins(node, margin)) is not None:
            margins[node], reads[node] = margin, found
    with nodes.without_guards(graph):
        for node in reversed(list(reads)):
            _shrink(node, reads[node], margins)


def _is_image(node: Any) -> bool:
    tensor = nodes.value(node)
    return isinstance(tensor, Tensor) and 3 <= tensor.dim() <= 5 and not nodes.depends_on_data(node)


def _crop(node: fx.Node) -> Margin | None:
    growth = padding.growth(node) if nodes.name(node) == "slice" and _is_image(node) else None
    is_kept = growth and nodes.example(nodes.value(node).numel()) > 0
    return [-cells for cells in growth[1]] if growth and is_kept else None


def _is_only_returned(node: fx.Node) -> bool:
    return all(r.op == "output" or (_crop(r) and _is_only_returned(r)) for r in node.users)


def _operand_margins(node: Any, margin: Margin) -> dict[fx.Node, Margin] | None:
    """None if the node has to be computed whole."""
    if crop := _crop(node):
        return {node.args[0]: [a + b for a, b in zip(crop, margin, strict=True)]}
    if node.target is OP:
        chain = Chain.of(node)
        found = _window(chain, nodes.value(node), margin)
        if found is None or chain.side_input is chain.input:
            return None
        node.meta[_PADDING] = found[1]
        return {chain.input: found[0], **({chain.side_input: margin} if chain.side_input else {})}
    shape = nodes.value(node).shape
    if node.target is edges.edge:
        traced = map(nodes.example, shape[2:])
        kept = math.prod(1 - sum(margin[2 * a : 2 * a + 2]) / n for a, n in enumerate(traced))
        return {node.args[0]: margin} if kept <= _MOST_KEPT and _is_only_returned(node) else None
    joins = node.target is aten.cat.default and nodes.arguments(node)["dim"] % len(shape) < 2
    if not (joins or edges.is_pointwise(node)) or not edges.takes_any_strides(node):
        return None
    found_margins = {}
    for operand in node.all_input_nodes:
        sizes = [nodes.static(n) for n in getattr(nodes.value(operand), "shape", ())]
        spatial = ([1] * len(shape) + sizes)[2 - len(shape) :]
        own = [0 if spatial[i // 2] == 1 else cells for i, cells in enumerate(margin)]
        if any(own) and len(sizes) != len(shape):
            return None
        if any(own):
            found_margins[operand] = own
    return found_margins


def _window(chain: Chain, result: Tensor, margin: Margin) -> tuple[Margin, list[int]] | None:
    """The input's margin and the padding that give the result this margin."""
    if chain.transposed or not chain.causal or not all(type(n) is int for n in chain.padding):
        return None
    input, weight = nodes.value(chain.input), nodes.value(chain.weight)
    spare: list[Any] = []
    for axis, stride in enumerate(chain.stride):
        (lo, hi), size = margin[2 * axis : 2 * axis + 2], input.shape[axis + 2]
        span = (weight.shape[axis + 2] - 1) * chain.dilation[axis] + 1
        start = lo * stride - chain.padding[2 * axis]
        end = (result.shape[axis + 2] - hi - 1) * stride + span - chain.padding[2 * axis]
        if min(nodes.example(end), nodes.example(size)) <= max(start, 0):
            return None
        spare += [start, nodes.static(size - end) if hi else -chain.padding[2 * axis + 1]]
    if None in spare:
        return None
    return [max(cells, 0) for cells in spare], [max(-cells, 0) for cells in spare]


def _shrink(node: Any, reads: dict[fx.Node, Margin], margins: dict[fx.Node, Margin]) -> None:
    """Its operands have shrunk already."""
    build, margin = nodes.Builder(node), margins[node]
    parts = {}
    for operand, wanted in reads.items():
        part, gone = operand, margins.get(operand, [0] * len(wanted))
        for axis in range(len(wanted) // 2):
            lo, hi = (wanted[i] - gone[i] for i in (2 * axis, 2 * axis + 1))
            part = build(aten.slice.Tensor, part, axis + 2, lo, -hi or None) if lo or hi else part
        parts[operand] = part
    if node.target is edges.edge:  # the result keeps its strides, so its margin is filled
        pads = [cells for axis in range(len(margin), 0, -2) for cells in margin[axis - 2 : axis]]
        node.args = (build(aten.constant_pad_nd.default, *parts.values(), pads),)
        margins[node] = [0] * len(margin)
        return
    if nodes.name(node) == "slice":
        node.target, node.args, node.kwargs = aten.alias.default, (*parts.values(),), {}
    else:
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda n: parts.get(n, n))
    if node.target is OP:
        nodes.update(node, padding=node.meta.pop(_PADDING))
    nodes.evaluate(node)
    node.meta[nodes.MOVED] = True
