"""The race against cuDNN. Time on a GPU is scarce, so no fault or interruption loses a row."""

import argparse
import itertools
import json
import traceback
from collections.abc import Iterator, Sequence

import torch

from benchmarks import machine, training
from benchmarks.child import Child
from benchmarks.layers import Layer
from benchmarks.results import Result, Row
from dilconv._cli.timing import geometric_mean

Entry = tuple[Layer, str, str]  # with a precision and a pass


def families_in_turn(layers: Sequence[Layer]) -> list[Layer]:
    """The first of every family, then the second, and so on: a run cut short still covers all."""
    families: dict[str, list[Layer]] = {}
    for layer in layers:
        families.setdefault(layer.family, []).append(layer)
    return [layer for turn in itertools.zip_longest(*families.values()) for layer in turn if layer]


def _measure(entry: Entry, args: argparse.Namespace) -> Row:
    layer, precision, name = entry
    torch.backends.cudnn.benchmark = args.device == "cuda"
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    row = training.measure(layer, name, args, precision, tuned=True)
    return {"precision": precision, "batch": layer.batch, **row}


def _rows(entries: Iterator[Entry], args: argparse.Namespace, failed: list[str]) -> Iterator[Row]:
    """A CUDA fault spoils its process for good, so the entry after one gets a new process."""
    while True:
        with Child() as child:
            for entry in entries:
                try:
                    yield child.call(_measure, entry, args)
                except Exception:
                    traceback.print_exc()
                    failed.append(f"{entry[0].name} {entry[1]}")
                    break
            else:
                return


def gpu(args: argparse.Namespace) -> Result:
    """training step in float32, TF32 and bfloat16: our kernels alone, and autotuned"""
    result = Result("Training step with cudnn.benchmark", notes=[training.LEGEND])
    result.notes.append("`autotuned` is `ratio` when the autotuner may also pick PyTorch's kernel.")
    layers, passes = families_in_turn(args.layers), args.passes or ["step"]
    failed: list[str] = []
    try:
        for row in _rows(itertools.product(layers, args.precisions, passes), args, failed):
            print(json.dumps(row), flush=True)
            result.rows.append(row)
        result.notes += [machine.describe_limits(each, args.device) for each in args.precisions]
    except KeyboardInterrupt:
        result.notes.append("Interrupted: the summary covers the rows above only.")
    for precision in args.precisions:
        steps = {"pass": "step", "precision": precision}
        depthwise = result.column("autotuned", family="depthwise", **steps)
        result.target(f"{precision}, depthwise, autotuned", geometric_mean, depthwise, 3)
        tuned = result.column("autotuned", **steps)
        result.target(f"{precision}, geometric mean, autotuned", geometric_mean, tuned, 1.5)
        result.target(f"{precision}, every layer, autotuned", min, tuned, 0.95)
    if failed:
        print(result.render())
        raise SystemExit(f"failed: {', '.join(failed)}")
    return result
