"""`torch.compile(backend="dilconv")` as users call it. Inductor compiles for float64."""

import collections
import copy
import gc
import os
import resource
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from graph_cases import Model, assert_same, check, frozen, step, trained
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import dilconv
from dilconv._compile import weights

slow = pytest.mark.slow


def block(width=8):
    """All of it folds, so Inductor has no C++ to compile."""
    convs = (nn.Conv2d(width, width, 3, padding=gap, dilation=gap) for gap in (1, 2))
    return nn.Sequential(next(convs), trained(nn.BatchNorm2d(width)), nn.ReLU(), *convs).eval()


def image(side=10):
    return torch.randn(2, 8, side, side)


@slow
def test_it_is_found_by_name_without_an_import():
    program = (
        "import torch; layer = torch.nn.Conv1d(2, 2, 1); x = torch.ones(1, 2, 3);"
        "torch.testing.assert_close(torch.compile(layer, backend='dilconv')(x), layer(x))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_training_runs_our_kernels_in_both_directions(dtype):
    def forward(m, x):
        y = F.max_pool2d(m.block(x), 2)
        y = F.interpolate(m.norm(y), scale_factor=2, mode="bilinear")
        return m.head(torch.cat([m.side(x), checkpoint(m.side, y, use_reentrant=False)], 1))

    parts = {"side": nn.Conv2d(8, 8, 1), "head": nn.Conv2d(16, 2, 1)}
    model = Model(forward, block=block(), norm=nn.InstanceNorm2d(8, affine=True), **parts).train()
    model, x = model.to(dtype), image().to(dtype)
    stock, fast = copy.deepcopy(model), torch.compile(model, backend="dilconv")
    assert_same(step(model, fast, [x]), step(stock, stock, [x]))
    with torch.profiler.profile() as profile:
        step(model, fast, [x])
    names = {event.name for event in profile.events()}
    assert "dilconv::window_scatter" in names
    assert ("dilconv::chain_weight_grad" in names) == (dtype == torch.float64)
    assert not [name for name in names if name.startswith(("aten::conv", "aten::max_pool"))]


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"size": (11, 16), "mode": "bilinear", "align_corners": True},
        {"scale_factor": (1.7, 3), "mode": "bilinear"},
        {"size": (9, 7), "mode": "nearest"},
        {"scale_factor": 0.5, "mode": "bilinear"},
        {"scale_factor": (2.15, 2.12), "mode": "nearest"},
        {"scale_factor": (1.15, 1.7), "mode": "nearest"},
        {"scale_factor": (1.15, 1.7), "mode": "bilinear"},
        {"scale_factor": 2, "mode": "trilinear"},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_interpolation(settings, dtype):
    rank = 3 if settings["mode"] == "trilinear" else 2
    layer = getattr(nn, f"Conv{rank}d")(3, 9, 1)
    model = Model(lambda m, x: F.interpolate(m.layer(x), **settings), layer=layer)
    x = torch.randn(2, 3, *(5, 6, 3)[:rank], dtype=dtype)
    check(model.to(dtype), x, backend="dilconv", train=True)


@slow
def test_live_weights_are_seen_in_inference():
    model, x = block(), image()
    fast = torch.compile(model, backend="dilconv", mode="max-autotune-no-cudagraphs")
    with torch.no_grad():
        for _ in range(2):
            assert_same(fast(x), model(x))
            model[0].weight.data.mul_(2)
            model[1].running_mean.add_(1)


@slow
def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        model, x = block(), image()
        check(model, x, backend="dilconv", options={"freeze": True})
        outputs = [f(x) for f in (torch.compile(model, backend="dilconv"), model)]
    assert_same(*outputs)
    assert_same(*(torch.autograd.grad(y.sum(), model[3].weight)[0].bfloat16() for y in outputs))


@slow
def test_a_second_process_finds_the_graph_in_inductor_s_cache(tmp_path):
    program = (
        "import torch; from torch._dynamo.utils import counters;"
        "net = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.MaxPool2d(2)).double();"
        "torch.compile(net, backend='dilconv')(torch.ones(1, 2, 4, 4).double()).sum().backward();"
        "print(counters['aot_autograd']['autograd_cache_hit'],"
        " counters['inductor']['fxgraph_cache_hit'])"
    )
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    runs = [subprocess.check_output([sys.executable, "-c", program], env=env) for _ in range(2)]
    assert [run.split() for run in runs] == [[b"0", b"0"], [b"1", b"2"]]


def test_options_are_checked():
    for options, message in (({"freeze": "no"}, "True or False"), ({"frieze": True}, "frieze")):
        with pytest.raises(RuntimeError, match=message):
            torch.compile(block(), backend="dilconv", options=options)(image())


