"""Ops that read several moments: convolutions, resampling and running sums."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops.arguments import per_axis
from dilconv._stream import filters, through_torch
from dilconv._stream.builder import Frames, in_order
from dilconv._stream.call import Call, rule
from dilconv._stream.graph import replaced
from dilconv._stream.steps import Kind, Operand, Step


@rule("convolution")
def convolution(call: Call) -> Frames:
    """The tracer has made a forward convolution's padding a call of its own."""
    x, weight, bias, builder = call["input"], call["weight"], call["bias"], call.builder
    if isinstance(weight, Frames) or x.axis == 1:
        raise call.refusal("has weights that span the whole signal")
    is_fixed = isinstance(weight, Tensor) and isinstance(bias, Tensor | None)
    if x.axis == 0 and not is_fixed:
        return through_torch.step(call)
    rank, along = x.cells.dim() - 2, x.axis - 2  # negative if time is folded into the batch
    x = call.signal("input") if along >= 0 else x
    strides, dilations = (per_axis(name, call[name], rank) for name in ("stride", "dilation"))
    kernel = call.node.arguments["weight"].shape[2:]
    taps, stride = range(1), 1
    if along >= 0:
        taps, stride = range(0, kernel[along] * dilations[along], dilations[along]), strides[along]
    rows = builder.lengths.windows(x.length, taps[-1] + 1, stride)
    if not is_fixed:
        if call["transposed"]:
            raise call.refusal("is transposed, with weights that come from an input")
        return through_torch.convolution(call, taps, stride, rows)

    cells = x.cells.movedim(1, -1)
    flat = x.viewed(cells.reshape(-1, cells.shape[-1]))
    # Along time, across the other axes, group, and then the weight's own two axes.
    weight = weight.unflatten(0, (call["groups"], -1))
    weight = weight.movedim(along + 3, 0) if along >= 0 else weight[None]
    weight = weight.reshape(*weight.shape[:4], -1).movedim(-1, 1)
    if call["transposed"]:
        windows = _transposed_windows(call, cells.shape[:-1], along)
        y = _transposed(call, flat, weight, taps, stride, along, windows)
    else:
        windows = in_order(cells.shape[:-1])
        for axis in range(rank):
            if axis != along:
                span = (kernel[axis] - 1) * dilations[axis] + 1
                windows = windows.unfold(axis + 1, span, strides[axis])[..., :: dilations[axis]]
        phase = dict(zip(taps, weight.transpose(-1, -2), strict=True))
        windows = windows.reshape(-1, weight.shape[1])
        y = filters.convolve(builder, flat, [phase], bias, rows, stride, windows)
    return y.viewed(y.cells.view(len(cells), *call.shape[2:], -1).movedim(-1, 1), x.axis)


