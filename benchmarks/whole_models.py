"""Public models, fused or compiled, against the fastest other way to run each."""

import argparse
import copy
import ctypes
import functools
import io
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import dilconv
from benchmarks import contenders, machine, paper_models, peers, zoo
from benchmarks.contenders import Call
from benchmarks.results import Result, Row
from dilconv._cli.timing import geometric_mean
from dilconv._engine import region

LEGEND = (
    "Times are ms. `ratio` is the fastest peer's time over the backend's. First calls find an "
    "empty compile cache. `eager last` has a channels-last model and input; all others take the "
    "model and input as they are made. `MiB` is the resident memory that our call adds at its "
    "peak, and `memory` is that over eager's."
)
_INFERENCE_LEGEND = (
    "The backend and Inductor freeze the weights. The engines run ONNX exports. `fuse ratio` is "
    "`ratio` for `fuse(model)`, of which the last columns speak too: `outside` is the share of its "
    "time outside convolutions and linear layers, and `torch ops` counts what it leaves to torch."
)
_MOST_ERROR = 1e-3  # relative to eager: a contender that is further off did other work


def _each_model(
    result: Result,
    measure: Callable[[nn.Module, Tensor, argparse.Namespace], Row],
    summarise: Callable[[Result], None],
    args: argparse.Namespace,
) -> Result:
    """Prints and saves the results as each model finishes."""
    for name in zoo.available(result, args):
        model, input = zoo.load(name, args.smoke)
        torch.compiler.reset()
        try:
            row: Row = {"model": name, "source": zoo.MODELS[name].source}
            row |= measure(model.to(args.device), input.to(args.device), args)
        except Exception as error:  # the other models' minutes are still worth spending
            traceback.print_exc()
            result.notes.append(f"{name} FAILED, and is not in the summary: {error!r:.200}")
            continue
        print(", ".join(f"{k} {v:.3g}" if type(v) is float else f"{k} {v}" for k, v in row.items()))
        result.rows.append(row)
        result.targets.clear()
        summarise(result)
        args.save(result)
    return result


def _eager_forms(model: nn.Module, input: Tensor) -> Iterator[tuple[str, nn.Module, Tensor]]:
    yield "eager", copy.deepcopy(model), input
    if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.dim()):
        last = copy.deepcopy(model).to(memory_format=layout)  # type: ignore[call-overload]
        yield "eager last", last, input.contiguous(memory_format=layout)


def _frozen(model: nn.Module) -> Callable[..., Any]:
    return torch.compile(model, backend="dilconv", dynamic=False, options={"freeze": True})


# Imports and precompiled headers would otherwise count against whoever is called first.
@functools.cache
def _warm_up(device: str, for_training: bool) -> None:
    layer = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Softplus()).to(device)
    input = torch.ones(1, 8, 4, 4, device=device)
    if for_training:
        for backend in ("inductor", "dilconv"):
            torch.compile(layer, backend=backend)(input).sum().backward()
    else:
        with torch.no_grad():
            dilconv.fuse(layer.eval())(input)
            _frozen(layer)(input)


def _first_call(call: Call) -> float:
    from torch._inductor.utils import fresh_cache

    with fresh_cache():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


def _race(calls: dict[str, Call], ours: tuple[str, ...], args: argparse.Namespace) -> Row:
    times = contenders.timed(calls, args, share=5)
    fastest = min((name for name in times if name not in ours), key=times.__getitem__, default=None)
    return {
        **{name: seconds * 1e3 for name, seconds in times.items()},
        "fastest peer": fastest,
        "ratio": times[fastest] / times["backend"] if fastest else None,
    }


def _peak_mebibytes(call: Call) -> float:
    dilconv.release_memory()
    ctypes.CDLL(None).malloc_trim(0)  # or a call would reuse pages that are already counted
    before = machine.restart_peak()
    call()
    return (machine.resident_bytes("VmHWM") - before) / (1 << 20)


def _memory(ours: Call, eager: Call | None) -> Row:
    mine = _peak_mebibytes(ours)
    return {"MiB": mine, "memory": contenders.ratio(mine, eager and _peak_mebibytes(eager))}


