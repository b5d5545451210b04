import copy
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from fuse_cases import (
    BUILDS,
    Block,
    Residual,
    Untraceable,
    chain,
    check,
    conv,
    norm,
    unfused_work,
)
from networks import assert_close, image, kernels_run
from torch import nn
from torch.nn.utils import parametrizations, prune

import dilconv


@pytest.mark.parametrize("converted", [False, True])
def test_a_residual_block_becomes_its_convolutions(converted):
    model = dilconv.convert(Residual()) if converted else Residual()
    fused = check(model)
    assert kernels_run(fused, image()) == ["forward"] * 3
    assert unfused_work(model, image()) == {"batch_norm", "add", "relu"}
    assert not unfused_work(fused, image())
    assert type(fused) is Residual and list(fused.state_dict()) == list(model.state_dict())
    assert not fused(image())["out"].requires_grad


@pytest.mark.parametrize("build", [Residual, Untraceable])
def test_the_original_is_untouched(build):
    model = build()
    state, text, random = copy.deepcopy(model.state_dict()), repr(model), torch.get_rng_state()
    fused = dilconv.fuse(model)
    assert torch.equal(torch.get_rng_state(), random)
    for parameter in fused.parameters():
        parameter.zero_()
    assert_close(model.state_dict(), state, 0)
    assert repr(model) == text
    assert all(m.training and type(m).__module__ != "dilconv.nn" for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())
    assert not any(m.training for m in fused.modules())


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU(), "relu"),
        (nn.ReLU6(), "relu6"),
        (nn.LeakyReLU(0.3), "leaky_relu"),
        (nn.ELU(), "elu"),
        (nn.GELU(), "gelu"),
        (nn.SiLU(), "silu"),
        (nn.Hardswish(), "hardswish"),
        (nn.Sigmoid(), "sigmoid"),
        (nn.Tanh(), "tanh"),
        (torch.relu_, "relu"),
        (lambda x: F.leaky_relu(x, 0.2), "leaky_relu"),
        (lambda x: F.leaky_relu_(x, 0.2), "leaky_relu"),
        (F.gelu, "gelu"),
        (lambda x: x.sigmoid(), "sigmoid"),
        (nn.ELU(0.5), "none"),
        (lambda x: F.elu(x, 0.5), "none"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.Mish(), "mish"),
    ],
)
def test_activations(activation, name):
    class Activated(nn.Sequential):
        def forward(self, x):
            return activation(self[1](self[0](x)))

    is_layer = isinstance(activation, nn.Module)
    fused = check(
        nn.Sequential(conv(), norm(), activation) if is_layer else Activated(conv(), norm())
    )
    (row,) = dilconv.explain(torch.no_grad()(fused), image())
    assert row.problem.split()[-2] == ("+bias" if name == "none" else name)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("Conv", {"padding": "same", "padding_mode": "circular"}),
        ("Conv", {"stride": 2, "bias": False}),
        ("ConvTranspose", {"stride": 2, "output_padding": 1}),
    ],
)
def test_batch_norm_folds(rank, kind, keywords):
    layer = getattr(nn, f"{kind}{rank}d")(4, 6, 3, dilation=2, groups=2, **keywords)
    x = torch.randn(2, 4, *[6] * rank)
    fused = check(nn.Sequential(layer, norm(6, rank, affine=rank != 1)), x)
    assert not unfused_work(fused, x)


def test_a_norm_without_running_statistics_takes_the_input_s():
    check(nn.Sequential(conv(), norm(track_running_stats=False)))


def read_twice(m, x):
    y = m.conv(x)
    return m.norm(y), y


def sum_read_twice(m, x):
    y = m.norm(m.conv(x)) + x
    return F.relu(y), y


def input_overwritten_before_the_add(m, x):
    y = m.conv(x)
    return y + x.relu_()


def side_overwritten_after_the_add(m, x):
    y = m.conv(x) + x
    x.zero_()
    return F.relu(y)


def added_into_the_input(m, x):
    x += m.norm(m.conv(x))
    return F.relu(x)


def added_through_a_view(m, x):
    y = m.norm(m.conv(x))
    part = y[:, :1]
    part += 1
    return y


def a_size_is_updated(m, x):
    width = half = x.size(-1)
    half //= 2
    return m.norm(m.conv(x))[..., half:width]


def accumulates_into_a_fresh_tensor(m, x):
    total = torch.zeros(2, 3, 12, 14)
    total.add_(m.norm(m.conv(x)))
    return total


def written_by_index(m, x):
    y = m.conv(x)
    x[:, 0] = 1
    return y + x


def relu_in_place_by_position(m, x):
    y = m.conv(x)
    return y + F.relu(x, True)


def summed_into_a_narrower_type(m, x):
    y = m.conv(x)
    y += x.double()
    return F.relu(y)


def rescales_its_own_weight(m, x):
    m.conv.weight.data.mul_(0.5)
    return m.norm(m.conv(x))


def extends_a_list(m, x):
    parts = kept = [m.norm(m.conv(x))]
    parts += x.chunk(2, 1)
    return kept


