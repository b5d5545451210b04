"""How near the plan picked without timing comes to the best plan that can be forced."""

import argparse
import itertools
import statistics
from typing import Any

import torch

import dilconv
from benchmarks import contenders
from benchmarks.layers import Layer, random_layers
from benchmarks.results import Result, Row
from dilconv._cli.timing import race
from dilconv._runtime import planning

# Unless --full is given, plans estimated at over this many times the cheapest are not timed.
HOPELESS = 4
_TRANSPOSED = {"forward": "input_grad", "input_grad": "forward"}


def _plans(call: contenders.Call, name: str) -> list[Any]:
    """Every variant that accepts the pass, cheapest first, as the cost model ranks them."""
    with planning.recording() as choices:
        contenders.with_options(call, dry_run=True)()
    plans = next(choice.offers for choice in choices if choice.op == name)
    return sorted((plan for plan in plans if not plan.refusal), key=lambda plan: plan.cost)


def _measure(layer: Layer, name: str, memory_format: str, args: argparse.Namespace) -> Row:
    tensors = layer.tensors(torch.float32, "cpu").in_format(memory_format)
    call = contenders.pass_call(dilconv.functional, layer, tensors, name)
    op = _TRANSPOSED.get(name, name) if layer.transposed else name
    plans = _plans(call, op)
    chosen = next(row for row in dilconv.explain(contenders.with_options(call)) if row.op == op)
    pick = chosen.algorithm, chosen.variant
    costs = {(plan.algorithm, plan.variant): plan.cost for plan in plans}
    calls = {
        key: contenders.with_options(call, algorithm=key[0], variant=key[1])
        for key, cost in costs.items()
        if args.full or cost <= HOPELESS * costs[pick]
    }
    times = race(calls, args.budget / 10)
    winner = min(times, key=times.__getitem__)
    if winner != pick:
        # The least of many noisy times is too low, so the two meet again on equal terms.
        times = race({key: calls[key] for key in (pick, winner)}, args.budget / 3)
    return {
        "layer": layer.name,
        "pass": name,
        "format": memory_format,
        "plans": len(calls),
        "chosen": " ".join(pick).strip(),
        "estimate": costs[pick] * 1e3,
        "time": times[pick] * 1e3,
        "best": " ".join(winner).strip(),
        "its estimate": costs[winner] * 1e3,
        "its time": times[winner] * 1e3,
        "regret": max(1.0, times[pick] / times[winner]),
    }


def choice(args: argparse.Namespace) -> Result:
    """the cost model's pick against the best forced one, on the table and random layers"""
    result = Result("Cost model", notes=["Times are ms. `regret` is `time` over `its time`."])
    extra = random_layers(args.random)
    layers = args.layers + ([layer.shrunk() for layer in extra] if args.smoke else extra)
    passes = [name for name in args.passes or () if name != "step"] or contenders.PASSES
    problems = list(itertools.product(passes, args.formats))
    for index, layer in enumerate(contenders.progress(layers)):
        for name, memory_format in problems if args.full else [problems[index % len(problems)]]:
            result.rows.append(_measure(layer, name, memory_format, args))
    if not args.full:
        result.notes.append(
            "Layers take the passes and formats in turn. Plans estimated at over "
            f"{HOPELESS} times the chosen one were not timed."
        )
    near = [float(regret <= 1.1) for regret in result.column("regret")]
    result.target("share within 10% of the best", statistics.fmean, near, 0.9)
    return result
