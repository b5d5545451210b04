"""Whole-model suites: `convert` and `fuse` against the stock model."""

import argparse
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import dilconv
from benchmarks import contenders, machine, peers, training, zoo
from benchmarks.child import in_fresh_process
from benchmarks.layers import Layer, in_format
from benchmarks.results import Result
from dilconv._cli.timing import geometric_mean, race


def _names(result: Result, args: argparse.Namespace) -> Iterator[str]:
    for name in args.models:
        if peers.installed(zoo.MODELS[name].package):
            yield name
        else:
            result.notes.append(f"{name} was left out: it needs {zoo.MODELS[name].package}.")


def _load(name: str, memory_format: str, args: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    model, input = zoo.load(name, args.smoke)
    if memory_format == "last":
        layout = torch.channels_last if input.dim() == 4 else torch.channels_last_3d
        model = model.to(memory_format=layout)  # type: ignore[call-overload]
    return model.to(args.device), in_format(input, memory_format).to(args.device)


def _train(model: nn.Module, input: Tensor) -> None:
    model.zero_grad()
    zoo.prediction(model(input)).square().mean().backward()


def _infer(model: nn.Module, input: Tensor) -> contenders.Call:
    return torch.no_grad()(lambda: model(input))


def models(args: argparse.Namespace) -> Result:
    """real models: a training step after convert, and inference after fuse"""
    result = Result("Real models", notes=["Times are ms. Both sides are in the same format."])
    for name in _names(result, args):
        for f in args.formats:
            stock, input = _load(name, f, args)
            converted = dilconv.convert(copy.deepcopy(stock))
            calls: dict[str, contenders.Call] = {
                "stock step": functools.partial(_train, stock, input),
                "our step": contenders.with_options(functools.partial(_train, converted, input)),
                "stock inference": _infer(copy.deepcopy(stock).eval(), input),
                "our inference": contenders.with_options(_infer(dilconv.fuse(stock), input)),
            }
            times = race(calls, args.budget * 5, device=args.device)
            row = {"model": name, "input": "x".join(map(str, input.shape)), "format": f}
            ratios = {
                f"{task} ratio": times[f"stock {task}"] / times[f"our {task}"]
                for task in ("step", "inference")
            }
            result.rows.append({**row, **{k: s * 1e3 for k, s in times.items()}, **ratios})
    steps = result.column("step ratio", format="first")
    result.target("step, geometric mean", geometric_mean, steps, 1.6)
    result.target("step, every model", min, steps, 1.2)
    inference = result.column("inference ratio", format="first")
    result.target("inference, geometric mean", geometric_mean, inference, 1.7)
    return result


def compiled(args: argparse.Namespace) -> Result:
    """real models: inference after fuse against torch.compile of the stock model"""
    result = Result("Real models against torch.compile")
    result.notes.append("Times are ms. The stock model is compiled with freezing.")
    for name in _names(result, args):
        for f in args.formats if args.full else args.formats[:1]:
            stock, input = _load(name, f, args)
            torch.compiler.reset()
            calls = {
                "ours": contenders.with_options(_infer(dilconv.fuse(stock), input)),
                "compiled": peers.compiled(stock.eval(), input),
            }
            times = race(calls, args.budget * 10, device=args.device)
            row = {"model": name, "format": f, **{k: s * 1e3 for k, s in times.items()}}
            result.rows.append({**row, "ratio": times["compiled"] / times["ours"]})
    ratios = result.column("ratio", format="first")
    result.target("geometric mean", geometric_mean, ratios, 1)
    result.target("every model", min, ratios, 1)
    return result


def _peak_mebibytes(name: str, convert: bool, args: argparse.Namespace) -> float:
    model, input = _load(name, args.formats[0], args)
    if convert:
        dilconv.convert(model)
    before = machine.restart_peak()
    for _ in range(2):
        contenders.with_options(functools.partial(_train, model, input))()
    return (machine.resident_bytes("VmHWM") - before) / (1 << 20)


def memory(args: argparse.Namespace) -> Result:
    """real models: the peak memory of training, stock and converted"""
    result = Result("Peak memory of real models")
    result.notes.append("Resident MiB that two training steps add to a fresh process.")
    for name in _names(result, args):
        stock, ours = (in_fresh_process(_peak_mebibytes, name, c, args) for c in (False, True))
        result.rows.append({"model": name, "stock": stock, "ours": ours, "share": ours / stock})
    result.target("ours over stock, every model", max, result.column("share"), 1, at_most=True)
    return result


def distinct_layers(model: nn.Module, input: Tensor, family: str) -> list[Layer]:
    """Each different convolution that the model runs, named by a line that `--table` accepts."""
    found = {}

    def note(conv: Any, inputs: tuple[Tensor, ...]) -> None:
        batch, channels, *size = inputs[0].shape
        sizes = size, conv.kernel_size, conv.stride, conv.dilation, conv.padding
        axes = ("x".join(map(str, values)) for values in sizes)
        fields = batch, channels, conv.out_channels, *axes, conv.groups, int(conv.bias is not None)
        line = ",".join(map(str, fields))
        found[line] = dataclasses.replace(Layer.parse(f",{family},{line}"), name=line)

    convs = [m for m in model.modules() if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    hooks = [conv.register_forward_pre_hook(note) for conv in convs]
    _infer(model.eval(), input)()
    for hook in hooks:
        hook.remove()
    return list(found.values())


def layers(args: argparse.Namespace) -> Result:
    """real models: each distinct layer against PyTorch, the worst first"""
    result = Result("Layers of real models", notes=[training.LEGEND])
    result.notes.append("A layer is named by its columns of the layer table, from `batch` on.")
    quick = argparse.Namespace(**{**vars(args), "budget": args.budget / 3})
    for name in _names(result, args):
        for layer in contenders.progress(distinct_layers(*zoo.load(name, args.smoke), name)):
            result.rows += [training.measure(layer, p, quick) for p in args.passes or ("step",)]
    result.rows.sort(key=lambda row: row["worst"] or 0)
    result.target("every layer, either format", min, result.column("worst"), 1)
    slower = [float(worst < 1) for worst in result.column("worst")]
    result.target(f"layers slower than stock, of {len(slower)}", sum, slower, 0, at_most=True)
    return result
