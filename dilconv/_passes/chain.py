"""A node of `dilconv::conv_chain`, in a form that passes can read and extend."""

import dataclasses
from typing import Any

from torch import fx

from dilconv._ops.conv import ops
from dilconv._passes import nodes

OP, WEIGHT_GRAD = ops.conv_chain, ops.chain_weight_grad


@dataclasses.dataclass(kw_only=True)
class Chain:
    """The op's arguments, in its order. Tensors are nodes."""

    input: Any
    weight: Any
    bias: Any = None
    side_input: Any = None
    conv_scale: Any = None
    input_scale: Any = None
    input_shift: Any = None
    stride: list[int]
    padding: list[Any]  # lo and hi of each axis in turn
    dilation: list[int]
    groups: int
    padding_rule: str = "explicit"
    transposed: bool = False
    output_padding: list[int] = dataclasses.field(default_factory=list)
    input_activation: str = "none"
    input_slope: float = 0.0
    activation: str = "none"
    negative_slope: float = 0.0
    side_after_activation: bool = False
    dim_order: list[int] = dataclasses.field(default_factory=list)
    frozen: int = 0
    input_centre: Any = None
    input_slopes: Any = None
    input_gains: Any = None
    causal: list[int] = dataclasses.field(default_factory=list)
    packing_bytes: int = 0
    slope: Any = None

    @classmethod
    def of(cls, node: fx.Node) -> "Chain":
        given = nodes.arguments(node)
        own: Any = {k: list(v) if isinstance(v, list | tuple) else v for k, v in given.items()}
        return cls(**own)

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @property
    def has_prologue(self) -> bool:
        return self.input_scale is not None or self.input_activation != "none"

    def replace(self, last: fx.Node, like: fx.Node | None = None) -> fx.Node:
        """Takes the place of the node whose value it computes, where all its operands exist."""
        result = nodes.value(last)
        self.dim_order = nodes.order(result)
        self.output_padding = self.output_padding or [0] * len(self.stride)
        node = nodes.Builder(last, like).add(OP, self.args, {}, result)
        nodes.replace(last, node)
        return node


def chains(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target is OP]
