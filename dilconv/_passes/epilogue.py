"""Folds into each chain what alone reads its result: crop, scale, shift, sum and activation."""

from torch import fx

from dilconv._passes import activations, affine, nodes, padding
from dilconv._passes.chain import Chain, chains


def fold_epilogues(graph: fx.Graph) -> None:
    for node in chains(graph):
        while True:
            chain = Chain.of(node)
            attempts = (fold(chain, node) for fold in (_crop, _activation, _affine, _sum))
            folded = next(filter(None, attempts), None)
            if not folded:
                break
            first, node = node, chain.replace(folded[-1], like=node)
            for unread in (*reversed(folded[:-1]), first):
                graph.erase_node(unread)


# Each of these extends the chain and returns the nodes that it has taken over, in order.


def _crop(chain: Chain, node: fx.Node) -> list[fx.Node]:
    reader = nodes.sole_reader(node)
    return [reader] if reader and padding.absorb_crop(chain, reader) else []


def _activation(chain: Chain, node: fx.Node) -> list[fx.Node]:
    found = activations.after(node) if chain.activation == "none" else None
    if found is None:
        return []
    chain.activation, chain.negative_slope = found.name, found.slope
    if found.slopes:
        build, dtype = nodes.Builder(found.result), affine.accumulator(nodes.value(node).dtype)
        chain.slope = build.cast(build(nodes.aten.reshape.default, found.slopes, [1]), dtype)
    chain.side_after_activation = False
    return [*sorted(found.interior), found.result]


def _affine(chain: Chain, node: fx.Node) -> list[fx.Node]:
    if chain.activation != "none" or chain.side_input is not None:
        return []
    result = nodes.value(node)
    taken, pending = [node], []
    while reader := nodes.sole_reader(taken[-1]):
        steps = affine.steps(reader, taken[-1], result.dtype)
        if steps is None:
            break
        taken.append(reader)
        pending += steps
        if not nodes.alike(reader, node):
            continue
        is_sum = chain.bias is not None
        for step in pending:
            if is_sum and not affine.distributes(step):
                return []
            is_sum = is_sum or not step.scales
        vectors = affine.Vectors(nodes.Builder(reader, node), node)
        scale, bias = (v and vectors(v) for v in (chain.conv_scale, chain.bias))
        for step in pending:
            scale = vectors.applied(step, scale) if step.scales else scale
            bias = vectors.applied(step, bias) if bias or not step.scales else None
        chain.conv_scale, chain.bias = scale, bias
        return taken[1:]
    return []


def _sum(chain: Chain, node: fx.Node) -> list[fx.Node]:
    add = nodes.sole_reader(node)
    if add is None or add.target is not nodes.aten.add.Tensor or add.kwargs:
        return []
    side = add.args[1 if add.args[0] is node else 0]
    if chain.side_input is not None or side is node or not nodes.alike(side, node):
        return []
    chain.side_input, chain.side_after_activation = side, chain.activation != "none"
    return [add]
