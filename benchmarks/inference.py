"""Inference suites: the plain, fused and int8 forward pass of each layer."""

import argparse
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

import dilconv
from benchmarks import contenders, machine, peers
from benchmarks.contenders import Call, best, milliseconds, progress, ratio
from benchmarks.layers import Layer, Tensors, first_of_each_family
from benchmarks.results import Result, Row
from dilconv._cli.timing import geometric_mean

LEGEND = "Times are ms, each in its faster memory format. A ratio is the peer's time over ours."


def _engines(result: Result, args: argparse.Namespace, *names: str) -> list[str]:
    if args.device != "cpu" or args.ours_only:
        return []
    present = [name for name in names if peers.installed(name, "onnx")]
    result.notes += [f"Not installed, so not raced: {n}." for n in names if n not in present]
    return present


def _race(
    layer: Layer, calls: dict[tuple[str, str], Call], args: argparse.Namespace
) -> tuple[Row, contenders.Times]:
    times = contenders.timed(calls, args)
    fastest = {name: milliseconds(best(times, name)) for name, _ in calls}
    algorithm = contenders.algorithms(calls["ours", contenders.faster_format(times)])
    return {"layer": layer.name, "family": layer.family, "algorithm": algorithm, **fastest}, times


def forward(args: argparse.Namespace) -> Result:
    """float32 forward against the fastest of PyTorch, ONNX Runtime and OpenVINO"""
    result = Result("float32 forward", notes=[LEGEND])
    engines = _engines(result, args, *peers.ENGINES)
    for layer in progress(args.layers):
        calls = {}
        for f, tensors in contenders.in_formats(layer, torch.float32, args).items():
            calls["ours", f] = contenders.ours(layer, tensors, "forward")
            if not args.ours_only:
                calls["torch", f] = contenders.stock(layer, tensors, "forward")
            calls |= {(name, f): peers.ENGINES[name](layer, tensors, f) for name in engines}
        row, times = _race(layer, calls, args)
        mine = best(times, "ours")
        row["to torch"] = ratio(best(times, "torch"), mine)
        row["to fastest"] = ratio(best(times, "torch", *engines), mine)
        row["limit"] = ratio(machine.least_seconds(layer, "float32", args.device), mine)
        result.rows.append(row)
    fastest = result.column("to fastest")
    result.target("against the fastest peer, geometric mean", geometric_mean, fastest, 2)
    result.target("against PyTorch, every layer", min, result.column("to torch"), 1)
    return result


class _StockBlock(torch.nn.Module):
    def __init__(self, layer: Layer, tensors: Tensors) -> None:
        super().__init__()
        self.conv = getattr(torch.nn.functional, f"conv{layer.rank}d")
        self.geometry = layer.geometry
        self.weight = torch.nn.Parameter(tensors.weight, requires_grad=False)
        self.bias = torch.nn.Parameter(tensors.bias, requires_grad=False)

    def forward(self, input: Tensor, side: Tensor) -> Tensor:
        return self.conv(input, self.weight, self.bias, *self.geometry).add_(side).relu_()


def _fused_call(layer: Layer, tensors: Tensors, **keywords: Any) -> Call:
    operands: Any = tensors.input, tensors.weight, tensors.bias, *layer.geometry
    call = functools.partial(dilconv.functional.conv_bias_activation, *operands, **keywords)
    return contenders.with_options(call)


def fused(args: argparse.Namespace) -> Result:
    """conv + side input + bias + ReLU against eager PyTorch and torch.compile"""
    result = Result("Fused float32 forward", notes=[LEGEND])
    result.notes.append("`plain` and `bias relu` are ours without a side input.")
    # Compiling takes seconds a layer.
    layers = [layer for layer in args.layers if not layer.transposed]
    compile_these = layers if args.full else first_of_each_family(layers)
    for layer in progress(layers):
        calls = {}
        unbiased = dataclasses.replace(layer, bias=False)
        torch.compiler.reset()
        for f, tensors in contenders.in_formats(layer, torch.float32, args).items():
            calls["plain", f] = contenders.ours(unbiased, tensors, "forward")
            calls["bias relu", f] = _fused_call(layer, tensors)
            calls["ours", f] = _fused_call(layer, tensors, side_input=tensors.output)
            if args.ours_only:
                continue
            block = _StockBlock(layer, tensors).eval()
            calls["torch", f] = functools.partial(block, tensors.input, tensors.output)
            if layer in compile_these and args.compile:
                calls["compiled", f] = peers.compiled(block, tensors.input, tensors.output)
        row, times = _race(layer, calls, args)
        row["epilogue cost"] = ratio(best(times, "bias relu"), best(times, "plain"))
        row["to torch"] = ratio(best(times, "torch"), best(times, "ours"))
        row["to compiled"] = ratio(best(times, "compiled"), best(times, "ours"))
        result.rows.append(row)
    for name, column, limit, at_most in (
        ("bias and ReLU over our plain forward", "epilogue cost", 1.05, True),
        ("against eager PyTorch", "to torch", 2.5, False),
        ("against torch.compile", "to compiled", 1, False),
    ):
        values = result.column(column)
        result.target(f"{name}, geometric mean", geometric_mean, values, limit, at_most=at_most)
    costs = result.column("epilogue cost")
    result.target("bias and ReLU, every layer", max, costs, 1.05, at_most=True)
    return result


def int8(args: argparse.Namespace) -> Result:
    """int8 forward of the dense layers against quantized PyTorch and ONNX Runtime"""
    result = Result("int8 forward", notes=[LEGEND, machine.describe_limits("int8", args.device)])
    engines = _engines(result, args, "onnxruntime")
    supported = torch.backends.quantized.supported_engines
    raced = args.device == "cpu" and not args.ours_only
    backends = [name for name in ("fbgemm", "onednn") if name in supported and raced]
    for layer in progress([x for x in args.layers if x.groups == 1 and not x.transposed]):
        calls = {}
        scales = torch.full((layer.out_channels,), peers.INT8_SCALE, device=args.device)
        formats = contenders.in_formats(layer, torch.int8, args)
        for f, tensors in formats.items():
            calls["ours", f] = _fused_call(layer, tensors, conv_scale=scales)
            calls |= {(name, f): peers.ENGINES[name](layer, tensors, f) for name in engines}
        # PyTorch's quantized kernels work on channels last, and convert anything else first.
        native = formats.get("last") or formats["first"]
        calls |= {("torch", name): peers.quantized_torch(layer, native, name) for name in backends}
        row, times = _race(layer, calls, args)
        mine = best(times, "ours")
        row["to fastest"] = ratio(best(times, "torch", *engines), mine)
        row["peak"] = ratio(layer.operations / machine.peak_rate("int8", args.device), mine)
        result.rows.append(row)
    wide = result.column("peak", family="wide2d")
    result.target("share of the int8 peak, every wide layer", min, wide, 0.7)
    fastest = result.column("to fastest")
    result.target("against the faster peer, geometric mean", geometric_mean, fastest, 1)
    return result
