"""Dilated window reductions against JAX and PyTorch."""

import argparse
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

import dilconv
from benchmarks import contenders, peers
from benchmarks.contenders import Call, best, milliseconds, ratio
from benchmarks.layers import Sizes, in_format
from benchmarks.results import Result, Row
from dilconv._cli.timing import geometric_mean


class Window(NamedTuple):
    """At stride 1 with no padding, alike on every spatial axis."""

    shape: Sizes
    reducer: str
    taps: int
    dilation: int = 1
    base: int = 1

    @property
    def init(self) -> float:
        return -math.inf if self.reducer == "max" else 0.0

    def per_axis(self, value: int, channels_last: bool = False) -> Sizes:
        spatial = (value,) * (len(self.shape) - 2)
        return (1, *spatial, 1) if channels_last else (1, 1, *spatial)


WINDOWS = (
    Window((1, 64, 284, 284), "max", 2, 4),
    Window((8, 64, 112, 112), "max", 3, 2),
    Window((1, 16, 64, 64, 64), "max", 3, 2),
    Window((1, 3, 512, 512), "max", 15, 2),
    Window((8, 64, 56, 56), "sum", 7, 3),
    Window((4, 64, 56, 56), "sum", 3, base=2),
)


def _input(shape: Sizes, args: argparse.Namespace) -> Tensor:
    if args.smoke:
        shape = (1, 2, *[min(size, 32) for size in shape[2:]])
    elif args.device == "cuda":
        shape = (16 * shape[0], *shape[1:])
    return torch.randn(shape, device=args.device)


def _jax(window: Window, input: Tensor, channels_last: bool) -> Call:
    """Jitted, with its operand already in place and its channels where they lie in memory."""
    import jax

    operand = jax.numpy.asarray((input.movedim(1, -1) if channels_last else input).numpy())
    taps, ones, base, dilation = (
        window.per_axis(value, channels_last)
        for value in (window.taps, 1, window.base, window.dilation)
    )
    reducer, padding = jax.lax.max if window.reducer == "max" else jax.lax.add, [(0, 0)] * len(ones)
    reduce = jax.jit(
        lambda x: jax.lax.reduce_window(
            x, window.init, reducer, taps, ones, padding, base, dilation
        )
    )
    return lambda: reduce(operand).block_until_ready()


def _window_row(window: Window, with_jax: bool, args: argparse.Namespace) -> Row:
    data, calls = _input(window.shape, args), {}
    lists = [window.per_axis(value) for value in (window.taps, 1, window.base, window.dilation)]
    for name in args.formats:
        input = in_format(data, name)
        reduce = functools.partial(
            dilconv.functional.reduce_window, input, window.init, window.reducer, *lists
        )
        calls["ours", name] = contenders.with_options(reduce)
        if with_jax:
            calls["jax", name] = _jax(window, input, name == "last")
        if window.reducer == "max" and not args.ours_only:
            pool = getattr(torch.nn.functional, f"max_pool{input.dim() - 2}d")
            calls["torch", name] = functools.partial(
                pool, input, window.taps, 1, 0, window.dilation
            )
    calls["copy", "first"] = data.clone
    times = contenders.timed(calls, args)
    return {
        "input": "x".join(map(str, data.shape)),
        "window": f"{window.reducer} k{window.taps} d{window.dilation} b{window.base}",
        **{f"ours {name}": milliseconds(times["ours", name]) for name in args.formats},
        **{name: milliseconds(best(times, name)) for name in ("jax", "torch", "copy")},
        **{
            f"over {name}": ratio(best(times, name), best(times, "ours"))
            for name in ("jax", "torch")
        },
    }


def windows(args: argparse.Namespace) -> Result:
    """dilated reduce_window against JAX and PyTorch's max pool"""
    result = Result("Window reductions, float32, stride 1 (ms, each side in its faster format)")
    with_jax = args.device == "cpu" and not args.ours_only and peers.installed("jax")
    if not with_jax:
        result.notes.append("JAX was not measured.")
    result.rows = [_window_row(window, with_jax, args) for window in WINDOWS]
    for peer, limit in (("jax", 5), ("torch", 3)):
        ratios = result.column(f"over {peer}")
        result.target(f"geometric mean over {peer}", geometric_mean, ratios, limit)
        result.target(f"worst case over {peer}", min, ratios, 1)
    return result
