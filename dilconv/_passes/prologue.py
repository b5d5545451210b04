"""Folds into each chain the scale, shift and activation before it, if only chains read them."""

from torch import fx

from dilconv._passes import activations, affine, edges, nodes
from dilconv._passes.chain import OP, Chain, chains


def fold_prologues(graph: fx.Graph, *, compiled: bool) -> None:
    for input in dict.fromkeys(Chain.of(node).input for node in chains(graph)):
        readers = list(input.users)
        if not all(_takes_prologue(reader, input) for reader in readers):
            continue
        activation = activations.before(input)
        source = activation.source if activation else input
        steps: list[affine.Step] = []
        if not activation or set(source.users) <= {input, *activation.interior}:
            source, steps = _affine_before(source)
        # Inductor does all this for free while it writes a pointwise result.
        if source is input or (compiled and edges.is_pointwise(source) and _is_unshared(source)):
            continue
        for reader in readers:
            chain = Chain.of(reader)
            chain.input = source
            if activation:
                chain.input_activation, chain.input_slope = activation.name, activation.slope
            if steps:
                total = affine.Affine(nodes.Builder(reader), nodes.value(source), None, None)
                for step in steps:
                    total.apply(step)
                chain.input_scale = total.scale or total.vector(1)
                chain.input_shift = total.shift or total.vector(0)
            reader.args = chain.args


def _takes_prologue(reader: fx.Node, input: fx.Node) -> bool:
    if reader.target is not OP or input in reader.args[1:]:
        return False
    return nodes.value(input).is_cpu and not Chain.of(reader).has_prologue  # CUDA has none


def _is_unshared(node: fx.Node) -> bool:
    activation = activations.after(node)
    return len(node.users) == 1 or activation is not None


def _affine_before(result: fx.Node) -> tuple[fx.Node, list[affine.Step]]:
    """The earliest tensor of which `result` is a scale and shift, with no other reader between."""
    dtype = nodes.value(result).dtype
    found: tuple[fx.Node, list[affine.Step]] = result, []
    node, steps = found
    while node is result or nodes.sole_reader(node):
        options = ((source, affine.steps(node, source, dtype)) for source in node.all_input_nodes)
        source, earlier = next(((s, e) for s, e in options if e is not None), (node, None))
        if earlier is None:
            break
        node, steps = source, earlier + steps
        if nodes.alike(node, result):
            found = node, steps
    return found
