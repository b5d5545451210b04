"""Folds into each chain the scale, shift and activation before it, if only chains read them.

A weight gradient takes the same prologue as its chain.
"""

import re
from typing import Any

from torch import fx

from dilconv._passes import activations, affine, edges, nodes
from dilconv._passes.chain import OP, WEIGHT_GRAD, Chain, chains
from dilconv._passes.nodes import aten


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
        if any(map(nodes.is_backward, readers)) and not (
            nodes.is_backward(input) or nodes.may_be_saved(source)
        ):
            continue
        for reader in readers:
            build, changes = nodes.Builder(reader), dict[str, Any](input=source)
            if activation:
                vectors = affine.Vectors(build, source)
                changes |= {
                    "input_activation": activation.name,
                    "input_slope": activation.slope,
                    "input_slopes": activation.slopes and vectors(activation.slopes),
                    "input_gains": activation.gain and vectors.applied(activation.gain, None),
                }
            if steps:
                changes |= _operands(
                    steps, affine.Vectors(build, source, [s.operand for s in steps])
                )
            nodes.update(reader, **changes)


def _operands(steps: list[affine.Step], vectors: affine.Vectors) -> dict[str, Any]:
    centre = scale = shift = None
    if not steps[0].scales:
        (op, operand), *steps = steps
        centre = vectors.applied(
            affine.Step(aten.add if op is aten.sub else aten.sub, operand), None
        )
    for step in steps:
        if step.scales:
            scale = vectors.applied(step, scale)
        else:
            shift = vectors.applied(step, None)
    return {
        "input_centre": centre,
        "input_scale": scale or vectors(1),
        "input_shift": shift or vectors(0),
    }


def _keeps_its_order(steps: list[affine.Step]) -> bool:
    """The kernels subtract, scale and add. To regroup any other order could cancel digits."""
    return bool(re.fullmatch(r"\+?\**\+?", "".join("*" if step.scales else "+" for step in steps)))


def _takes_prologue(reader: fx.Node, input: fx.Node) -> bool:
    if reader.target not in (OP, WEIGHT_GRAD) or input in reader.args[1:]:
        return False
    given = nodes.arguments(reader)
    is_free = given["input_scale"] is None and given["input_activation"] == "none"
    return is_free and nodes.value(input).is_cpu  # CUDA has none


def _is_unshared(node: fx.Node) -> bool:
    activation = activations.after(node)
    return len(node.users) == 1 or activation is not None


def _affine_before(result: fx.Node) -> tuple[fx.Node, list[affine.Step]]:
    """The earliest tensor of which `result` is a scale and shift, with no other reader between."""
    dtype = nodes.value(result).dtype
    found: tuple[fx.Node, list[affine.Step]] = result, []
    node, steps = found
    while node is result or nodes.sole_reader(node):
        options = (
            (source, affine.steps(node, source, dtype, per_sample=True))
            for source in node.all_input_nodes
        )
        source, earlier = next(((s, e) for s, e in options if e is not None), (node, None))
        if earlier is None or not _keeps_its_order(earlier + steps):
            break
        node, steps = source, earlier + steps
        if nodes.alike(node, result):
            found = node, steps
    return found
