"""Each signal's length, as a formula in the lengths of the inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class Length(NamedTuple):
    """The value of a rule, plus a number. The first rules are the lengths of the inputs."""

    rule: int = 0
    plus: int = 0

    def more(self, frames: int) -> Length:
        return Length(self.rule, self.plus + frames)


class Rule(NamedTuple):
    """`scale * (of // divisor)`, or with a divisor of 0 the lesser of `of` and `other`."""

    of: Length
    other: Length
    scale: int
    divisor: int


class Band(NamedTuple):
    """A count that stays from `low` to `high` above `rate` times the first input's length."""

    rate: Fraction
    low: float
    high: float

    def more(self, frames: float) -> Band:
        return Band(self.rate, self.low + frames, self.high + frames)

    def times(self, scale: int) -> Band:
        return Band(self.rate * scale, self.low * scale, self.high * scale)

    def over(self, divisor: int) -> Band:
        """Rounded down."""
        return Band(self.rate / divisor, (self.low + 1) / divisor - 1, self.high / divisor)

    def at_most(self, other: Band) -> Band:
        return Band(self.rate, min(self.low, other.low), min(self.high, other.high))


class Lengths:
    """The rules of one program. Equal formulas mostly come out as one rule."""

    def __init__(self, inputs: Sequence[Band]) -> None:
        self.inputs = len(inputs)
        self.rules: list[Rule] = []
        self._bands = list(inputs)

    def _intern(self, rule: Rule, band: Band) -> int:
        if rule not in self.rules:
            self.rules.append(rule)
            self._bands.append(band)
        return self.inputs + self.rules.index(rule)

    def _parts(self, length: Length) -> tuple[Length, int, int]:
        """`of`, `scale` and `divisor`, such that the length is their rule plus `length.plus`."""
        rule = self.rules[length.rule - self.inputs] if length.rule >= self.inputs else None
        return (
            (rule.of, rule.scale, rule.divisor)
            if rule and rule.divisor
            else (Length(length.rule), 1, 1)
        )

    def _staircase(self, of: Length, scale: int, divisor: int) -> Length:
        whole, shift = divmod(of.plus, divisor)
        of = Length(of.rule, shift)
        if scale > 1 or divisor > 1:
            band = self.band(of).over(divisor).times(scale)
            of = Length(self._intern(Rule(of, Length(), scale, divisor), band))
        return of.more(whole * scale)

    def times(self, length: Length, factor: int) -> Length:
        of, scale, divisor = self._parts(length)
        return self._staircase(of, scale * factor, divisor).more(length.plus * factor)

    def over(self, length: Length, factor: int) -> Length:
        """Rounded down."""
        of, scale, divisor = self._parts(length)
        if scale % factor == 0:
            return self._staircase(of, scale // factor, divisor).more(length.plus // factor)
        if factor % scale == 0:
            of = of.more(length.plus // scale * divisor)
            return self._staircase(of, 1, divisor * factor // scale)
        return self._staircase(length, 1, factor)

    def windows(self, length: Length, span: int, stride: int) -> Length:
        return self.over(length.more(-span), stride).more(1)

    def lesser(self, first: Length, second: Length) -> Length:
        if first.rule == second.rule:
            return min(first, second)
        band = self.band(first).at_most(self.band(second))
        return Length(self._intern(Rule(first, second, 1, 0), band))

    def band(self, length: Length) -> Band:
        return self._bands[length.rule].more(length.plus)

    def evaluate(self, inputs: Sequence[int]) -> list[int]:
        """Every rule's value."""
        values = list(inputs)
        for of, other, scale, divisor in self.rules:
            first, second = values[of.rule] + of.plus, values[other.rule] + other.plus
            values.append(scale * (first // divisor) if divisor else min(first, second))
        return values

    def period(self) -> int:
        """Samples of the first input after which every rule repeats itself."""
        scales = [1] * self.inputs + [rule.scale for rule in self.rules]
        pairs = zip(self._bands, scales, strict=True)
        return math.lcm(*((band.rate / scale).denominator for band, scale in pairs))
