"""Merges steps, so that a row is finished while it is still in cache."""

import collections
from collections.abc import Sequence

import torch

from dilconv._stream.builder import Builder
from dilconv._stream.steps import (
    OWN_ROW,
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
            or writer.is_integer
            or source.padding != Padding.NONE
            or signals[source.signal].width != signals[step.result].width
            or (source.taps[0] and (writer.remembers or writer.kind == Kind.RAMP))
        ):
            return None
        return None if writer.kind == Kind.INPUT else writer

    def _take_over(self, writer: Step, source: Source, step: Step) -> None:
        """Makes the writer compute the rows that `step` wants, in its place."""
        writer.sources = [_shifted(each, source.taps[0]) for each in writer.sources]
        writer.rows, writer.result, writer.is_integer = step.rows, step.result, step.is_integer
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
        writer.ops.insert(-1, other.ops[0])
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
        ((function, operands),) = step.instructions
        for tap, own in enumerate(step.sources):
            if (writer := self._sole_feeder(own, step)) is None:
                continue
            self._take_over(writer, own, step)
            others = [source for source in step.sources if source is not own]
            if function == "add" and others:
                second = self._sole_feeder(others[0], step)
                if second is not None and self._add_product(writer, second, others[0].taps[0]):
                    return writer
            first = writer.tap_count
            renamed = [
                OWN_ROW if x.tap == tap else x._replace(tap=first + x.tap - (x.tap > tap))
                for x in operands
            ]
            if function == "add":  # a product adds its second operand in its registers
                renamed.sort()
            writer.instructions.append(Instruction(function, tuple(renamed)))
            writer.sources += others
            return writer
        return step


def _repeated(parts: Sequence[Part]) -> list[Part]:
    """Joins parts that differ only by even steps, as a convolution's do across a spectrum."""
    runs: dict[tuple[int, tuple[tuple[int, int], ...]], list[Part]] = {}
    for part in parts:
        run = runs.setdefault((part.matrix, tuple(each[::2] for each in part.segments)), [])
        if run:
            last = run[-1]
            pairs = zip(part.segments, last.segments, strict=True)
            (distance, *others) = {ours[1] - theirs[1] for ours, theirs in pairs} or {0}
            steps = distance // last.repeats, (part.offset - last.offset) // last.repeats
            is_next = (distance, part.offset - last.offset) == tuple(
                n * last.repeats for n in steps
            )
            if is_next and not others and min(steps) >= 0 and last[4:] in (steps, (0, 0)):
                run[-1] = Part(*last[:3], last.repeats + 1, *steps)
                continue
        run.append(part)
    return [part for run in runs.values() for part in run]


def fuse(builder: Builder) -> None:
    """Runs each pointwise step at the end of the step that feeds it, where no other reads that."""
    fusion = _Fusion(builder)
    order: dict[Step, None] = {}
    for step in builder.steps:
        merged = fusion.fused(step)
        order.pop(merged, None)
        order[merged] = None
    builder.steps = [step for step in order if step not in fusion.absorbed]
    for step in builder.steps:
        step.parts = _repeated(step.parts)
