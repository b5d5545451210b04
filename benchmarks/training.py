"""Training suites: the passes and the whole step of each layer, against PyTorch."""

import argparse
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from benchmarks import contenders, machine
from benchmarks.child import Child
from benchmarks.contenders import PASSES, best, progress, ratio
from benchmarks.layers import FORMATS, Layer
from benchmarks.results import Result, Row
from dilconv._cli.timing import geometric_mean

LEGEND = (
    "Times are ms, with channels first and last. `ratio` is the peer's time over ours, each in its "
    "faster format; `worst` is the lower of the two same-format ratios. `limit` is the time of a "
    "direct pass at the machine's limit, over ours: Winograd can pass 1. `GFLOP/s` is ours, "
    "counted as for a direct pass. Where the formats run different algorithms, both are named."
)
FAMILY_TARGETS = {
    "wide2d": 2.5,
    "dense3d": 2.5,
    "far2d": 1.8,
    "narrow2d": 2,
    "narrow3d": 3.5,
    "depthwise": 8,
    "dense1d": 1.4,
}
AVX2_ONLY = {
    "DILCONV_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def measure(
    layer: Layer,
    name: str,
    args: argparse.Namespace,
    precision: str = "float32",
    peer_formats: tuple[str, ...] = FORMATS,
    *,
    tuned: bool = False,
    **options: Any,
) -> Row:
    """Races one pass of one layer. With `tuned`, the autotuner's pick runs beside our own."""
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    calls = {}
    for f, tensors in contenders.in_formats(layer, dtype, args).items():
        calls["ours", f] = contenders.ours(layer, tensors, name, **options)
        if tuned:
            calls["tuned", f] = contenders.ours(layer, tensors, name, vendor=True, autotune=True)
        if f in peer_formats and not args.ours_only:
            calls["torch", f] = contenders.stock(layer, tensors, name)
    times = contenders.timed(calls, args)
    count, mine = 3 if name == "step" else 1, best(times, "ours")
    # The machine's limits are measured by the wall clock.
    least = None if args.cpu_time else count * machine.least_seconds(layer, precision, args.device)
    algorithms = dict.fromkeys(contenders.algorithms(calls["ours", f]) for f in args.formats)
    row = {"layer": layer.name, "family": layer.family, "pass": name}
    return {
        **row,
        **contenders.comparison(times),
        **({"autotuned": ratio(best(times, "torch"), best(times, "tuned"))} if tuned else {}),
        "GFLOP/s": ratio(count * layer.operations / 1e9, mine),
        "limit": ratio(least, mine),
        "algorithm": "; ".join(algorithms),
    }


def _table(title: str, args: argparse.Namespace, passes: tuple[str, ...], **options: Any) -> Result:
    rows = [
        measure(layer, name, args, **options)
        for layer in progress(args.layers)
        for name in args.passes or passes
    ]
    limits = [] if args.cpu_time else [machine.describe_limits("float32", args.device)]
    return Result(title, rows, notes=[LEGEND, *limits])


def _steps(result: Result, column: str, **where: object) -> list[float]:
    return result.column(column, **{"pass": "step"}, **where)


def step(args: argparse.Namespace) -> Result:
    """float32 training step against PyTorch"""
    result = _table("float32 training step", args, ("step",))
    result.target("geometric mean", geometric_mean, _steps(result, "ratio"), 4)
    for family, limit in FAMILY_TARGETS.items():
        result.target(family, geometric_mean, _steps(result, "ratio", family=family), limit)
    depthwise = _steps(result, "worst", family="depthwise")
    result.target("every depthwise layer, either format", min, depthwise, 1.5)
    result.target("every layer, either format", min, _steps(result, "worst"), 1)
    return result


def huge_pages(args: argparse.Namespace) -> Result:
    """float32 training step with PyTorch's allocator asking for huge pages, as ours does"""
    title = "float32 training step, both sides on huge pages"
    with Child({"THP_MEM_ALLOC_ENABLE": "1"}) as child:
        result = child.call(_table, title, args, ("step",))
    result.target("geometric mean", geometric_mean, _steps(result, "ratio"), 3)
    result.target("every layer, either format", min, _steps(result, "worst"), 1)
    return result


