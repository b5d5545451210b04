"""Interleaved timing, for `python -m dilconv bench` and the benchmark suites."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
LEAST_SAMPLES = 3  # the fewest whose median ignores one disturbance


def race(
    calls: Mapping[Key, Callable[[], object]],
    budget: float = 0.3,
    *,
    device: str = "cpu",
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Key, float]:
    """The median seconds of each call, taken in turns so that drift hits all of them alike.

    Each call runs once to warm up, then until it has had `budget` seconds, and at least 3 times.
    """

    def elapsed(call: Callable[[], object], repeats: int) -> float:
        start = clock()
        for _ in range(repeats):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        return clock() - start

    if device == "cuda":
        torch.cuda.synchronize()
    for call in calls.values():
        elapsed(call, 1)

    samples: dict[Key, list[float]] = {key: [] for key in calls}
    spent = dict.fromkeys(calls, 0.0)
    running = list(calls)
    while running:
        for key in running:
            # A quick call is repeated for a tenth of its budget, so the clock's own cost vanishes.
            repeats = max(1, int(budget / 10 / samples[key][-1])) if samples[key] else 1
            seconds = max(elapsed(calls[key], repeats), 1e-9)
            samples[key].append(seconds / repeats)
            spent[key] += seconds
        running = [
            key for key in running if spent[key] < budget or len(samples[key]) < LEAST_SAMPLES
        ]
    # Noise only adds time, so of two middle samples the lower is the truer.
    return {key: statistics.median_low(times) for key, times in samples.items()}


def geometric_mean(values: Iterable[float]) -> float:
    logs = [math.log(value) for value in values]
    return math.exp(statistics.fmean(logs))
