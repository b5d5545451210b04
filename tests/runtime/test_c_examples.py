"""The programs in examples/c, and the library as CMake builds it."""

import functools
import os
import runpy
import shutil
import struct
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from c_library import compile_c
from torch import nn

import dilconv

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "c"
GUID_TAIL = bytes.fromhex("000000001000800000aa00389b71")


@functools.cache
def recipes():
    return runpy.run_path(str(EXAMPLES / "save_models.py"))


@pytest.fixture(scope="module")
def amp(tmp_path_factory):
    """The program, its stream's file, and the model."""
    folder = tmp_path_factory.mktemp("amp")
    torch.manual_seed(0)
    model = recipes()["Amp"]().requires_grad_(False)
    recipes()["save_amp"](model, folder / "amp.dilconv")
    return compile_c(EXAMPLES / "play_wav.c", folder / "play_wav"), folder / "amp.dilconv", model


def chunk(name, data, size=None):
    size = len(data) if size is None else size
    return name + struct.pack("<I", size) + data + bytes(len(data) % 2)


def encoded(audio, kind):
    """`audio` is channels by frames, and `kind` is such as "i3": a NumPy type, or 24 bits."""
    frames, width = audio.T.double().numpy(), int(kind[1])
    if kind[0] == "f":
        return frames.astype(kind).tobytes()
    integers = (frames * 2 ** (8 * width - 1)).round().astype("<i8") + 128 * (width == 1)
    return integers.reshape(-1, 1).view("u1")[:, :width].tobytes()


def decoded(data, kind, channels):
    width = int(kind[1])
    if kind[0] == "f":
        samples = np.frombuffer(data, kind).copy()
    else:
        parts = [data[i : i + width] for i in range(0, len(data), width)]
        integers = [int.from_bytes(part, "little", signed=width > 1) for part in parts]
        samples = (np.array(integers) - 128 * (width == 1)) / 2 ** (8 * width - 1)
    return torch.from_numpy(samples).float().view(-1, channels).T


def wav(data, kind="i2", channels=2, *, tag=None, extensible=False, extra=b"", size=None):
    tag, width = tag or (3 if kind[0] == "f" else 1), int(kind[1])
    form = struct.pack(
        "<HIIHH", channels, 8000, 8000 * channels * width, channels * width, 8 * width
    )
    if extensible:
        form = b"\xfe\xff" + form + struct.pack("<HHIH", 22, 8 * width, 0, tag) + GUID_TAIL
    else:
        form = struct.pack("<H", tag) + form
    body = extra + chunk(b"fmt ", form) + extra + chunk(b"data", data, size) + extra
    return chunk(b"RIFF", b"WAVE" + body, size)


def play(amp, tmp_path, contents, *arguments):
    (source := tmp_path / "in.wav").write_bytes(contents)
    command = [*amp[:2], source, tmp_path / "out.wav", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("kind", "channels", "form"),
    [
        ("i2", 1, {}),
        ("u1", 1, {"extra": chunk(b"LIST", b"INFOodd")}),
        ("i2", 2, {"extra": chunk(b"JUNK", b"data" * 7)}),
        ("i2", 2, {"size": 0xFFFFFFFF}),  # as written to a pipe
        ("i2", 2, {"size": 0x7FFFF000}),
        ("i2", 2, {"size": 0}),
        ("i3", 6, {"extensible": True}),
        ("i4", 2, {}),
        ("f4", 2, {"extensible": True, "extra": chunk(b"fact", bytes(4))}),
        ("f8", 1, {}),
    ],
)
def test_wav_files_as_tools_write_them(amp, tmp_path, kind, channels, form):
    data = encoded(torch.rand(channels, 301) * 1.8 - 0.9, kind)
    done = play(amp, tmp_path, wav(data, kind, channels, **form), "37")
    assert done.stdout == "played 301 frames, with 15 samples of delay\n", done.stderr
    written = (tmp_path / "out.wav").read_bytes()
    assert written == wav(written[44 : 44 + len(data)], kind, channels)
    expected = amp[2](decoded(data, kind, channels)[:, None])[:, 0]
    step = 0 if kind[0] == "f" else 0.5 ** (8 * int(kind[1]))
    actual = decoded(written[44 : 44 + len(data)], kind, channels)
    torch.testing.assert_close(actual, expected, rtol=0, atol=step + 1e-5)