def ordinary(args: argparse.Namespace) -> Result:
    """the undilated layers of public models: float32 training step and forward against PyTorch"""
    result = _table("Ordinary layers, float32", args, ("step", "forward"))
    for name, mean, least in (("step", 1.5, 0.95), ("forward", 1.2, 0.9)):
        ratios, worst = (result.column(column, **{"pass": name}) for column in ("ratio", "worst"))
        result.target(f"{name}, geometric mean", geometric_mean, ratios, mean)
        result.target(f"{name}, every layer, either format", min, worst, least)
    return result


def passes(args: argparse.Namespace) -> Result:
    """float32 forward, input gradient and weight gradient, each against PyTorch"""
    return _table("float32 passes", args, PASSES)


def direct(args: argparse.Namespace) -> Result:
    """our share of the FMA peak in each pass with Winograd off"""
    alone = argparse.Namespace(**{**vars(args), "ours_only": True})
    result = _table("float32 passes without Winograd", alone, PASSES, winograd=False)
    for name in PASSES:
        shares = result.column("limit", family="wide2d", **{"pass": name})
        result.target(f"share of the FMA peak, every wide layer, {name}", min, shares, 0.8)
    return result


def avx2(args: argparse.Namespace) -> Result:
    """float32 training step with both sides capped to AVX2"""
    with Child(AVX2_ONLY) as child:
        result = child.call(_table, "float32 training step, both sides on AVX2", args, ("step",))
    result.target("geometric mean", geometric_mean, _steps(result, "ratio"), 3)
    return result


def bfloat16(args: argparse.Namespace) -> Result:
    """bfloat16 training step against PyTorch, in a process that PyTorch may crash"""
    result = Result("bfloat16 training step", notes=[LEGEND])

    def survive(child: Child, layer: Layer, name: str) -> Row:
        try:
            return child.call_or_retry(measure, layer, name, args, "bfloat16")
        except BrokenProcessPool:
            result.notes.append(f"PyTorch crashed on {layer.name} with channels last.")
            return child.call(measure, layer, name, args, "bfloat16", ("first",))

    with Child() as child:
        for layer in progress(args.layers):
            result.rows += [survive(child, layer, name) for name in args.passes or ("step",)]
        result.notes.append(child.call(machine.describe_limits, "bfloat16", args.device))
    result.target("geometric mean", geometric_mean, _steps(result, "ratio"), 2)
    result.target("every layer", min, _steps(result, "ratio"), 0.8)
    return result


def half(args: argparse.Namespace) -> Result:
    """our bfloat16 and float16 steps without dot-product instructions, against our float32"""
    result = Result("Half types without dot-product instructions")
    result.notes.append("Times are ms, each in its faster memory format.")
    names = ("float32", "bfloat16", "float16")
    wide_kernel = Layer.parse("k7_d2,narrow2d,8,16,32,112x112,7,1,2,0,1,1")
    for layer in progress(args.layers + ([wide_kernel] if args.whole_table else [])):
        for name in args.passes or ("step",):
            calls = {
                (dtype, f): contenders.ours(layer, tensors, name, dot_products=False)
                for dtype in names
                for f, tensors in contenders.in_formats(layer, getattr(torch, dtype), args).items()
            }
            times = contenders.timed(calls, args)
            row = {dtype: contenders.milliseconds(best(times, dtype)) for dtype in names}
            slowdowns = {f"{d} / float32": ratio(row[d], row["float32"]) for d in names[1:]}
            result.rows.append({"layer": layer.name, "pass": name, **row, **slowdowns})
    for dtype in names[1:]:
        slowdown = result.column(f"{dtype} / float32")
        result.target(f"{dtype}, geometric mean", geometric_mean, slowdown, 1.2, at_most=True)
        result.target(f"{dtype}, every layer", max, slowdown, 1.2, at_most=True)
    return result
