"""The benchmarks' own arithmetic, and that each suite runs. Nothing here depends on a time."""

import json
import os
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch
from networks import Network, assert_close, image

from benchmarks import contenders, layers, peers, zoo
from benchmarks.__main__ import SUITES, main
from benchmarks.child import Child
from benchmarks.results import Result
from dilconv._cli.timing import race

# These start a process per measurement, or a compiler.
SLOW_SUITES = ("memory", "model-memory", "model-compile")


def test_race_interleaves_and_stops_at_the_budget():
    now, order = [0.0], []

    def taking(name, seconds):
        def call():
            now[0] += seconds * (1 if name in order else 50)  # a first call is slow
            order.append(name)

        return call

    calls = {"quick": taking("quick", 1), "mid": taking("mid", 2), "slow": taking("slow", 9)}
    assert race(calls, 4, clock=lambda: now[0]) == {"quick": 1, "mid": 2, "slow": 9}
    assert order == [*calls, *calls, "quick", "mid", "quick", "quick"]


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


def test_operations_leave_out_the_padding():
    layer = layers.Layer.parse("name,family,2,4,6,9x7,3x2,2x1,4,4x1,2,0")
    input, weight, output = layer.shapes
    products = torch.conv2d(torch.ones(input), torch.ones(weight), None, *layer.geometry)
    assert products.shape == output
    assert layer.operations == 2 * products.sum()


def test_random_layers_are_seeded():
    assert layers.random_layers(5) == layers.random_layers(5) != layers.random_layers(5, seed=1)


@pytest.mark.parametrize("memory_format", layers.FORMATS)
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_peers_compute_the_same_layer(engine, memory_format):
    if not peers.installed(engine, "onnx"):
        pytest.skip(f"needs {engine}")
    layer = layers.Layer.parse("name,family,2,4,6,9x7x8,3x2x1,2x1x1,2,2x1x0,2,1")
    tensors = layer.tensors(torch.float32, "cpu").in_format(memory_format)
    result = torch.tensor(peers.ENGINES[engine](layer, tensors, memory_format)()[0])
    expected = contenders.stock(layer, tensors, "forward")()
    assert_close(result.movedim(-1, 1) if memory_format == "last" else result, expected)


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
    def network():
        model = Network()
        model.depthwise.padding = (3, 3)
        return model

    shape = tuple(image().shape)
    monkeypatch.setitem(zoo.MODELS, "small", zoo.Model("torch", network, shape, shape))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # a suite sets it
    model = "small"
    if suite == "model-memory":  # a child process knows only the real ones
        model = "resnet18_os8"
        pytest.importorskip("timm")
    options = f"--smoke --no-compile --random 2 --family wide2d depthwise --model {model}"
    main([suite, *options.split(), "--out", str(tmp_path)])
    report = json.loads((tmp_path / f"{suite}.json").read_text())
    assert report["rows"]
    assert report["targets"] or suite in ("passes", "threads")
    assert report["title"] in (tmp_path / f"{suite}.md").read_text()
    assert (tmp_path / "step.svg").exists() == (suite == "step" and peers.installed("matplotlib"))
