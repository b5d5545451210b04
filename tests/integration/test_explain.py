import pytest
import torch
from networks import Network, image, pair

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
        assert dilconv.explain(dilconv.functional.conv1d, x, x)[0].algorithm == "vendor"


def test_a_stock_model_says_that_nothing_ran():
    report = dilconv.explain(Network(), image())
    assert len(report) == 0
    assert "No dilconv op ran" in str(report)
    assert report.unconverted["stem"] == "Conv2d is not converted"


def test_a_failed_run_leaves_no_hooks():
    model = pair()[1]
    with pytest.raises(RuntimeError, match="channels"):
        dilconv.explain(model, torch.randn(1, 5, 8, 8))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
