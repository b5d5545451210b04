"""Convolution cases, and a way to run one on every kernel that accepts it."""

import contextlib
import dataclasses
import random

import torch
import torch.nn.functional as F

import dilconv
from dilconv._ops.layout import dim_order
from dilconv._runtime import planning
from dilconv._runtime.library import native

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = ["first", "last"]
TILED = ("winograd", "fft")
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "gelu": F.gelu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@dataclasses.dataclass
class Case:
    """`ins` and `outs` count channels per group. Padding defaults to the span, split in two."""

    ins: int
    outs: int
    size: tuple
    kernel: int | tuple = 3
    dilation: int | tuple = 1
    stride: int | tuple = 1
    padding: int | tuple | None = None
    groups: int = 1
    batch: int = 1

    def __post_init__(self):
        rank = len(self.size)
        self.kernel, self.dilation, self.stride = (
            (value,) * rank if isinstance(value, int) else value
            for value in (self.kernel, self.dilation, self.stride)
        )
        reach = [(k - 1) * d for k, d in zip(self.kernel, self.dilation, strict=True)]
        if self.padding is None:
            self.padding = tuple((r // 2, r - r // 2) for r in reach)
        elif isinstance(self.padding, int):
            self.padding = ((self.padding, self.padding),) * rank
        self.output = tuple(
            (self.size[a] + sum(self.padding[a]) - reach[a] - 1) // self.stride[a] + 1
            for a in range(rank)
        )
        self.geometry = self.stride, self.padding, self.dilation, self.groups

    def __str__(self):
        fields = self.size, self.kernel, self.dilation, self.stride
        size, k, d, s = ("x".join(map(str, values)) for values in fields)
        return f"n{self.batch}-g{self.groups}-c{self.ins}to{self.outs}-i{size}-k{k}-d{d}-s{s}"

    def tensors(self, device="cpu", dtype=torch.float32, layout="first", fill=torch.randn):
        """An input, a weight and an output gradient."""
        shapes = (
            (self.batch, self.groups * self.ins, *self.size),
            (self.groups * self.outs, self.ins, *self.kernel),
            (self.batch, self.groups * self.outs, *self.output),
        )
        return [laid_out(fill(shape).to(device, dtype), layout) for shape in shapes]

    def ours(self, input, weight, bias=None):
        return getattr(dilconv.functional, f"conv{len(self.size)}d")(
            input, weight, bias, *self.geometry
        )

    def stock(self, input, weight, bias=None):
        padded = F.pad(input, [cells for pair in self.padding[::-1] for cells in pair])
        convolve = getattr(F, f"conv{len(self.size)}d")
        return convolve(padded, weight, bias, self.stride, 0, self.dilation, self.groups)

    def passes(self, input, weight, grad):
        """Each pass by name, as a function of no arguments that runs one kernel."""
        flat = [cells for pair in self.padding for cells in pair]
        geometry = self.stride, flat, self.dilation, self.groups, "explicit"
        ops = torch.ops.dilconv
        return {
            "forward": lambda: ops.conv(input, weight, None, *geometry),
            "input_grad": lambda: ops.conv_input_grad(
                grad, weight, *geometry, input.shape, dim_order(input)
            ),
            "weight_grad": lambda: ops.conv_weight_grad(
                input, grad, *geometry, weight.shape, dim_order(weight)
            ),
        }

    def stock_passes(self, input, weight, grad):
        """The three passes by PyTorch in float64."""
        input, weight = (as_reference(tensor).requires_grad_() for tensor in (input, weight))
        output = self.stock(input, weight)
        grads = torch.autograd.grad(output, (input, weight), as_reference(grad))
        return {"forward": output.detach(), "input_grad": grads[0], "weight_grad": grads[1]}


def random_case(seed):
    rng = random.Random(seed)
    rank = rng.randint(1, 3)
    kernel, dilation, stride, padding, size = [], [], [], [], []
    strided = rng.random() < 0.35
    for _ in range(rank):
        kernel.append(rng.choice([1, 2, 3, 3, 3, 4, 5, 7][: 9 - rank]))
        dilation.append(rng.choice([1, 1, 2, 3, 5, 9]))
        stride.append(rng.randint(1, 4) if strided else 1)
        span = (kernel[-1] - 1) * dilation[-1] + 1
        padding.append((rng.randint(0, span), rng.randint(0, span)))
        size.append(max(rng.randint(1, [70, 20, 8][rank - 1]), span - sum(padding[-1])))
    ins, outs, groups = rng.choice(
        [
            (1, 1, rng.randint(1, 20)),
            (1, rng.randint(2, 3), rng.randint(2, 6)),
            (rng.randint(1, 6), rng.randint(1, 6), rng.randint(1, 3)),
            (rng.randint(7, 24), rng.randint(7, 24), 1),
        ]
    )
    geometry = map(tuple, (size, kernel, dilation, stride, padding))
    return Case(ins, outs, *geometry, groups, batch=rng.randint(1, 2))


def small_integers(shape):
    return torch.randint(-3, 4, shape)


def as_reference(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True).contiguous()


def laid_out(tensor, layout):
    """The same values, channels "first" or "last", "sliced" from a larger tensor or "reversed"."""
    if layout == "last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "reversed":
        axes = list(range(tensor.dim()))[::-1]
        return tensor.permute(axes).contiguous().permute(axes)
    if layout == "sliced":
        gap = float("nan") if tensor.is_floating_point() else 99
        whole = tensor.new_full([n + 2 for n in tensor.shape[:-1]] + [2 * tensor.shape[-1]], gap)
        return whole[(*[slice(1, -1)] * (tensor.dim() - 1), slice(1, None, 2))].copy_(tensor)
    return tensor


def relative_error(result, expected):
    assert result.shape == expected.shape
    return float((as_reference(result) - expected).norm() / expected.norm().clamp(min=1e-300))


def limit(dtype, algorithm="winograd"):
    """The documented bound on the relative L2 error."""
    return 3e-6 if dtype == torch.float32 and algorithm not in TILED else _LIMITS[dtype]


def machines(device, dtype):
    """Overrides that reach every instruction set, with and without its dot products."""
    if torch.device(device).type != "cpu":
        return [{}]
    choices = (True, False) if dtype in (torch.bfloat16, torch.int8) else (True,)
    return [
        {"isa": isa, "dot_products": dot}
        for isa in native.available_isas()
        for dot in (choices if isa != "generic" else (True,))
    ]


def offered_plans(compute):
    """Every variant of every algorithm that accepts the one convolution that `compute` runs."""
    with dilconv.options._override_state(dry_run=True), planning.recording() as choices:
        compute()
    return [plan for plan in choices[0].offers if not plan.refusal]


def on_every_kernel(compute, device, dtype, *, only=None):
    """Yields the algorithm, a label and `compute()`, for each kernel that accepts the problem.

    `only` picks one algorithm, which must accept on some instruction set.
    """
    count = 0
    for machine in machines(device, dtype):
        with dilconv.options._override_state(**machine):
            plans = offered_plans(compute)
        assert "direct" in [plan.algorithm for plan in plans]
        for plan in plans:
            if only not in (None, plan.algorithm):
                continue
            forced = {**machine, "algorithm": plan.algorithm, "variant": plan.variant}
            with dilconv.options._override_state(**forced):
                result = compute()
            count += 1
            yield plan.algorithm, str(forced), result
    assert count > 0, f"{only} never accepted"


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