def test_a_stereo_stream_is_mixed_down_and_clipped(amp, tmp_path):
    model = nn.Conv1d(2, 1, 1, bias=False)
    model.weight.data = torch.tensor([[[4.0], [1.0]]])
    dilconv.save(dilconv.stream(model, torch.ones(2, 9)), saved := tmp_path / "mix.dilconv")
    contents = wav(struct.pack("<6h", 100, 1, 20000, 0, -20000, 0))
    assert play((amp[0], saved), tmp_path, contents).returncode == 0
    with wave.open(str(tmp_path / "out.wav")) as result:
        assert result.getparams()[:4] == (1, 2, 8000, 3)
        assert struct.unpack("<3h", result.readframes(3)) == (401, 32767, -32768)
    assert "as many channels" in play((amp[0], saved), tmp_path, wav(bytes(6), channels=3)).stderr


def test_an_empty_wav_file_gives_another(amp, tmp_path):
    assert play(amp, tmp_path, wav(b"", extra=chunk(b"LIST", b"INFO"))).returncode == 0
    assert (tmp_path / "out.wav").read_bytes() == wav(b"")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "no WAV file"),
        (b"ID3" + bytes(100), "no WAV file"),
        (wav(bytes(400))[:200], "truncated"),
        (wav(bytes(400))[:30], "truncated"),
        (wav(bytes(400), "u1", tag=7), "compressed"),
        (wav(bytes(400), "f2"), "floats of 32 or 64"),
        (wav(bytes(400), channels=0), "format is wrong"),
        (b"RF64" + wav(bytes(400))[4:], "RF64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused(amp, tmp_path, contents, message):
    done = play(amp, tmp_path, contents)
    assert done.returncode == 1 and message in done.stderr
    assert not (tmp_path / "out.wav").exists()


def check_segmentation(command, folder):
    torch.manual_seed(0)
    model, volume = recipes()["segmenter"](), torch.randn(1, 1, 13, 20, 17)
    recipes()["save_segmenter"](model, folder / "model")
    volume.numpy().tofile(folder / "volume")
    start = [*command, folder / "model", folder / "volume"]
    subprocess.run([*start, "13", "20", "17", folder / "labels"], check=True)
    labels = torch.from_numpy(np.fromfile(folder / "labels", "u1")).long().view_as(volume)
    scores = model(volume)
    assert len(labels.unique()) > 1
    torch.testing.assert_close(scores.gather(1, labels), scores.amax(1, True), rtol=0, atol=1e-4)
    wrong = subprocess.run([*start, "13", "20", "16", folder / "labels"], capture_output=True)
    assert b"not float32 of these sizes" in wrong.stderr


def test_a_volume_is_segmented(tmp_path):
    check_segmentation([compile_c(EXAMPLES / "segment_volume.c", tmp_path / "segment")], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("is_cross", [False, True], ids=["native", "aarch64"])
def test_cmake_builds_it_without_torch(tmp_path, monkeypatch, is_cross):
    tools = ["cmake", *(["aarch64-linux-gnu-g++", "qemu-aarch64"] if is_cross else [])]
    if not all(map(shutil.which, tools)):
        pytest.skip(f"it needs {', '.join(tools)}")
    if is_cross:
        monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
        monkeypatch.setenv("CXX", "aarch64-linux-gnu-g++")
    build, prefix = tmp_path / "build", tmp_path / "installed"
    for arguments in (
        ["-S", ROOT, "-B", build, "-DCMAKE_INSTALL_LIBDIR=lib"],
        ["--build", build, "--parallel", str(os.cpu_count())],
        ["--install", build, "--prefix", prefix, "--strip"],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    assert (prefix / "lib" / "libdilconv_runtime.so").stat().st_size <= 6e6
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    program = tmp_path / "segment"
    compile_c(EXAMPLES / "segment_volume.c", program, *flags, "-ldilconv_runtime")
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] if is_cross else []
    check_segmentation([*emulator, program], tmp_path)
