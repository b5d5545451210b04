"""Race built-in networks, or one layer given by flags, against PyTorch."""

import argparse
import copy
import functools
import statistics
import time
from typing import Any

import torch
from torch import Tensor, nn

import dilconv
from dilconv._cli.networks import NETWORKS
from dilconv._cli.timing import race
from dilconv._runtime.table import format_table

_LAYER_DEFAULTS = {"kernel": (3,), "stride": (1,), "dilation": (2,), "groups": 1}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _sizes(text: str) -> tuple[int, ...]:
    parts = text.lower().replace(",", "x").split("x")
    if not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"expected sizes such as 3 or 1x3x3, got {text!r}")
    return tuple(map(int, parts))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", nargs="+", type=str.lower, choices=NETWORKS, help="default: all")
    add("--steps", type=_positive, default=8, help="training steps per network; default 8")
    add("--device", type=str.lower, choices=("cpu", "cuda"), default="cpu")
    dtypes = ("float32", "float64", "bfloat16", "float16")
    add("--dtype", type=str.lower, choices=dtypes, default="float32")
    add("--channels-last", action="store_true", help="on both sides")
    add("--threads", type=_positive, default=torch.get_num_threads())
    add = parser.add_argument_group("one layer, in place of the networks").add_argument
    add("--input", type=_sizes, help="batch, channels and 1 to 3 sizes, such as 1x64x56x56")
    add("--out-channels", type=_positive, help="default: as many as the input has")
    add("--kernel", type=_sizes, help="default 3; 3x1 gives each axis its own, here and below")
    add("--stride", type=_sizes, help="default 1")
    add("--dilation", type=_sizes, help="default 2")
    add("--padding", type=_sizes, help="default: half the kernel's span")
    add("--groups", type=_positive, help="default 1")


def _place(tensor: Tensor, args: argparse.Namespace) -> Tensor:
    if args.channels_last and tensor.dim() > 2:
        tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.to(args.device, getattr(torch, args.dtype))


def _pair(stock: nn.Module, args: argparse.Namespace) -> tuple[nn.Module, nn.Module]:
    for parameter in stock.parameters():
        parameter.data = _place(parameter.data, args)
    return stock, dilconv.convert(copy.deepcopy(stock))


def _row(stock: float, ours: float, expected: Tensor, result: Tensor) -> dict[str, object]:
    difference = (result.double() - expected.double()).norm() / expected.double().norm()
    return {
        "PyTorch ms": stock * 1e3,
        "dilconv ms": ours * 1e3,
        "speed-up": f"{stock / ours:.2f}x",
        "relative difference": f"{difference.item():.1e}",
    }


def _train(name: str, args: argparse.Namespace) -> dict[str, object]:
    """Teaches both copies of a network to find a shifted volume or image, a step each in turn."""
    build, shape = NETWORKS[name]
    models = _pair(build(), args)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5) for model in models]
    input = _place(torch.randn(shape), args)
    target = (input + input.roll(2, dims=-1)) / 2
    times: tuple[list[float], list[float]] = [], []
    print(f"\n{name}, input {'x'.join(map(str, shape))}")
    for step in range(1, args.steps + 1):
        losses = []
        for model, optimizer, seconds in zip(models, optimizers, times, strict=True):
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(input), target)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())  # which also waits for a GPU
            seconds.append(time.perf_counter() - start)
        print(
            f"  step {step}/{args.steps}"
            f"   PyTorch: loss {losses[0]:.6f}, {times[0][-1] * 1e3:5.0f} ms"
            f"   dilconv: loss {losses[1]:.6f}, {times[1][-1] * 1e3:5.0f} ms",
            flush=True,
        )
    with torch.no_grad():
        expected, result = (model(input) for model in models)
    stock, ours = map(statistics.median_low, times)
    return {"training step": name, **_row(stock, ours, expected, result)}


def _layer(args: argparse.Namespace) -> nn.Module:
    rank = len(args.input) - 2
    if rank not in (1, 2, 3) or 0 in args.input:
        raise ValueError(f"--input needs 3 to 5 positive sizes, got {args.input}")
    settings: dict[str, Any] = {}
    for name in (*_LAYER_DEFAULTS, "padding"):
        value = getattr(args, name) or _LAYER_DEFAULTS.get(name)
        if isinstance(value, tuple):
            if len(value) not in (1, rank) or (name != "padding" and 0 in value):
                raise ValueError(f"--{name} needs 1 or {rank} positive sizes, got {value}")
            value *= rank // len(value)
        settings[name] = value
    kernel = settings.pop("kernel")
    half_span = tuple(k // 2 * d for k, d in zip(kernel, settings["dilation"], strict=True))
    settings["padding"] = settings["padding"] or half_span
    channels = args.input[1], args.out_channels or args.input[1]
    layer = getattr(nn, f"Conv{rank}d")(*channels, kernel, **settings)
    dilconv.convert(copy.deepcopy(layer)).descriptor.output_size(args.input[2:], kernel)
    return layer


def _race_layer(layer: nn.Module, args: argparse.Namespace) -> list[dict[str, object]]:
    stock, ours = _pair(layer, args)
    input = _place(torch.randn(args.input), args).requires_grad_()

    @torch.no_grad()
    def forward(model: nn.Module) -> tuple[Tensor, ...]:
        return (model(input),)

    def step(model: nn.Module) -> tuple[Tensor, ...]:
        return torch.autograd.grad(model(input), [input, *model.parameters()], grad)

    grad = torch.randn_like(forward(ours)[0])
    print(f"\n{dilconv.explain(step, ours)}")
    rows = []
    for name, task in (("forward", forward), ("forward and gradients", step)):
        calls = {model: functools.partial(task, model) for model in (stock, ours)}
        times = race(calls, 0.5, device=args.device)
        expected, result = (torch.cat([t.flatten() for t in call()]) for call in calls.values())
        rows.append({"pass": name, **_row(times[stock], times[ours], expected, result)})
    return rows


def run(args: argparse.Namespace) -> int:
    if args.device == "cuda" and not torch.cuda.is_available():
        args.parser.error("--device cuda needs a GPU and a CUDA build of PyTorch")
    layer_flags = [f for f in (*_LAYER_DEFAULTS, "padding", "out_channels") if getattr(args, f)]
    if layer_flags and not args.input:
        args.parser.error(f"--{layer_flags[0].replace('_', '-')} needs --input")
    if args.input and args.model:
        args.parser.error("give --input or --model, not both")
    torch.manual_seed(0)
    try:
        layer = _layer(args) if args.input else None
    except (ValueError, RuntimeError) as error:
        args.parser.error(str(error))
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.benchmark = args.device == "cuda"
    cpu = f"{dilconv.options.isa}, {args.threads} threads"
    where = torch.cuda.get_device_name() if args.device == "cuda" else cpu
    print(f"dilconv against PyTorch {torch.__version__}: {args.dtype}, {where}")
    rows = _race_layer(layer, args) if layer else [_train(n, args) for n in args.model or NETWORKS]
    print(f"\n{format_table(rows)}")
    return 0
