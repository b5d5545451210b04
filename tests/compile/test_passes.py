"""What each pass folds, and what it must leave. `rewritten` also compares with the eager model."""

import math

import pytest
import torch
import torch.nn.functional as F
from graph_cases import Model, chains_of, ops_on_images, rewritten, trained
from torch import nn

import dilconv
from dilconv._passes import nodes

CHAIN = "conv_chain"


def conv(**settings):
    return nn.Conv1d(8, 8, 3, **{"padding": 1, **settings})


def signal():
    return torch.randn(2, 8, 12)


def side_by_side(functions, **parts):
    """One graph for many cases, each on a convolution of its own: tracing is the cost."""
    convs = nn.ModuleList(conv() for _ in functions)

    def forward(m, x):
        return [f(layer, x, m) for f, layer in zip(functions, m.convs, strict=True)]

    return Model(forward, convs=convs, **parts)


def names(graph):
    return [nodes.name(node) for node in graph.nodes]


class TestConvolutions:
    @pytest.mark.parametrize("converted", [False, True])
    def test_every_spelling_in_both_directions(self, converted):
        class Causal(nn.Conv1d):
            def forward(self, x):
                return super().forward(F.pad(x, (2, 0)))

        def forward(m, x):
            return F.conv1d(
                m.up(m.causal(m.same(F.conv1d(x, m.same.weight)))), m.same.weight, stride=2
            )

        up = nn.ConvTranspose1d(8, 8, 3, 2, 1, 1, groups=2)
        model = Model(
            forward, same=nn.Conv1d(8, 8, 4, padding="same"), causal=Causal(8, 8, 3), up=up
        )
        graph = rewritten(dilconv.convert(model) if converted else model, signal(), train=True)
        assert set(ops_on_images(graph)) - {"add", "conv_input_grad"} == {
            CHAIN,
            "chain_weight_grad",
        }

    def test_integers_are_left_to_torch(self):
        model = Model(lambda m, x: F.conv1d(x, m.w), w=torch.ones(2, 8, 3, dtype=torch.int64))
        assert "convolution" in names(rewritten(model, signal().long()))


class TestPools:
    def test_both_directions(self):
        def forward(m, x):
            largest = F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
            mean = F.avg_pool2d(x, (2, 3), padding=1, ceil_mode=True, count_include_pad=False)
            row = F.max_pool1d(x[:, :, 0], 2, dilation=2, return_indices=True)
            return largest, mean, F.adaptive_avg_pool2d(x, 2), F.avg_pool3d(x, 2), row

        graph = rewritten(Model(forward), torch.randn(2, 8, 6, 8), train=True)
        pools = [node for node in graph.nodes if "pool" in nodes.name(node)]
        assert len(pools) == 8 and all(map(nodes.is_ours, pools))


