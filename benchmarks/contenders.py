"""The calls that are raced against each other, and the row that reports their times."""

import argparse
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import torch

import dilconv
from benchmarks.layers import FORMATS, Layer, Tensors
from benchmarks.results import Row
from dilconv._cli.timing import race

Call = Callable[[], object]
Times = Mapping[tuple[str, str], float]  # seconds, by contender and memory format
PASSES = ("forward", "input_grad", "weight_grad")
Key = TypeVar("Key", bound=Hashable)


def timed(
    calls: Mapping[Key, Call], args: argparse.Namespace, share: float = 1
) -> dict[Key, float]:
    """Races the calls as the command line asks, each for `share` of the time budget."""
    clock = time.thread_time if args.cpu_time else time.perf_counter
    return race(calls, args.budget * share, device=args.device, clock=clock)


def with_options(call: Call, **options: Any) -> Call:
    """Our kernels alone, unless `options` says otherwise."""
    if not options and not dilconv.options.vendor:
        return call  # setting options takes as long as a small layer

    def wrapped() -> object:
        with dilconv.options._override_state(**{"vendor": False, **options}):
            return call()

    return wrapped


def pass_call(namespace: Any, layer: Layer, tensors: Tensors, name: str) -> Call:
    """One pass, or a `step`: forward and all gradients. `weight_grad` includes the bias's."""
    conv = getattr(namespace, layer.function)
    input = tensors.input.detach().requires_grad_(name in ("step", "input_grad"))
    weight = tensors.weight.detach().requires_grad_(name in ("step", "weight_grad"))
    bias = tensors.bias.detach().requires_grad_(weight.requires_grad) if layer.bias else None
    leaves = [t for t in (input, weight, bias) if t is not None and t.requires_grad]

    def forward() -> torch.Tensor:
        return conv(input, weight, bias, *layer.geometry)

    def step() -> object:
        output = forward()
        return output, torch.autograd.grad(output, leaves, tensors.output)

    if name in ("forward", "step"):
        return forward if name == "forward" else step
    output = forward()
    return lambda: torch.autograd.grad(output, leaves, tensors.output, retain_graph=True)


def stock(layer: Layer, tensors: Tensors, name: str) -> Call:
    return pass_call(torch.nn.functional, layer, tensors, name)


def ours(layer: Layer, tensors: Tensors, name: str, **options: Any) -> Call:
    with dilconv.options.override(vendor=False):
        call = pass_call(dilconv.functional, layer, tensors, name)
    return with_options(call, **options)


def algorithms(call: Call) -> str:
    """What one of our calls runs. A single pass names its variant too."""
    rows = [row for row in dilconv.explain(call) if row.op != "epilogue_grad"]
    if len(rows) == 1:
        return f"{rows[0].algorithm} {rows[0].variant}".strip()
    return "/".join(dict.fromkeys(row.algorithm for row in rows))


def in_formats(layer: Layer, dtype: torch.dtype, args: argparse.Namespace) -> dict[str, Tensors]:
    tensors = layer.tensors(dtype, args.device)
    return {name: tensors.in_format(name) for name in args.formats}


def best(times: Times, *contenders: str) -> float | None:
    """The least time of any of these contenders, in either memory format."""
    return min((taken for (name, _), taken in times.items() if name in contenders), default=None)


def ratio(theirs: float | None, mine: float | None) -> float | None:
    return theirs / mine if theirs and mine else None


def milliseconds(seconds: float | None) -> float | None:
    return seconds and seconds * 1e3


def comparison(times: Times, peer: str = "torch") -> Row:
    """Both sides in both formats. `ratio` takes each side's faster; `worst` is like for like."""
    same_format = [ratio(times.get((peer, f)), times.get(("ours", f))) for f in FORMATS]
    return {
        **{
            f"{name} {f}": milliseconds(times.get((name, f)))
            for name in ("ours", peer)
            for f in FORMATS
        },
        "ratio": ratio(best(times, peer), best(times, "ours")),
        "worst": min(filter(None, same_format), default=None),
    }


def faster_format(times: Times) -> str:
    return min((key for key in times if key[0] == "ours"), key=times.__getitem__)[1]


def progress(layers: list[Layer]) -> Iterator[Layer]:
    for done, layer in enumerate(layers):
        if sys.stderr.isatty():
            print(f"{done}/{len(layers)} {layer.name}\033[K", end="\r", file=sys.stderr, flush=True)
        yield layer
