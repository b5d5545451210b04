"""Exported models hold only standard operators, and ONNX Runtime gets our results from them."""

import os

import pytest
import torch
from fuse_cases import Configured
from networks import Network, assert_close, image, pair
from torch import nn

import dilconv
from dilconv import functional
from dilconv._ops.conv import activations

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnx, onnxruntime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
pytestmark = pytest.mark.filterwarnings("ignore")
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


class Branches(nn.Module):
    """Many layers in one export, since each export takes seconds."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        outputs = []
        for layer in self.layers:
            rank = len(layer.dilations)
            result = layer(x.unflatten(2, (3, 4)) if rank == 3 else x if rank == 2 else x[:, :, 0])
            outputs += result if isinstance(result, tuple) else [result]
        return outputs


@pytest.fixture
def export(tmp_path):
    """Returns a model's ONNX nodes, and a function that runs them."""

    def export(model, x, **options):
        path = tmp_path / "model.onnx"
        torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False, **options)
        exported = onnx.load(path)
        onnx.checker.check_model(exported)
        assert {node.domain for node in exported.graph.node} == {""}
        for node in exported.graph.node:
            assert all(a.s == b"NOTSET" for a in node.attribute if a.name == "auto_pad")
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return exported.graph.node, lambda x: [
            torch.from_numpy(output) for output in session.run(None, {"x": x.numpy()})
        ]

    return export


@both_exporters
def test_a_converted_model_exports_as_the_stock_one_does(export, dynamo):
    stock, model = pair()
    x = image()
    nodes, run = export(model.eval(), x, dynamo=dynamo)
    kinds = [node.op_type for node in nodes if node.op_type not in ("Tanh", "Add")]
    assert kinds == ["Conv", "Conv", "Conv", "MaxPool", "AveragePool", "ConvTranspose"]
    assert_close(run(x), [stock(x)])


def test_an_exported_program_with_dynamic_sizes(export):
    model = nn.Sequential(
        pair()[1], dilconv.nn.ConvBiasActivation2d(2, 4, 3, 2, "same", dilations=3)
    ).eval()
    any_size = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    _, run = export(torch.export.export(model, (image(),), dynamic_shapes=any_size), image())
    x = image(3, 17, 20)
    assert_close(run(x), [model(x)])


class Resized(dilconv.nn.ConvTranspose2d):
    def forward(self, x):
        return super().forward(x[..., ::2, ::2], output_size=x.shape)


def sized_by_the_input():
    layers = dilconv.nn
    modes = ("zeros", "reflect", "replicate", "circular")
    return Branches(
        [
            *(layers.Conv1d(3, 2, 4, 3, "same", padding_mode=mode) for mode in modes),
            layers.Conv1d(3, 2, 1, 2, "same"),
            layers.Conv1d(3, 2, 3, 2, "causal", 2),
            layers.Conv1d(3, 2, 3, 1, 13, 13, padding_mode="circular"),
            layers.Conv2d(3, 2, 3, (3, 2), "causal", (1, 2)),
            layers.Conv2d(3, 2, 3, 2, [(0, 3), (2, 1)]),
            layers.ConvBiasActivation2d(3, 2, 2, (2, 3), "same"),
            Resized(3, 2, 3, 2, 1),
            layers.MaxPool2d(3, 4, 3, dilation=2, ceil_mode=True, return_indices=True),
            layers.MaxPool1d(2, 3, 1, ceil_mode=True),
            layers.AvgPool2d(3, 2, 1, ceil_mode=True),
            layers.AvgPool2d(3, 4, 3, ceil_mode=True, count_include_pad=False, dilation=2),
        ]
    ).eval()


def test_the_torchscript_exporter_keeps_sizes_free(export):
    model = sized_by_the_input()
    _, run = export(model, image(), dynamo=False, dynamic_axes={"x": [0, 2, 3]})
    traced = torch.jit.trace(model, image())
    for size in range(8, 15):
        x = image(1, size, 23 - size)
        assert_close(run(x), model(x))
        assert_close(traced(x), model(x))


@both_exporters
def test_convolutions(export, dynamo):
    layers = dilconv.nn
    model = Branches(
        [
            layers.Conv1d(3, 4, 3, padding="causal", dilation=4),
            layers.Conv2d(3, 6, 3, stride=2, padding="same", dilation=(3, 1), groups=3),
            layers.Conv2d(3, 4, 3, padding=[(0, 3), (2, 1)], dilation=2, bias=False),
            layers.Conv2d(3, 4, 3, padding=2, dilation=2, padding_mode="reflect"),
            layers.Conv3d(3, 4, 2, padding="same", dilation=3),
            layers.ConvTranspose1d(3, 4, 3, padding=1, dilation=3, output_padding=2),
            layers.ConvTranspose3d(3, 3, 2, stride=2, dilation=2, groups=3),
        ]
    ).eval()
    x = image()
    assert_close(export(model, x, dynamo=dynamo)[1](x), model(x))


@both_exporters
def test_the_fused_op(export, dynamo):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 3)
            self.scales = nn.Parameter(torch.rand(3))

        def forward(self, x):
            def fused(**keywords):
                operands = x, self.conv.weight, self.conv.bias
                return functional.conv_bias_activation(*operands, 1, "same", 2, **keywords)

            return [
                *(fused(activation=name, negative_slope=0.2) for name in activations.PUBLIC),
                fused(side_input=x, conv_scale=0.5, side_scale=-2),
                fused(side_input=x, conv_scale=self.scales, side_scale=self.scales[0]),
                fused(side_input=x / 0, side_scale=0, activation="tanh"),
            ]

    model, x = Fused().eval(), image()
    assert_close(export(model, x, dynamo=dynamo)[1](x), model(x))


@both_exporters
@pytest.mark.parametrize("build", [Network, Configured])
def test_a_fused_model(export, dynamo, build):
    stock, x = build().eval(), image()
    assert_close(export(dilconv.fuse(stock), x, dynamo=dynamo)[1](x), [stock(x)])


@both_exporters
def test_pools(export, dynamo):
    layers = dilconv.nn
    model = Branches(
        [
            layers.MaxPool1d(3, 2, 1, dilation=2, ceil_mode=True),
            layers.MaxPool2d(3, 1, 2, dilation=2),
            layers.MaxPool2d(3, 4, 3, dilation=2, ceil_mode=True, return_indices=True),
            layers.MaxPool3d(2, 1, 1, dilation=2, return_indices=True),
            layers.AvgPool1d(3, 1, 2, dilation=2),
            layers.AvgPool2d(3, 2, 1, count_include_pad=False),
            layers.AvgPool2d(3, 2, 1, ceil_mode=True),
            layers.AvgPool2d(3, 4, 3, ceil_mode=True, count_include_pad=False, dilation=2),
            layers.AvgPool3d(2, divisor_override=3),
        ]
    ).eval()
    x = image()
    assert_close(export(model, x, dynamo=dynamo)[1](x), model(x))


@both_exporters
def test_int8_is_refused_by_name(export, dynamo):
    layer = dilconv.nn.ConvBiasActivation2d(3, 3, 1, bias=False).eval()
    layer.weight = nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(RuntimeError, match="no ONNX form for int8"):
        export(layer, image().to(torch.int8), dynamo=dynamo)
