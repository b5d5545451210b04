"""Follows the time axis through a surveyed graph, and turns each call into steps."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._stream import integers, staircase, through_torch
from dilconv._stream.builder import Builder, Frames, Stretch, Value, in_order
from dilconv._stream.call import RULES, Call
from dilconv._stream.graph import (
    FIXED_STRETCH,
    Edge,
    Fill,
    Node,
    NotStreamable,
    Origin,
    edges_in,
    replaced,
)
from dilconv._stream.lengths import Band, Length, Lengths
from dilconv._stream.rules import ends
from dilconv._stream.steps import LIMITS, Kind, Port, Setting, Step
from dilconv._stream.survey import Sizes, Survey

# Why each of the tracer's own nodes cannot do without a time axis.
_TIMELESS = {
    "assignment": "writes in place to a part of an input without a time axis",
    "noise": "is random and has no time axis. Pass it in as an input without one",
    "recurrence": FIXED_STRETCH,
    "fourier": FIXED_STRETCH,
}


class Lowered(NamedTuple):
    builder: Builder
    outputs: list[Any]  # a Port stands for each tensor
    structure: Any
    dtype: torch.dtype  # of every signal


class _SurveyGrew(Exception):
    """The sizes that were worked out so far lack the new point."""


def _varies(sizes: Sizes) -> bool:
    return len(set(sizes)) > 1


def _resized(x: Tensor, kept: Sequence[int], shape: Sequence[int], fill: Fill | None) -> Tensor:
    x = x[tuple(map(slice, kept))]
    return (
        x
        if fill is None
        else _padded(x, [(0, to - n) for to, n in zip(shape, kept, strict=True)], fill)
    )


def _padded(x: Tensor, sides: Sequence[tuple[int, int]], fill: Fill) -> Tensor:
    for axis, pair in enumerate(sides):
        if any(pair):
            rows = x.movedim(axis, -1)
            how: Any = {"mode": fill} if isinstance(fill, str) else {"value": fill}
            padded = torch.nn.functional.pad(rows.reshape(1, -1, rows.shape[-1]), pair, **how)
            x = padded.view(*rows.shape[:-1], -1).movedim(-1, axis)
    return x


class _Lowering:
    def __init__(self, survey: Survey, examples: Sequence[Any], axes: Sequence[int | None]) -> None:
        self.survey = survey
        bands: list[Band] = []
        for length, step in zip(survey.example_lengths, survey.steps, strict=True):
            rate = Fraction(step, survey.steps[0])
            slack = float(abs(length - rate * survey.example_lengths[0]) + max(rate, 1))
            bands.append(Band(rate, -slack, slack) if bands else Band(rate, 0, 0))
        self.builder = builder = Builder(Lengths(bands))
        self.results: dict[tuple[Node, int], Value | Stretch | NotStreamable] = {}
        self._rules: list[tuple[int, ...]] = []  # each rule's value at each point
        self.inputs: dict[int, Value] = {}
        for position, (example, axis) in enumerate(zip(examples, axes, strict=True)):
            if axis is not None:
                builder.op, builder.layer = "input", f"input {position}"
                step_ = Step(Kind.INPUT, Length(len(builder.steps)), [])
                step_.port = Port(replaced(example.shape, axis, -1), example.dtype)
                layout = in_order(replaced(example.shape, axis, 1) + (2,) * example.is_complex())
                self.inputs[position] = builder.add(step_, layout, axis)
            elif isinstance(example, Tensor):
                self.inputs[position] = Setting(len(builder.settings), example.detach().clone())
                builder.settings.append(position)

    def _sizes(self, length: Length) -> Sizes:
        lengths, survey = self.builder.lengths, self.survey
        if length.rule >= len(self._rules):
            values = [lengths.evaluate(survey.lengths(point)) for point in survey.points]
            self._rules = list(zip(*values, strict=True))
        return tuple(value + length.plus for value in self._rules[length.rule])

    def formula(self, node: Node, sizes: Sizes, like: Length | None) -> Length:
        """A length that has these sizes at the survey's points."""
        lengths, survey = self.builder.lengths, self.survey
        known = [Length(rule) for rule in range(lengths.inputs + len(lengths.rules))]
        for length in [like, *known] if like else known:
            gaps = {size - other for size, other in zip(sizes, self._sizes(length), strict=True)}
            if len(gaps) == 1:
                return length.more(gaps.pop())
        if like and like.rule >= lengths.inputs and (rounded := self._rounded(like, sizes)):
            return rounded
        if stairs := survey.staircase(sizes):
            point = lengths.over(Length(0, -survey.example_lengths[0]), survey.steps[0])
            stair = lengths.over(point.more(stairs.shift), stairs.run)
            return lengths.times(stair, stairs.rise).more(stairs.plus)
        if like and (rate := lengths.band(like).rate).numerator > 1 and rate.denominator > 1:
            scaled = lengths.times(Length(), rate.numerator)
            if rounded := self._rounded(scaled, sizes, rate.denominator):
                return rounded
        for length in known if like else ():
            assert like is not None
            pairs = zip(sizes, self._sizes(length), strict=True)
            other = length.more(max(size - value for size, value in pairs))
            if sizes == tuple(map(min, self._sizes(like), self._sizes(other))):
                return lengths.lesser(like, other)
        raise node.refusal("has a length that follows no fixed rate")

    def _rounded(self, length: Length, sizes: Sizes, divisor: int = 1) -> Length | None:
        """`length / divisor`, taken to a multiple of something, if that gives these sizes."""
        lengths, survey = self.builder.lengths, self.survey
        candidates = staircase.candidates(self._sizes(length), sizes)
        fitting = [stairs for stairs in candidates if stairs.rise * divisor == stairs.run]
        if not fitting:
            return None
        (low, high), start = fitting, min(survey.points)
        leap = max(int(1 / (lengths.band(length).rate * survey.steps[0])), 1)
        doubts, every_remainder = [], range(start, start + lengths.period() * low.run, leap)
        for point in every_remainder if low != high else ():
            size = lengths.evaluate(survey.lengths(point))[length.rule] + length.plus
            if low.at(size) != high.at(size):
                doubts.append(((size + low.shift) % low.run, point))
        if doubts and survey.refine(sorted(doubts)[len(doubts) // 2][1]):
            raise _SurveyGrew
        multiples = lengths.over(length.more(low.shift), low.run)
        return lengths.times(multiples, low.rise).more(low.plus)

    def value(self, edge: Edge, user: Node) -> Value | Stretch:
        twins = self.survey.twins(edge)
        shapes = list(zip(*(twin.shape for twin in twins), strict=True))
        if edge.node.origin <= Origin.COUNT:
            if not self.survey.has_fixed_value(edge) and (
                edge.node.name == "constant" or not any(map(_varies, shapes))
            ):
                raise user.refusal("takes a constant that depends on the length of the input")
            if not any(map(_varies, shapes)):
                assert edge.value is not None
                return edge.value
        key = edge.node, edge.index
        if edge.node.name == "constant" and key not in self.results:
            self.results[key] = self._lower(edge.node, 0, {"value": edge.value})
        x = self.results[key]
        if isinstance(x, NotStreamable):
            return self._unchanging(edge, user, shapes, x)
        fills = {twin.fill for twin in twins} - {None}
        if len(fills) > 1:
            raise user.refusal("takes a signal that is padded differently at different lengths")
        fill = fills.pop() if fills else None
        kept = list(zip(*(twin.kept for twin in twins), strict=True))
        varying = [
            axis for axis, sizes in enumerate(shapes) if _varies(sizes) or _varies(kept[axis])
        ]
        if isinstance(x, Stretch):
            if not edge.kept == edge.shape == edge.node.shapes[edge.index] or varying:
                raise x.refusal
            return x
        if not isinstance(x, Frames):
            if varying:
                raise user.refusal("takes a part of a constant that grows with the input")
            whole = edge.kept == edge.shape == edge.node.shapes[edge.index]
            return x if whole else self.builder.derive(_resized, x, edge.kept, edge.shape, fill)
        if (
            not varying
            and edge.shape == edge.kept
            and replaced(edge.kept, x.axis, 1) == x.cells.shape
        ):
            count = edge.kept[x.axis]
            return Stretch(x, list(range(count)), self.survey.stretch_refusal(user, count))
        if varying != [x.axis] or not _varies(kept[x.axis]):
            raise self.survey.stretch_refusal(user, edge.kept[x.axis])
        return self._resize(x, edge, user, kept[x.axis], shapes[x.axis], fill)

    def _unchanging(
        self, edge: Edge, user: Node, shapes: Sequence[Sizes], refusal: NotStreamable
    ) -> Frames:
        """A mask such as `arange(length) < length` needs the length, yet never changes."""
        axes = [axis for axis, sizes in enumerate(shapes) if _varies(sizes)]
        if edge.value is None or len(axes) > 1 or not self.survey.has_fixed_value(edge):
            raise refusal
        first = edge.value.narrow(axes[0], 0, 1)
        if not bool((edge.value == first).all()):
            raise refusal
        length = self.formula(user, shapes[axes[0]], None)
        return self.builder.constant(first, in_order(first.shape), axes[0], length)

    def _resize(
        self, x: Frames, edge: Edge, user: Node, kept: Sizes, sizes: Sizes, fill: Fill | None
    ) -> Frames:
        folded = x.cells.shape[x.axis]
        x = x.viewed(x.cells[tuple(map(slice, replaced(edge.kept, x.axis, folded)))])
        for axis, (size, to) in enumerate(zip(edge.kept, edge.shape, strict=True)):
            if axis != x.axis and to > size and fill is not None:
                x = self.builder.padded_across(x, axis, 0, to - size, fill)
        if kept == sizes == tuple(folded * size for size in self._sizes(x.length)):
            return x
        if folded > 1:
            raise user.refusal("takes part of an axis that holds both time and another axis")
        x = x.cropped(0, self.formula(user, kept, x.length))
        if kept == sizes or fill is None:
            return x
        if fill == "circular":
            raise user.refusal("takes circular padding, for which the end needs the start")
        return self.builder.padded(x, 0, self.formula(user, sizes, x.length), fill)

    def _arguments(self, value: Any, user: Node) -> Any:
        if isinstance(value, list | tuple):
            return [self._arguments(item, user) for item in value]
        return self.value(value, user) if isinstance(value, Edge) else value

    def _fixed(self, call: Call) -> Value | Stretch:
        """A result without a time axis, which must come from others without."""
        node, index = call.node, call.index
        if stretch := ends.stretch(call):
            return stretch
        if stretch := _find(Stretch, list(call.values.values())):
            raise stretch.refusal
        if _find(Frames, list(call.values.values())):
            if node.name == "slice":
                raise self.survey.stretch_refusal(node, node.shapes[0][call["dim"]])
            raise node.refusal(
                "reduces time to a fixed size, which takes the whole signal. A window or a "
                "running sum would stream"
            )
        if node.name in _TIMELESS:
            raise node.refusal(_TIMELESS[node.name])
        arguments, shape = {name: call[name] for name in call.values}, node.shapes[index]
        name, op = node.name, node.op

        def evaluate(given: dict[str, Any]) -> Tensor:
            x: Any = given.get("self")
            if op is not None:
                result = op(**given)
                return result if isinstance(result, Tensor) else result[index]
            if name == "cat":
                return torch.cat(**given)
            if name == "slice":
                rest = torch.ops.aten.slice(x, given["dim"], given["start"], None, given["step"])
                return rest.narrow(given["dim"], 0, shape[given["dim"]])
            if name == "pad":
                sides = [(0, 0)] * given["dim"]
                after = shape[given["dim"]] - x.shape[given["dim"]] - given["before"]
                return _padded(x, [*sides, (given["before"], after)], given["fill"])
            return x.reshape(shape)

        return self.builder.derive(evaluate, arguments)

    def _check_limits(self, call: Call) -> None:
        lengths = [max(self.survey.lengths(point)) for point in self.survey.points]
        rate = (max(call.sizes) - min(call.sizes)) / (max(lengths) - min(lengths))
        if rate > LIMITS["rate"] or max(rate, 1) * math.prod(call.shape) > LIMITS["values"]:
            raise call.refusal(
                f"makes {rate:.6g} samples of {math.prod(call.shape)} values from each sample of "
                f"the input. The limits are {LIMITS['rate']} samples, and {LIMITS['values']} values"
            )

    def _lower(self, node: Node, index: int, values: dict[str, Any]) -> Value | Stretch:
        sizes = self.survey.result_sizes(node, index)
        varying = [axis for axis, each in enumerate(sizes) if _varies(each)]
        axis = varying[0] if varying else -1
        call = Call(
            node,
            self.builder,
            self.survey,
            values,
            index,
            axis,
            sizes[axis] if varying else (),
            self.formula,
        )
        if node.op is not None and torch.Tag.nondeterministic_seeded in node.op.tags:
            raise node.refusal(through_torch.why_not(call) or "")
        if node.name == "final_state":
            raise NotStreamable(
                f"cannot stream {node.layer}: its final state is used, which takes the whole "
                "sequence. Use only its output"
            )
        if not varying:
            return self._fixed(call)
        if len(varying) > 1:
            raise node.refusal("relates every moment to every other, as attention does")
        if call.dtype.is_complex or 0 in call.shape:
            raise node.refusal("gives a signal that is complex or has no channels")
        self._check_limits(call)
        joins = node.name == "assignment" or (node.name == "cat" and call["dim"] == axis)
        if stretch := _find(Stretch, [x for key, x in values.items() if not joins or key == "new"]):
            raise stretch.refusal
        y = RULES[node.name](call) if node.name in RULES else None
        if y is None:
            if why := through_torch.why_not(call):
                raise node.refusal(why)
            y = through_torch.step(call)
        folded = y.cells.shape[y.axis]
        if (
            y.axis != axis
            or replaced(y.cells.shape, axis, 1) != call.shape
            or tuple(folded * size for size in self._sizes(y.length)) != call.sizes
        ):
            raise node.refusal("moves samples by an amount that depends on the length")
        return y

    def run(self) -> Lowered:
        survey, builder = self.survey, self.builder
        edges = [edge for node in survey.nodes for edge in node.edges()]
        edges += [leaf for leaf in survey.reference.outputs if isinstance(leaf, Edge)]
        wanted = {(edge.node, edge.index) for edge in edges}
        steps: dict[Node, list[Step]] = {}
        for node in survey.nodes:
            builder.layer, builder.op = node.layer, node.name.strip("_")
            own: list[Step] = []
            if node.name == "input":
                x = self.results[node, 0] = self.inputs[node.arguments["position"]]
                own = [
                    step
                    for step in builder.steps
                    if isinstance(x, Frames) and step.result == x.signal
                ]
            elif node.name != "constant":
                indices = [index for index in range(len(node.shapes)) if (node, index) in wanted]
                try:
                    values = {name: self._arguments(x, node) for name, x in node.arguments.items()}
                    count = len(builder.steps)
                    for index in indices:
                        self.results[node, index] = self._lower(node, index, values)
                    own = builder.steps[count:]
                except NotStreamable as refusal:
                    if node.origin > Origin.COUNT:
                        raise
                    self.results |= {(node, index): refusal for index in indices}
            if any(
                isinstance(self.results.get((node, i)), Frames) for i in range(len(node.shapes))
            ):
                steps[node] = own
        outputs = [self._output(leaf) for leaf in survey.reference.outputs]
        if not any(isinstance(output, Port) for output in outputs):
            raise NotStreamable("cannot stream the model: it returns no tensor")
        dtype = integers.settle(steps, list(edges_in(survey.reference.outputs)))
        return Lowered(builder, outputs, survey.reference.structure, dtype)

    def _output(self, leaf: Any) -> Any:
        if not isinstance(leaf, Edge):
            return leaf
        user = Node(
            "its result", None, {}, [], [], Origin.SIGNAL, leaf.node.layer or "the model", 0
        )
        self.builder.layer, self.builder.op = "", "output"
        x = self.value(leaf, user)
        if isinstance(x, Stretch):
            raise x.refusal
        if not isinstance(x, Frames) or x.cells.shape[x.axis] > 1:
            raise user.refusal("has no axis that holds time alone")
        source, operand = self.builder.dense(x)
        port = Port(replaced(x.cells.shape, x.axis, -1), leaf.dtype)
        if leaf.node.name == "complex":
            port = Port(port.shape[:-1], leaf.dtype.to_complex())
        step = Step(Kind.OUTPUT, x.length, [source], port=port, details=(operand,), ops=["output"])
        self.builder.steps.append(step)
        return port


def _find(kind: type, value: Any) -> Any:
    """The first of a kind in nested lists, or None."""
    if isinstance(value, list):
        return next((found for x in value if (found := _find(kind, x)) is not None), None)
    return value if isinstance(value, kind) else None


def lower(survey: Survey) -> Lowered:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        while True:
            with contextlib.suppress(_SurveyGrew):
                return _Lowering(survey, *survey.call[1:]).run()
