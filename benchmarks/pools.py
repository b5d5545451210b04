"""The undilated pools of public models, against PyTorch's."""

import argparse
import fnmatch
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dilconv
from benchmarks import contenders
from benchmarks.contenders import Call
from benchmarks.layers import Sizes, in_format
from benchmarks.results import Result, Row
from dilconv._cli.timing import geometric_mean


class Pool(NamedTuple):
    name: str
    kind: str
    shape: Sizes
    kernel: int | Sizes
    stride: int | Sizes
    padding: int | Sizes = 0

    def layer(self, namespace: Any) -> torch.nn.Module:
        return getattr(namespace, f"{self.kind}Pool{len(self.shape) - 2}d")(*self[3:])


POOLS = (
    Pool("resnet_stem", "Max", (1, 64, 112, 112), 3, 2, 1),
    Pool("deeplab_stem", "Max", (8, 64, 128, 128), 3, 2, 1),
    Pool("vgg_middle", "Max", (8, 256, 56, 56), 2, 2),
    Pool("vgg_last", "Max", (8, 512, 14, 14), 2, 2),
    Pool("alexnet", "Max", (8, 192, 27, 27), 3, 2),
    Pool("googlenet", "Max", (8, 480, 14, 14), 3, 1, 1),
    Pool("yolo_sppf", "Max", (4, 256, 20, 20), 5, 1, 2),
    Pool("yolo_spp", "Max", (1, 512, 19, 19), 13, 1, 6),
    Pool("centernet_peaks", "Max", (1, 80, 128, 128), 3, 1, 1),
    Pool("crnn", "Max", (8, 128, 16, 100), (2, 1), (2, 1)),
    Pool("cbam_whole", "Max", (8, 256, 28, 28), 28, 28),
    Pool("lenet", "Max", (1, 6, 28, 28), 2, 2),
    Pool("unet3d", "Max", (1, 32, 48, 48, 48), 2, 2),
    Pool("i3d_stem", "Max", (1, 64, 8, 56, 56), (1, 3, 3), (1, 2, 2), (0, 1, 1)),
    Pool("i3d_mixed", "Max", (1, 192, 8, 14, 14), 3, 1, 1),
    Pool("m5", "Max", (8, 64, 4096), 4, 4),
    Pool("resnet1d_stem", "Max", (8, 64, 2500), 3, 2, 1),
    Pool("pointnet_whole", "Max", (4, 1024, 1024), 1024, 1024),
    Pool("resnest", "Avg", (8, 64, 112, 112), 3, 2, 1),
    Pool("densenet_first", "Avg", (8, 128, 56, 56), 2, 2),
    Pool("densenet_last", "Avg", (8, 512, 14, 14), 2, 2),
    Pool("inception", "Avg", (8, 192, 35, 35), 3, 1, 1),
    Pool("inception_aux", "Avg", (8, 768, 17, 17), 5, 3),
    Pool("pspnet", "Avg", (1, 512, 60, 60), 10, 10),
    Pool("image_pyramid", "Avg", (1, 3, 512, 512), 2, 2),
    Pool("monodepth_ssim", "Avg", (2, 3, 194, 642), 3, 1),
    Pool("resnet_whole", "Avg", (8, 2048, 7, 7), 7, 1),
    Pool("squeeze_whole", "Avg", (8, 96, 56, 56), 56, 56),
    Pool("cifar_whole", "Avg", (1, 64, 8, 8), 8, 8),
    Pool("densenet3d", "Avg", (1, 64, 24, 24, 24), 2, 2),
    Pool("slowfast_whole", "Avg", (2, 2048, 4, 7, 7), (4, 7, 7), 1),
    Pool("melgan_scales", "Avg", (8, 1, 65536), 4, 2, 2),
    Pool("autoformer_trend", "Avg", (8, 512, 120), 25, 1),
    Pool("speaker_whole", "Avg", (8, 512, 300), 300, 300),
)


def _call(layer: torch.nn.Module, input: Tensor, step: bool) -> Call:
    if not step:
        return lambda: layer(input)
    grad, leaf = torch.randn_like(layer(input)), input.detach().requires_grad_()
    return lambda: torch.autograd.grad(layer(leaf), leaf, grad)


def _row(pool: Pool, step: bool, args: argparse.Namespace) -> Row:
    batch, channels, *size = pool.shape
    if args.smoke:
        batch, channels = 1, 1
    elif args.device == "cuda":
        batch *= 16
    data = torch.randn(batch, channels, *size, device=args.device)
    sides = {"ours": dilconv.nn} if args.ours_only else {"ours": dilconv.nn, "torch": torch.nn}
    with dilconv.options.override(vendor=False):
        # Each has an input of its own, so that neither warms the cache for the other.
        calls = {
            (side, layout): _call(pool.layer(namespace), in_format(data.clone(), layout), step)
            for layout in args.formats
            for side, namespace in sides.items()
        }
        times = contenders.timed(calls, args)
    return {
        "pool": pool.name,
        "window": "{} k{} s{} p{}".format(pool.kind.lower(), *pool[3:]).replace(", ", "x"),
        "input": "x".join(map(str, data.shape)),
        "pass": "step" if step else "forward",
        **contenders.comparison(times),
    }


def pools(args: argparse.Namespace) -> Result:
    """the undilated pools of public models against PyTorch's; --pool picks some"""
    result = Result("Ordinary pools, float32 (ms)")
    chosen = [p for p in POOLS if any(fnmatch.fnmatch(p.name, glob) for glob in args.pools)]
    for pool in chosen[::6] if args.smoke else chosen:
        result.rows += [_row(pool, step, args) for step in (False, True)]
    ratios = {
        layout: [row[f"torch {layout}"] / row[f"ours {layout}"] for row in result.rows]
        for layout in (() if args.ours_only else args.formats)
    }
    for layout, values in ratios.items():
        result.target(f"geometric mean, channels {layout}", geometric_mean, values, 2)
    result.target("each side in its faster format", geometric_mean, result.column("ratio"), 2)
    result.target("worst case, format for format", min, result.column("worst"), 0.95)
    return result
