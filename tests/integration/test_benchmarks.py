"""The benchmarks' own arithmetic, and that each suite runs. Nothing here depends on a time."""

import json
import os
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch
from networks import Network, assert_close, image

from benchmarks import contenders, layers, peers, sass, sweep, tables, zoo
from benchmarks.__main__ import SUITES, main
from benchmarks.child import Child
from benchmarks.results import Result
from dilconv._cli.timing import race

# These start a process per measurement, or a compiler.
SLOW_SUITES = ("memory", "models", "model-training", "avx2", "huge-pages", "import")
SLOW_SUITES += ("cores", "gpu", "instructions", "occupancy", "volume", "c-models")


def test_race_interleaves_and_stops_at_the_budget_after_three_samples():
    now, order = [0.0], []

    def taking(name, seconds):
        def call():
            now[0] += seconds * (1 if name in order else 50)  # a first call is slow
            order.append(name)

        return call

    calls = {"quick": taking("quick", 1), "mid": taking("mid", 2), "slow": taking("slow", 9)}
    assert race(calls, 8, clock=lambda: now[0]) == {"quick": 1, "mid": 2, "slow": 9}
    assert order == [*calls] * 4 + ["quick", "mid"] + ["quick"] * 4


def test_a_ratio_takes_each_sides_faster_format():
    times = {("ours", "first"): 1, ("ours", "last"): 4, ("torch", "first"): 6, ("torch", "last"): 2}
    row = contenders.comparison(times)
    assert (row["ratio"], row["worst"]) == (2, 0.5)


def test_targets_are_met_or_missed():
    result = Result("title", [{"x": 1.0}, {"x": 3.0}, {"x": None}])
    result.target("floor", min, result.column("x"), 2)
    result.target("ceiling", max, result.column("x"), 3, at_most=True)
    result.target("filtered out", min, result.column("x", family="none"), 2)
    assert [(t.name, t.met) for t in result.targets] == [("floor", False), ("ceiling", True)]
    assert "MISSED" in result.render()
    assert not {"target", "met", "MISSED"} & set(result.render(markdown=True).split())


@pytest.mark.parametrize(
    "columns",
    ["2,4,6,9x7,3x2,2x1,4,4x1,2,0", "1,2,2,3,5,3,2,9,1,0", "2,4,6,5x7,4x3,3x2,1x2,2x1,2,0,1,2x1"],
)
def test_operations_leave_out_the_padding(columns):
    layer = layers.Layer.parse(f"name,family,{columns}")
    assert layer.columns == columns
    input, weight, output = layer.shapes
    assert layer.module().weight.shape == weight
    conv = getattr(torch, layer.function)
    products = conv(torch.ones(input), torch.ones(weight), None, *layer.geometry)
    assert products.shape == output
    assert layer.operations == 2 * products.sum()


def test_random_layers_are_seeded():
    assert layers.random_layers(5) == layers.random_layers(5) != layers.random_layers(5, seed=1)
    draw = sweep.sweep_layers.__wrapped__
    assert draw(24) == draw(24) != draw(24, seed=1)


def test_the_sweep_has_every_kind_of_the_ordinary_table():
    ordinary, drawn = tables.read_table(tables.ORDINARY), sweep.sweep_layers()
    assert {layer.family for layer in ordinary} <= {layer.family for layer in drawn}
    names = [layer.name for layer in (*tables.read_table(tables.DILATED), *ordinary, *drawn)]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    "text",
    [
        "name,in_channels,out_channels,size,kernel,bias\nmy layer,4,6,9x7,3,1",
        '\ufeffBias,Name ,In Channels,out-channels,size,kernel\r\n\r\nYES,"my layer",4,6,9 X 7,3,',
        "name;in_channels;out_channels;size;kernel;bias\nmy layer;4.0;6;9x7;3;1",
        "# note\nname,in_channels,out_channels,size,kernel,stride,bias\nmy layer,4,6,9x7,3,,1\n,,",
    ],
)
def test_a_table_is_read_by_its_column_names(text, tmp_path):
    (path := tmp_path / "layers.csv").write_bytes(text.encode())
    assert tables.read_table(path) == [layers.Layer.parse("my layer,other,1,4,6,9x7,3,1,1,0,1,1")]


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("strides", "a,4,6,9,3,2", "line 1: no column 'strides'"),
        ("size", "a,4,6,9,3,2", "line 1: the column 'size' appears twice"),
        ("stride", "a,4,6,9,3", "line 2: there are 5 values for 6 columns"),
        ("stride", "a,4,6,9,3,0", "line 2: stride must be a whole number from 1 up, got '0'"),
        ("stride", "a,4,6,9x9,3,1x1x1", "line 2: stride must be .* or 2 of them"),
        ("groups", "a,4,6,9,3,4", "line 2: groups must divide"),
        ("dilation", "a,4,6,9,3,5", "line 2: .* no output"),
        ("output_padding", "a,4,6,9,3,1", "line 2: output_padding needs a transposed"),
    ],
)
def test_a_bad_table_names_its_line(header, row, cause, tmp_path):
    (path := tmp_path / "t.csv").write_text(
        f"name,in_channels,out_channels,size,kernel,{header}\n{row}"
    )
    with pytest.raises(ValueError, match=cause):
        tables.read_table(path)


