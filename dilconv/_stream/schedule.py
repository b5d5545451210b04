"""What follows from the steps' rates and delays: ring sizes and the receptive field."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dilconv._stream.builder import Builder
from dilconv._stream.lengths import Band, Lengths
from dilconv._stream.steps import Kind, Padding, Source, Step

# One pass over the steps takes this many frames of the slowest signal, if they fit in the room
# below. Each pass reads all the weights, so heavy weights earn more room.
_MOST_FRAMES = 256
_LEAST_ROOM_BYTES = 8 << 20
_MOST_ROOM_BYTES = 128 << 20


def _bands(builder: Builder) -> tuple[dict[Step, Band], dict[int, Band]]:
    """How many rows each step has computed between chunks, and how many frames each signal has."""
    lengths, rows, frames = builder.lengths, {}, dict[int, Band]()
    for step in builder.steps:
        band = lengths.band(step.rows)
        for source in step.sources:
            limit = frames.get(source.signal)
            if source.padding != Padding.NONE:
                end = lengths.band(source.end)
                limit = limit.at_most(end) if limit else end
            if limit is not None:
                limit = limit.more(-1 - source.taps[-1])
                if source.padding > Padding.CONSTANT:  # the first row waits for what it repeats
                    wait = 2 * source.begin - source.taps[0] - source.taps[-1]
                    limit = limit._replace(low=limit.low - max(wait, 0))
                band = band.at_most(limit.over(source.stride).more(1))
        rows[step], frames[step.result] = band, band.times(step.frames)
    frames.pop(-1, None)
    return rows, frames


def capacities(builder: Builder, element_bytes: int, weight_bytes: int) -> dict[int, int]:
    """For each signal that a step writes: all that its readers may hold back, and a pass more."""
    rows, frames = _bands(builder)
    held = dict.fromkeys(frames, 0.0)
    for step in builder.steps:
        for source in step.sources:
            if source.signal in frames:
                oldest = rows[step].low * source.stride + source.taps[0]
                if source.padding > Padding.CONSTANT:
                    oldest = min(oldest, builder.lengths.band(source.end).low - 1 - source.reach)
                held[source.signal] = max(held[source.signal], frames[source.signal].high - oldest)
    per_sample = sum(band.rate * builder.signals[signal].width for signal, band in frames.items())
    slowest = min(band.rate for band in frames.values())
    room = min(max(_LEAST_ROOM_BYTES, weight_bytes // 2), _MOST_ROOM_BYTES)
    fitting = room * slowest // (per_sample * element_bytes)
    samples = min(max(fitting, 1), _MOST_FRAMES) / slowest
    return {
        step.result: step.frames
        * (math.ceil((held[step.result] + samples * frames[step.result].rate) / step.frames) + 1)
        for step in builder.steps
        if step.kind != Kind.OUTPUT
    }


def spare_frames(builder: Builder) -> dict[Step, int]:
    """For each output: the most frames that a call gives beyond its rate."""
    return {
        step: math.ceil(max(builder.lengths.band(step.rows).high, 0) - min(band.low, 0)) + 1
        for step, band in _bands(builder)[0].items()
        if step.kind == Kind.OUTPUT
    }


def _tap_limits(step: Step, source: Source) -> tuple[Tensor, Tensor]:
    """By the frame's place in its row: the first tap that it or a later frame reads, and the last
    that it or an earlier one does."""
    taps, stride = source.taps, source.stride
    phases: Sequence[Sequence[int]] = [range(len(taps))] * step.frames
    if step.frames > 1 and step.phase_taps:
        phases = step.phase_taps
    first = torch.tensor([taps[min(p)] if p else taps[0] + stride for p in phases])
    last = torch.tensor([taps[max(p)] if p else taps[-1] - stride for p in phases])
    first = first.flip(0).cummin(0).values.flip(0).clamp(max=taps[0] + stride)
    return first, last.cummax(0).values.clamp(min=taps[-1] - stride)


def receptive_field(steps: Sequence[Step], lengths: Lengths) -> int | float:
    """The most samples of the first input, end to end, that one output sample depends on."""
    widest = 1
    for output in (step for step in steps if step.kind == Kind.OUTPUT):
        moments = torch.arange(math.ceil(lengths.period() * lengths.band(output.rows).rate))
        spans = {output.result: (moments, moments)}
        for step in reversed(steps):
            if step.result not in spans or (step.kind == Kind.OUTPUT and step is not output):
                continue
            low, high = spans[step.result]
            if step.remembers:
                return math.inf
            if step.kind == Kind.INPUT:
                width = int((high - low).max()) + 1
                widest = max(widest, math.ceil(width / lengths.band(step.rows).rate))
            for source in step.sources:
                first, last = _tap_limits(step, source)
                start = low // step.frames * source.stride + first[low % step.frames]
                end = high // step.frames * source.stride + last[high % step.frames]
                earlier, later = spans.get(source.signal, (start, end))
                spans[source.signal] = start.minimum(earlier), end.maximum(later)
    return widest
