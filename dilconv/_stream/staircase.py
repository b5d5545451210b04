"""Finds the formula behind sizes that were seen at several lengths.

Strides, padding to a multiple and upsampling all give `rise * ((k + shift) // run) + plus`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Staircase(NamedTuple):
    rise: int
    run: int
    shift: int
    plus: int

    def at(self, k: int) -> int:
        return self.rise * ((k + self.shift) // self.run) + self.plus


def candidates(points: Sequence[int], sizes: Sequence[int]) -> Iterator[Staircase]:
    """For each run that fits, the staircases with the least and the greatest shift."""
    least = min(sizes)
    rise = math.gcd(*(size - least for size in sizes))
    stairs = [(size - least) // rise for size in sizes]
    width, height = max(points) - min(points), max(stairs)
    for run in range(max(width // (height + 1), 1), width // max(height - 1, 1) + 1):
        shifts = [run * stair - k for k, stair in zip(points, stairs, strict=True)]
        if max(shifts) < min(shifts) + run:
            yield Staircase(rise, run, max(shifts), least)
            yield Staircase(rise, run, min(shifts) + run - 1, least)


def undecided(fitting: Sequence[Staircase], sizes: Sequence[int]) -> range:
    """Points at which the staircases disagree. Empty once only one is left."""
    top = (max(sizes) - min(sizes)) // fitting[0].rise
    spans = []
    for stair in (1, top):
        edges = [each.run * stair - each.shift for each in fitting]
        spans.append(range(min(edges), max(edges)))
    return max(spans, key=len)
