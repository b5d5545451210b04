"""Public models through the compile backend, against the fastest other way to run each."""

import argparse
import copy
import ctypes
import functools
import io
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import dilconv
from benchmarks import contenders, machine, peers, zoo
from benchmarks.contenders import Call
from benchmarks.results import Result, Row
from dilconv._cli.timing import geometric_mean

LEGEND = (
    "Times are ms. `ratio` is the fastest peer's time over the backend's. `first call` is the "
    "backend's over Inductor's, each with an empty compile cache. `eager last` has a channels-last "
    "model and input; all others take the model and input as the library makes them."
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
            row = {"model": name, **measure(model.to(args.device), input.to(args.device), args)}
        except Exception as error:  # the other models' minutes are still worth spending
            traceback.print_exc()
            result.notes.append(f"{name} FAILED, and is not in the summary: {error!r:.200}")
            continue
        print(", ".join(f"{k} {v:.3g}" if type(v) is float else f"{k} {v}" for k, v in row.items()))
        result.rows.append(row)
        result.targets.clear()
        summarise(result)
        result.target(
            "first call, every model", max, result.column("first call"), 1.3, at_most=True
        )
        args.save(result)
    return result


def _eager_forms(model: nn.Module, input: Tensor) -> Iterator[tuple[str, nn.Module, Tensor]]:
    yield "eager", copy.deepcopy(model), input
    if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.dim()):
        last = copy.deepcopy(model).to(memory_format=layout)  # type: ignore[call-overload]
        yield "eager last", last, input.contiguous(memory_format=layout)


@functools.cache
def _warm_up_compiler(device: str) -> None:
    """Imports and precompiled headers would otherwise count against whoever compiles first."""
    layer = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Softplus()).to(device)
    for backend in ("inductor", "dilconv"):
        input = torch.ones(1, 8, 4, 4, device=device)
        torch.compile(layer, backend=backend)(input).sum().backward()


def _first_call(call: Call, args: argparse.Namespace) -> float:
    from torch._inductor.utils import fresh_cache

    _warm_up_compiler(args.device)
    with fresh_cache():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


def _row(calls: dict[str, Call], ours: tuple[str, ...], args: argparse.Namespace) -> Row:
    """Races the calls, having timed the first of each compiled one."""
    first = {
        name: _first_call(calls[name], args) for name in ("inductor", "backend") if name in calls
    }
    times = contenders.timed(calls, args, share=5)
    fastest = min((name for name in times if name not in ours), key=times.__getitem__, default=None)
    return {
        **{name: seconds * 1e3 for name, seconds in times.items()},
        "fastest peer": fastest,
        "ratio": times[fastest] / times["backend"] if fastest else None,
        "first call, s": first["backend"],
        "first call": contenders.ratio(first["backend"], first.get("inductor")),
    }


def _engines(model: nn.Module, input: Tensor) -> dict[str, Call]:
    names = [name for name in peers.SESSIONS if peers.installed(name, "onnx")]
    if not (names and input.is_cpu):
        return {}
    exported = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the trace is for this input's size
        torch.onnx.export(model, (input,), exported, input_names=["input"], dynamo=False)  # type: ignore[arg-type]
    return {name: peers.SESSIONS[name](exported.getvalue(), input.numpy()) for name in names}


def _first_output(output: Any) -> Tensor:
    return torch.as_tensor(output if isinstance(output, Tensor) else output[0])


def _measure_inference(model: nn.Module, input: Tensor, args: argparse.Namespace) -> Row:
    model, input = zoo.with_fitting_statistics(model, input), input[:1]

    def infer(module: Callable[..., Any], input: Tensor = input) -> Call:
        return torch.no_grad()(lambda: zoo.prediction(module(input)))

    frozen = torch.compile(model, backend="dilconv", dynamic=False, options={"freeze": True})
    calls = {"backend": infer(frozen)}
    if args.full:
        calls["fuse(model)"] = infer(dilconv.fuse(model))
        calls["fuse(program)"] = infer(dilconv.fuse(torch.export.export(model, (input,))).module())
    ours = tuple(calls)
    if not args.ours_only:
        calls |= {name: infer(*form) for name, *form in _eager_forms(model, input)}  # type: ignore[arg-type]
        calls |= _engines(copy.deepcopy(model), input)
    if args.compile and not args.ours_only:
        from torch._inductor import config

        # Dynamo reads this setting too, so it cannot be one of `options`.
        stock = infer(torch.compile(copy.deepcopy(model), dynamic=False))
        calls["inductor"] = _first_under(config.patch(freezing=True), stock)
    row = {"input": "x".join(map(str, input.shape)), **_row(calls, ours, args)}
    expected: Any = infer(model)()
    for name, call in calls.items():
        error = (_first_output(call()) - expected).norm() / expected.norm()
        if not error <= _MOST_ERROR:
            raise AssertionError(f"{name} is {error:.2g} away from the eager model")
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
    """public models: frozen inference against OpenVINO, ONNX Runtime, Inductor and eager"""

    def summarise(result: Result) -> None:
        result.target("geometric mean", geometric_mean, result.column("ratio"), 1.5)
        result.target("every model", min, result.column("ratio"), 0.95)

    result = Result("Inference of public models", notes=[LEGEND])
    result.notes.append(
        "The backend and Inductor freeze the weights. The engines run ONNX exports."
    )
    absent = [name for name in peers.SESSIONS if not peers.installed(name, "onnx")]
    result.notes += [f"Not installed, so not raced: {name}." for name in absent]
    return _each_model(result, _measure_inference, summarise, args)


def _step(model: Any, input: Tensor) -> None:
    zoo.prediction(model(input)).square().mean().backward()
    model.zero_grad()


def _peak_mebibytes(step: Call) -> float:
    dilconv.release_memory()
    ctypes.CDLL(None).malloc_trim(0)  # or a step would reuse pages that are already counted
    before = machine.restart_peak()
    step()
    return (machine.resident_bytes("VmHWM") - before) / (1 << 20)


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
    row = {"input": "x".join(map(str, input.shape)), **_row(calls, ours, args)}
    if input.is_cpu and "eager" in calls:
        mine, stock = (_peak_mebibytes(calls[name]) for name in ("backend", "eager"))
        row |= {"MiB": mine, "memory": contenders.ratio(mine, stock)}
    return row


def training(args: argparse.Namespace) -> Result:
    """public models: a training step and its peak memory against eager and Inductor"""

    def summarise(result: Result) -> None:
        result.target("geometric mean", geometric_mean, result.column("ratio"), 2.5)
        result.target("every model", min, result.column("ratio"), 1.5)
        result.target("peak memory, every model", max, result.column("memory"), 1, at_most=True)

    result = Result("Training step of public models", notes=[LEGEND])
    result.notes.append(
        "`MiB` is the resident memory that our step adds; `memory`, that over eager's."
    )
    return _each_model(result, _measure_training, summarise, args)
