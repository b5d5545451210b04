"""Merges steps, so that a row is finished while it is still in cache."""

import collections

import torch

from dilconv._stream.builder import Builder
from dilconv._stream.steps import (
    SWAPPED,
    Function,
    Instruction,
    Kind,
    Padding,
    Part,
    Source,
    Step,
)


def _shifted(source: Source, rows: int) -> Source:
    return source._replace(taps=tuple(tap + rows * source.stride for tap in source.taps))


class _Fusion:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.readers = collections.Counter(s.signal for step in builder.steps for s in step.sources)
        self.writers = {step.result: step for step in builder.steps}
        self.absorbed: set[Step] = set()

    def _sole_feeder(self, source: Source, step: Step) -> Step | None:
        """The writer of a source, if its rows go to `step` alone, whole and as they are."""
        writer, signals = self.writers.get(source.signal), self.builder.signals
        if (
            writer is None
            or self.readers[source.signal] > 1
            or writer.frames > 1
            or source.padding != Padding.NONE
            or signals[source.signal].width != signals[step.result].width
            or (source.taps[0] and writer.kind in (Kind.ACCUMULATE, Kind.RAMP))
        ):
            return None
        return None if writer.kind == Kind.INPUT else writer

    def _take_over(self, writer: Step, source: Source, step: Step) -> None:
        """Makes the writer compute the rows that `step` wants, in its place."""
        writer.sources = [_shifted(each, source.taps[0]) for each in writer.sources]
        writer.rows, writer.result = step.rows, step.result
        writer.ops += step.ops
        self.writers[step.result] = writer

    def _add_product(self, writer: Step, other: Step, shift: int) -> bool:
        """The sum of two products is one deeper product."""
        matrices = self.builder.matrices

        def columns(step: Step) -> list[tuple[int, int]]:
            return [(part.offset, matrices[part.matrix].shape[1]) for part in step.parts]

        both = writer, other
        if any(s.kind != Kind.PRODUCT or s.instructions for s in both) or columns(
            writer
        ) != columns(other):
            return False
        stacked: dict[tuple[int, int], int] = {}
        parts, first_tap = [], writer.tap_count
        for ours, theirs in zip(writer.parts, other.parts, strict=True):
            pair = ours.matrix, theirs.matrix
            if pair not in stacked:
                top, bottom = (matrices[index] for index in pair)
                stacked[pair] = len(matrices)
                matrices.append(torch.cat([top[:1].double() + bottom[:1], top[1:], bottom[1:]]))
            segments = tuple((first_tap + tap, at, depth) for tap, at, depth in theirs.segments)
            parts.append(Part(ours.segments + segments, stacked[pair], ours.offset))
        writer.parts = parts
        writer.sources += [_shifted(each, shift) for each in other.sources]
        writer.ops.insert(-1, *other.ops[:1])
        self.absorbed.add(other)
        return True

    def fused(self, step: Step) -> Step:
        """The step that now does this one's work."""
        if (
            step.kind != Kind.MAP
            or step.tap_count != len(step.sources)
            or step.sources[0].stride > 1
        ):
            return step
        ((function, operand),) = step.instructions
        choices = [(function, step.first, operand)]
        if len(step.sources) == 2 and function in SWAPPED:
            choices.append((SWAPPED[function], operand, step.first))
        for function, own, other in choices:
            if (writer := self._sole_feeder(step.sources[own.tap], step)) is None:
                continue
            self._take_over(writer, step.sources[own.tap], step)
            if len(step.sources) == 1:
                if function < Function.ABS:  # a pool of one tap, which changes nothing
                    return writer
                writer.instructions.append(Instruction(function))
                return writer
            source = step.sources[other.tap]
            second = self._sole_feeder(source, step) if function == Function.ADD else None
            if second is None or not self._add_product(writer, second, source.taps[0]):
                writer.instructions.append(
                    Instruction(function, other._replace(tap=writer.tap_count))
                )
                writer.sources.append(source)
            return writer
        return step


def fuse(builder: Builder) -> None:
    """Runs each pointwise step at the end of the step that feeds it, where no other reads that."""
    fusion = _Fusion(builder)
    order: dict[Step, None] = {}
    for step in builder.steps:
        merged = fusion.fused(step)
        order.pop(merged, None)
        order[merged] = None
    builder.steps = [step for step in order if step not in fusion.absorbed]