def _engines(model: nn.Module, input: Tensor) -> dict[str, Call]:
    names = [name for name in peers.SESSIONS if peers.installed(name, "onnx")]
    if not (names and input.is_cpu):
        return {}
    exported = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the trace is for this input's size
        torch.onnx.export(model, (input,), exported, input_names=["input"], dynamo=False)  # type: ignore[arg-type]
    return {name: peers.SESSIONS[name](exported.getvalue(), input.numpy()) for name in names}


def _inferring(module: Callable[..., Any], input: Tensor) -> Call:
    return torch.no_grad()(lambda: zoo.prediction(module(input)))


def _checked(name: str, call: Call, expected: Any) -> Call:
    """Compares the first result alone, which is that of the race's untimed call."""
    pending = [expected]

    def wrapped() -> object:
        output: Any = call()
        if pending:
            actual = output if isinstance(output, Tensor) else torch.as_tensor(output[0])
            error = (actual - pending.pop()).norm() / expected.norm()
            if not error <= _MOST_ERROR:
                raise AssertionError(f"{name} is {error:.2g} away from the eager model")
        return output

    return wrapped


def _share_outside_products(call: Call) -> float:
    """The share of one call's time that goes to neither convolutions nor linear layers."""
    with region.timing() as steps:
        start = time.perf_counter()
        call()
        whole = time.perf_counter() - start
    return 1 - sum(seconds for op, _, seconds in steps if op in ("forward", "input_grad")) / whole


def _inference_peers(model: nn.Module, input: Tensor, args: argparse.Namespace) -> dict[str, Call]:
    calls = {name: _inferring(module, x) for name, module, x in _eager_forms(model, input)}
    calls |= _engines(copy.deepcopy(model), input)
    if args.compile:
        from torch._inductor import config

        # Dynamo reads this setting too, so it cannot be one of `options`.
        stock = _inferring(torch.compile(copy.deepcopy(model), dynamic=False), input)
        calls["inductor"] = _first_under(config.patch(freezing=True), stock)
    return calls


def _measure_inference(model: nn.Module, input: Tensor, args: argparse.Namespace) -> Row:
    model, input = zoo.with_fitting_statistics(model, input), input[:1]
    _warm_up(args.device, for_training=False)
    fused = dilconv.fuse(model)
    calls = {"backend": _inferring(_frozen(model), input), "fuse(model)": _inferring(fused, input)}
    first = {f"first {name}, s": _first_call(call) for name, call in calls.items()}
    if args.full:
        program = dilconv.fuse(torch.export.export(model, (input,)))
        calls["fuse(program)"] = _inferring(program.module(), input)
    ours = tuple(calls)
    if not args.ours_only:
        calls |= _inference_peers(model, input, args)
    expected = _inferring(model, input)()
    row: Row = {"input": "x".join(map(str, input.shape))}
    row |= _race({name: _checked(name, call, expected) for name, call in calls.items()}, ours, args)
    row["fuse ratio"] = contenders.ratio(row.get(row["fastest peer"]), row["fuse(model)"])
    row |= first
    if input.is_cpu:
        call = calls["fuse(model)"]
        row["outside"] = statistics.median(_share_outside_products(call) for _ in range(3))
        with torch.no_grad():
            steps = dilconv.explain(fused, input)
        row["torch ops"] = sum(step.algorithm == "torch" for step in steps)
        row |= _memory(call, calls.get("eager"))
    return row


def _first_under(setting: Any, call: Call) -> Call:
    """Only the call that compiles pays for changing the setting."""
    pending = [setting]

    def wrapped() -> object:
        if not pending:
            return call()
        with pending.pop():
            return call()

    return wrapped


def inference(args: argparse.Namespace) -> Result:
    """public models: inference against OpenVINO, ONNX Runtime, Inductor and eager"""

    def summarise(result: Result) -> None:
        for route, column in (("backend", "ratio"), ("fuse(model)", "fuse ratio")):
            for source, limit in (("library", 1.75), ("paper", 2.3)):
                ratios = result.column(column, source=source)
                result.target(f"{route}, {source} models' mean", geometric_mean, ratios, limit)
            result.target(f"{route}, every model", min, result.column(column), 0.95)
        for column, limit in (("outside", 0.12), ("torch ops", 0)):
            result.target(f"{column}, every model", max, result.column(column), limit, at_most=True)
        memory = [ratio for name in zoo.U_NETS for ratio in result.column("memory", model=name)]
        result.target("memory, every U-Net", max, memory, 0.6, at_most=True)

    result = Result("Inference of public models", notes=[LEGEND, _INFERENCE_LEGEND])
    absent = [name for name in peers.SESSIONS if not peers.installed(name, "onnx")]
    result.notes += [f"Not installed, so not raced: {name}." for name in absent]
    return _each_model(result, _measure_inference, summarise, args)


