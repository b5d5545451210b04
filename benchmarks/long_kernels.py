"""Long kernels and narrow volumes: a frozen forward pass's rate, and filters against torch.fft."""

import argparse
import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import contenders, inference
from benchmarks.contenders import Call, best, milliseconds, progress, ratio
from benchmarks.layers import Layer, Tensors
from benchmarks.results import Result
from dilconv._cli.timing import geometric_mean

# Each with the least multiple of torch.mm's rate that it should reach.
RATES = {
    **{
        f"1,{channels},{channels},16384,{taps},1,1,{taps // 2}": least
        for taps, least in ((41, 7.5), (21, 5), (11, 3.2), (7, 2.4))
        for channels in (32, 64, 128)
    },
    **{
        f"1,{channels},{channels},96x96x96,3,1,{dilation},{dilation}": least
        for dilation, least in ((1, 2.8), (16, 2.3))
        for channels in (15, 16, 21, 24)
    },
}
FILTERS = (
    "sinc_lowpass,,2,1,1,48000,129,1,1,64",
    "sincnet_bank,,8,1,80,3200,251",
    "gammatone_bank,,1,1,64,48000,1024,1,1,512",
    "cabinet,,2,1,1,242047,2048",
    "reverb,,1,1,1,527999,48000",
    "stereo_reverb,,1,2,2,335999,96000",
    "hyena,,2,256,256,4096,4096,1,1,4095,256",
    "s4_bidirectional,,4,128,128,2048,2047,1,1,1023,128",
    "eeg_bandpass,,1,64,64,60000,825,1,1,412,64",
    "depthwise_k127,,8,256,256,1024,127,1,1,63,256",
)


def long(args: argparse.Namespace) -> Result:
    """layers with long kernels: forward against PyTorch, ONNX Runtime and OpenVINO"""
    result = inference.forward(args)
    result.targets.clear()
    fastest = result.column("to fastest")
    result.target("against the fastest peer, geometric mean", geometric_mean, fastest, 5)
    result.target("against PyTorch, every layer", min, result.column("to torch"), 0.9)
    return result


def _frozen(layer: Layer, tensors: Tensors) -> Call:
    """As a frozen model runs it: with packed weights, into memory that it keeps."""
    padding = [cells for cells in layer.padding for _ in ("lo", "hi")]
    geometry = layer.stride, padding, layer.dilation, layer.groups, "explicit", False, list[bool]()
    rest = "none", 0.0, "none", 0.0, False, range(layer.rank + 2), 1
    arguments = tensors.input, tensors.weight, *[None] * 5, *geometry, *rest
    chain = torch.ops.dilconv.conv_chain.out
    return functools.partial(chain, *arguments, packing_bytes=64 << 20, out=tensors.output)


def rates(args: argparse.Namespace) -> Result:
    """frozen forward of long 1D kernels and narrow 3D layers, over the rate of torch.mm"""
    result = Result("Rate of a frozen forward pass")
    result.notes.append("A rate counts a direct convolution's operations, in the faster format.")
    matrix = torch.randn(*[64 if args.smoke else 1024] * 2)
    for layer in progress([Layer.parse(f",,{columns}") for columns in RATES]):
        least = RATES[layer.columns.removesuffix(",1,0")]
        layer = layer.shrunk() if args.smoke else layer
        formats = contenders.in_formats(layer, torch.float32, args)
        calls = {("ours", f): _frozen(layer, tensors) for f, tensors in formats.items()}
        times = contenders.timed({**calls, ("mm", ""): lambda: matrix @ matrix}, args, share=4)
        rate = layer.operations / best(times, "ours") / (2 * len(matrix) ** 3 / times["mm", ""])  # type: ignore[operator]
        algorithm = contenders.algorithms(calls["ours", contenders.faster_format(times)])
        result.rows.append({"layer": layer.name, "over mm": rate, "algorithm": algorithm})
        result.target(layer.name, min, [rate], least)
    return result


def _through_fft(layer: Layer, input: Tensor, weight: Tensor, length: int) -> Tensor:
    (pad,), (outputs,) = layer.padding, layer.output_size
    spectrum, response = torch.fft.rfft(input, length), torch.fft.rfft(weight.flip(-1), length)
    if layer.in_channels == layer.groups:
        product = spectrum * response[:, 0]
    else:
        product = (spectrum[:, None] * response).sum(2)
    start = layer.kernel[0] - 1 - pad
    return torch.fft.irfft(product, length)[..., start : start + outputs]


def filters(args: argparse.Namespace) -> Result:
    """long filters of few channels against the same convolution through torch.fft"""
    result = Result(
        "Long filters", notes=["Times are ms. torch.fft takes the fastest of three lengths."]
    )
    for layer in progress([Layer.parse(line) for line in FILTERS[: 2 if args.smoke else None]]):
        tensors = layer.tensors(torch.float32, "cpu")
        # Cells that wrap around may land on outputs that are not kept.
        least = layer.size[0] + layer.padding[0]
        power = 1 << (least - 1).bit_length()
        lengths = (
            least,
            power,
            next(n for n in (power * k // 16 for k in (9, 10, 12, 15, 16)) if n >= least),
        )
        through_fft = functools.partial(_through_fft, layer, tensors.input, tensors.weight)
        calls = {("torch.fft", str(n)): functools.partial(through_fft, n) for n in lengths}
        ours = contenders.ours(layer, tensors, "forward")
        if F.cosine_similarity(ours().flatten(), through_fft(least).flatten(), 0) < 0.999:  # type: ignore[attr-defined]
            raise AssertionError(f"the two ways disagree on {layer.name}")
        times = contenders.timed({("ours", ""): ours, **calls}, args)
        mine, theirs = best(times, "ours"), best(times, "torch.fft")
        row = {
            "ours": milliseconds(mine),
            "torch.fft": milliseconds(theirs),
            "ratio": ratio(theirs, mine),
        }
        result.rows.append({"filter": layer.name, **row, "algorithm": contenders.algorithms(ours)})
    result.target("every filter", min, result.column("ratio"), 1)
    return result