def counts_its_calls(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.norm(m.conv(x)) * m.calls


@pytest.mark.parametrize(
    "wiring",
    [
        read_twice,
        sum_read_twice,
        input_overwritten_before_the_add,
        side_overwritten_after_the_add,
        added_into_the_input,
        added_through_a_view,
        a_size_is_updated,
        accumulates_into_a_fresh_tensor,
        counts_its_calls,
        written_by_index,
        extends_a_list,
        relu_in_place_by_position,
        summed_into_a_narrower_type,
        rescales_its_own_weight,
        lambda m, x: (x.transpose(2, 3).contiguous().transpose(2, 3) + m.conv(x)).mT.view(2, -1),
        lambda m, x: F.relu(x + m.conv(x.contiguous(memory_format=torch.channels_last))).view(
            2, -1
        ),
        lambda m, x: (x[:, :1].expand(-1, 3, -1, -1) + m.conv(x)).view(2, -1),
        lambda m, x: F.leaky_relu(m.conv(x), 1 / x.size(0)),
        lambda m, x: m.norm(m.conv(x)) * (2 if x.dtype is torch.float32 else 3),
        lambda m, x: m.norm(m.conv(x)) * (2 if x.dtype in {torch.float32} else 3),
        lambda m, x: m.norm(m.conv(x)) * (2 if x.grad is None else 3),
        lambda m, x: m.norm(m.conv(x)) * (2 if x.is_cpu is True else 3),
        lambda m, x: m.norm(m.conv(x)) * (2 if f"{x.device}" == "cpu" else 3),
        lambda m, x: m.norm(m.conv(x)) * (2 if type(x) is torch.Tensor else 3),
        lambda m, x: m.norm(m.conv(x)) * (2 if x.__class__.__name__ == "Tensor" else 3),
        lambda m, x: m.norm(m.conv(x)) * getattr(x, "gain", 2),
        lambda m, x: m.norm(m.conv(x)) + m.conv(x),
        lambda m, x: (y := m.norm(m.conv(x))) + y,
        lambda m, x: torch.add(m.conv(x), x, alpha=2),
        lambda m, x: F.relu(m.conv(x) + x.mean((2, 3), keepdim=True)),
        lambda m, x: F.leaky_relu(m.conv(x[:1]) + x, 0.2),
        lambda m, x: F.relu(m.conv(x) + x.double()),
        lambda m, x: m.conv(x) + x.size(0),
        lambda m, x: F.relu(m.conv(x[0]) + x[1]),
        lambda m, x: m.norm(m.conv(x)) * m.conv.weight.sum() + m.norm.running_mean[0],
        lambda m, x: m.norm(m.conv(x if isinstance(x, torch.Tensor) else x[0][None])),
        lambda m, x: m.norm(m.conv(x if torch.is_tensor(x) else x[0][None])),
    ],
)
@pytest.mark.parametrize("build", BUILDS)
def test_wirings_that_a_careless_rewrite_would_change(build, wiring):
    assert torch.no_grad()(kernels_run)(check(build(wiring)), image())


def test_an_autocast_region_is_kept():
    def wiring(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.norm(m.conv(x))

    assert dilconv.fuse(Block(wiring))(image()).dtype == torch.bfloat16


@pytest.mark.parametrize("watched", ["", "0", "1", "2"])
def test_a_hook_sees_what_it_saw(watched):
    model, seen = chain(), []
    model.get_submodule(watched).register_forward_hook(lambda m, _, y: seen.append(y.clone()))
    check(model)
    assert len(seen) == 4
    assert_close(seen[0], seen[1])


def test_a_model_that_does_not_trace_is_fused_in_parts():
    fused = check(Untraceable(), image(width=13))
    with torch.no_grad():
        fused(image())  # the first call at another size folds the weights again
    assert not unfused_work(fused, image())
    assert fused.classes == 21


def test_one_untraceable_child_does_not_stop_its_parent():
    model = Block(lambda m, x: m.norm(m.conv(m.inner(x)[1])), inner=Untraceable())
    assert not unfused_work(check(model), image())


def test_optional_arguments_still_work():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = chain()

        def forward(self, x, mask=None):
            return self.body(x) if mask is None else self.body(x) * mask

    assert not unfused_work(check(Masked()), image())
    check(Masked(), image(), image())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_computed_weights(wrap):
    assert kernels_run(check(nn.Sequential(wrap(conv()), norm())), image()) == ["forward"]


@pytest.mark.parametrize("build", [Residual, Untraceable])
def test_the_result_copies_pickles_casts_and_exports(build):
    model, x = build().eval(), image()
    fused = dilconv.fuse(model)
    with torch.no_grad():
        for each in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
            assert_close(each(x), model(x))
            assert not unfused_work(each, x)
        assert_close(torch.export.export(fused, (x,)).module()(x), model(x))
        assert_close(torch.compile(fused, backend="aot_eager", fullgraph=True)(x), model(x))
        assert_close(copy.deepcopy(fused).double()(x.double()), model.double()(x.double()))


def test_memory_format_is_kept():
    fused = dilconv.fuse(chain().to(memory_format=torch.channels_last))
    assert fused(image()).is_contiguous(memory_format=torch.channels_last)


def test_a_lazy_model_must_run_first():
    with pytest.raises(ValueError, match="run the model once"):
        dilconv.fuse(nn.LazyConv2d(3, 3))


def test_explain_names_the_layers_inside_a_captured_part():
    parts = nn.ModuleDict({"encoder": nn.Sequential(nn.Conv1d(2, 2, 1))})
    parts.forward = types.MethodType(lambda self, x: self.encoder(x), parts)
    rows = dilconv.explain(dilconv.fuse(parts), torch.ones(1, 2, 3))
    assert [row.layer for row in rows] == ["encoder.0"]
