"""The ops under opcheck, torch.compile, export, fx, jit.trace, meta tensors and FLOP counting."""

import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from conv_cases import LAYOUTS, Case
from torch.utils.flop_counter import FlopCounterMode

import dilconv
from dilconv import functional, nn

ops = torch.ops.dilconv


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(2, 4, 3, stride=2, padding="same", dilations=2)
        self.mirror = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
        self.fused = nn.ConvBiasActivation2d(4, 4, 2, padding="causal", activation="silu")
        self.up = nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1)

    def forward(self, input):
        hidden = self.down(input)
        return self.up(self.fused(self.mirror(hidden), hidden))


def step(model, parameters, input):
    output = model(input)
    return output, torch.autograd.grad(output.square().sum(), list(parameters))


def op_samples(device, layout):
    case = Case(2, 2, (6, 5), dilation=2, stride=(2, 1), groups=2, batch=2)
    x, w, y = (t.requires_grad_() for t in case.tensors(device, layout=layout))
    b, scale = (torch.randn(shape, device=device, requires_grad=True) for shape in (4, ()))
    geometry = [2, 1], [2, 2, 2, 2], [2, 2], 2, "explicit"
    same = [2, 1], [0] * 4, [2, 2], 2, "same"
    finish = "gelu", 0.0, 1.0, 1.0, False, False
    return {
        "conv": (x, w, b, *same),
        "conv_transpose": (y, w, b, *geometry, [1, 0]),
        "conv_input_grad": (y, w, *geometry, x.shape, x.dim_order()),
        "conv_weight_grad": (x, y, *geometry, w.shape, w.dim_order()),
        "conv_bias_activation": (x, w, b, y, b, scale, *geometry, *finish),
        "epilogue_grad": (y, y.detach().tanh().requires_grad_(), "tanh", 0.0, True),
    }


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", op_samples("cpu", "first"))
def test_opcheck(name, layout, device):
    results = torch.library.opcheck(getattr(ops, name).default, op_samples(device, layout)[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", op_samples("cpu", "first"))
def test_meta_results_are_laid_out_like_real_ones(name):
    real, meta = (getattr(ops, name)(*op_samples(d, "last")[name]) for d in ("cpu", "meta"))
    for one, other in zip(
        *(r if isinstance(r, tuple) else (r,) for r in (real, meta)), strict=True
    ):
        assert (one.shape, one.stride(), one.dtype) == (other.shape, other.stride(), other.dtype)


def test_compiles_once_for_every_size(device):
    model = Network().to(device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(torch.randn(3, 2, 9, 12, device=device))
    for shape in [(5, 2, 14, 7), (4, 2, 11, 11)]:
        input = torch.randn(shape, device=device)
        with torch.compiler.set_stance("fail_on_recompile"):
            results = step(compiled, model.parameters(), input)
        torch.testing.assert_close(results, step(model, model.parameters(), input))


def test_compiled_transforms_and_tensorflow_calls(device):
    input, filters = torch.randn(1, 6, 6, 2, device=device), torch.randn(3, 3, 2, 2, device=device)

    def loss(w):
        return dilconv.tf.conv2d(input, w, 2, "SAME", dilations=[1, 2, 2, 1]).square().sum()

    def function(w):
        return torch.func.grad(loss)(w), torch.func.jvp(loss, (w,), (w,))[1]

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(filters), function(filters))


def test_compiled_autograd():
    layer = nn.ConvBiasActivation1d(2, 2, 3, dilations=2, activation="gelu")
    input = torch.randn(1, 2, 7, requires_grad=True)
    expected = torch.autograd.grad(layer(input).sum(), (input, layer.weight))
    loss = layer(input).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close((input.grad, layer.weight.grad), expected)


def test_compiled_graphs_read_the_options_when_they_run():
    compiled = torch.compile(functional.conv1d, backend="aot_eager", fullgraph=True)
    args = torch.ones(1, 1, 4), torch.ones(1, 1, 2)
    compiled(*args)
    with dilconv.options.override(algorithm="vendor"), pytest.raises(RuntimeError, match="vendor"):
        compiled(*args)


def test_exported_programs_take_other_sizes_and_train():
    model = Network()
    sizes = {0: torch.export.Dim("batch"), 2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(model, (torch.randn(3, 2, 9, 12),), dynamic_shapes=(sizes,))
    module, input = exported.module(), torch.randn(4, 2, 14, 7)
    torch.testing.assert_close(
        step(module, module.parameters(), input), step(model, model.parameters(), input)
    )


def test_functions_are_leaves_under_fx():
    model, input = Network(), torch.randn(1, 2, 9, 9)
    traced = torch.fx.symbolic_trace(model)
    targets = [node.target for node in traced.graph.nodes if node.op == "call_function"]
    assert targets[0] is functional.conv2d
    assert targets[-2:] == [functional.conv_bias_activation, functional.conv_transpose2d]
    torch.testing.assert_close(pickle.loads(pickle.dumps(traced))(input), model(input))


@pytest.mark.filterwarnings("ignore:.*jit.trace.*deprecated")
def test_jit_traces_take_other_sizes():
    model, input = Network(), torch.randn(2, 2, 14, 7)
    traced = torch.jit.trace(model, torch.randn(1, 2, 9, 12))
    torch.testing.assert_close(
        step(traced, traced.parameters(), input), step(model, model.parameters(), input)
    )


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_flop_counts_match_torch(name):
    args = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 9, 9), (4, 4, 3, 3), 4)]
    counts = []
    for module in (functional, F):
        with FlopCounterMode(display=False) as counter:
            getattr(module, name)(*args, stride=2, dilation=2).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_import_and_training_start_neither_dynamo_nor_cuda():
    program = """
import sys, torch, dilconv
dilconv.nn.Conv1d(1, 1, 3)(torch.ones(1, 1, 5)).sum().backward()
assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
