"""Hunts for cliffs: every pass of many random layers, in both formats, against PyTorch."""

import argparse
import contextlib
import functools
import random
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from benchmarks import contenders
from benchmarks.child import Child
from benchmarks.contenders import PASSES, milliseconds, progress
from benchmarks.layers import Layer
from benchmarks.results import Result, Row
from dilconv._cli.timing import geometric_mean

SHOWN = 30  # how many of the worst layers are timed again, for longer, and printed
FEW = (4, 8, 12, 16, 21, 24, 32, 40, 48)
MANY = (64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024)
Cells = dict[str, Any]


class _Kinds:
    """Each public method draws the table cells of one kind of layer."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def _one(self, *choices: Any) -> Any:
        return self._random.choice(choices)

    def _between(self, least: int, most: int) -> int:
        """Every doubling is as likely as another."""
        return round(least * (most / least) ** self._random.random())

    def _base(self, *ranks: int, kernel: int = 1, stride: int = 1) -> Cells:
        """A dense layer of any size, padded by half its kernel."""
        rank = self._one(*ranks)
        side = self._between(*{1: (16, 8000), 2: (4, 160), 3: (4, 48)}[rank])
        return {
            "batch": self._one(1, 1, 2, 4, 8, 16),
            "in_channels": self._one(*FEW, *MANY),
            "out_channels": self._one(*FEW, *MANY),
            "size": "x".join(str(self._one(side, side, side + side // 3)) for _ in range(rank)),
            "kernel": kernel,
            "stride": stride,
            "padding": kernel // 2,
            "bias": self._one(0, 1),
        }

    def pointwise(self) -> Cells:
        return self._base(1, 2, 2, 2, 3, stride=self._one(1, 1, 1, 2))

    def stem(self) -> Cells:
        cells = self._base(1, 2, 2, 3, kernel=self._one(3, 3, 5, 7), stride=self._one(1, 2, 2, 4))
        return cells | {"in_channels": self._one(1, 2, 3), "out_channels": self._one(*FEW, 64, 96)}

    def patchify(self) -> Cells:
        patch = self._one(2, 2, 4, 4, 8, 14, 16)
        cells = self._base(2, 2, 3, kernel=patch, stride=patch)
        return cells | {"in_channels": self._one(1, 3, 3, 32, 96, 192), "padding": 0}

    def strided(self) -> Cells:
        return self._base(1, 2, 2, 3, kernel=self._one(3, 3, 3, 4, 5), stride=self._one(2, 2, 3))

    def plain(self) -> Cells:
        return self._base(1, 2, 2, 3, kernel=self._one(3, 3, 3, 5, 7))

    def dilated(self) -> Cells:
        cells, dilation = self.plain(), self._one(2, 2, 3, 4, 6, 8, 12, 16)
        return cells | {"dilation": dilation, "padding": cells["padding"] * dilation}

    def grouped(self) -> Cells:
        cells = self._base(1, 2, 2, 3, kernel=self._one(1, 3, 3, 5), stride=self._one(1, 1, 2))
        groups, width = self._one(2, 3, 4, 8, 16, 32, 64), self._one(2, 3, 4, 4, 8, 8, 16, 24)
        outputs = groups * width * self._one(1, 1, 2)
        return cells | {"groups": groups, "in_channels": groups * width, "out_channels": outputs}

    def channelwise(self) -> Cells:
        cells = self._base(1, 2, 2, 3, kernel=self._one(3, 3, 5, 7), stride=self._one(1, 2))
        channels = cells["in_channels"]
        return cells | {"groups": channels, "out_channels": channels * self._one(1, 1, 1, 2)}

    def upsample(self) -> Cells:
        stride = self._one(2, 2, 2, 3, 4, 8)
        kernel = self._one(stride, stride + 1, 2 * stride)
        cells = self._base(1, 2, 2, 3, kernel=kernel, stride=stride)
        overlap = kernel - stride
        cells |= {"transposed": 1, "padding": (overlap + 1) // 2, "output_padding": overlap % 2}
        if self._one(*range(6)) == 0:  # as a fixed bilinear filter is
            cells["groups"] = cells["out_channels"] = cells["in_channels"]
        return cells

    def audio(self) -> Cells:
        kernel = self._between(7, 1024)
        stride = min(256, max(1, kernel // self._one(1, 2, 2, 4, 10, kernel)))
        cells = self._base(1, kernel=kernel, stride=stride)
        frames, transposed = self._between(4, 2000), self._one(0, 1)
        if kernel > 64:  # a filter bank between a waveform and its frames
            cells["out_channels" if transposed else "in_channels"] = self._one(1, 1, 2)
        size = frames if transposed else frames * stride
        padding = (kernel - stride) // 2
        return cells | {"size": size, "transposed": transposed, "padding": padding}

    def filter(self) -> Cells:
        cells = self._base(1, 2, 2, 3, kernel=self._one(3, 5, 7, 11, 15), stride=self._one(1, 1, 2))
        return cells | {"in_channels": self._one(1, 1, 2, 16, 32, 64), "out_channels": 1}

    def frame(self) -> Cells:
        cells = self.audio()
        size = 1 if cells["transposed"] else cells["kernel"]
        return cells | {"batch": self._one(1, 1, 2), "size": size, "padding": 0}


@functools.cache
def sweep_layers(count: int = 500, seed: int = 0) -> list[Layer]:
    """The kinds in turn. Each layer outweighs a call's own cost, and takes milliseconds at most."""
    kinds = _Kinds(seed)
    families = [name for name in vars(_Kinds) if not name.startswith("_")]
    layers: list[Layer] = []
    while len(layers) < count:
        family = families[len(layers) % len(families)]
        cells = {"name": f"sweep{len(layers)}", "family": family, **getattr(kinds, family)()}
        try:
            layer = Layer.from_cells({name: str(value) for name, value in cells.items()})
        except ValueError:  # a kernel larger than its input
            continue
        if layer.elements < 2e6 and 5e5 < layer.operations < 2e8:
            layers.append(layer)
    return layers