def volume(args: argparse.Namespace) -> Result:
    """the peak memory of a plain 15-channel chain, MeshNet, on a whole 256^3 volume"""
    side = 24 if args.smoke else 256
    torch.manual_seed(0)
    model, input = paper_models.meshnet().eval(), torch.randn(1, 1, side, side, side)
    _warm_up("cpu", for_training=False)
    result = Result(f"MeshNet on a volume of {side}^3")
    result.notes.append("One first call each. `GiB` is the resident memory that it adds at most.")
    routes: dict[str, Callable[[nn.Module], Any]] = {
        "backend": _frozen,
        "fuse(model)": dilconv.fuse,
    }
    for name, prepare in (routes | ({"eager": copy.deepcopy} if args.full else {})).items():
        call = _inferring(prepare(model), input)
        start = time.perf_counter()
        peak = _peak_mebibytes(call) / 1024
        result.rows.append({"route": name, "GiB": peak, "s": time.perf_counter() - start})
        if name in routes:
            result.target(f"{name}, GiB", max, [peak], 2.3, at_most=True)
    return result


def _step(model: Any, input: Tensor) -> None:
    zoo.prediction(model(input)).square().mean().backward()
    model.zero_grad()


def _share_outside_kernels(call: Call) -> float:
    """Watching the kernels slows the rest, so whole steps are timed in turn with watched ones."""
    shares = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        whole = time.perf_counter() - start
        with region.timing() as steps, torch.autograd.profiler.profile() as profile:
            call()
        ops = [event for event in profile.key_averages() if event.key.startswith("dilconv::")]
        inside = sum(step[2] for step in steps) + sum(op.self_cpu_time_total for op in ops) / 1e6
        shares.append(1 - inside / whole)
    return statistics.median(shares)


def _measure_training(model: nn.Module, input: Tensor, args: argparse.Namespace) -> Row:
    forms = {"backend": (torch.compile(model, backend="dilconv", dynamic=False), input)}
    if args.full:
        forms["convert"] = dilconv.convert(copy.deepcopy(model)), input
    ours = tuple(forms)
    if not args.ours_only:
        forms |= {name: (module, x) for name, module, x in _eager_forms(model, input)}
    if args.compile and not args.ours_only:
        forms["inductor"] = torch.compile(copy.deepcopy(model), dynamic=False), input
    calls: dict[str, Call] = {name: functools.partial(_step, *form) for name, form in forms.items()}
    _warm_up(args.device, for_training=True)
    first = {name: _first_call(calls[name]) for name in ("inductor", "backend") if name in calls}
    row = {"input": "x".join(map(str, input.shape)), **_race(calls, ours, args)}
    row["first call, s"] = first["backend"]
    row["first call"] = contenders.ratio(first["backend"], first.get("inductor"))
    if input.is_cpu:
        row["outside"] = _share_outside_kernels(calls["backend"])
        row |= _memory(calls["backend"], calls.get("eager"))
    return row


def training(args: argparse.Namespace) -> Result:
    """public models: a training step and its peak memory against eager and Inductor"""

    def summarise(result: Result) -> None:
        result.target("geometric mean", geometric_mean, result.column("ratio"), 2.7)
        result.target("every model", min, result.column("ratio"), 1.7)
        result.target("memory, mean", geometric_mean, result.column("memory"), 0.55, at_most=True)
        for column, limit in (("outside", 0.12), ("first call", 0.5)):
            result.target(f"{column}, every model", max, result.column(column), limit, at_most=True)

    result = Result("Training step of public models", notes=[LEGEND])
    result.notes.append(
        "`first call` is the backend's over Inductor's. `outside` is the share of its step outside "
        "our kernels, which the loss is too."
    )
    return _each_model(result, _measure_training, summarise, args)
