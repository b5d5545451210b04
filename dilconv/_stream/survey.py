"""Traces a model at many lengths, to learn which axes are time and how long each one is.

Lengths lie on a line through the examples': point k gives an input `example + k * step` samples.
"""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._stream import branches, staircase
from dilconv._stream.formulas import Formula
from dilconv._stream.graph import (
    FIXED_STRETCH,
    LONGEST,
    Cut,
    Edge,
    Node,
    NotStreamable,
    Origin,
    edges_in,
    refusal,
)
from dilconv._stream.lengths import Lengths
from dilconv._stream.staircase import Staircase
from dilconv._stream.tracer import Limits, Trace, trace

Sizes = tuple[int, ...]  # one size, at each of a survey's points

_RANDOM_POINTS = 8
_ADJACENT_POINTS = 16
SHORTENING = 3  # from each short run to the next
# The long runs are about as long as gives their largest signal this many elements.
_ELEMENTS = 1 << 21
_MOST_BRANCHES = 256
# A run that a branch calls for may make constants of so many elements.
_MOST_ELEMENTS = 1 << 27


class _Run(NamedTuple):
    """A trace, by the parts of the reference trace that it matches."""

    nodes: dict[Node, Node]
    edges: dict[Edge, Edge]
    changed: set[Edge]  # constants with other values
    cuts: dict[Cut, int]