class TestPadding:
    def test_zeros_and_crops_fold(self):
        model = side_by_side(
            [
                lambda c, x, m: c(F.pad(F.pad(x, (3, 0)), (0, 2))),
                lambda c, x, m: c(x).relu()[..., :-1].contiguous(),
                lambda c, x, m: m.up(x)[..., 2:-3].relu(),
            ],
            up=nn.ConvTranspose1d(8, 8, 4, 2),
        )
        graph = rewritten(model, signal())
        assert [chain.padding for chain in chains_of(graph)] == [[4, 3], [1, 0], [2, 3]]
        assert set(ops_on_images(graph)) <= {CHAIN, "clone"}

    def test_others_stay(self):
        model = side_by_side(
            [
                lambda c, x, m: c(F.pad(x, (1, 1), value=1.0)),
                lambda c, x, m: c(F.pad(x[:, 1:], (0, 0, 1, 0))),
                lambda c, x, m: c(x)[..., :-2].relu(),  # more than the padding
                lambda c, x, m: c(x)[..., :-1],  # a result keeps the strides of a slice
                lambda c, x, m: c(x)[..., 1::2].relu(),
            ]
        )
        assert all(chain.padding == [1, 1] for chain in chains_of(rewritten(model, signal())))

    def test_what_the_model_pads_decides_which_axes_are_causal(self):
        cases = {
            (0, 1): lambda c, x: c(F.pad(x, (2, 0, 1, 1))),
            (1, 0): lambda c, x: c(F.pad(x, (1, 1, 2, 0), "reflect").sin()),
            (0, 0): lambda c, x: c(F.pad(x, (1, 1, 1, 1))),
            (1, 1): lambda c, x: c(torch.cat([x[:, :, :2], F.pad(x, (2, 2))[..., 2:-2]], 2)),
        }
        convs = nn.ModuleList(nn.Conv2d(2, 2, 3) for _ in cases)
        functions = list(cases.values())
        model = Model(
            lambda m, x: [f(c, x) for f, c in zip(functions, m.convs, strict=True)], convs=convs
        )
        found = chains_of(rewritten(model, torch.randn(1, 2, 6, 6)))
        assert [tuple(chain.causal) for chain in found] == list(cases)

    def test_a_layer_that_looks_ahead_stays_causal(self):
        model = Model(lambda m, x: m.c(F.pad(x, (2, 0))), c=conv(padding=0, dilation=2))
        assert chains_of(rewritten(model, signal()))[0].causal == [1]

    def test_a_causal_layer_trains_without_copies(self):
        model = Model(lambda m, x: m.c(x)[..., :-2].contiguous(), c=conv(padding=2))
        graph = rewritten(model, signal(), train=True)
        assert [chain.padding for chain in chains_of(graph)] == [[2, 0], [2, 0]]
        assert "slice_scatter" not in ops_on_images(graph)


class TestAffine:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_any_class_folds(self, dtype):
        model = side_by_side(
            [
                lambda c, x, m: m.norm(c(x)),
                lambda c, x, m: (c(x) - m.a) / (m.b + 1e-5).sqrt() * m.a + 2,
                lambda c, x, m: 1 - (c(x).float() * m.a.float()).to(x.dtype) / 4,
            ],
            norm=trained(nn.BatchNorm1d(8)),
            a=torch.randn(8, 1),
            b=torch.rand(1, 8, 1) + 1,
        )
        assert ops_on_images(rewritten(model.to(dtype), signal().to(dtype))) == [CHAIN] * 3

    def test_others_stay(self):
        model = side_by_side(
            [
                lambda c, x, m: c(x) * m.per_cell,
                lambda c, x, m: c(x) * x.mean(2, keepdim=True),  # per sample
                lambda c, x, m: 1 / (c(x) + x.exp() + 9),
                lambda c, x, m: (c(x).double() * 2).float(),
                lambda c, x, m: c(x) / 41,
                lambda c, x, m: (lambda y: (y * 2, y))(c(x)),
            ],
            per_cell=torch.randn(12),
        )
        assert all(chain.conv_scale is None for chain in chains_of(rewritten(model, signal())))


class TestActivations:
    def test_any_spelling_folds(self):
        spellings = [
            *((name, getattr(F, name)) for name in ("relu", "relu6", "elu", "gelu", "silu")),
            *((name, getattr(F, name)) for name in ("hardswish", "leaky_relu", "tanh", "sigmoid")),
            ("silu", lambda y: y.sigmoid() * y),
            ("hardswish", lambda y: y * F.relu6(y + 3).div(6)),
            ("gelu", lambda y: y * 0.5 * (1 + torch.erf(y / math.sqrt(2)))),
            ("relu6", lambda y: y.clamp(0, 6)),
            ("gelu_tanh", lambda y: F.gelu(y, approximate="tanh")),
            ("hardsigmoid", F.hardsigmoid),
        ]
        model = side_by_side([lambda c, x, m, f=f: f(c(x)) for _, f in spellings])
        graph = rewritten(model, signal() * 5)
        assert [chain.activation for chain in chains_of(graph)] == [name for name, _ in spellings]
        assert set(ops_on_images(graph)) == {CHAIN}

    def test_lookalikes_stay(self):
        lookalikes = [
            lambda y: F.elu(y, 0.5),
            lambda y: y * (1.702 * y).sigmoid(),
            lambda y: y * (y > 0),
            lambda y: y.clamp(min=1e-3),
            lambda y: (lambda gate: (y * gate, gate))(y.sigmoid()),
        ]
        model = side_by_side([lambda c, x, m, f=f: f(c(x)) for f in lookalikes])
        assert {chain.activation for chain in chains_of(rewritten(model, signal()))} == {"none"}


