"""Keeps integer signals exact, though a stream holds every signal in one floating type.

That is float64 where integers may be large, and steps check that their results are not too large.
"""

from collections.abc import Mapping, Sequence

import torch

from dilconv._stream.graph import Edge, Node, Origin
from dilconv._stream.steps import Step

_WIDE = (torch.int32, torch.int64)
_MOVES = {"reshape", "slice", "select", "permute", "transpose", "t", "expand", "repeat", "pad"}
_MOVES |= {"cat", "stack", "flip", "unfold", "_to_copy", "assignment"}
_ARITHMETIC = {"add", "sub", "mul", "div"}


def _tolerates_rounding(user: Node, edge: Edge) -> bool:
    """Whether it is content with an integer as float32 holds it."""
    dtype = user.dtypes[0]
    if dtype.is_floating_point:
        return True  # it rounds the integer itself, or looks it up in a far shorter table
    if user.name in _ARITHMETIC and not user.arguments.get("rounding_mode"):
        return user.origin == edge.node.origin == Origin.COUNT  # as a running mean's divisor
    return user.name in _MOVES and dtype in _WIDE


def settle(steps: Mapping[Node, Sequence[Step]], outputs: Sequence[Edge]) -> torch.dtype:
    """The stream's type. `steps` has each node that gives a signal, in order."""
    large: set[Node] = set()
    needs_float64 = any(torch.float64 in node.dtypes for node in steps)
    for node in steps:
        edges = [edge for edge in node.edges() if edge.node in large]
        needs_float64 |= not all(_tolerates_rounding(node, edge) for edge in edges)
        is_source = node.name in ("input", "cumsum", "scan") or node.origin <= Origin.COUNT
        if node.dtypes[0] in _WIDE and (edges or is_source):
            large.add(node)
            needs_float64 |= node.name in ("cumsum", "scan")
    needs_float64 |= any(edge.node in large for edge in outputs)
    for node, own in steps.items():
        # A float's whole part is exact, however large.
        if node.dtypes[0] in _WIDE and node.name not in ("_to_copy", "argmax", "argmin"):
            for step in own:
                step.is_integer = needs_float64 or node not in large
    return torch.float64 if needs_float64 else torch.float32
