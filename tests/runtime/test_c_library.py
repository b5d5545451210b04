"""The library of dilconv.h."""

import concurrent.futures
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from c_library import CContext, CError, CModel, CTensor, call, compile_c, library
from saved_cases import MODELS, STREAMS, assert_close, case, played, saved
from torch import nn

import dilconv
from dilconv._runtime.library import C_LIBRARY

HERE = Path(__file__).parent
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads ELF files or wraps glibc")


@on_linux
def test_it_is_small_and_self_contained_and_exports_only_its_header():
    assert C_LIBRARY.stat().st_size <= 6e6
    needed = re.findall(r"NEEDED\s+(\w+)", subprocess.getoutput(f"objdump -p '{C_LIBRARY}'"))
    assert "libc" in needed
    assert set(needed) <= {"libc", "libm", "libstdc", "libgcc_s", "libpthread", "ld"}
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", C_LIBRARY], text=True)
    header = (C_LIBRARY.parent / "include" / "dilconv.h").read_text()
    assert set(symbols.split()[2::3]) == set(re.findall(r"(dilconv_\w+)\(", header))


@pytest.mark.parametrize("threads", [1, 3, 0])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_at_any_size(name, threads):
    model, inputs, data = case(name)
    context = CContext(CModel(data), threads)  # which outlives the model
    for size in (12, 90, 9, 90):
        assert_close(context(*(given := inputs(size))), model(*given))


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_takes_any_chunks(name):
    model, inputs, data = case(name)
    context = CContext(CModel(data), longest_chunk=8)
    assert all(output.shape[-1] == 0 for output in context.flush())
    for lengths in (5, 1, 0, 8), (300,):
        assert_close(played(context, given := inputs(100), lengths), model(*given))
        context(*inputs(3))
        call("reset", context.handle)


def test_a_model_describes_itself():
    tokens, codec = CModel(case("tokens")[2]), CModel(case("codec")[2])
    assert tokens.ports("input") == [("ids", torch.int64, (2, -1)), ("gain", torch.float32, (4,))]
    assert [port[1:] for port in tokens.ports("output")] == [
        (torch.float32, (2, -1)),
        (torch.int64, (2, -1)),
        (torch.bool, (2, 4)),
    ]
    assert (call("is_stream", tokens.handle), call("latency", tokens.handle)) == (0, 0)
    assert [port[2] for port in codec.ports("input")] == [(1, 1, -1), (8, 1)]
    assert [port[2] for port in codec.ports("output")] == [(1, 2, -1), (1, 8, -1)]
    model, inputs, _ = case("codec")
    latency = dilconv.stream(model, *inputs(12), dim=(-1, None)).latency
    assert (call("is_stream", codec.handle), call("latency", codec.handle)) == (1, latency)


def test_threads_each_run_a_context_of_one_model():
    model, inputs, data = case("image")
    shared, given = CModel(data), [inputs(size) for size in (40, 41, 64)]
    expected = [model(*each) for each in given]

    def work(number):
        context = CContext(shared, threads=number % 3 + 1)
        return [(turn % 3, context(*given[turn % 3])) for turn in range(number, number + 12)]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for results in pool.map(work, range(6)):
            for which, outputs in results:
                assert_close(outputs, expected[which])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_and_frees_a_context_without_its_threads():
    _, inputs, data = case("image")
    context, (image,) = CContext(CModel(data), threads=3), inputs(90)
    scores = context(image)[0]
    expected = ctypes.string_at(scores.data_ptr(), scores.nbytes)
    if (child := os.fork()) == 0:
        status = library.dilconv_run(context.handle, CTensor.of(image), context.outputs)
        is_right = ctypes.string_at(context.outputs[0].data, len(expected)) == expected
        library.dilconv_context_free(context.handle)
        os._exit(status != 0 or not is_right)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("streamed", [False, True])
def test_outputs_may_be_the_next_inputs(streamed):
    model = nn.Sequential(nn.ZeroPad1d((4, 0)), nn.Conv1d(3, 3, 3, dilation=2), nn.Tanh())
    x = torch.randn(1, 3, 5000)
    step = dilconv.stream(model, x) if streamed else model
    context = CContext(CModel(saved(step if streamed else torch.export.export(model, (x,)))))
    context(x)
    x = step(x).detach()
    for _ in range(3):
        call("run", context.handle, context.outputs, context.outputs)
        assert_close(context.outputs[0].copy(), x := step(x).detach())


def changed(tensor, **fields):
    result = CTensor.of(tensor)
    for name, value in fields.items():
        setattr(result, name, value)
    return result