class TestFreeze:
    def test_a_call_that_needs_gradients_is_refused(self):
        with pytest.raises(RuntimeError, match=r"needs gradients.*no_grad"):
            frozen(block())(image())

    @torch.inference_mode()
    def test_explain_shows_what_was_folded(self):
        fast, x = frozen(block()), image()
        fast(x)
        first, second = (row.problem.split() for row in dilconv.explain(fast, x))
        assert {"channels_last", "scaled", "relu", "frozen"} <= set(first)
        assert "scaled" not in second

    @torch.no_grad()
    def test_input_sizes_share_constants_which_die_with_the_model(self):
        gc.collect()
        before, model = len(weights._shared), block()
        fast, counts = frozen(model), []
        for side in (10, 13, 21):  # static, then dynamic
            x = image(side)
            assert_same(fast(x), model(x))
            counts.append(len(weights._shared))
        assert counts[0] == counts[-1] > before
        del fast, model
        gc.collect()
        assert len(weights._shared) == before

    @pytest.mark.filterwarnings("ignore:.*weight_norm")
    @torch.no_grad()
    def test_computed_weights_fold_and_subnormals_are_zero(self):
        hooked = nn.utils.weight_norm(nn.Conv2d(8, 8, 1))
        tiny = nn.Conv2d(8, 8, 1, bias=False)
        nn.init.constant_(tiny.weight, 1e-40)
        normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 3))
        model = Model(lambda m, x: (m.a(m.b(x)), m.tiny(x)), a=hooked, b=normed, tiny=tiny)
        fast, x = frozen(model), image() * 1e10
        assert_same(fast(x), (model(x)[0], torch.zeros(2, 8, 10, 10)))
        assert all("frozen" in row.problem for row in dilconv.explain(fast, x))

    @torch.no_grad()
    def test_convolutions_write_straight_into_a_concatenation(self):
        def forward(m, x):
            return m.head(torch.cat([m.left(x).relu(), m.right(x)], 1))

        branches = {"left": nn.Conv2d(8, 8, 1), "right": nn.Conv2d(8, 12, 1)}
        model, x = Model(forward, head=nn.Conv2d(20, 2, 1), **branches), image()
        model, x = model.double(), x.double()  # which Inductor compiles
        result, (code,) = run_and_get_code(frozen(model), x)
        assert_same(result, model(x))
        assert "cpp_fused" not in code

    @torch.no_grad()
    def test_a_parameter_that_is_an_argument_stays_live(self):
        model, latent = block(), nn.Parameter(image())
        fast = frozen(model)
        for _ in range(2):
            assert_same(fast(latent.add_(1)), model(latent))

    @torch.no_grad()
    def test_steady_calls_fault_in_no_pages_and_leave_results_alone(self):
        layers = [nn.Conv2d(1, 40, 1), nn.Conv2d(40, 1, 1), nn.MaxPool2d(2)]
        model, x = nn.Sequential(*layers), torch.randn(1, 1, 512, 512)  # 40 MiB in between
        fast = frozen(model)
        results = [fast(x * scale) for scale in (1, 2, 3)]
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        fast(x)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 1000  # of 10,240
        assert_same(results, [model(x * scale) for scale in (1, 2, 3)])


def _deque(m, x):
    m.frames.append(m.block(x))
    return sum(m.frames)


def _data(m, x):
    m.past.data = m.past * 0.5 + x
    return m.block(m.past)


def _state_across_a_break(m, x):
    y = m.block(m.past)
    torch._dynamo.graph_break()
    m.past.add_(x)
    return y


def _tests_its_input(m, x, flag=None):
    x = x.tensors if hasattr(x, "tensors") else x
    return m.block(x).relu() if m.flag is True and flag is None else m.block(x)


def _views_a_sum(m, x):
    return (x + m.block(x.contiguous(memory_format=torch.channels_last))).view(2, -1)


@slow
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize(
    "forward", [_deque, _data, _state_across_a_break, _tests_its_input, _views_a_sum]
)
@torch.no_grad()
def test_models_with_python_of_their_own(forward, converted, freeze):
    frames = collections.deque(maxlen=2)
    stock = Model(forward, block=block(), frames=frames, past=image(), flag=False, features=[])
    model = dilconv.convert(copy.deepcopy(stock)) if converted else copy.deepcopy(stock)
    for each in (stock, model):
        each.block[0].register_forward_hook(lambda *call, m=each: setattr(m, "features", call[2]))
    fast = torch.compile(model, backend="dilconv", options={"freeze": freeze})
    for call in range(4):
        stock.flag = model.flag = call >= 2
        for each in (stock, model):
            each.block[1].train(call == 3)  # as an overridden train() keeps it
        x = image()
        assert_same(fast(x), stock(x))
        assert_same([model.features, *model.buffers()], [stock.features, *stock.buffers()])
