"""Calls that the tracer records as other, simpler calls."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._convert import onnx
from dilconv._ops.arguments import per_axis
from dilconv._ops.conv import vendor
from dilconv._stream.graph import defaults_of

aten = torch.ops.aten

# Records a node that is no op, from its name and arguments and its result's shape and dtype.
Form = Callable[[str, dict[str, Any], Sequence[int], torch.dtype], Tensor]

_DILCONV_CONVOLUTIONS = {"conv", "conv_transpose", "conv_bias_activation"}


def out_of_place(name: str, arguments: dict[str, Any]) -> Tensor | None:
    """What an in-place op would leave in its first argument."""
    target = arguments.get("self")
    packet = getattr(aten, name.removesuffix("_"), None)
    if target is None or not name.endswith("_") or packet is None:
        return None
    if name == "copy_":
        return arguments["src"].to(target.dtype).expand(target.shape)
    if name in ("zero_", "fill_"):
        return torch.zeros_like(target).add(arguments.get("value", 0)).to(target.dtype)
    return packet(**arguments).to(target.dtype)


def overlapped(frames: Tensor, hop: int) -> Tensor:
    """Frames by their samples, in the last two axes, laid `hop` apart and summed by hops."""
    count = math.ceil(frames.shape[-1] / hop)
    parts = F.pad(frames, (0, count * hop - frames.shape[-1])).split(hop, -1)
    shifted = [F.pad(part, (0, 0, i, count - 1 - i)) for i, part in enumerate(parts)]
    return sum(shifted[1:], shifted[0])


def _overlap_and_add(frames: Tensor, hop: int, length: int) -> Tensor:
    total = overlapped(frames, hop).flatten(-2)
    return F.pad(total, (0, length - total.shape[-1]))


def _index_add(arguments: dict[str, Any]) -> Tensor | None:
    """Overlap-add, if the indices are evenly spaced runs."""
    x, dim, index = arguments["self"], arguments["dim"], arguments["index"]
    if type(index) is not Tensor or index.dim() != 1 or arguments.get("alpha", 1) != 1:
        return None
    breaks = (index != torch.arange(len(index))).nonzero()
    if len(breaks) == 0:
        return None
    size = int(breaks[0])
    hop = int(index[size])
    if size == 0 or hop < 1 or len(index) % size:
        return None
    runs = hop * torch.arange(len(index) // size)[:, None] + torch.arange(size)
    if not torch.equal(index.long(), runs.flatten()):
        return None
    frames = arguments["source"].movedim(dim, -1).unflatten(-1, (-1, size))
    return x + _overlap_and_add(frames, hop, x.shape[dim]).movedim(-1, dim)


def _fold(x: Tensor, arguments: dict[str, Any]) -> Tensor | None:
    """Overlap-add, if the result is one row or one column."""
    sizes = arguments["output_size"]
    along = int(sizes[0] == 1)
    kernel, padding = arguments["kernel_size"], arguments["padding"]
    if (sizes[1 - along], kernel[1 - along], padding[1 - along]) != (1, 1, 0):
        return None
    if arguments["dilation"][along] > 1:
        return None
    frames = x.unflatten(-2, (-1, kernel[along])).transpose(-1, -2)
    total = _overlap_and_add(frames, arguments["stride"][along], sizes[along] + padding[along])
    return total[..., padding[along] :].unsqueeze(-1 - along)


def norm_in_arithmetic(name: str, arguments: dict[str, Any]) -> Tensor | None:
    """A saved stream can do arithmetic on its inputs without a time axis, but no whole norm."""
    if name not in ("batch_norm", "group_norm", "layer_norm") or arguments.get("training"):
        return None
    input, weight, bias = arguments["input"], arguments["weight"], arguments["bias"]
    x, eps = input.to(torch.promote_types(input.dtype, torch.float32)), arguments["eps"]
    shape = arguments.get("normalized_shape") or (-1, *[1] * (x.dim() - 2))
    if name == "batch_norm":
        mean, variance = (arguments[f"running_{key}"].view(shape) for key in ("mean", "var"))
        y = (x - mean) / (variance.to(x.dtype) + eps).sqrt()
    else:
        is_layer = name == "layer_norm"
        y = x.flatten(-len(shape)) if is_layer else x.reshape(len(x), arguments["num_groups"], -1)
        y = y - y[..., :1]  # so that a large mean costs no digits
        y = y - y.mean(-1, keepdim=True)
        y = (y / (y.square().mean(-1, keepdim=True) + eps).sqrt()).reshape(x.shape)
    y = y if weight is None else y * weight.reshape(shape)
    return (y if bias is None else y + bias.reshape(shape)).to(input.dtype).contiguous()


def _patches(x: Tensor, *geometry: Sequence[int]) -> Tensor:
    """`F.unfold`, from its kernel, dilation, padding and stride."""
    top, left = geometry[2]
    x, rows = F.pad(x, (left, left, top, top)), x.dim() - 2
    for axis, (size, dilation, _, stride) in enumerate(zip(*geometry, strict=True), rows):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2)


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    blocks = x.unflatten(-3, (-1, factor, factor)).movedim((-4, -3), (-3, -1))
    return blocks.flatten(-2).flatten(-3, -2)


def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    blocks = x.unflatten(-2, (-1, factor)).unflatten(-1, (-1, factor))
    return blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3)


_REARRANGEMENTS: dict[str, Callable[..., Tensor]] = {
    "im2col": _patches,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
}


def in_simpler_ops(op: Any, name: str, arguments: dict[str, Any]) -> Any:
    """The call's result, or None if it is recorded as it is."""
    x: Any = next(iter(arguments.values()), None)
    given = list({**defaults_of(op), **arguments}.values())
    if op.namespace == "dilconv":
        if name == "conv_chain":
            return vendor.conv_chain(*given)
        return onnx.lower(op, *given) if name in _DILCONV_CONVOLUTIONS else None
    if name == "_convolution":
        return aten.convolution(*given[:9])
    if name == "convolution" and not arguments["transposed"] and any(arguments["padding"]):
        padding = per_axis("padding", arguments["padding"], x.dim() - 2)
        padded = aten.constant_pad_nd(x, [side for pad in padding[::-1] for side in (pad, pad)])
        return op(**{**arguments, "input": padded, "padding": [0] * len(padding)})
    if name in ("split", "split_with_sizes", "unsafe_split"):
        _, sizes, dim = given
        if isinstance(sizes, int):
            sizes = [sizes] * max(math.ceil(x.shape[dim] / sizes), 1)
        ends = itertools.accumulate(sizes)
        return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]
    if name == "unbind":
        return [x.select(given[1], i) for i in range(x.shape[given[1]])]
    if name in ("channel_shuffle", "native_channel_shuffle"):
        return x.unflatten(1, (given[1], -1)).transpose(1, 2).flatten(1, 2)
    if name in ("rrelu_with_noise", "rrelu_with_noise_") and not given[4]:
        return F.leaky_relu(x, (given[2] + given[3]) / 2, inplace=name.endswith("_"))
    if name in _REARRANGEMENTS:
        return _REARRANGEMENTS[name](*given)
    if name == "index_add":
        return _index_add(arguments)
    return _fold(x, arguments) if name == "col2im" else None
