"""Training steps on the engine, against float64: outputs, gradients and buffers."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from graph_cases import Model, assert_accurate, assert_same, left_to_torch, step, trained
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import dilconv
from dilconv._engine import expressions, words
from dilconv._runtime.library import native

ACTIVATIONS = [
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.hardswish, F.hardsigmoid),
    *(F.mish, F.softplus, F.hardtanh, torch.tanh, torch.sigmoid, torch.abs),
    lambda x: F.elu(x * 1, inplace=True) + F.celu(x * 1, 2, inplace=True),
    lambda x: F.gelu(x, approximate="tanh") + F.softplus(x, 2, 3) + F.threshold(x, 0.5, 2),
    lambda x: F.prelu(x, x[0, :, 0, 0]) + F.prelu(x, x[0, 0, 0, :1]),
    lambda x: x + (x * x[:1, :, :1, :1]).sin() ** 2 / (x[:1, :, 1:2, :1].abs() + 1),
    lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    lambda x: F.glu(x, 1),
    lambda x: (x.softmax(1), x.log_softmax(-1)),
]
MOVES = [
    *(lambda x, mode=mode: F.pad(x, (2, 3, 1, 0), mode) for mode in ("reflect", "replicate")),
    *(lambda x, mode=mode: F.pad(x, (0, 0, 6, 5), mode) for mode in ("reflect", "replicate")),
    lambda x: F.pad(x, (0, 0, 0, 0), "replicate") * 2,
    lambda x: F.pad(x, (2, 3, 1, 2), "circular"),
    lambda x: torch.cat([x[:, 2:], x[:, 1, None].sin()], 1),
    lambda x: torch.stack([x, x.cos(), x]).sum(0),
    lambda x: F.pixel_shuffle(x, 2),
    lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    *(
        lambda x, mode=mode, given=given: F.interpolate(x, mode=mode, **given)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
        for given in ({"scale_factor": 2}, {"size": (3, 31)})
    ),
    lambda x: F.interpolate(x, (13, 4), mode="bilinear", align_corners=True),
    lambda x: F.interpolate(x[:, :, 0], scale_factor=3.3, mode="linear"),
    lambda x: F.interpolate(x[:, None], scale_factor=(0.5, 2, 1.5), mode="trilinear"),
]


def compiled(model, **settings):
    return torch.compile(model, backend="dilconv", fullgraph=True, **settings)


def compare(model, fast, *inputs):
    """`fast` runs on the weights and buffers of `model`."""
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    assert_accurate(
        step(model, fast, inputs),
        step(stock, stock, inputs),
        step(exact, exact, [x.double() for x in inputs]),
    )


def torch_s_part(model, fast, x):
    """Batch norms count their batches in torch."""
    return set(left_to_torch(lambda: step(model, fast, [x]))) - {"add"}


@pytest.mark.parametrize("functions", [ACTIVATIONS, MOVES], ids=["activations", "moves"])
def test_every_gradient_on_every_instruction_set(functions):
    def forward(m, x, *copies):
        return m.conv(x), [function(y) for function, y in zip(functions, copies, strict=True)]

    model = Model(forward, conv=nn.Conv2d(12, 2, 1))
    fast = compiled(model)
    for memory_format in (torch.channels_last, torch.contiguous_format)[functions is ACTIVATIONS :]:
        x = (2 * torch.randn(2, 12, 7, 19)).contiguous(memory_format=memory_format)
        inputs = [x.clone() for _ in range(len(functions) + 1)]
        expected = step(model, model, inputs)
        for isa in native.available_isas():
            with dilconv.options.override(isa=isa):
                torch.testing.assert_close(
                    step(model, fast, inputs), expected, rtol=2e-5, atol=2e-3
                )
        assert left_to_torch(functools.partial(step, model, fast, inputs)) == []


class ByHand(nn.Module):
    def forward(self, x):
        axes = list(range(1, x.dim()))
        mean = x.mean(axes, keepdim=True)
        return (x - mean) / ((x - mean).pow(2).mean(axes, keepdim=True) + 1e-5).sqrt()


class OverChannels(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def _frozen_statistics(rank):
    norm = getattr(nn, f"BatchNorm{rank}d")(16).eval()
    norm.train = lambda _: norm
    return norm


NORMS = {
    "batch": lambda rank: getattr(nn, f"BatchNorm{rank}d")(16, momentum=0.3),
    "bare": lambda rank: getattr(nn, f"BatchNorm{rank}d")(16, 1e-3, 0.1, False, False),
    "frozen": _frozen_statistics,
    "instance": lambda rank: getattr(nn, f"InstanceNorm{rank}d")(16, affine=True),
    "tracking": lambda rank: getattr(nn, f"InstanceNorm{rank}d")(16, track_running_stats=True),
    "group": lambda rank: nn.GroupNorm(4, 16),
    "whole": lambda rank: nn.GroupNorm(1, 16),
    "layer": lambda rank: OverChannels(16),
    "by hand": lambda rank: ByHand(),
}


def around(norm, rank=2, activation=nn.SiLU):
    conv = getattr(nn, f"Conv{rank}d")
    return nn.Sequential(conv(8, 16, 1, bias=False), trained(norm), activation(), conv(16, 8, 3))


@pytest.mark.parametrize(("turn", "name"), list(enumerate(NORMS)))
def test_norms_of_data_with_a_large_mean_or_a_constant_channel(turn, name):
    rank = turn % 3 + 1
    model = around(NORMS[name](rank), rank)
    fast, x = compiled(model), torch.randn(3, 8, *(700, 6, 5)[:rank])
    compare(model, fast, x)
    assert not torch_s_part(model, fast, x)
    if name != "frozen":
        compare(model, fast, x + 1000)
    model[0].weight.data[5] = 0
    compare(model, fast, x)


@pytest.mark.parametrize("name", ["batch", "group", "layer"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"], ids=str)
def test_half_types(name, dtype):
    model, x = around(NORMS[name](2)), torch.randn(3, 8, 20, 9) + 3
    if dtype == "autocast":
        model = Model(torch.autocast("cpu", torch.bfloat16)(lambda m, x: m.net(x)), net=model)
    else:
        model, x = model.to(dtype), x.to(dtype)
    fast = compiled(model)
    with torch.backends.mkldnn.flags(enabled=False):  # whose half types have faults
        compare(model, fast, x)
    assert not torch_s_part(model, fast, x)


def test_a_cast_still_rounds_and_a_maximum_is_still_found():
    def forward(m, x):
        y = m.conv(x).sin()
        narrow = (y * 3).bfloat16() * 1.7
        return y - y.bfloat16().float(), (narrow == narrow.amax(1, True)).sum(1), (y * 3).amax(1)

    model, x = Model(forward, conv=nn.Conv1d(8, 8, 1)), torch.randn(2, 8, 50)
    (lost, found, _), gradients, _ = step(model, compiled(model), [x])
    assert lost.abs().max() > 1e-4 and found.min() >= 1 and gradients.isfinite().all()


def test_weight_norm_and_linear_layers():
    def forward(m, x):
        y = m.second(F.gelu(m.first(m.up(m.conv(x)).movedim(1, -1))))
        return y, m.first(x.mean(2))

    model = Model(
        forward,
        conv=weight_norm(nn.Conv1d(8, 8, 3)),
        up=weight_norm(nn.ConvTranspose1d(8, 8, 4, 2), dim=2),
        first=nn.Linear(8, 24),
        second=nn.Linear(24, 3, bias=False),
    )
    fast, x = compiled(model), torch.randn(2, 8, 30)
    compare(model, fast, x)
    assert not torch_s_part(model, fast, x)


def saved_images(fast, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fast(x)
    return [tensor for tensor in saved if tensor.shape[2:] == x.shape[2:]]


@pytest.mark.parametrize("name", ["batch", "group"])
def test_a_norm_and_its_activation_save_one_tensor_and_take_two_passes(name, monkeypatch):
    def arrange(*values):
        for value, made in expressions.arrange(*values):
            passes.extend([made.shape] * (made.kind == "map"))
            yield value, made

    passes = []
    monkeypatch.setattr(words, "arrange", arrange)
    model = around(NORMS[name](2), activation=nn.PReLU)
    fast, x = compiled(model), torch.randn(2, 8, 64, 64)
    assert len(saved_images(fast, x.requires_grad_())) == 2  # with the input
    rows = dilconv.explain(lambda: step(model, fast, [x]))
    problems = [set(row.problem.split()) for row in rows if row.algorithm != "torch"]
    assert sum({"input:scaled", "input:leaky_relu"} <= each for each in problems) == 2
    assert "moments" in problems[0]
    assert passes.count((2, 16, 64, 64)) == 2


def test_sums_repeat_on_any_number_of_threads():
    model, x = around(NORMS["batch"](2)), torch.randn(2, 8, 90, 90)
    fast = compiled(model)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        first, second = (step(model, fast, [x])[1] for _ in range(2))
        assert torch.equal(first, second)


def test_one_graph_serves_every_batch_and_size():
    def forward(m, x):
        y = F.max_pool2d(m.block(m.down(x)), 2)
        return F.interpolate(y * y.mean((2, 3), keepdim=True), x.shape[2:], mode="bilinear")

    model = Model(forward, down=nn.Conv2d(3, 8, 3, 2, 1), block=around(NORMS["batch"](2)))
    fast = compiled(model, dynamic=True)
    compare(model, fast, torch.randn(2, 3, 30, 41))
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(model, fast, x := torch.randn(5, 3, 37, 26))
    assert not torch_s_part(model, fast, x)


def test_inputs_results_and_buffers_may_be_written_before_the_backward_pass():
    def forward(m, x):
        y = m.first(F.pad(x, (2, 0)))
        results = (
            y,
            m.second(x * 2),
            m.second(y * 2),
            m.second((m.first(x.sin()) - m.centre).tanh()),
        )
        m.centre.add_(1)
        return results

    def gradients(model, call):
        x = torch.linspace(-1, 1, 160).view(2, 8, 10)
        first, *others = call(x)
        more = call(x + 1)
        x.add_(3), first.mul_(2)
        loss = sum(y.square().sum() for y in (first, *others, *more))
        loss.backward(retain_graph=True)
        loss.backward()
        return model.second.weight.grad, model.first.bias.grad

    convs = {name: nn.Conv1d(8, 8, 1) for name in ("first", "second")}
    model = Model(forward, centre=torch.randn(8, 1), **convs)
    model.first.weight.requires_grad_(False)
    stock = copy.deepcopy(model)
    assert_same(gradients(model, compiled(model)), gradients(stock, stock))


@pytest.mark.parametrize("written", ["by forward", "in a checkpoint's wake", "unseen"])
@pytest.mark.parametrize(
    "view",
    [lambda m: m.view(1, -1, 1)[:, :8], lambda m: m[:, None].chunk(2)[1], lambda m: m[::2, None]],
)
def test_a_buffer_may_be_written_after_it_is_read_through_a_view(view, written):
    def forward(m, x):
        y = checkpoint(m.first, x, use_reentrant=False) if "wake" in written else m.first(x)
        centred = y - view(m.centre)
        if written != "unseen":
            m.centre.mul_(0.5).add_(y.detach().mean() + 1)
        return m.second(centred.relu()) + (y + view(m.centre)).sin()

    def gradients(model, call):
        loss = call(torch.linspace(-1, 1, 160).view(2, 8, 10)).square().sum()
        model.centre.data.add_(1)
        loss.backward()
        return model.first.weight.grad, model.second.weight.grad, model.centre

    convs = {name: nn.Conv1d(8, 8, 1) for name in ("first", "second")}
    model = Model(forward, centre=torch.randn(16), **convs)
    stock = copy.deepcopy(model)
    assert_same(gradients(model, compiled(model)), gradients(stock, stock))


def test_a_result_may_be_changed_in_place():
    def forward(m, x):
        y = m.conv(x)
        return m.linear(y.movedim(1, -1)).tanh() * 2, y.mean(2), y.var(2), y.flatten(1)

    model = Model(forward, conv=nn.Conv1d(8, 8, 1), linear=nn.Linear(8, 8))
    results = compiled(model)(torch.randn(2, 8, 9))
    sum(y.mul_(2).sum() for y in results[:3]).backward()
    assert model.linear.weight.grad.isfinite().all()


def test_dropout_and_checkpoints_draw_as_torch_does():
    def forward(m, x):
        y = F.dropout(checkpoint(m.block, x, use_reentrant=False), 0.3)
        return m.head(F.dropout2d(y, 0.3))

    model = Model(forward, block=around(nn.GroupNorm(2, 16)), head=nn.Conv2d(8, 2, 1))
    x, results = torch.randn(2, 8, 9, 9), []
    for call in (compiled(model), model):
        torch.manual_seed(1)
        results.append(step(model, call, [x]))
    assert_same(*results)


@pytest.mark.parametrize("setting", [{"autotune": True}, {"vendor": True}, {"algorithm": "direct"}])
def test_options(setting):
    model, x = around(NORMS["batch"](2)), torch.randn(2, 8, 9, 9)
    with dilconv.options.override(**setting):
        compare(model, compiled(model), x)


@pytest.mark.slow
def test_it_needs_no_compiler():
    program = (
        "import torch; from torch import nn;"
        "net = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.Mish(), nn.Conv2d(8, 1, 1));"
        "torch.compile(net, backend='dilconv')(torch.randn(2, 2, 6, 6)).sum().backward()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env={"PATH": ""})
