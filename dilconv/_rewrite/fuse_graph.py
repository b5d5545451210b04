"""Rewrites each conv, batch norm, add and activation chain of an fx graph as one layer."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from dilconv import nn
from dilconv._ops.conv import activations
from dilconv._rewrite import conversion
from dilconv._rewrite.tracing import IN_PLACE_OPERATORS, has_hooks
from dilconv._runtime.torch_layers import own_classes

_ACTIVATION_LAYERS = {
    torch.nn.ReLU: "relu",
    torch.nn.ReLU6: "relu6",
    torch.nn.LeakyReLU: "leaky_relu",
    torch.nn.ELU: "elu",
    torch.nn.GELU: "gelu",
    torch.nn.SiLU: "silu",
    torch.nn.Hardswish: "hardswish",
    torch.nn.Sigmoid: "sigmoid",
    torch.nn.Tanh: "tanh",
}
_BATCH_NORMS = (
    torch.nn.BatchNorm1d,
    torch.nn.BatchNorm2d,
    torch.nn.BatchNorm3d,
    torch.nn.SyncBatchNorm,
)
_IDENTITIES_IN_EVAL = (
    torch.nn.Identity,
    torch.nn.Dropout,
    torch.nn.Dropout1d,
    torch.nn.Dropout2d,
    torch.nn.Dropout3d,
)
_TRANSPOSED_LAYERS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class FusedResidual(torch.nn.Module):
    """`activation(conv(input) + side)`, in one pass when `side` is shaped like the result.

    A graph has no shapes, so whether the sum broadcasts or promotes is known only here.
    """

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.conv = conv
        self.plain = _merged_layer(conv, None, {"activation": "none"})
        self.plain.weight, self.plain.bias = conv.weight, conv.bias

    def forward(self, input: Tensor, side: Any) -> Tensor:
        conv = self.conv
        if isinstance(side, Tensor) and self._fits(input, side):
            return conv(input, side)
        total = self.plain(input) + side
        return activations.FUNCTIONS[conv.activation](total, conv.negative_slope)

    def _fits(self, input: Tensor, side: Tensor) -> bool:
        weight = self.conv.weight
        rank = weight.dim() - 2
        # The tracer of torch.jit gives sizes as tensors, and would bake in the answer.
        if torch.jit.is_tracing():
            return False
        size = self.conv.descriptor.output_size(input.shape[-rank:], weight.shape[2:])
        device = input.device.type
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return (
            side.shape == (*input.shape[: -rank - 1], weight.shape[0], *size)
            and side.dtype == (torch.get_autocast_dtype(device) if autocast else input.dtype)
            and side.device == input.device
        )


def _layer(node: fx.Node | None) -> Any:
    """The module that the node calls on one input, unless a hook watches it."""
    if node is None or node.op != "call_module" or len(node.args) != 1 or node.kwargs:
        return None
    layer = node.graph.owning_module.get_submodule(node.target)  # type: ignore[arg-type,union-attr]
    return None if has_hooks(layer) else layer


def _torch_name(node: fx.Node) -> str:
    """The name of the tensor method or torch function that the node calls, or an empty string."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return name if any(getattr(space, name, None) is node.target for space in (torch, F)) else ""


