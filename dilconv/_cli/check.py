"""Test the installed kernels on every device and instruction set present."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import dilconv
from dilconv._runtime import cuda_library
from dilconv._runtime.library import native

# Relative L2 error against float64.
_LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# Input shape, weight shape, stride, padding, dilation, groups: something for every algorithm.
_CONVOLUTIONS = (
    ((2, 32, 19, 21), (48, 32, 3, 3), 1, 2, 2, 1),
    ((1, 5, 9, 10, 23), (5, 5, 3, 3, 3), 1, 3, 3, 1),
    ((2, 20, 17, 18), (20, 1, 5, 5), 1, 4, 2, 20),
    ((3, 16, 70), (24, 8, 7), 2, 5, 3, 2),
)

Outcome = tuple[str, bool]  # what ran, and whether it was right


def _close(result: Tensor, expected: Tensor) -> bool:
    error = (result.detach().cpu().double() - expected).norm() / expected.norm()
    return bool(error <= _LIMITS[result.dtype])


def _passes(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Callable[[], Tensor]]:
    """Calls that compute the output, and the gradient of each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)

    def gradient(leaf: Tensor) -> Tensor:
        return torch.autograd.grad(output, leaf, grad, retain_graph=True)[0]

    return [lambda: function(*inputs), *(functools.partial(gradient, leaf) for leaf in leaves)]


def _both_sides(
    name: str, shapes: Sequence[Sequence[int]], arguments: Sequence[Any], device: torch.device
) -> Iterator[tuple[str, Callable[[], Tensor], Tensor]]:
    """Each pass of a functional, per dtype and memory format, with PyTorch's float64 result."""

    def stock(*inputs: Tensor) -> Tensor:
        return getattr(F, name)(*inputs, *arguments)

    def ours(*inputs: Tensor) -> Tensor:
        return getattr(dilconv.functional, name)(*inputs, *arguments)

    generator = torch.Generator().manual_seed(0)
    output_shape = stock(*(torch.empty(shape, device="meta") for shape in shapes)).shape
    for dtype, channels_last in itertools.product(_LIMITS, (False, True)):
        tensors = [torch.randn(s, generator=generator).to(dtype) for s in (*shapes, output_shape)]
        *exact, exact_grad = (tensor.double() for tensor in tensors)
        if channels_last:
            tensors = [t.movedim(1, -1).contiguous().movedim(-1, 1) for t in tensors]
        *inputs, grad = (tensor.to(device) for tensor in tensors)
        label = f"{name} {shapes[0]} {dtype} channels {'last' if channels_last else 'first'}"
        pairs = zip(_passes(ours, inputs, grad), _passes(stock, exact, exact_grad), strict=True)
        for call, reference in pairs:
            yield label, call, reference()


def _convolutions(device: torch.device) -> Iterator[Outcome]:
    cases = [
        (*case, dilconv.explain(case[1])[-1])
        for input, weight, *geometry in _CONVOLUTIONS
        for case in _both_sides(
            f"conv{len(input) - 2}d", (input, weight), (None, *geometry), device
        )
    ]
    # Every algorithm is either picked for one of these problems or declines one.
    names = {name for *_, row in cases for name in (row.algorithm, *row.declined, "direct")}
    for label, call, expected, row in cases:
        for name in sorted(names - set(row.declined)):
            with dilconv.options.override(algorithm=name):
                yield f"{label}, {row.op}, {name}", _close(call(), expected)


def _pools(device: torch.device) -> Iterator[Outcome]:
    for name, arguments in (("max_pool2d", (3, 1, 1, 2)), ("avg_pool2d", (3, 2, 1))):
        for label, call, expected in _both_sides(name, [(2, 19, 17, 18)], arguments, device):
            yield label, _close(call(), expected)


def _int8(device: torch.device) -> Iterator[Outcome]:
    generator = torch.Generator().manual_seed(0)
    for *shapes, stride, padding, dilation, groups in _CONVOLUTIONS:
        input, weight = (torch.randint(-128, 128, s, generator=generator) for s in shapes)
        rest = None, stride, padding, dilation, groups
        sums = getattr(F, f"conv{input.dim() - 2}d")(input.double(), weight.double(), *rest)
        result = dilconv.functional.conv_bias_activation(
            input.to(device, torch.int8), weight.to(device, torch.int8), *rest, conv_scale=2**-10
        )
        expected = (sums / 2**10).round().clamp(0, 127)
        yield f"int8 {shapes[0]}", torch.equal(result.cpu().double(), expected)


def _targets() -> Iterator[tuple[str, torch.device, dict[str, str]]]:
    for isa in native.available_isas():
        yield f"cpu {isa}", torch.device("cpu"), {"isa": isa}
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        if cuda_library.serves(device):
            yield f"{device} {torch.cuda.get_device_name(device)}", device, {}
        else:
            print(f"{device}: only PyTorch's kernels run here, so there is nothing to check")


def run(args: argparse.Namespace) -> int:
    torch.backends.cudnn.allow_tf32 = False
    status = 0
    for name, device, options in _targets():
        with dilconv.options.override(algorithm=None, autotune=False, vendor=False, **options):
            outcomes = [*_convolutions(device), *_pools(device), *_int8(device)]
        failures = [label for label, passed in outcomes if not passed]
        print(f"{name}: {len(outcomes) - len(failures)} of {len(outcomes)} checks passed")
        for label in failures:
            print(f"  WRONG: {label}")
            status = 1
    return status