def _transposed_windows(call: Call, shape: Sequence[int], along: int) -> Tensor:
    """For each output place and each tap across other axes: the input place, or -1 for none."""
    rank, kernel = len(shape) - 1, call["weight"].shape[2:]
    windows = in_order(shape)
    for axis in range(rank):
        if axis == along:
            continue
        stride, dilation, crop = (
            per_axis(name, call[name], rank)[axis] for name in ("stride", "dilation", "padding")
        )
        size, outputs = shape[axis + 1], torch.arange(call.shape[axis + 2])
        reach = outputs[:, None] + crop - dilation * torch.arange(kernel[axis])
        meets = (reach % stride == 0) & (reach >= 0) & (reach < size * stride)
        none = torch.full_like(windows.narrow(axis + 1, 0, 1), -1)
        rows = torch.cat([windows, none], axis + 1).movedim(axis + 1, -1)
        windows = rows[..., torch.where(meets, reach // stride, size)].movedim(-2, axis + 1)
    return windows.reshape(math.prod(windows.shape[: rank + 1]), -1)


def _transposed(
    call: Call, x: Frames, weight: Tensor, taps: range, stride: int, along: int, windows: Tensor
) -> Frames:
    """Each input frame gives `stride` frames, and each of those has its own share of the taps."""
    builder, rank = call.builder, len(call.shape) - 2
    crop, extra = (
        per_axis(name, call[name], rank)[along] if along >= 0 else 0
        for name in ("padding", "output_padding")
    )
    span = taps[-1] + 1 + extra
    back = taps[-1] // stride
    phases: list[dict[int, Tensor]] = [{} for _ in range(stride)]
    for tap, weights in zip(taps, weight, strict=True):
        phases[tap % stride][back - tap // stride] = weights
    rows = x.length.more((span - 1) // stride)
    padded = builder.padded(x, back, rows.more(back), 0.0)
    y = filters.convolve(builder, padded, phases, call["bias"], rows, windows=windows)
    return y.cropped(crop, builder.lengths.times(x.length, stride).more(span - stride - 2 * crop))


def _scales(call: Call) -> list[float | None]:
    return [call[name] for name in call.defaults if name.startswith("scales")]


def _resampled_across(call: Call, x: Frames, axis: int) -> Frames:
    """torch says how each cell spreads, by resampling one cell at a time along the same axis."""
    size, rank = x.cells.shape[axis], x.cells.dim()
    cells = torch.eye(size, dtype=call.dtype if call.dtype == torch.float64 else torch.float32)
    cells = cells.view(size, *replaced([1] * rank, axis, size)[1:])
    given: dict[str, Any] = {name: None for name in call.defaults if name.startswith("scales")}
    given[list(given)[axis - 2]] = call[list(given)[axis - 2]]
    given["output_size"] = replaced([1] * rank, axis, call.shape[axis])[2:]
    weights = call.node.op(**{**call.values, **given, "self": cells}).view(size, -1)
    if "nearest" in call.node.name:
        return x.viewed(x.cells.index_select(axis, weights.argmax(0)))
    # Each result reads only its two neighbours, so that a NaN spreads no further than in torch.
    shares, places = weights.topk(min(size, 2), 0)
    shape = replaced([1] * rank, axis, -1)
    terms = [
        call.builder.map("multiply", x.viewed(x.cells.index_select(axis, at)), share.view(shape))
        for share, at in zip(shares, places, strict=True)
    ]
    return call.builder.map("add", *terms) if size > 1 else terms[0]


def _resampling_factor(call: Call, x: Frames) -> float:
    """As torch takes it: the scale if one was given, and otherwise the ratio of the sizes."""
    before = [twin.shape[x.axis] for twin in call.survey.twins(call.node.arguments["self"])]
    ratios = {after / size for after, size in zip(call.sizes, before, strict=True)}
    factor = _scales(call)[x.axis - 2] or (ratios.pop() if len(ratios) == 1 else None)
    if factor is None or (call["align_corners"] and factor != 1):
        raise call.refusal(
            "spreads its samples over the whole length. Use a whole scale_factor, and "
            "align_corners=False"
        )
    ratio = max(factor, 1 / factor)
    if not math.isclose(ratio, round(ratio), rel_tol=1e-12):
        raise call.refusal(f"resamples by {factor:g}, which is no whole factor up or down")
    return factor


@rule("upsample_nearest1d", "upsample_nearest2d", "upsample_linear1d", "upsample_bilinear2d")
@rule("upsample_nearest3d", "upsample_trilinear3d")
@rule("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d")
def resample(call: Call) -> Frames:
    x, builder, name = call["self"], call.builder, call.node.name
    x = call.signal("self") if x.axis >= 2 else x
    for axis in range(2, x.cells.dim()):
        if axis != x.axis and x.cells.shape[axis] != call.shape[axis]:
            x = _resampled_across(call, x, axis)
    factor = _resampling_factor(call, x) if x.axis >= 2 else 1
    if factor == 1:
        return x
    if factor <= 1:
        stride = round(1 / factor)
        centre = (stride - 1) / 2 if "linear" in name else stride // 2 if "exact" in name else 0
        weights = {math.floor(centre): 1 - centre % 1, math.floor(centre) + 1: centre % 1}
        rows = call.length(builder.lengths.over(x.length, stride))
        return filters.filter_each(builder, x, [weights], rows, stride)
    frames = round(factor)
    if "linear" not in name:
        names = x.cells.expand(frames, *x.cells.shape)
        return builder.gather([builder.source(x)], x.length, names, x.axis)
    # A row holds the outputs between two input frames, the first of them before the start.
    early = frames // 2
    shares = [(frame - early + 0.5) / frames + 0.5 for frame in range(frames)]
    padded = builder.padded(x, 1, x.length.more(2), "replicate")
    phases = [{0: 1 - share, 1: share} for share in shares]
    y = filters.filter_each(builder, padded, phases, x.length.more(1))
    return y.cropped(early, builder.lengths.times(x.length, frames))


@rule("cumsum", "scan")
def cumsum(call: Call) -> Frames | None:
    name, builder = "self" if "self" in call.values else "input", call.builder
    if call["dim"] % len(call.shape) != call.axis:
        return None
    if call["reverse"] or call["reducer"] == "prod":
        raise call.refusal("runs along time, where only a forward sum streams")
    x = call.signal(name)
    if call["exclusive"]:
        x = builder.padded(x, 1, x.length.more(1), 0.0).cropped(0, x.length)
    layout = builder.layout_for([x], x.cells.shape)
    x, start = builder.arranged(x, layout)
    step = Step(Kind.ACCUMULATE, x.length, [builder.source(x)], remembers=True)
    step.details = (Operand(0, start),)
    return builder.add(step, layout, x.axis)