def test_layers_are_picked_by_name_from_any_table(capsys):
    main(["passes", "--smoke", "--cpu-time", "--layer", "istft", "aspp_d12", "sweep0"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows if row[2:3] == ["weight_grad"]] == [
        "aspp_d12",
        "istft",
        "sweep0",
    ]


def test_the_cost_model_is_judged_on_transposed_layers(capsys):
    main(["choice", "--smoke", "--random", "0", "--layer", "dcgan_up3", "--pass", "forward"])
    assert ["dcgan_up3", "forward"] in [
        line.split()[:2] for line in capsys.readouterr().out.splitlines()
    ]


@pytest.mark.parametrize("memory_format", layers.FORMATS)
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("transposed", ["0", "1,1x0x0"])
def test_peers_compute_the_same_layer(transposed, engine, memory_format):
    if not peers.installed(engine, "onnx"):
        pytest.skip(f"needs {engine}")
    layer = layers.Layer.parse(f"name,family,2,4,6,9x7x8,3x2x1,2x1x1,2,2x1x0,2,1,{transposed}")
    tensors = layer.tensors(torch.float32, "cpu").in_format(memory_format)
    result = torch.tensor(peers.ENGINES[engine](layer, tensors, memory_format)()[0])
    expected = contenders.stock(layer, tensors, "forward")()
    assert_close(result.movedim(-1, 1) if memory_format == "last" else result, expected)


@pytest.mark.parametrize(
    ("name", "millions", "output"),
    [
        ("meshnet", 0.05, (1, 3, 96, 96, 96)),
        ("conv_tasnet", 5.05, (1, 2, 32000)),
        ("u2net", 1.13, (1, 1, 320, 320)),
        ("spliceai", 0.70, (1, 3, 5000)),
    ],
)
def test_models_from_papers_have_their_sizes(name, millions, output):
    with torch.device("meta"):
        model, input = zoo.load(name, small=False)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 2) == millions
    assert model.eval()(input).shape == output


@pytest.mark.slow
def test_a_child_starts_again_after_a_crash():
    with Child({"CAPPED": "yes"}) as child:
        with pytest.raises(BrokenProcessPool):
            child.call(os._exit, 1)
        assert child.call(os.getenv, "CAPPED") == "yes"


@pytest.mark.parametrize(
    "suite", [pytest.param(s, marks=[pytest.mark.slow] * (s in SLOW_SUITES)) for s in SUITES]
)
def test_suite_runs(suite, tmp_path, monkeypatch):
    def network(_):
        model = Network()
        model.depthwise.padding = (3, 3)
        return model

    shape = tuple(image().shape)
    monkeypatch.setitem(zoo.MODELS, "small", zoo.Model("torch", network, shape, shape))
    if suite in ("instructions", "occupancy") and not sass.has_tools():
        pytest.skip("needs nvcc and cuobjdump")
    options = "--smoke --no-compile --random 2 --model small"
    options += " --family wide2d depthwise upsample codec"
    main([suite, *options.split(), "--out", str(tmp_path)])
    report = json.loads((tmp_path / f"{suite}.json").read_text())
    assert report["rows"]
    assert report["targets"] or suite in ("passes", "threads")
    assert report["title"] in (tmp_path / f"{suite}.md").read_text()
    assert (tmp_path / "step.svg").exists() == (suite == "step" and peers.installed("matplotlib"))