def test_a_refused_call_leaves_a_models_last_outputs():
    model, inputs, data = case("tokens")
    context, (ids, gain) = CContext(CModel(data)), inputs(12)
    before = context(ids, gain)
    for bad, message in [
        (ids.float(), "input 'ids' must be int64, got float32"),
        (changed(ids, dtype=99), "must be int64, got dtype 99"),
        (changed(ids, rank=-1), "must have 2 axes, got -1"),
        (changed(ids, rank=9), "must have 2 axes, got 9"),
        (ids[:1], "must have size 2 on axis 0, got 1"),
        (changed(ids, sizes=(2, -1)), "has size -1 on axis 1"),
        (changed(ids, sizes=(2, 1 << 62)), "too large"),
        (changed(ids, data=None), "NULL"),
        (changed(ids, data=ids.data_ptr() + 1), "not aligned"),
        (ids[:, :2], "not exported for|longer than"),
        (ids.repeat(1, 9) + 7, "out of range for a table of 7 rows"),
    ]:
        with pytest.raises(CError, match=message):
            context(bad, gain)
        assert_close([output.copy() for output in context.outputs], before)
    with pytest.raises(CError, match="only a stream can be flushed"):
        context.flush()
    assert_close(context(*(given := inputs(7))), model(*given))


def test_a_refused_call_leaves_a_stream_where_it_was():
    model, inputs, data = case("codec")
    context, (audio, gain) = CContext(CModel(data)), inputs(20)
    pieces = [context(audio[..., :40], gain)]
    for bad in (audio[0], gain), (audio.double(), gain + 1), (audio, gain[:3]):
        with pytest.raises(CError, match="must"):
            context(*bad)
        assert_close([output.copy() for output in context.outputs], pieces[-1])
    pieces += [context(audio[..., 40:], gain), context.flush()]
    assert_close([torch.cat(parts, -1) for parts in zip(*pieces, strict=True)], model(audio, gain))


def test_a_signal_that_cannot_end_goes_on():
    def model(x):
        return x + x[..., ::2].repeat_interleave(2, -1)

    signal = torch.randn(1, 8)
    context = CContext(CModel(saved(dilconv.stream(model, signal))))
    pieces = context(signal[:, :5])
    with pytest.raises(CError, match="cannot end after 5 samples"):
        context.flush()
    assert_close(torch.cat([*pieces, *context(signal[:, 5:]), *context.flush()], 1), model(signal))


def test_bad_arguments_are_errors(tmp_path):
    model, stream = CModel(case("tokens")[2]), CModel(case("codec")[2])
    context, tensors = CContext(model), (CTensor * 3)()
    for message, *arguments in [
        ("the path is NULL", "open", None),
        ("absent': No such file", "open", bytes(tmp_path / "absent")),
        ("not a regular file", "open", bytes(tmp_path)),
        ("NULL", "open_memory", None, 100),
        ("too large", "open_memory", b"", -1),
        ("the model is NULL", "input_count", None),
        ("the model is NULL", "latency", None),
        ("the model is NULL", "context_new", None, 1, 0),
        ("no input 2: the model has 2", "input_name", model.handle, 2),
        ("no output -1", "output_shape", model.handle, -1, tensors),
        ("the shape is NULL", "input_shape", model.handle, 0, None),
        ("threads must be from 0 to 1024, got -1", "context_new", model.handle, -1, 0),
        ("longest_chunk must be", "context_new", stream.handle, 1, -1),
        ("longest_chunk must be", "context_new", stream.handle, 1, 1 << 62),
        ("the context is NULL", "run", None, tensors, tensors),
        ("inputs is NULL", "run", context.handle, None, tensors),
        ("outputs is NULL", "flush", context.handle, None),
    ]:
        with pytest.raises(CError, match=message):
            call(*arguments)
    for name in "close", "context_free", "reset":
        call(name, None)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(call, "last_error").result() == b""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Runs host.c on a file, and gives the counts that it prints."""
    folder = tmp_path_factory.mktemp("host")
    flags = subprocess.check_output([sys.executable, "-m", "dilconv", "flags"], text=True).split()
    program = compile_c(HERE / "host.c", folder / "host", *flags, "-lm", "-ldl", "-pthread")

    def run(check, name):
        (folder / name).write_bytes(case(name)[2])
        printed = subprocess.check_output([program, check, folder / name], text=True)
        return {what: int(count) for count, what in re.findall(r"(\d+) (\w+)", printed)}

    return run


@on_linux
@pytest.mark.parametrize("name", STREAMS)
def test_a_chunk_neither_allocates_nor_locks_nor_calls_the_system(host, name):
    counts = host("real-time", name)
    assert counts.pop("samples") > 1000
    assert counts == {"allocations": 0, "locks": 0, "calls": 0}


@on_linux
def test_the_host_would_notice(host):
    assert min(host("real-time", "volume").values()) > 0


@on_linux
@pytest.mark.parametrize("name", ["image", *STREAMS])
def test_the_hosts_floating_point_mode_is_neither_changed_nor_used(host, name):
    assert host("arithmetic", name) == {"changes": 0, "differences": 0}
