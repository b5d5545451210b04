"""Streams against hand-written caches, and against the same model on a whole signal."""

import argparse
import functools
import io
import itertools
import os
import time
import warnings

import torch
from torch import Tensor, nn

import dilconv
from benchmarks import machine, peers
from benchmarks.audio_models import (
    Amp,
    CachedAmp,
    CachedDenoiser,
    CodecDecoder,
    SpectralDenoiser,
    Vocoder,
)
from benchmarks.contenders import Call, timed, with_options
from benchmarks.results import Result

AMP_CHUNK = 64
VOCODER_CHUNK = 4
VOCODER_SIGNAL = 128  # frames in the offline run


def _cached_in_torch(model: CachedAmp | CachedDenoiser, chunk: Tensor) -> Call:
    caches = model.empty_caches()

    def call() -> Tensor:
        output, *caches[:] = model(chunk, *caches)
        return output

    return call


def _cached_in_onnx_runtime(model: CachedAmp | CachedDenoiser, chunk: Tensor) -> dict[str, Call]:
    """As it is usually called, and with two sets of caches that are bound once and take turns."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    exported = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this exporter is deprecated
        torch.onnx.export(model, (chunk, *model.empty_caches()), exported, dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    output, sets = torch.empty_like(chunk), [model.empty_caches(), model.empty_caches()]
    bindings = []
    for old, new in sets, sets[::-1]:
        binding = session.io_binding()
        for bind, ports, tensors in [
            (binding.bind_input, session.get_inputs(), [chunk, *old]),
            (binding.bind_output, session.get_outputs(), [output, *new]),
        ]:
            for port, x in zip(ports, tensors, strict=True):
                bind(port.name, "cpu", 0, x.numpy().dtype, tuple(x.shape), x.data_ptr())
        bindings.append((binding, old))  # a binding does not keep its tensors alive
    turns = itertools.cycle(bindings)

    def bound() -> Tensor:
        session.run_with_iobinding(next(turns)[0])
        return output

    names = [port.name for port in session.get_inputs()]
    arrays = [x.numpy() for x in (chunk, *model.empty_caches())]

    def plain() -> Tensor:
        result, *arrays[1:] = session.run(None, dict(zip(names, arrays, strict=True)))
        return torch.from_numpy(result)

    return {"onnxruntime": plain, "onnxruntime, bound": bound}


def _slowest_over_median(live: dilconv.Stream, chunk: Tensor, count: int) -> float:
    """The 99.9th percentile. Each chunk counts at its best of three passes, as the machine's own
    pauses fall on other chunks each time, and the stream's would not."""
    passes = []
    for _ in range(3):
        live.reset()
        stamps = [time.perf_counter()]
        for _ in range(count):
            live(chunk)
            stamps.append(time.perf_counter())
        passes.append(torch.tensor(stamps, dtype=torch.float64).diff())
    seconds = torch.stack(passes).amin(0)
    return float(seconds.quantile(0.999) / seconds.median())