def _worst_pass(layer: Layer, args: argparse.Namespace, share: float) -> Row:
    formats = contenders.in_formats(layer, torch.float32, args)
    calls = {
        (side, name, f): build(layer, tensors, name)
        for f, tensors in formats.items()
        for name in args.passes or PASSES
        for side, build in (("ours", contenders.ours), ("torch", contenders.stock))
    }
    times = contenders.timed(calls, args, share)
    ratios = {(name, f): times["torch", name, f] / times["ours", name, f] for _, name, f in calls}
    name, f = min(ratios, key=ratios.__getitem__)

    def total(side: str, f: str) -> float:
        return sum(times[side, name, f] for name in args.passes or PASSES)

    return {
        "layer": layer.name,
        "family": layer.family,
        "columns": layer.columns,
        "pass": name,
        "format": f,
        "ours": milliseconds(times["ours", name, f]),
        "torch": milliseconds(times["torch", name, f]),
        "ratio": ratios[name, f],
        "all passes": min(total("torch", f) / total("ours", f) for f in formats),
        "algorithm": contenders.algorithms(calls["ours", name, f]),
    }


def _survive(
    child: Child, layer: Layer, args: argparse.Namespace, share: float
) -> dict[Layer, Row]:
    """Nothing for a layer that crashes: PyTorch corrupts the heap on some."""
    with contextlib.suppress(BrokenProcessPool):
        return {layer: child.call_or_retry(_worst_pass, layer, args, share)}
    return {}


def sweep(args: argparse.Namespace) -> Result:
    """500 seeded random layers against PyTorch: the worst, with the pass and format at fault"""
    rows: dict[Layer, Row] = {}

    def worst_first() -> list[Layer]:
        return sorted(rows, key=lambda layer: rows[layer]["ratio"])

    with Child({"DILCONV_VENDOR": "0"}) as child:
        for layer in progress(args.layers):
            rows |= _survive(child, layer, args, 1 / 12)
        # The least of many short timings is partly noise. The second stands, better or worse.
        for layer in worst_first()[:SHOWN]:
            rows |= _survive(child, layer, args, 1 / 3)
    result = Result("Random sweep, float32", [rows[layer] for layer in worst_first()])
    if crashed := [layer.name for layer in args.layers if layer not in rows]:
        result.notes.append(f"Left out, since the process crashed twice: {', '.join(crashed)}.")
    passes, totals = result.column("ratio"), result.column("all passes")
    result.target("all passes together, worse format, geometric mean", geometric_mean, totals, 1)
    result.target("all passes together, every layer, either format", min, totals, 0.7)
    result.target("every pass of every layer, either format", min, passes, 0.7)
    result.notes.append(
        f"Of {len(rows)} layers, {sum(r < 0.7 for r in passes)} have a pass under 0.7x and "
        f"{sum(r < 1 for r in passes)} one under 1x. Times are ms, of each layer's worst pass. "
        "`all passes` is the ratio of the passes' summed times, in the worse format. `columns` "
        "are those of a layer table, from `batch` on. For one layer: passes --layer sweep7."
    )
    if not args.full:
        del result.rows[SHOWN:]
    return result
