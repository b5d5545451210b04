"""The matrix product under every algorithm, against those of libraries that do nothing else."""

import argparse
import ctypes
import ctypes.util

import torch
from torch import Tensor

from benchmarks import contenders, machine
from benchmarks.contenders import Call
from benchmarks.layers import Layer
from benchmarks.results import Result, Row
from dilconv._cli.timing import geometric_mean
from dilconv._runtime.library import native

# Positions, output channels and input channels.
SIZES = (
    (1024, 1024, 1024),
    (4096, 256, 256),
    (392, 2048, 512),
    (1568, 256, 1024),
    (12544, 256, 64),
    (12544, 64, 64),
    (16384, 96, 16),
    (16384, 24, 144),
)


def _blis(library: ctypes.CDLL, input: Tensor, weight: Tensor) -> Call:
    """`input @ weight.T`, by the typed interface: each matrix has its two strides."""
    result, scalars = torch.empty(len(input), len(weight)), torch.tensor([1.0, 0.0])

    def address(tensor: Tensor) -> ctypes.c_void_p:
        return ctypes.c_void_p(tensor.data_ptr())

    def matrix(tensor: Tensor) -> tuple:
        return address(tensor), *map(ctypes.c_int64, tensor.stride())

    sizes = map(ctypes.c_int64, (*result.shape, input.shape[1]))
    arguments = 0, 0, *sizes, address(scalars[0]), *matrix(input), *matrix(weight.T)
    arguments += address(scalars[1]), *matrix(result)

    def call() -> object:
        library.bli_sgemm(*arguments)
        return result, scalars

    call()
    torch.testing.assert_close(result, input @ weight.T, rtol=1e-3, atol=1e-3)
    return call


def _row(size: tuple[int, ...], blis: ctypes.CDLL | None, args: argparse.Namespace) -> Row:
    positions, outs, ins = size
    layer = Layer.parse(f"product,pointwise,1,{ins},{outs},{positions // 4}x4,1")
    tensors = layer.tensors(torch.float32, "cpu").in_format("last")
    input, weight = tensors.input.movedim(1, -1).reshape(-1, ins), tensors.weight.reshape(outs, ins)
    dense = tensors.input, tensors.weight, None, layer.padding, layer.stride, layer.dilation, 1
    calls = {
        "ours": contenders.ours(layer, tensors, "forward"),
        "torch.mm": lambda: torch.mm(input, weight.T),
    }
    if torch.backends.mkldnn.is_available():
        calls["oneDNN"] = lambda: torch.mkldnn_convolution(*dense)
    if blis:
        calls["BLIS"] = _blis(blis, input, weight)
    times, peak = contenders.timed(calls, args), native.peak_rate("float32")
    shares = {name: layer.operations / seconds / peak for name, seconds in times.items()}
    ratio = min(seconds for name, seconds in times.items() if name != "ours") / times["ours"]
    return {"M x N x K": "x".join(map(str, size)), **shares, "ratio": ratio}


def product(args: argparse.Namespace) -> Result:
    """1x1 layers as matrix products on one thread, against oneDNN, torch.mm and BLIS"""
    result = Result("Share of the FMA peak, float32, one thread")
    path = ctypes.util.find_library("blis")
    blis = ctypes.CDLL(path) if path else None
    if blis:
        blis.bli_thread_set_num_threads(ctypes.c_int64(1))
    result.notes.append(
        "`ratio` is against the fastest of the others. "
        + ("Only BLIS reuses its result's memory." if blis else "BLIS is not installed.")
    )
    with machine.one_thread():
        result.rows = [_row(size, blis, args) for size in ([(8, 8, 8)] if args.smoke else SIZES)]
    result.target("against the fastest, geometric mean", geometric_mean, result.column("ratio"), 1)
    return result
