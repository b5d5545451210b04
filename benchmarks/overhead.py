"""Costs that do not grow with a layer: one call, and the import."""

import argparse
import copy
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import dilconv
from benchmarks import contenders
from benchmarks.layers import Layer
from benchmarks.results import Result, Row
from dilconv._cli.timing import geometric_mean

TINY_LAYERS = (
    "k3,1d,1,4,4,16,3,1,1,0,1,1",
    "k3 d2,1d,1,4,4,16,3,1,2,2,1,1",
    "k1,1d,1,16,16,1,1,1,1,0,1,1",
    "k3,2d,1,4,4,8x8,3,1,1,0,1,1",
    "k3 d2,2d,1,4,4,8x8,3,1,2,2,1,1",
    "k1,2d,1,32,8,1x1,1,1,1,0,1,1",
    "k3 depthwise,2d,1,8,8,8x8,3,1,1,1,8,0",
    "k2 s2 transposed,2d,1,4,4,4x4,2,2,1,0,1,1,1",
    "k3,3d,1,4,4,4x4x4,3,1,1,0,1,1",
    "k3 d2,3d,1,4,4,4x4x4,3,1,2,2,1,1",
    "k1,3d,1,32,8,1x1x1,1,1,1,0,1,1",
)
TIMED_IMPORT = """
import time, torch
start = time.perf_counter()
import dilconv
print(time.perf_counter() - start)
"""


def _call(module: nn.Module, layer: Layer, step: bool) -> contenders.Call:
    tensors = layer.tensors(torch.float32, "cpu")
    input = tensors.input.requires_grad_(step)
    if not step:
        return lambda: module(input)
    leaves = [input, *module.parameters()]
    return lambda: torch.autograd.grad(module(input), leaves, tensors.output)


def _row(layer: Layer, step: bool, args: argparse.Namespace) -> Row:
    stock = layer.module()
    modules = {"torch": stock, "ours": dilconv.convert(copy.deepcopy(stock))}
    # Both are set around the race, since entering either costs as much as a tiny call.
    with torch.set_grad_enabled(step), dilconv.options.override(vendor=False):
        times = contenders.timed({k: _call(m, layer, step) for k, m in modules.items()}, args)
    return {
        "layer": layer.name,
        "input": "x".join(map(str, layer.shapes[0])),
        "pass": "step" if step else "forward",
        **{side: seconds * 1e6 for side, seconds in times.items()},
        "ratio": times["torch"] / times["ours"],
    }


def tiny(args: argparse.Namespace) -> Result:
    """tiny layers, stock against converted, without gradients and as a training step"""
    layers = [Layer.parse(line) for line in TINY_LAYERS]
    rows = [_row(layer, step, args) for step in (False, True) for layer in layers]
    notes = ["Times are microseconds, of calling the module. `forward` is without gradients."]
    result = Result("Tiny layers", rows, notes=notes)
    for name in ("forward", "step"):
        ratios = result.column("ratio", **{"pass": name})
        result.target(f"{name}, geometric mean", geometric_mean, ratios, 1.2)
        result.target(f"{name}, every layer", min, ratios, 0.8)
    return result


def _routed_row(stock: nn.Module, step: bool, args: argparse.Namespace) -> Row:
    input = torch.randn(2, 8, 16, 16, requires_grad=step)
    grad = torch.ones_like(stock(input))

    def call(module: nn.Module) -> contenders.Call:
        return lambda: module(input).backward(grad) if step else module(input)

    calls = {"torch": call(stock), "ours": call(dilconv.convert(copy.deepcopy(stock)))}
    with (
        torch.set_grad_enabled(step),
        dilconv.options._override_state(vendor=True, vendor_first=True),
    ):
        times = contenders.timed(calls, args)
    return {
        "layer": str(stock),
        "pass": "step" if step else "forward",
        **{side: seconds * 1e6 for side, seconds in times.items()},
        "cost": times["ours"] / times["torch"],
    }


def vendor_route(args: argparse.Namespace) -> Result:
    """the host time of layers that go to PyTorch's kernels, on CPU tensors routed as CUDA's are"""
    layers = [
        nn.Conv2d(8, 8, 3, padding=2, dilation=2),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.ConvTranspose2d(8, 8, 2, 2),
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(2),
    ]
    rows = [_routed_row(layer, step, args) for step in (False, True) for layer in layers]
    notes = ["Times are microseconds, on 2x8x16x16. `cost` is our time over the stock layer's."]
    result = Result("The vendor route", rows, notes=notes)
    result.target("cost, highest", max, result.column("cost"), 1.2, at_most=True)
    return result


def import_time(args: argparse.Namespace) -> Result:
    """the time that `import dilconv` adds to `import torch`"""
    command, folder = [sys.executable, "-c", TIMED_IMPORT], Path(dilconv.__file__).parents[1]
    runs = range(1 if args.smoke else 5)
    rows = [{"seconds": float(subprocess.check_output(command, cwd=folder))} for _ in runs]
    result = Result("Import", rows, notes=["Each row is a fresh process that has imported torch."])
    result.target("median seconds", statistics.median, result.column("seconds"), 0.2, at_most=True)
    return result
