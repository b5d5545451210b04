"""Folds zero padding before a convolution, and cropping after it, into its geometry."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dilconv._passes import nodes
from dilconv._passes.chain import OP, WEIGHT_GRAD, Chain

_EPILOGUE_GRAD = torch.ops.dilconv.epilogue_grad.default


def fold_padding(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target is OP and not Chain.of(node).has_prologue:
            transposed = Chain.of(node).transposed
            while (_absorb_cropped_cells if transposed else _absorb_zeros)(node, 0):
                pass
        elif node.target is WEIGHT_GRAD:
            while _absorb_zeros(node, 0) or _absorb_cropped_cells(node, 1):
                pass
        elif node.target is _EPILOGUE_GRAD and node.args[1] is None:
            grown = growth(node.args[0])  # zeros add nothing to the sums
            if grown and all(isinstance(n, int) and n >= 0 for n in grown[1]):
                node.update_arg(0, grown[0])
    graph.eliminate_dead_code()


def growth(node: Any) -> tuple[fx.Node, list[Any]] | None:
    """The tensor that a node surrounds with zeros, and the cells before and after on each axis.

    A negative number crops. Batch and channels are left out, and must not change.
    """
    name = nodes.name(node)
    if name == "constant_pad_nd":
        given = nodes.arguments(node)
        source, pairs = given["self"], given["pad"]
        cells = [n for last in range(len(pairs), 0, -2) for n in pairs[last - 2 : last]]
        cells = [0] * (2 * nodes.value(node).dim() - len(cells)) + cells
        if given["value"] != 0 and any(nodes.static(n) is None or n > 0 for n in cells):
            return None
    elif name == "slice":
        source = node.args[0]
        cells = [-n for n in _margins(node, source, node)]
    elif name == "slice_scatter" and _is_zeros(node.args[0]):  # the gradient of a slice
        source = node.args[1]
        cells = _margins(node, node, source)
    else:
        return None
    return (source, cells[4:]) if cells and cells[:4] == [0] * 4 else None


def _is_zeros(node: Any) -> bool:
    return nodes.name(node) == "full" and node.args[1] == 0


def _margins(node: fx.Node, whole: fx.Node, part: fx.Node) -> list[int]:
    """The cells on either side of a slice, for every axis. Empty if they vary between calls."""
    given, ndim = nodes.arguments(node), nodes.value(node).dim()
    axis, start = given["dim"] % ndim, nodes.static(given["start"] or 0)
    size = nodes.value(whole).shape[axis]
    outside = nodes.static(size - nodes.value(part).shape[axis])
    if start is not None and start < 0:
        start = nodes.static(torch.sym_max(size + start, 0))
    if given["step"] != 1 or start is None or outside is None or not 0 <= start <= outside:
        return []
    return [0] * (2 * axis) + [start, outside - start] + [0] * (2 * (ndim - axis - 1))


def _reads_instead(node: fx.Node, position: int, source: fx.Node, padding: list[Any]) -> bool:
    given = nodes.arguments(node)
    if given["padding_rule"] != "explicit" or nodes.static(nodes.value(source).numel()) == 0:
        return False
    is_saved = not nodes.is_backward(node.args[position])  # type: ignore[arg-type]
    if is_saved and nodes.is_backward(node) and not nodes.may_be_saved(source):
        return False
    node.update_arg(position, source)
    nodes.update(node, padding=padding)
    return True


def _absorb_zeros(node: fx.Node, position: int) -> bool:
    """Zeros around the input become padding."""
    grown = growth(node.args[position])
    if grown is None:
        return False
    padding = []
    for old, added in zip(nodes.arguments(node)["padding"], grown[1], strict=True):
        if not statically_known_true(nodes.value(added) >= 0):
            return False
        if old != 0 and not (isinstance(old, int) and isinstance(added, int)):
            return False
        padding.append(added if old == 0 else old + added)
    return _reads_instead(node, position, grown[0], padding)


def _without_outputs(given: dict[str, Any], cells: list[Any]) -> list[int] | None:
    """The padding at which a forward pass has so many fewer outputs at each end."""
    if not all(isinstance(n, int) and n >= 0 for n in (*cells, *given["padding"])):
        return None
    padding = [old - cells[i] * given["stride"][i // 2] for i, old in enumerate(given["padding"])]
    return padding if min(padding) >= 0 else None


def _absorb_cropped_cells(node: fx.Node, position: int) -> bool:
    """Zeros around an output gradient are outputs that the forward pass need not have had."""
    grown = growth(node.args[position])
    padding = grown and _without_outputs(nodes.arguments(node), grown[1])
    return bool(grown and padding and _reads_instead(node, position, grown[0], padding))


def absorb_crop(chain: Chain, reader: fx.Node) -> bool:
    """Narrows the chain's result to what `reader` keeps of it, if `reader` is a crop."""
    grown = growth(reader) if nodes.name(reader) != "slice_scatter" else None
    if grown is None or chain.side_input is not None or chain.padding_rule != "explicit":
        return False
    if not all(isinstance(n, int) and n <= 0 for n in grown[1]):
        return False
    cells = [-n for n in grown[1]]
    if chain.transposed:
        padding: Any = [old + n for old, n in zip(chain.padding, cells, strict=True)]
    else:
        padding = _without_outputs(vars(chain), cells)
    if padding is None or nodes.static(nodes.value(reader).numel()) == 0:
        return False
    chain.padding = padding
    return True
