"""dilconv.save and dilconv.load, from Python."""

import collections
import dataclasses
import io
import os
import resource
import stat
import threading
from pathlib import Path

import pytest
import torch
from c_library import CContext, CModel
from saved_cases import FREE, MODELS, STREAMS, assert_close, case, played, saved
from torch import nn

import dilconv

FIXTURES = sorted(Path(__file__).parent.glob("format*/*.dilconv"))


def loaded(thing):
    return dilconv.load(io.BytesIO(thing if isinstance(thing, bytes) else saved(thing)))


def exported(function, *args, **kwargs):
    module = type("Function", (nn.Module,), {"forward": staticmethod(function)})()
    return torch.export.export(module, args, kwargs)


@pytest.fixture(scope="module")
def program():
    return torch.export.export(nn.Conv1d(8, 64, 3).eval(), (torch.ones(1, 8, 9),))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_at_any_size_on_any_instruction_set(name, isa):
    model, inputs, data = case(name)
    runner = loaded(data)
    # An older torch.export fixes the remainder of a size that is pooled.
    for size in (12, 9, 31) if torch.__version__ >= "2.13" else (12, 24, 36):
        assert_close(runner(*(given := inputs(size))), model(*given))


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_runs_on_any_instruction_set(name, isa):
    model, inputs, data = case(name)
    live = loaded(data)
    assert isinstance(live, dilconv.Stream)
    assert_close(played(live, given := inputs(20)), model(*given))
    assert saved(live) == data


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm1d(6), nn.LayerNorm(6), nn.GroupNorm(2, 6), nn.RMSNorm(6)], ids=repr
)
def test_a_stream_is_saved_with_what_it_computes_from_its_knobs(norm):
    layers = nn.Sequential(nn.Linear(2, 6), norm, nn.PReLU(), nn.Linear(6, 8)).eval()
    for tensor in filter(torch.is_floating_point, norm.state_dict().values()):
        tensor.uniform_(0.5, 2)

    def modulate(audio, knobs):
        gain, shift = layers(knobs)[..., None].chunk(2, 1)
        return {"wet": audio * gain + shift[:, ::2].repeat(1, 2, 1)}

    audio, knobs = torch.randn(1, 4, 30), torch.randn(1, 2)
    data = saved(dilconv.stream(modulate, audio, torch.zeros(1, 2), dim=(-1, None)))
    torch.testing.assert_close(loaded(data)(audio, knobs), modulate(audio, knobs))
    assert CModel(data).ports("output")[0][0] == "wet"


def test_a_stream_is_saved_as_at_its_start_and_goes_on():
    model, signal = nn.Conv1d(1, 2, 5, padding=2), torch.randn(1, 1, 30)
    live = dilconv.stream(model, signal)
    first = live(signal[..., :10])
    copy = loaded(live)
    assert (copy.latency, copy.receptive_field) == (2, 5)
    assert_close(torch.cat([copy(signal), copy.flush()], -1), model(signal))
    assert_close(torch.cat([first, live(signal[..., 10:]), live.flush()], -1), model(signal))


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_kept_files_give_their_results(path):
    inputs, expected = torch.load(path.with_name("results.pt"), weights_only=True)[path.stem]
    in_python = dilconv.load(path)
    for runner in in_python, CContext(CModel(path)):
        is_stream = isinstance(in_python, dilconv.Stream)
        assert_close(played(runner, inputs) if is_stream else runner(*inputs), expected)


def test_every_case_has_a_kept_file():
    assert {path.stem for path in FIXTURES} >= {*MODELS, *STREAMS}


def test_fused_and_reloaded_programs_keep_their_free_sizes():
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8), nn.ReLU()).eval()
    program = torch.export.export(model, (torch.ones(1, 2, 9),), dynamic_shapes=({2: FREE},))
    torch.export.save(program, archive := io.BytesIO())
    input = torch.randn(1, 2, 20)
    for each in program, dilconv.fuse(program), torch.export.load(io.BytesIO(archive.getvalue())):
        assert_close(loaded(each)(input), model(input))
    assert_close(program.module()(input), model(input))


def test_a_file_keeps_its_weights_and_is_the_same_each_time():
    model, input = nn.Conv1d(2, 3, 3), torch.randn(1, 2, 9)
    program, expected = torch.export.export(model, (input,)), model(input).detach()
    data = saved(program)
    assert saved(program) == data
    model.weight.data.zero_()
    assert_close(loaded(data)(input), expected)


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    extra: torch.Tensor | None = None


torch.export.register_dataclass(Scores, serialized_type_name="test_save_and_load.Scores")


