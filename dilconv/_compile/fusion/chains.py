"""Replaces each convolution, batch norm, sum and activation of a graph with one node."""

import operator
from typing import Any

import torch
from torch import fx, nn

from dilconv._compile.fusion.layers import Chain
from dilconv._compile.fusion.tracing import layer_of, may_write_in_place, torch_name
from dilconv._compile.fusion.values import is_opaque
from dilconv._ops.conv import activations
from dilconv._runtime.torch_layers import is_converted, own_classes, pads_its_own_way

_ACTIVATION_LAYERS = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.ELU: "elu",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
}
_BATCH_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def is_plain_convolution(layer: Any) -> bool:
    return (
        isinstance(layer, nn.modules.conv._ConvNd)
        and is_converted(layer)
        and not (own_classes(type(layer)) and pads_its_own_way(layer))
        and all(tensor.is_floating_point() for tensor in layer.parameters())
    )


def has_fixed_statistics(norm: Any) -> bool:
    return (
        type(norm) in (*_BATCH_NORMS.values(), nn.SyncBatchNorm)
        and norm.running_mean is not None
        and not norm.training
    )


def _is_foldable(norm: Any, conv: Any) -> bool:
    return (
        has_fixed_statistics(norm)
        and type(norm) in (_BATCH_NORMS[conv._ndims], nn.SyncBatchNorm)
        and len(norm.running_mean) == conv.out_channels
    )


def _only_reader(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _sum(node: fx.Node | None, value: fx.Node) -> tuple[str, fx.Node] | None:
    """How the node adds something to `value`, and what, if it writes to nothing else."""
    if node is None or len(node.args) != 2 or node.kwargs:
        return None
    left, right = node.args
    if node.target is operator.add or torch_name(node) == "add":
        kind, side = ("conv + side", right) if left is value else ("side + conv", left)
    elif (node.target is operator.iadd or torch_name(node) == "add_") and left is value:
        kind, side = "conv += side", right
    else:
        return None
    is_other = isinstance(side, fx.Node) and side is not value
    return (kind, side) if is_other and any(each is value for each in node.args) else None  # type: ignore[return-value]


class _Merger:
    def __init__(self, root: nn.Module, graph: fx.Graph) -> None:
        self.root, self.graph = root, graph
        self.chains: dict[str, Chain] = {}

    def layer(self, node: fx.Node | None) -> Any:
        """The layer of torch's or ours that the node calls on one input."""
        if (
            node is None
            or node.op != "call_module"
            or is_opaque(node)
            or node.target in self.chains
        ):
            return None
        takes_one = len(node.args) == 1 and isinstance(node.args[0], fx.Node) and not node.kwargs
        return layer_of(self.root, node) if takes_one else None

    def activation(self, node: fx.Node | None) -> tuple[str, float] | None:
        """The name and negative slope of the activation that the node applies."""
        if node is None:
            return None
        if (layer := self.layer(node)) is not None:
            name, settings = _ACTIVATION_LAYERS.get(type(layer), ""), vars(layer)
        elif len(node.args) == 1 and node.all_input_nodes == [node.args[0]]:
            name, settings = torch_name(node).removesuffix("_"), dict(node.kwargs)
        else:
            return None
        slope = settings.get("negative_slope", 0.01)
        standard = (
            isinstance(slope, int | float)
            and settings.get("alpha", 1) == 1
            and settings.get("approximate", "none") == "none"
            and (settings.get("min_val", 0), settings.get("max_val", 6)) == (0, 6)
            and "out" not in settings
        )
        return (name, slope) if name in activations.PUBLIC and standard else None

    def can_delay(self, first: fx.Node, last: fx.Node) -> bool:
        """Whether `first` would read the same input if it ran where `last` does."""
        node = first.next
        while node is not last and not may_write_in_place(self.root, node):
            node = node.next
        return node is last

    def drop_identities(self) -> None:
        for node in list(self.graph.nodes):
            layer = self.layer(node)
            if type(layer) is nn.Identity or (type(layer) in _DROPOUTS and not layer.training):
                node.replace_all_uses_with(node.args[0])
                self.graph.erase_node(node)

    def merge(self, head: fx.Node) -> None:
        """Joins a convolution to the nodes that alone read its result, as far as they go."""
        conv, norm, sum, activation = self.layer(head), None, None, None
        links, inputs, place = [head], [head.args[0]], head
        reader = _only_reader(head)
        if reader and _is_foldable(self.layer(reader), conv) and self.can_delay(head, reader):
            norm = self.layer(reader)
            links.append(reader)
        if not conv.transposed:
            reader = _only_reader(links[-1])
            if reader and (found := _sum(reader, links[-1])) and self.can_delay(head, reader):
                sum, side = found
                links.append(place := reader)
                inputs.append(side)
            reader = _only_reader(links[-1])
            if reader and (activation := self.activation(reader)):
                links.append(reader)
        if len(links) == 1:
            return

        name = f"{head.name}_fused"
        while hasattr(self.root, name) or name in self.chains:
            name += "_"
        self.chains[name] = Chain(conv, norm, sum, *(activation or ("none", 0.01)))
        with self.graph.inserting_before(place):
            node = self.graph.call_module(name, tuple(inputs))
        node.meta["is_chain"] = True
        links[-1].replace_all_uses_with(node)
        for link in reversed(links):
            self.graph.erase_node(link)


def merge_chains(root: nn.Module, graph: fx.Graph) -> dict[str, Chain]:
    """Rewrites the graph of `root` to call the chains that are returned, each by its name."""
    merger = _Merger(root, graph)
    merger.drop_identities()
    for head in [node for node in graph.nodes if is_plain_convolution(merger.layer(node))]:
        merger.merge(head)
    return merger.chains


@torch.no_grad()
def folded_module(root: nn.Module, graph: fx.Graph, chains: dict[str, Chain]) -> fx.GraphModule:
    """A module that holds the merged layers, and those of `root` that the graph still uses."""
    source = nn.Module()
    vars(source).update(vars(root))
    source._modules = root._modules | {
        name: chain.merged().eval() for name, chain in chains.items()
    }
    return fx.GraphModule(source, graph, type(root).__name__)