def _agree(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether they are equal as far as both reach. The pieces of a padding have no value."""
    if first is None or second is None or first is second:
        return True
    common = tuple(slice(min(pair)) for pair in zip(first.shape, second.shape, strict=True))
    if torch.equal(first[common], second[common]):
        return True
    return torch.allclose(first[common], second[common], 0, 0, equal_nan=True)


def _match(reference: Trace, other: Trace) -> _Run:
    def plain(trace: Trace) -> list[Any]:
        return [isinstance(leaf, Edge) or leaf for leaf in trace.outputs]

    if reference.structure != other.structure or plain(reference) != plain(other):
        raise NotStreamable("cannot stream the model: what it returns depends on the length")
    run = _Run({}, {}, set(), other.cuts)
    pairs = list(zip(edges_in(reference.outputs), edges_in(other.outputs), strict=True))
    while pairs:
        ours, theirs = pairs.pop()
        node, twin = ours.node, theirs.node
        known = node in run.nodes
        if (
            (node.name, node.op, node.dtypes, ours.index)
            != (twin.name, twin.op, twin.dtypes, theirs.index)
            or len(ours.shape) != len(theirs.shape)
            or len(node.edges()) != len(twin.edges())
            or (known and run.nodes[node] is not twin)
        ):
            counts = reference.calls - other.calls, other.calls - reference.calls
            candidates = [
                x for x, extra in zip((node, twin), counts, strict=True) if extra[x.layer, x.name]
            ]
            culprit = max(candidates or (node, twin), key=lambda x: (x.origin, bool(x.layer)))
            if "pad" in (node.name, twin.name):
                padder = node if node.name == "pad" else twin
                raise padder.refusal("puts cells before the start at some lengths only")
            raise culprit.refusal("runs at some lengths of the input and not at others")
        run.nodes[node], run.edges[ours] = twin, theirs
        if node.origin <= Origin.COUNT and not _agree(ours.value, theirs.value):
            run.changed.add(ours)
        if not known:
            pairs += zip(node.edges(), twin.edges(), strict=True)
    for ours, theirs in run.edges.items():
        if theirs is not ours:
            theirs.value = None
    return run


def _before_cuts(edge: Edge) -> Edge:
    """What a signal was before any padding, slices and reshapes."""
    while edge.node.origin == Origin.SIGNAL and edge.node.name in ("pad", "slice", "reshape"):
        edge = edge.node.arguments["self"]
    return edge


def _plain(value: Any) -> Any:
    """An argument without its tensors, and with NaN equal to itself."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return Edge if isinstance(value, Edge) else "nan" if value != value else value


def _prime_factors(number: int) -> Iterator[int]:
    factor = 2
    while number > 1:
        while number % factor == 0:
            yield factor
            number //= factor
        factor = factor + 1 if factor * factor < number else number


class Survey:
    def __init__(
        self, model: Callable[..., Any], examples: Sequence[Any], axes: Sequence[int | None]
    ) -> None:
        self.call = model, examples, axes
        self.example_lengths = [
            x.shape[axis] for x, axis in zip(examples, axes, strict=True) if axis is not None
        ]
        self._example = trace(*self.call, self.example_lengths, Limits())
        self._random = random.Random(0)
        self._failure: Exception | None = None
        self._growth = max(2, _ELEMENTS // self._example.largest)
        self._limits = Limits(
            4 * self._example.tensors + 1000,
            64 * max(self._growth * self._example.largest, _ELEMENTS),
        )
        self._choose_steps()

        self._runs: dict[int, _Run] = {}
        self._branches: dict[int, str] = {}  # points that the model's code asks about, and where
        points = sorted(self._long_points(self.steps, 3 * _RANDOM_POINTS)[:_RANDOM_POINTS])
        for point in reversed(points):
            self._visit(point)
        if len(self._runs) < 3:
            raise self._length_refusal() from self._failure
        self._refuse_far_cuts()
        self.nodes = sorted(next(iter(self._runs.values())).nodes, key=lambda node: node.order)
        self._staircases = self._pin_staircases()
        if any(stairs.run > 1 for stairs in self._staircases.values()):
            # Few points can fit a staircase by chance. A stretch without gaps puts it to the test.
            for point in range(points[0] + 1, points[0] + 1 + _ADJACENT_POINTS):
                self._visit(point)
            self._staircases = self._pin_staircases()
        self._follow_branches()

    def lengths(self, point: int, steps: Sequence[int] | None = None) -> list[int]:
        pairs = zip(self.example_lengths, steps or self.steps, strict=True)
        return [length + point * step for length, step in pairs]

    def _trace(self, lengths: Sequence[int], limits: Limits | None = None) -> Trace | None:
        """None if the model takes no input of these lengths."""
        try:
            return trace(*self.call, lengths, limits or self._limits)
        except NotStreamable:
            raise
        except Exception as error:
            self._failure = error
            return None

    def takes(self, point: int) -> bool:
        return self._trace(self.lengths(point)) is not None

    def _length_refusal(self) -> NotStreamable:
        return NotStreamable(
            f"cannot stream {getattr(self._failure, 'failing_layer', 'the model')}: it fails on "
            f"inputs longer than the example ({self._failure}). Is `dim` the time axis?"
        )

    def branch_refusal(self, point: int) -> NotStreamable:
        where = (
            f"{self._branches[point]} branches, and" if point in self._branches else "the model:"
        )
        return NotStreamable(
            f"cannot stream {where} on {self.lengths(point)[0]} samples it computes something else "
            "than at other lengths. A stream cannot know the length in advance, so treat all alike"
        )

    def _fixed_cuts(self) -> Iterator[tuple[Cut, int]]:
        """Slices of time whose bounds stay as they are, with the least size that each was given."""
        for cut in self.reference.cuts:
            sizes = {run.cuts.get(cut) for run in self._runs.values()}
            if len(sizes) > 1 and None not in sizes:
                yield cut, min(size or 0 for size in sizes)

    def _cut_refusal(self, cut: Cut) -> NotStreamable:
        size, start = self._example.cuts.get(cut, 0), cut.start or 0
        end = size if cut.end is None else cut.end + size * (cut.end < 0)
        first = max(start + size * (start < 0), 0)
        given = f"[{cut.start or ''}:{'' if cut.end is None else cut.end}]"
        why = f"{given} {FIXED_STRETCH}"
        if 2 * (end - first) >= size:
            why += (
                ". Count its start from the front and its end from the back, as in "
                f"[{first or ''}:{min(end - size, 0) or ''}]"
            )
        return refusal(cut.layer, "slice", why)

    def _refuse_far_cuts(self) -> None:
        """Those that only a longer signal would reach."""
        for cut, size in self._fixed_cuts():
            if max(cut.end or 0, -(cut.start or 0)) > size:
                raise self._cut_refusal(cut)

    def stretch_refusal(self, user: Node, count: int) -> NotStreamable:
        """Blames the slice that took so many samples, if there is one."""
        for cut, size in self._fixed_cuts():
            counts = {len(range(n)[cut.start : cut.end : cut.step]) for n in (size, size + 1)}
            if counts == {count} and (user.name != "slice" or cut.layer == user.layer):
                return self._cut_refusal(cut)
        return user.refusal(FIXED_STRETCH)

    def _size_formulas(self, point: int) -> dict[int, list[Formula]]:
        """The staircases that the model's sizes follow, by their values at a point."""
        found: dict[int, list[Formula]] = {}
        for sizes in set(self._all_sizes([*self._runs.values()])):
            if stairs := self.staircase(sizes):
                formula = Formula(stairs.at, (), Fraction(stairs.rise, stairs.run), stairs.run)
                found.setdefault(stairs.at(point), []).append(formula)
        return found

    def _watch(self, point: int, shadowed: dict[Any, Any]) -> Iterator[branches.Watcher]:
        """A size is known by its value. Where staircases share one, each gets its turn."""
        formulas, length, choice, choices = self._size_formulas(point), self.lengths(point)[0], 0, 1

        def size_formula(size: int) -> Formula | None:
            nonlocal choices
            if size in formulas:
                choices = max(choices, len(formulas[size]))
                return formulas[size][choice % len(formulas[size])]
            if size in self._example.sizes:
                return None
            rate = Fraction(size * self.steps[0], length).limit_denominator(1 << 12)
            stairs = Staircase(rate.numerator, rate.denominator, -point, size)
            return Formula(stairs.at, (), rate, stairs.run)

        while choice < choices:
            watcher, count = branches.Watcher(size_formula, shadowed), len(shadowed)
            try:
                trace(*self.call, self.lengths(point), self._limits_at(point), watcher)
            except NotStreamable:
                raise
            except Exception as error:
                raise NotStreamable(
                    f"cannot stream {getattr(error, 'failing_layer', 'the model')}: it uses the "
                    f"input's length in a way that a stream cannot follow ({error})"
                ) from error
            if len(shadowed) == count:
                choice += 1
                yield watcher

    def _limits_at(self, point: int) -> Limits:
        growth = max(self.lengths(point)[0] // self.lengths(min(self.points))[0], 1)
        most = max(min(self._limits.elements * growth, _MOST_ELEMENTS), self._limits.elements)
        return self._limits._replace(elements=most)

    def _follow_branches(self) -> None:
        """Runs the model at a length for each way that each comparison of lengths can go."""
        pairs = zip(self.example_lengths, self.steps, strict=True)
        points = range(max(-((n - 1) // step) for n, step in pairs), LONGEST // max(self.steps))
        long, pending = min(self.points), [self.points[0]]
        seen: set[Any] = set()
        shadowed: dict[Any, Any] = {}
        while pending:
            start = pending.pop()
            for watcher in self._watch(start, shadowed):
                for cut in watcher.far_cuts:
                    if cut in next(self._watch(long, shadowed)).far_cuts and start != long:
                        raise self._cut_refusal(cut)
                found = branches.other_ways(watcher.guards, start, points, long, seen)
                for point, place in found.items():
                    if self._branches.setdefault(point, place) is place and point >= long:
                        pending += [point] * self._visit_branch(point)
                    if len(self._branches) > _MOST_BRANCHES:
                        raise self.branch_refusal(point)

    def _visit_branch(self, point: int) -> bool:
        """False if the model refuses that length."""
        try:
            traced = self._trace(self.lengths(point), self._limits_at(point))
            run = traced and _match(self.reference, traced)
        except NotStreamable:
            raise self.branch_refusal(point) from None
        if run and not self._follows_pattern(point, run):
            sizes = set(self._all_sizes([*self._runs.values(), run]))
            if not self._keeps_arguments(run) or any(
                len({*s[:-1]}) < len({*s}) == 2 for s in sizes
            ):
                raise self.branch_refusal(point)
            self._runs[point] = run
            self._staircases = self._pin_staircases()
        return run is not None

    def _long_points(self, steps: Sequence[int], count: int) -> list[int]:
        least = max(self._growth * self.example_lengths[0] // steps[0], count)
        return self._random.sample(range(least, 3 * least), count)

    def _takes_steps(self, steps: Sequence[int], tries: int, avoid: int = 0) -> bool:
        points = [k + (avoid and k % avoid == 0) for k in self._long_points(steps, 32)[:tries]]
        return all(self._trace(self.lengths(k, steps)) for k in points)

    def _choose_steps(self) -> None:
        """The finest steps that the model takes: a U-Net wants multiples of its total stride."""
        lengths = self.example_lengths
        common = math.gcd(*lengths)
        exact = [length // common for length in lengths]
        rounded = [round(length / min(lengths)) for length in lengths]
        run = _match(self._example, self._example)
        strides = math.prod(
            math.prod(node.arguments.get("stride") or node.arguments.get("kernel_size") or [1])
            * (node.arguments["step"] if node.name == "slice" else 1)
            for node in run.nodes
            if not node.arguments.get("transposed")
        )
        choices = [(exact, 1), (rounded, 1), (exact, common), (rounded, min(strides, 1 << 16))]
        for unit, multiple in choices:
            if self._takes_steps([size * multiple for size in unit], 3):
                for prime in list(_prime_factors(multiple)):
                    if self._takes_steps(
                        [size * multiple // prime for size in unit], 2, avoid=prime
                    ):
                        multiple //= prime
                self.steps = [size * multiple for size in unit]
                return
        raise self._length_refusal() from self._failure

    def _visit(self, point: int) -> bool:
        traced = self._trace(self.lengths(point))
        if traced is not None:
            if not self._runs:
                self.reference = traced  # the longest, so its constants hold all the others'
            self._runs[point] = _match(self.reference, traced)
        return traced is not None

    def _all_sizes(self, runs: Sequence[_Run]) -> Iterator[Sizes]:
        for node in self.nodes:
            for shapes in zip(*(run.nodes[node].shapes for run in runs), strict=True):
                yield from zip(*shapes, strict=True)
        for edge in runs[0].edges:
            yield from zip(
                *(run.edges[edge].shape + run.edges[edge].kept for run in runs), strict=True
            )

    def _pin_staircases(self) -> dict[Sizes, Staircase]:
        """Bisects until each size that follows a staircase can follow only one."""
        failed: set[int] = set()
        while True:
            points = self.points
            found, doubts = {}, []
            for sizes in {_from_zero(sizes) for sizes in self._all_sizes([*self._runs.values()])}:
                if any(sizes) and (fitting := list(staircase.candidates(points, sizes))):
                    found[sizes] = fitting[0]
                    span = staircase.undecided(fitting, sizes)
                    if span and (middle := span[(len(span) - 1) // 2]) not in failed:
                        doubts.append((len(span), middle))
            if not doubts:
                return found
            _, point = max(doubts)
            if not self._visit(point):
                failed.add(point)

    def refine(self, point: int) -> bool:
        """Adds a point, if the model takes that length."""
        if not self._visit(point):
            return False
        self._staircases = self._pin_staircases()
        return True

    @property
    def points(self) -> list[int]:
        return list(self._runs)

    def staircase(self, sizes: Sizes) -> Staircase | None:
        found = self._staircases.get(_from_zero(sizes))
        return found and found._replace(plus=found.plus + sizes[0])

    def result_sizes(self, node: Node, index: int) -> list[Sizes]:
        """For each axis."""
        shapes = (run.nodes[node].shapes[index] for run in self._runs.values())
        return list(zip(*shapes, strict=True))

    def numbers(self, node: Node, name: str) -> Sizes:
        return tuple(run.nodes[node].arguments[name] for run in self._runs.values())

    def twins(self, edge: Edge) -> list[Edge]:
        return [run.edges[edge] for run in self._runs.values()]

    def has_fixed_value(self, edge: Edge) -> bool:
        return not any(edge in run.changed for run in self._runs.values())

    def is_fixed(self, node: Node, name: str, more: Sequence[_Run] = ()) -> bool:
        """Whether an argument, tensors aside, is the same at every length."""
        ours = _plain(node.arguments.get(name))
        runs = more or self._runs.values()
        return all(_plain(run.nodes[node].arguments.get(name)) == ours for run in runs)

    def exceptions(self, rules: Lengths) -> Iterator[int]:
        """Points below the long runs, the examples' too, at which the model breaks its pattern."""
        lengths, step = self.example_lengths, self.steps[0]
        long = min(self.points)
        points, length = {0, *(k for k in self._branches if k < long)}, self.lengths(long)[0]
        while (length := length // SHORTENING) > 0:
            points.add((length - lengths[0]) // step)
        for point in sorted(points, key=lambda point: (point not in self._branches, point)):
            if min(self.lengths(point)) > 0:
                traced = self._trace(self.lengths(point)) if point else self._example
                with contextlib.suppress(NotStreamable):
                    run = traced and _match(self.reference, traced)
                    if not run or self._follows_pattern(point, run, rules):
                        continue
                yield point

    def has_other_arithmetic(self, point: int) -> bool:
        """Whether a branch of the model changes more here than how signals are padded and cut.

        No trial on values could tell: a clamp may show only on louder signals.
        """
        traced = point in self._branches and self._trace(self.lengths(point))
        if not traced:
            return False
        pairs = list(zip(edges_in(self.reference.outputs), edges_in(traced.outputs), strict=False))
        seen = set()
        while pairs:
            ours, theirs = map(_before_cuts, pairs.pop())
            node, twin = ours.node, theirs.node
            if max(node.origin, twin.origin) <= Origin.COUNT:
                same_rank = len(ours.shape) == len(theirs.shape)
                if not same_rank or (
                    self.has_fixed_value(ours) and not _agree(ours.value, theirs.value)
                ):
                    return True
            elif (node.name, node.dtypes, ours.index) != (twin.name, twin.dtypes, theirs.index):
                return True
            elif (node, twin) not in seen:
                seen.add((node, twin))
                if len(node.edges()) != len(twin.edges()) or any(
                    _plain(node.arguments.get(name)) != _plain(twin.arguments.get(name))
                    for name in {*node.arguments, *twin.arguments}
                    if self.is_fixed(node, name)
                ):
                    return True
                pairs += zip(node.edges(), twin.edges(), strict=True)
        return False

    def _follows_pattern(self, point: int, run: _Run, rules: Lengths | None = None) -> bool:
        """`rules` may account for the sizes that follow no single staircase."""
        points = [*self.points, point]
        values = [rules.evaluate(self.lengths(k)) for k in points] if rules else []
        for *sizes, size in set(self._all_sizes([*self._runs.values(), run])):
            formula = self.staircase(tuple(sizes))
            if size != (formula.at(point) if formula else sizes[0]) and not any(
                _is_linear_in((*sizes, size), rule) for rule in zip(*values, strict=True)
            ):
                return False
        return self._keeps_arguments(run)

    def _keeps_arguments(self, run: _Run) -> bool:
        for edge, twin in run.edges.items():
            if twin.fill is not None and all(twin.fill != t.fill for t in self.twins(edge)):
                return False
        return not any(map(self.has_fixed_value, run.changed)) and all(
            self.is_fixed(node, name, [run]) or not self.is_fixed(node, name)
            for node in self.nodes
            for name in {*node.arguments, *run.nodes[node].arguments}
        )


def _is_linear_in(sizes: Sizes, others: Sizes) -> bool:
    pairs = list(zip(_from_zero(sizes), _from_zero(others), strict=True))
    rise, run = max(pairs[:-1], key=lambda pair: abs(pair[1]))
    return run != 0 and all(size * run == other * rise for size, other in pairs)


def _from_zero(sizes: Sizes) -> Sizes:
    return tuple(size - sizes[0] for size in sizes)
