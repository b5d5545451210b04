"""Convolutions, and all else that is a weighted sum, as product and depthwise steps."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dilconv._stream.builder import Builder, Frames, in_order
from dilconv._stream.lengths import Length
from dilconv._stream.steps import Kind, Part, Step

# For each frame of a row, the weights of each tap that it reads. They are indexed by a place in the
# window across other axes, group, input channel and output channel.
Phases = Sequence[Mapping[int, Tensor]]

# With fewer outputs to an input, a product would leave most of each vector idle.
_FEWEST_COLUMNS = 8


def _add_matrix(builder: Builder, bias: Tensor, weights: Sequence[Tensor]) -> int:
    builder.matrices.append(torch.cat([bias[None], *weights]))
    return len(builder.matrices) - 1


def convolve(
    builder: Builder,
    x: Frames,
    phases: Phases,
    bias: Tensor | None,
    rows: Length,
    stride: int = 1,
    windows: Tensor | None = None,
) -> Frames:
    """`x.cells` and the result's are places by channels, and the caller gives back their shape.

    `windows` lists the input places of each output place. By default each reads its own.
    """
    sample = next(weight for phase in phases for weight in phase.values())
    across, groups, depth, columns = sample.shape
    bias = sample.new_zeros(groups * columns) if bias is None else bias.to(sample.dtype)
    taps = sorted({tap for phase in phases for tap in phase})
    step = Step(Kind.PRODUCT, rows, [], frames=len(phases))
    step.phase_taps = [[taps.index(tap) for tap in phase] for phase in phases]
    if windows is None:
        windows = torch.arange(len(x.cells))[:, None]
    places = len(windows)

    if across == depth == 1 and groups > 1 and columns < _FEWEST_COLUMNS:
        cells = x.cells[windows[:, 0]].repeat_interleave(columns, 1)
        x, start = builder.arranged(x.viewed(cells), in_order(cells.shape))
        step.kind = Kind.DEPTHWISE
        step.parts = [
            Part(
                tuple((taps.index(tap), start, 1) for tap in phase),
                _add_matrix(
                    builder,
                    bias.repeat(places),
                    [weight.reshape(1, -1).repeat(1, places) for weight in phase.values()],
                ),
                frame * cells.numel(),
            )
            for frame, phase in enumerate(phases)
        ]
    else:
        if not bool((x.cells.reshape(-1, depth).diff() == 1).all()):
            x = builder.copied(x, in_order(x.cells.shape))
        starts = x.cells[:, ::depth][windows].permute(2, 0, 1).tolist()  # group, place, window
        runs = _runs(phases) if places == groups == 1 else [[i] for i in range(len(phases))]
        step.parts = []
        for run in runs:
            read = list(phases[run[0]])
            for group in range(groups):
                weights = [
                    torch.cat([phases[i][tap][:, group].flatten(0, 1) for i in run], 1)
                    for tap in read
                ]
                matrix = _add_matrix(
                    builder, bias.view(groups, -1)[group].repeat(len(run)), weights
                )
                for place, window in enumerate(starts[group]):
                    segments = [(taps.index(tap), at, depth) for tap in read for at in window]
                    offset = ((run[0] * places + place) * groups + group) * columns
                    step.parts.append(Part(tuple(segments), matrix, offset))
    step.sources = [builder.source(x, taps, stride)]
    return builder.add(step, in_order((places, groups * columns)), 0)


def _runs(phases: Phases) -> list[list[int]]:
    """Neighbouring phases with the same taps, which make one wider product."""
    runs: list[list[int]] = []
    for index, phase in enumerate(phases):
        if runs and list(phases[index - 1]) == list(phase):
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


def mix(
    builder: Builder, x: Frames, axis: int, weight: Tensor, bias: Tensor | None = None
) -> Frames:
    """Multiplies along an axis other than time by a matrix of inputs by outputs."""
    cells = x.cells.movedim(axis, -1)
    flat = x.viewed(cells.reshape(-1, cells.shape[-1]))
    y = convolve(builder, flat, [{0: weight[None, None]}], bias, x.length)
    return y.viewed(y.cells.view(*cells.shape[:-1], -1).movedim(-1, axis), x.axis)


def filter_each(
    builder: Builder,
    x: Frames,
    phases: Sequence[Mapping[int, float]],
    rows: Length,
    stride: int = 1,
) -> Frames:
    """The same weights for every element of a frame."""
    layout = builder.layout_for([x], x.cells.shape)
    ones = torch.ones(1, layout.numel(), 1, 1, dtype=torch.float64)
    weights = [{tap: ones * weight for tap, weight in phase.items() if weight} for phase in phases]
    flat = x.viewed(x.cells.flatten()[layout.flatten().argsort()][None])
    return convolve(builder, flat, weights, None, rows, stride).viewed(layout, x.axis)
