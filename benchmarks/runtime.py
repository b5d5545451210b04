"""Saved models and streams, run by a C program."""

import argparse
import functools
import os
import statistics
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

import dilconv
from benchmarks import machine, peers, zoo
from benchmarks.audio_models import Amp
from benchmarks.contenders import timed
from benchmarks.results import Result, Row
from benchmarks.streaming import AMP_CHUNK
from dilconv._cli.flags import compiler_flags
from dilconv._runtime.library import C_LIBRARY

# Unless --full or --model says otherwise: one of each kind.
SAMPLE = ("deeplabv3_resnet50", "lraspp_mobilenet", "unet3d", "conv_tasnet", "u2net")
ROUNDS = 3  # the contenders take turns, so that drift hits them alike


def _build_timer(folder: Path) -> Path:
    program, source = folder / "time_saved", Path(__file__).with_name("time_saved.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-O2", str(source), "-o", program, *compiler_flags()], check=True)
    return program


def _from_c(timer: Path, saved: Path, threads: int, budget: float) -> tuple[float, float]:
    """The seconds until the first result, and those of a later call."""
    arguments = (timer, saved, threads, budget, AMP_CHUNK)
    first, later = subprocess.check_output(list(map(str, arguments))).split()
    return float(first), float(later)


def _onnx_runtime_first_result(exported: Path, input: Tensor, threads: int) -> float:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(exported, options, ["CPUExecutionProvider"])
    session.run(None, {"input": input.numpy()})
    return time.perf_counter() - start


def _measure(model: nn.Module, input: Tensor, timer: Path, args: argparse.Namespace) -> Row:
    saved, exported = timer.with_name("model.dilconv"), timer.with_name("model.onnx")
    dilconv.save(torch.export.export(model, (input,)), saved)
    has_peer = peers.installed("onnx", "onnxruntime") and not args.ours_only
    if has_peer:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the trace is for this input's size
            torch.onnx.export(model, (input,), exported, input_names=["input"], dynamo=False)
    fused = functools.partial(dilconv.fuse(model), input)
    rounds = []
    for _ in range(1 if args.smoke else ROUNDS):
        first, later = _from_c(timer, saved, args.threads, 4 * args.budget)
        times = {"C": later, **timed({"fuse(model)": fused}, args, 4), "first, C": first}
        if has_peer:
            times["first, onnxruntime"] = _onnx_runtime_first_result(exported, input, args.threads)
        rounds.append(times)
    row: Row = {"file, MB": saved.stat().st_size / 1e6}
    row |= {name: 1e3 * statistics.median(times[name] for times in rounds) for name in rounds[0]}
    row["C / fuse"] = row["C"] / row["fuse(model)"]
    row["first / onnxruntime"] = row["first, C"] / row["first, onnxruntime"] if has_peer else None
    return row


@torch.no_grad()
def models(args: argparse.Namespace) -> Result:
    """saved models from C against fuse(model), and their first result against ONNX Runtime"""
    result = Result("Saved models, from C (ms)")
    is_chosen = args.full or args.models != list(zoo.MODELS)
    names = args.models if is_chosen else SAMPLE
    with tempfile.TemporaryDirectory() as folder:
        timer = _build_timer(Path(folder))
        for name in zoo.available(result, argparse.Namespace(models=names)):
            model, input = zoo.load(name, args.smoke)
            model = zoo.with_fitting_statistics(model, input)
            result.rows.append({"model": name, **_measure(model, input[:1], timer, args)})
    for name, column, limit in (
        ("C over fuse(model)", "C / fuse", 1.03),
        ("first result over ONNX Runtime's", "first / onnxruntime", 1),
    ):
        result.target(f"{name}, every model", max, result.column(column), limit, at_most=True)
    result.target("the library, MB", max, [C_LIBRARY.stat().st_size / 1e6], 6, at_most=True)
    result.notes.append(
        "`first` is the time to open a file and give one result, with the library already loaded."
    )
    return result


@machine.one_thread()
def amp(args: argparse.Namespace) -> Result:
    """the 20-layer amp model from C, at 64 samples a chunk, as a share of the FMA peak"""
    result = Result("A saved amp model, from C on one thread")
    model = (Amp((1, 2)) if args.smoke else Amp()).eval()
    with tempfile.TemporaryDirectory() as folder:
        timer, saved = _build_timer(Path(folder)), Path(folder, "amp.dilconv")
        dilconv.save(dilconv.stream(model, torch.randn(1, 1, AMP_CHUNK)), saved)
        runs = [_from_c(timer, saved, 1, 4 * args.budget) for _ in range(ROUNDS)]
        size = saved.stat().st_size
    first, later = map(statistics.median, zip(*runs, strict=True))
    peak = machine.peak_rate.__wrapped__("float32", "cpu")
    result.rows.append(
        {
            "samples": AMP_CHUNK,
            "microseconds a chunk": later * 1e6,
            "% of peak": 100 * AMP_CHUNK * model.operations() / later / peak,
            "first chunk, ms": first * 1e3,
            "file, kB": size / 1e3,
        }
    )
    result.target("% of the FMA peak", min, result.column("% of peak"), 55)
    result.notes.append(f"The peak is {peak / 1e9:.0f} GFLOP/s. The first chunk includes opening.")
    return result
