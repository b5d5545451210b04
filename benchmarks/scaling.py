"""How cost follows size: memory, time on a tenfold input, and threads."""

import argparse
import dataclasses
import functools
import math

import torch

from benchmarks import contenders, machine
from benchmarks.child import in_fresh_process
from benchmarks.contenders import best, milliseconds, progress, ratio
from benchmarks.layers import Layer, first_of_each_family
from benchmarks.results import Result

MIB = 1 << 20
LARGE_LAYERS = (
    "volume,narrow3d,1,16,16,192x192x192,3,1,8,8,1,0",
    "image,wide2d,1,128,128,768x768,3,1,2,2,1,0",
    "depthwise,depthwise,1,64,64,1024x1024,5,1,3,6,64,0",
)


def _extra_mebibytes(layer: Layer, side: str, memory_format: str) -> float:
    """The peak memory of a first step, beyond its inputs and results."""
    build = contenders.ours if side == "ours" else contenders.stock
    small = layer.shrunk()
    build(small, small.tensors(torch.float32, "cpu"), "step")()  # loads code and starts threads
    call = build(layer, layer.tensors(torch.float32, "cpu").in_format(memory_format), "step")
    before = machine.restart_peak()
    call()
    return max(0, machine.resident_bytes("VmHWM") - before - 4 * layer.elements) / MIB


def memory(args: argparse.Namespace) -> Result:
    """the memory of a training step on large inputs, beyond its inputs and results"""
    result = Result("Extra memory of a float32 step", notes=["Peak resident MiB."])
    layers = [Layer.parse(line) for line in LARGE_LAYERS]
    for layer in progress([layers[0].shrunk()] if args.smoke else layers):
        for f in args.formats:
            sides = ["ours"] if args.ours_only else ["ours", "torch"]
            extra = {side: in_fresh_process(_extra_mebibytes, layer, side, f) for side in sides}
            weights = 4 * math.prod(layer.shapes[1]) / MIB
            input = "x".join(map(str, layer.shapes[0]))
            result.rows.append({"input": input, "format": f, **extra, "weights": weights})
    beyond = [row["ours"] - 4 * row["weights"] for row in result.rows]
    result.target("MiB beyond four copies of the weights", max, beyond, 128, at_most=True)
    return result


def size(args: argparse.Namespace) -> Result:
    """the time of a step when the input's first axis is ten times as long"""
    result = Result("Time at ten times the size")
    result.notes.append("Times are ms. `growth` is their ratio over that of the operations.")
    for layer in progress(args.layers if args.full else first_of_each_family(args.layers)):
        large = dataclasses.replace(layer, size=(10 * layer.size[0], *layer.size[1:]))
        calls = {
            (name, f): contenders.ours(each, tensors, "step")
            for name, each in (("small", layer), ("large", large))
            for f, tensors in contenders.in_formats(each, torch.float32, args).items()
        }
        times = contenders.timed(calls, args)
        for f in args.formats:
            small, tenfold = times["small", f] * 1e3, times["large", f] * 1e3
            # A longer axis has a smaller share of its taps in the padding.
            growth = tenfold / small / (large.operations / layer.operations)
            row = {"layer": layer.name, "format": f, "1x": small, "10x": tenfold}
            result.rows.append({**row, "growth": growth})
    result.target("growth, every layer", max, result.column("growth"), 1.25, at_most=True)
    return result


def threads(args: argparse.Namespace) -> Result:
    """the speed-up of a step at batch 1 as threads are added"""
    result = Result("Thread scaling at batch 1")
    result.notes.append("Times are ms, each in its faster memory format.")
    most = torch.get_num_threads()
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})

    def on_threads(count: int, call: contenders.Call) -> object:
        torch.set_num_threads(count)
        return call()

    for layer in progress(args.layers if args.full else first_of_each_family(args.layers)):
        single = dataclasses.replace(layer, batch=1)
        sides = {"ours": contenders.ours, **({} if args.ours_only else {"torch": contenders.stock})}
        calls = {
            (f"{side} {count}", f): functools.partial(on_threads, count, build(single, t, "step"))
            for f, t in contenders.in_formats(single, torch.float32, args).items()
            for side, build in sides.items()
            for count in counts
        }
        times = contenders.timed(calls, args)
        torch.set_num_threads(most)
        for count in counts:
            row = {"layer": layer.name, "threads": count}
            for side in sides:
                seconds = best(times, f"{side} {count}")
                row[side] = milliseconds(seconds)
                row[f"{side} speed-up"] = ratio(best(times, f"{side} 1"), seconds)
            result.rows.append(row)
    return result