class TestEpilogue:
    def test_a_sum_folds_before_or_after_the_activation(self):
        model = side_by_side([lambda c, x, m: (x + c(x)).relu(), lambda c, x, m: c(x).relu() + x])
        graph = rewritten(model, signal())
        assert [chain.side_after_activation for chain in chains_of(graph)] == [False, True]
        assert ops_on_images(graph) == [CHAIN] * 2

    def test_other_sums_stay(self):
        model = side_by_side(
            [
                lambda c, x, m: c(x) + x[:1],
                lambda c, x, m: torch.add(c(x), x, alpha=2),
                lambda c, x, m: (c(x) + x.double()).float(),
                lambda c, x, m: (lambda y: y + y)(c(x)),
            ]
        )
        assert all(chain.side_input is None for chain in chains_of(rewritten(model, signal())))


class TestGradients:
    @pytest.mark.parametrize("activation", [F.relu, F.leaky_relu])
    def test_the_activation_and_bias_take_one_pass(self, activation):
        model = Model(lambda m, x: activation(m.c(x)), c=conv())
        found = set(ops_on_images(rewritten(model, signal(), train=True)))
        assert found - {"clone"} == {CHAIN, "epilogue_grad", "chain_weight_grad"}


class TestPrologue:
    def test_a_preactivation_block_is_its_convolutions(self):
        def forward(m, x):
            return x + m.second(F.leaky_relu(m.first(m.norm(x).relu()), 0.1))

        model = Model(forward, norm=trained(nn.BatchNorm1d(8)), first=conv(), second=conv())
        graph = rewritten(model, signal())
        assert ops_on_images(graph) == [CHAIN] * 2
        assert chains_of(graph)[0].input_activation == "relu"

    def test_padding_that_is_activated_is_no_longer_zero(self):
        model = Model(lambda m, x: m.c(F.pad(x, (2, 2)).sigmoid()), c=conv())
        assert chains_of(rewritten(model, signal()))[0].padding == [1, 1]


class TestLayout:
    def test_1d_regions_are_channels_last_up_to_their_edges(self):
        def forward(m, x):
            joined = torch.cat([x * m.first(x).sin(), x], 1)
            return m.last(m.second(joined).cos())

        model = Model(forward, first=conv(), second=nn.Conv1d(16, 8, 1), last=conv())
        chains = chains_of(rewritten(model, signal()))
        assert [chain.dim_order for chain in chains] == [[0, 2, 1], [0, 2, 1], [0, 1, 2]]
        assert [nodes.value(chain.input).stride(1) for chain in chains[1:]] == [1, 1]

    def test_ops_that_read_strides_see_the_eager_ones(self):
        model = side_by_side(
            [
                lambda c, x, m: c(x).sin().as_strided((3, 4), (5, 2), 7) + 1,
                lambda c, x, m: c(x).sin().view(torch.int16).sum(-1) * 0,
                lambda c, x, m: c(x).sin().view(2, -1).cos(),
                lambda c, x, m: c(x).sin().transpose(0, 2)[1:],
                lambda c, x, m: torch.view_as_complex(c(x).sin().unflatten(2, (6, 2))).abs(),
            ]
        )
        rewritten(model, signal())

    def test_results_that_are_apart_stay_apart(self):
        model = Model(lambda m, x: (lambda y: (y, y.clone()))(m.c(x)), c=conv()).eval()
        first, second = dilconv.fuse(torch.export.export(model, (signal(),))).module()(signal())
        assert first.data_ptr() != second.data_ptr()