@machine.one_thread()
@torch.no_grad()
def amp(args: argparse.Namespace) -> Result:
    """A 20-layer amp model, a chunk at a time, against a hand-written cache."""
    result = Result("A streamed amp model, on one thread (microseconds a chunk)")
    model = (Amp((1, 2)) if args.smoke else Amp()).eval()
    live, cached = dilconv.stream(model, torch.randn(1, 1, AMP_CHUNK)), CachedAmp(model).eval()
    peak = machine.peak_rate.__wrapped__("float32", "cpu")
    for size in (AMP_CHUNK,) if args.smoke else (1, 16, AMP_CHUNK, 256):
        chunk = torch.randn(1, 1, size)
        calls: dict[str, Call] = {
            "dilconv": functools.partial(live, chunk),
            "torch": _cached_in_torch(cached, chunk),
        }
        if peers.installed("onnx", "onnxruntime"):
            calls |= _cached_in_onnx_runtime(cached, chunk)
        if size == AMP_CHUNK:  # they start differently, and agree once the start has passed
            settled = [
                [call() for _ in range(model.history // size + 2)][-1] for call in calls.values()
            ]
            for output in settled[1:]:
                torch.testing.assert_close(output, settled[0])
        times = timed(calls, args, 3)
        engine = [seconds for name, seconds in times.items() if "onnxruntime" in name]
        result.rows.append(
            {
                "samples": size,
                **{name: seconds * 1e6 for name, seconds in times.items()},
                "ratio": min(engine) / times["dilconv"] if engine else None,
                "% of peak": 100 * size * model.operations() / times["dilconv"] / peak,
                "99.9% / median": _slowest_over_median(live, chunk, 50 if args.smoke else 5000),
            }
        )
    for name, column, limit, at_most in [
        ("speed-up over ONNX Runtime", "ratio", 8, False),
        ("% of the FMA peak", "% of peak", 35, False),
        ("99.9th percentile over median", "99.9% / median", 3, True),
    ]:
        values = result.column(column, samples=AMP_CHUNK)
        result.target(f"{name}, {AMP_CHUNK} samples", min, values, limit, at_most=at_most)
    result.notes.append(
        f"The peak is {peak / 1e9:.0f} GFLOP/s. dilconv streams the offline model; others run a "
        "copy rewritten with caches. ONNX Runtime is exported for each chunk size. The ratio is "
        "its faster time over dilconv's."
    )
    return result


def _vocoders(smoke: bool) -> dict[str, Vocoder | CodecDecoder]:
    if smoke:
        return {"tiny": Vocoder(16, (2,))}
    return {
        "HiFi-GAN V2": Vocoder(128, (8, 8, 2, 2)),
        "HiFi-GAN V1": Vocoder(512, (8, 8, 2, 2)),
        "EnCodec's decoder": CodecDecoder(512, (8, 5, 4, 2)),
    }


def _saved_and_loaded(model: nn.Module, signal: Tensor) -> nn.Module:
    dilconv.save(torch.export.export(model, (signal,)), file := io.BytesIO())
    return dilconv.load(io.BytesIO(file.getvalue()))


@machine.one_thread()
@torch.no_grad()
def vocoder(args: argparse.Namespace) -> Result:
    """HiFi-GAN and EnCodec's decoder at 4 frames a chunk, against their frozen offline runs."""
    result = Result("A streamed vocoder, on one thread (milliseconds a frame)")
    for name, model in _vocoders(args.smoke).items():
        signal = torch.randn(1, model.eval().entry.in_channels, VOCODER_SIGNAL)
        live, chunks = dilconv.stream(model, signal), signal.split(VOCODER_CHUNK, -1)
        frozen = {"fuse(program)": dilconv.fuse(torch.export.export(model, (signal,))).module()}
        if args.compile:
            torch.compiler.reset()
            frozen["backend"] = torch.compile(model, backend="dilconv", options={"freeze": True})
        frozen["saved"] = _saved_and_loaded(model, signal)
        calls = {key: with_options(functools.partial(run, signal)) for key, run in frozen.items()}
        calls["streamed"] = lambda: [live(chunk) for chunk in chunks]  # noqa: B023
        times = timed(calls, args, 5)
        result.rows.append(
            {
                "model": name,
                **{key: seconds * 1e3 / VOCODER_SIGNAL for key, seconds in times.items()},
                "streamed / offline": times["streamed"] / min(times[key] for key in frozen),
                "latency in frames": live.latency,
            }
        )
    ratios = result.column("streamed / offline")
    result.target("streamed over frozen offline, at worst", max, ratios, 2, at_most=True)
    result.notes.append(
        f"Offline runs take {VOCODER_SIGNAL} frames at once and may use Winograd, which streams do "
        f"not. Streams take {VOCODER_CHUNK} frames a chunk."
    )
    return result


@machine.one_thread()
@torch.no_grad()
def denoiser(args: argparse.Namespace) -> Result:
    """A convolutional-recurrent denoiser, a frame at a time, against explicit state."""
    result = Result("A streamed denoiser, on one thread (microseconds a frame)")
    model = (SpectralDenoiser(64, 4, 2) if args.smoke else SpectralDenoiser()).eval()
    hop, cached = len(model.window) // 2, CachedDenoiser(model).eval()
    live, frame = dilconv.stream(model, torch.randn(1, 8 * hop)), torch.randn(1, 2, 1, hop + 1)
    calls: dict[str, Call] = {
        "dilconv": functools.partial(live, torch.randn(1, hop)),
        "torch": _cached_in_torch(cached, frame),
    }
    if peers.installed("onnx", "onnxruntime"):
        calls |= _cached_in_onnx_runtime(cached, frame)
    times = timed(calls, args, 3)
    engine = [seconds for name, seconds in times.items() if "onnxruntime" in name]
    result.rows.append(
        {
            "samples": hop,
            **{name: seconds * 1e6 for name, seconds in times.items()},
            "ratio": min(engine) / times["dilconv"] if engine else None,
        }
    )
    result.target("speed-up over ONNX Runtime", min, result.column("ratio"), 2)
    result.notes.append(
        "dilconv streams the offline model from audio to audio. The others run a copy rewritten "
        "with explicit state, from spectrum to spectrum: their time leaves out both transforms."
    )
    return result