def test_arguments_and_results_keep_their_nesting():
    def function(pair, named, scale, *, b, a):
        results = [pair[0] - pair[1], (named["y"] * scale, None, 3)]
        return {"z": results, 1: a - b, "same": named["x"], "classes": (Pair(a, b), Scores(a))}

    x = list(torch.randn(6, 3))
    data = saved(exported(function, x[:2], {"x": x[2], "y": x[3]}, 2.5, b=x[4], a=x[5]))
    names = [port[0] for port in CModel(data).ports("output")]
    assert names[:4] == ["z.0", "z.1.0", "output2", "same"]
    runner = loaded(data)
    x = list(torch.randn(6, 3))
    result = runner(x[:2], {"y": x[3], "x": x[2]}, 2.5, a=x[5], b=x[4])
    expected = function(x[:2], {"x": x[2], "y": x[3]}, 2.5, b=x[4], a=x[5])
    expected["classes"] = (x[5], x[4]), {"logits": x[5]}
    torch.testing.assert_close(result, expected)
    assert list(result) == list(expected)
    assert (type(result["z"]), type(result["z"][1])) == (list, tuple)

    with pytest.raises(ValueError, match=r"args\[2\] must be 2.5, as when it was exported, got 3"):
        runner(x[:2], {"x": x[2], "y": x[3]}, 3, a=x[5], b=x[4])
    with pytest.raises(TypeError, match=r"kwargs must be a dict with the keys \['b', 'a'\]"):
        runner(x[:2], {"x": x[2], "y": x[3]}, 2.5, a=x[5])
    with pytest.raises(TypeError, match=r"args\[0\] must be a sequence of 2, got 3"):
        runner(x[:3], {"x": x[2], "y": x[3]}, 2.5, a=x[5], b=x[4])


def test_inputs_may_lie_in_any_way():
    model, inputs, data = case("image")
    runner, (image,) = loaded(data), inputs(12)
    sliced, repeated = image.repeat(1, 1, 2, 2)[..., 1::2, ::2], image[:1].expand(3, -1, -1, -1)
    for x in image.to(memory_format=torch.channels_last), sliced, repeated, nn.Parameter(image):
        assert_close(runner(x), model(x))


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.double(), "must be float32, got float64"),
        (lambda x: x.cfloat(), "complex64"),
        (lambda x: x.to("meta"), "on the CPU"),
        (lambda x: x.to_sparse(), "dense"),
        (freed, "storage"),
        (lambda x: x[0], "must have 3 axes"),
        (lambda x: x[..., :5], "must have size 9 on axis 2"),
        (lambda x: x.tolist(), r"args\[0\] must be a tensor, got list"),
    ],
)
def test_a_bad_input_is_refused(program, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loaded(program)(change(torch.ones(1, 8, 9)))


def test_an_op_without_a_step_is_named_with_its_layer(tmp_path):
    class Sorted(nn.Module):
        def forward(self, x):
            return x.sort().values

    model = nn.Sequential(collections.OrderedDict(conv=nn.Conv1d(2, 2, 1), ranking=Sorted()))
    (path := tmp_path / "model").write_bytes(b"earlier")
    input = torch.ones(1, 2, 5)
    with pytest.raises(ValueError, match=r"sort.*'ranking'"):
        dilconv.save(torch.export.export(model, (input,)), path)
    with pytest.raises(ValueError, match=r"sort.*ranking|ranking.*sort"):
        dilconv.save(dilconv.stream(model, input, dim=0), path)
    with pytest.raises(TypeError, match=r"torch\.export\.export.*got Sequential"):
        dilconv.save(model, path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]


def test_a_full_disk_leaves_the_earlier_file_whole(program, tmp_path):
    (path := tmp_path / "model").write_bytes(b"earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*model"):
            dilconv.save(program, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]


def test_paths_of_every_kind(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = saved(program)
    for path in "relative", tmp_path / "modèle 模型", "n" * 255:
        dilconv.save(program, path)
        assert Path(path).read_bytes() == data
        assert dilconv.load(path)(torch.ones(1, 8, 9)).shape == (1, 64, 7)

    Path("target").touch(0o600)
    Path("link").symlink_to("target")
    dilconv.save(program, "link")
    assert Path("link").is_symlink() and Path("target").read_bytes() == data
    assert stat.S_IMODE(os.stat("target").st_mode) == 0o600

    os.mkfifo("pipe")
    writer = threading.Thread(target=dilconv.save, args=(program, "pipe"))
    writer.start()
    assert dilconv.load("pipe")(torch.ones(1, 8, 9)).shape == (1, 64, 7)
    writer.join()
    assert Path("pipe").is_fifo()

    with pytest.raises(FileNotFoundError, match="absent/model"):
        dilconv.save(program, "absent/model")
    with pytest.raises(IsADirectoryError):
        dilconv.save(program, tmp_path)
    for place in io.StringIO(), None, 3, data:
        with pytest.raises(TypeError, match="a Path or a file in binary mode"):
            dilconv.save(program, place)
        with pytest.raises(TypeError, match="a Path or a file in binary mode"):
            dilconv.load(place)


def test_explain_names_a_loaded_models_layers():
    _, inputs, data = case("image")
    assert {"entry", "up"} <= {row.layer for row in dilconv.explain(loaded(data), *inputs(12))}
