"""Times the algorithms that accept a problem, on any device."""

import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dilconv._runtime.options import options

_BUDGET_CALLS = 20
# Ratios to the best: an estimate past the first is never run, a time past the second not repeated.
_HOPELESS_ESTIMATE = 8
_CONTENDING_TIME = 1.5
# Relative L2 distances that rounding cannot explain. Integers must match exactly.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_TF32_TOLERANCE = 1e-2


def is_wanted(device: torch.device) -> bool:
    wanted = options.autotune
    if wanted is None:
        wanted = device.type == "cuda" and torch.backends.cudnn.benchmark
    return wanted and not torch.are_deterministic_algorithms_enabled()


def read_clock(device: torch.device) -> float:
    """Seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _agrees(result: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(result, expected)
    may_be_tf32 = expected.is_cuda and expected.dtype == torch.float32
    tolerance = _TF32_TOLERANCE if may_be_tf32 else _TOLERANCES[expected.dtype]
    # Algorithms may differ on non-finite cells: some skip the taps that fall in padding.
    finite = expected.isfinite()
    error = torch.linalg.vector_norm((result - expected).where(finite, 0), dtype=torch.float64)
    size = torch.linalg.vector_norm(expected.where(finite, 0), dtype=torch.float64)
    return bool(error <= tolerance * size)


def _screen(
    problem: str, candidates: Mapping[str, Any], trial: Callable[[Any], Tensor]
) -> dict[str, str]:
    """Runs each candidate once, which also warms it up. Returns why some are dropped."""
    cheapest = min(plan.cost for plan in candidates.values() if plan is not None)
    dropped: dict[str, str] = {}
    reference = None
    for name in sorted(candidates, key=lambda name: (name != "vendor", name != "direct")):
        plan = candidates[name]
        if reference is not None and plan.cost > _HOPELESS_ESTIMATE * cheapest:
            dropped[name] = "estimated too slow to be worth timing"
            continue
        try:
            result = trial(plan)
        except (torch.OutOfMemoryError, MemoryError):
            if len(dropped) == len(candidates) - 1:
                raise
            dropped[name] = "its workspace does not fit in memory"
            continue
        if reference is None:
            reference, expected = name, result
        elif not _agrees(result, expected):
            dropped[name] = f"its result disagrees with {reference}'s"
            warnings.warn(f"dilconv drops {name} for {problem}: {dropped[name]}", stacklevel=2)
    return dropped


def race(
    problem: str,
    device: torch.device,
    candidates: Mapping[str, Any],
    trial: Callable[[Any], Tensor],
) -> tuple[dict[str, float], dict[str, str]]:
    """Returns the best time of each sound candidate, and why the others were dropped.

    `candidates` maps names to plans, with None for `vendor`. `trial` computes a result with one.
    """

    def measure(name: str) -> float:
        start = read_clock(device)
        trial(candidates[name])
        return read_clock(device) - start

    dropped = _screen(problem, candidates, trial)
    timings = {name: measure(name) for name in candidates if name not in dropped}
    spent = 2 * sum(timings.values())  # screening ran each once more
    for _ in range(_BUDGET_CALLS):
        best = min(timings.values())
        contenders = [name for name in timings if timings[name] <= _CONTENDING_TIME * best]
        round_time = sum(timings[name] for name in contenders)
        if len(contenders) < 2 or spent + round_time > _BUDGET_CALLS * best:
            break
        for name in contenders:
            seconds = measure(name)
            spent += seconds
            timings[name] = min(timings[name], seconds)
    return timings, dropped
