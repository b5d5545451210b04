"""Convolutions, and all else that is a weighted sum, as product and depthwise steps."""

import itertools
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
# Channels that lie in shorter pieces than this are copied together before a product.
_SHORTEST_PIECE = 8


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

    `windows` lists the input places of each output place. By default each reads its own. A place
    of -1 is not read.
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

    if across == depth == 1 and groups > 1 and columns < _FEWEST_COLUMNS and windows.min() >= 0:
        cells = x.cells[windows[:, 0]].repeat_interleave(columns, 1)
        x, start = builder.arranged(x.viewed(cells), in_order(cells.shape))
        step.kind = Kind.DEPTHWISE
        step.parts = [
            Part(
                tuple((taps.index(tap), start, 1) for tap in phase),
                builder.matrix(
                    bias.repeat(places),
                    *[weight.reshape(1, -1).repeat(1, places) for weight in phase.values()],
                ),
                frame * cells.numel(),
            )
            for frame, phase in enumerate(phases)
        ]
    else:
        breaks = (x.cells.reshape(-1, depth).diff() != 1).any(0).nonzero().flatten() + 1
        edges = [0, *breaks.tolist(), depth]
        if len(edges) - 1 > max(depth // _SHORTEST_PIECE, 1):
            x, edges = builder.copied(x, in_order(x.cells.shape)), [0, depth]
        step.parts = _parts(builder, x.cells, phases, bias, taps, windows.tolist(), edges)
    step.sources = [builder.source(x, taps, stride)]
    return builder.add(step, in_order((places, groups * columns)), 0)


def _parts(
    builder: Builder,
    cells: Tensor,
    phases: Phases,
    bias: Tensor,
    taps: list[int],
    windows: list[list[int]],
    edges: list[int],
) -> list[Part]:
    """A product for each frame, group and place. A group's channels lie in pieces at `edges`."""
    depth, places, parts = edges[-1], len(windows), []
    groups = cells.shape[1] // depth
    biases, sizes = bias.view(groups, -1), [b - a for a, b in itertools.pairwise(edges)]
    starts = cells.reshape(-1, groups, depth)[..., edges[:-1]].tolist()  # place, group, piece
    runs = _runs(phases) if places == groups == 1 else [[i] for i in range(len(phases))]
    for run, group in itertools.product(runs, range(groups)):
        matrices: dict[tuple[int, ...], int] = {}  # by the places of a window that are read
        for place, window in enumerate(windows):
            read = tuple(i for i, source in enumerate(window) if source >= 0)
            if read not in matrices:
                weights = [
                    torch.cat([phases[i][tap][list(read), group].flatten(0, 1) for i in run], 1)
                    for tap in phases[run[0]]
                ]
                matrices[read] = builder.matrix(biases[group].repeat(len(run)), *weights)
            pieces = [p for i in read for p in zip(starts[window[i]][group], sizes, strict=True)]
            segments = [(taps.index(tap), *piece) for tap in phases[run[0]] for piece in pieces]
            offset = ((run[0] * places + place) * groups + group) * biases.shape[1]
            parts.append(Part(tuple(segments), matrices[read], offset))
    return parts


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