def _only_reader(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _activation(node: fx.Node | None) -> dict[str, Any] | None:
    """The fused layer's keywords for the activation that the node applies."""
    if node is None:
        return None
    if (layer := _layer(node)) is not None:
        name, settings = _ACTIVATION_LAYERS.get(type(layer), ""), vars(layer)
    elif len(node.args) == 1 and len(node.all_input_nodes) == 1:
        name, settings = _torch_name(node).removesuffix("_"), dict(node.kwargs)
    else:
        return None
    standard = settings.get("alpha", 1) == 1 and settings.get("approximate", "none") == "none"
    if name not in activations.FUNCTIONS or not standard:
        return None
    return {"activation": name, "negative_slope": settings.get("negative_slope", 0.01)}


def _side_input(add: fx.Node | None, value: fx.Node) -> fx.Node | None:
    """What the node adds to `value`, if it is a plain sum that writes to nothing else."""
    if add is None or len(add.args) != 2 or add.kwargs:
        return None
    left, right = add.args
    if add.target is operator.add or _torch_name(add) == "add":
        side = right if left is value else left
    elif (add.target is operator.iadd or _torch_name(add) == "add_") and left is value:
        side = right
    else:
        return None
    return side if isinstance(side, fx.Node) and side is not value else None


def _may_write_in_place(node: fx.Node) -> bool:
    if node.op == "call_module":
        layer = _layer(node)
        known = type(layer).__module__.startswith(("torch.nn.", "dilconv."))
        return not known or getattr(layer, "inplace", False)
    name = _torch_name(node)
    if name:
        return name.endswith("_") or bool(node.kwargs.get("inplace")) or "out" in node.kwargs
    harmless = getattr(node.target, "__module__", "") in ("_operator", "builtins")
    return node.op == "call_function" and (node.target in IN_PLACE_OPERATORS or not harmless)


def _can_delay(first: fx.Node, last: fx.Node) -> bool:
    """Whether `first` would read the same input if it ran where `last` does."""
    node = first.next
    while node is not last and not _may_write_in_place(node):
        node = node.next
    return node is last


def _is_foldable(norm: Any, conv: Any) -> bool:
    return (
        type(norm) in _BATCH_NORMS
        and norm.running_mean is not None
        and norm.num_features == conv.out_channels
    )


def _fold(conv: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """The weight and bias of `norm(conv(x))`, rounded once."""
    weight = conv.weight
    wide = torch.promote_types(weight.dtype, torch.float32)
    scale = (norm.running_var.to(wide) + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    bias = ((0 if conv.bias is None else conv.bias) - norm.running_mean.to(wide)) * scale
    if norm.bias is not None:
        bias = bias + norm.bias
    if conv.transposed:  # (in channels, out channels of one group, taps...)
        scale = scale.view(conv.groups, -1).repeat_interleave(len(weight) // conv.groups, dim=0)
    scale = scale.view(*scale.shape, *[1] * (weight.dim() - scale.dim()))
    # The weight's strides decide the result's memory format, so they carry over.
    return torch.empty_like(weight).copy_(weight * scale), bias.to(weight.dtype)


def _merged_layer(conv: Any, norm: Any, activation: dict[str, Any]) -> torch.nn.Module:
    weight, bias = (conv.weight, conv.bias) if norm is None else _fold(conv, norm)
    geometry = {
        name: getattr(conv, name)
        for name in ("stride", "padding", "dilation", "groups", "padding_mode")
    }
    classes: Any = _TRANSPOSED_LAYERS if conv.transposed else conversion.FUSED_LAYERS
    extras = {"output_padding": conv.output_padding} if conv.transposed else activation
    layer = classes[weight.dim() - 3](
        conv.in_channels, conv.out_channels, weight.shape[2:], **geometry, **extras, device="meta"
    )
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    layer.bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)
    return layer.eval()


def _fuse_chain(module: fx.GraphModule, head: fx.Node) -> bool:
    """Merges a convolution with the nodes that alone read its result, as far as they go."""
    conv = _layer(head)
    chain, inputs, place = [head], [head.args[0]], head
    reader = _only_reader(head)
    norm = _layer(reader) if _is_foldable(_layer(reader), conv) else None
    if reader and norm is not None:
        chain.append(reader)
    activation = None
    if not conv.transposed:
        reader = _only_reader(chain[-1])
        side = _side_input(reader, chain[-1])
        if reader and side and _can_delay(head, reader):
            chain.append(place := reader)
            inputs.append(side)
        reader = _only_reader(chain[-1])
        if reader and (activation := _activation(reader)):
            chain.append(reader)
    if len(chain) == 1:
        return False

    layer = _merged_layer(conv, norm, activation or {"activation": "none"})
    name = f"{head.name}_fused"
    while hasattr(module, name):
        name += "_"
    module.add_module(name, layer if len(inputs) == 1 else FusedResidual(layer).eval())
    with module.graph.inserting_before(place):
        chain[-1].replace_all_uses_with(module.graph.call_module(name, tuple(inputs)))
    for node in reversed(chain):
        module.graph.erase_node(node)
    return True


def _is_plain_convolution(layer: Any) -> bool:
    return (
        isinstance(layer, torch.nn.modules.conv._ConvNd)
        and conversion.is_converted(layer)
        and not any({"forward", "_conv_forward"} & vars(c).keys() for c in own_classes(type(layer)))
        and layer.weight.is_floating_point()
    )


def fuse_graph(module: fx.GraphModule) -> fx.GraphModule | None:
    """Consumes the graph of a converted, eval-mode model. Returns None if nothing in it fuses."""
    graph = module.graph
    for node in list(graph.nodes):
        if type(_layer(node)) in _IDENTITIES_IN_EVAL and isinstance(node.args[0], fx.Node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    heads = [node for node in graph.nodes if _is_plain_convolution(_layer(node))]
    fused = [_fuse_chain(module, head) for head in heads]
    # A new module holds only what the graph still calls, and deletes nothing from shared layers.
    return fx.GraphModule(module, graph, type(module).__name__).eval() if any(fused) else None
