import pytest
import torch
import torch.nn.functional as F
from networks import Network, image, pair
from torch import nn

import dilconv


def test_rows_name_each_layer_in_order():
    report = dilconv.explain(pair()[1], image())
    assert [row.layer for row in report] == [name for name, _ in Network().named_children()]
    assert (report[1].op, report[-1].op) == ("forward", "input_grad")
    assert report.unconverted == {}
    header, _, *lines = str(report).splitlines()
    assert header.split()[:4] == ["layer", "op", "problem", "algorithm"]
    for row, line in zip(report, lines, strict=True):
        assert row.problem in line
        assert row.algorithm in line


def test_a_function_shows_gradients_and_refusals():
    x, weight = image().requires_grad_(), torch.randn(4, 3, 3, 3, requires_grad=True)

    def step(*, dilation):
        dilconv.functional.conv2d(x, weight, dilation=dilation).sum().backward()

    with dilconv.options.override(algorithm="direct"):
        report = dilconv.explain(step, dilation=2)
    assert sorted(row.op for row in report) == ["forward", "input_grad", "weight_grad"]
    assert {row.algorithm for row in report} == {"direct"}
    assert "vendor: options.vendor is False" in str(report)


def test_vendor_is_shown():
    x = torch.ones(1, 1, 5, dtype=torch.complex64)
    with dilconv.options.override(vendor=True):
        (row,) = dilconv.explain(dilconv.functional.conv1d, x, x)
    assert row.algorithm == "vendor"
    assert "options.vendor" in row.remedy


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_stock_model_has_a_row_for_each_layer(mode):
    with mode():
        report = dilconv.explain(Network(), image())
    assert [row.layer for row in report] == [name for name, _ in Network().named_children()]
    assert [row.op for row in report[2:]] == [
        "conv2d",
        "max_pool2d",
        "avg_pool2d",
        "conv_transpose2d",
    ]
    assert {(row.algorithm, row.remedy) for row in report} == {
        ("torch", "call dilconv.convert(model)")
    }
    assert report[1].problem.startswith("float32, input 2x8x6x7, weight 8x8x3x3")
    assert report.unconverted["stem"] == report[0].reason == "Conv2d is not converted"
    assert "No dilconv op ran" in str(report)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.squeeze = nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1)

    def forward(self, x):
        x = self.layer(F.conv2d(x, self.layer.weight))
        x = F.max_pool1d(x.flatten(2), 2).unflatten(2, (6, 14))
        return self.layer(self.squeeze(x) + F.adaptive_avg_pool2d(x, 1)).mean((2, 3))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_direct_calls_and_ops_that_we_lack_take_their_place_in_the_order(mode):
    model = dilconv.convert(nn.Sequential(Mixed()))
    with mode():
        report = dilconv.explain(model, image())
    assert [(row.layer, row.algorithm == "torch") for row in report] == [
        ("0", True),
        ("0.layer", False),
        ("0", True),
        ("0.squeeze", True),
        ("0", True),
        ("0.layer", False),
    ]
    assert "test_explain.py:" in report[0].reason
    assert "dilconv.functional.conv2d" in report[0].remedy
    assert "dilconv.functional.max_pool1d" in report[2].remedy
    assert {(row.op, row.reason) for row in report[3:5]} == {
        ("adaptive_avg_pool2d", "dilconv has no such op")
    }
    assert all(row.reason in str(report) and row.remedy in str(report) for row in report)


def test_torch_s_backward_passes_have_rows():
    layer = nn.Conv1d(2, 2, 3)
    report = dilconv.explain(lambda: layer(torch.randn(1, 2, 9)).sum().backward())
    assert [row.op for row in report] == ["conv1d", "conv1d_backward"]
    assert report[0].reason == "Conv1d is not converted"


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_scripted_model_has_rows():
    (row,) = dilconv.explain(torch.jit.script(nn.Conv2d(3, 3, 1)), image())
    assert "TorchScript" in row.reason


def test_a_failed_run_leaves_nothing_behind():
    model = pair()[1]
    with pytest.raises(RuntimeError, match="channels"):
        dilconv.explain(model, torch.randn(1, 5, 8, 8))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert len(dilconv.explain(model, image())) == 6
