"""The engine's steps against eager PyTorch, and what it plans."""

import concurrent.futures
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from graph_cases import Model, assert_accurate, assert_same, left_to_torch, trained
from torch import nn
from torch._dynamo.utils import counters

import dilconv
from dilconv._compile.program import lower_program
from dilconv._engine import region
from dilconv._engine.region import Region
from dilconv._runtime.library import native


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def _written_to(x):
    y = x * 2
    y[:, 1:3] = x[:, :2]
    y[..., -1] = 7
    return y


POINTWISE = [
    *(F.relu, F.relu6, F.elu, F.selu, F.celu, F.gelu, F.silu, F.hardswish, F.hardsigmoid, F.mish),
    *(F.softplus, F.hardtanh, F.softsign, F.leaky_relu, torch.tanh, torch.sigmoid, torch.erf),
    *(torch.exp, torch.expm1, torch.sin, torch.cos, torch.floor, torch.ceil, torch.round),
    *(torch.sign, torch.neg, torch.square, torch.reciprocal),
    lambda x: F.gelu(x, approximate="tanh") + F.softplus(x, 2, 3) + F.threshold(x, 0.5, 2),
    lambda x: x.abs().sqrt() + x.abs().log1p() + (x.abs() + 1).rsqrt() + (x.abs() + 1).log10(),
    lambda x: x.abs() ** 1.7 + 2**x + x**3,
    lambda x: torch.atan2(x, x.flip(1)) + torch.maximum(x, x[:1]) - torch.min(x, x[..., :1]),
    lambda x: torch.where((x > 0) & ~(x >= 1) | (x == -1), x, 1 - x).masked_fill(x < -1, 3),
    lambda x: (x > 0.3, (x != 0).float(), (x * 9).long(), x.bool()),
    lambda x: torch.nan_to_num(x / x.floor(), 1, 2, 3).clamp(-2, 5),
    lambda x: torch.addcmul(x, x[0], x[:, :1], value=2) + torch.sub(x, x[0, 0], alpha=3),
    lambda x: F.glu(x, 1) / x.shape[-1] + torch.arange(x.shape[-1]),
    lambda x: sum(x[:, i] * i for i in range(12)),
    lambda x: F.prelu(x, x[0, :, 0, 0]),
]
MOVES = [
    *(lambda x, mode=mode: F.pad(x, (2, 3, 1, 0), mode) for mode in ("reflect", "replicate")),
    lambda x: F.pad(x, (2, 3, 1, 2), "circular"),
    lambda x: F.pad(x, (2, -1, -1, 3, 1, 0), value=1.5),
    lambda x: torch.cat([x[:, 2:], x.sin(), x.new_ones(1).expand_as(x)], 1),
    lambda x: torch.stack([x, x.cos()], -1).flatten(-2),
    lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 2),
    lambda x: F.channel_shuffle(x, 3),
    lambda x: x.permute(3, 0, 2, 1).contiguous(),
    lambda x: x.flip(1, 3).roll((2, -1), (2, 3)),
    lambda x: x[:, ::5, -4:, 1:-2:2] + 1,
    lambda x: [part * 2 for part in (*x.chunk(3, 1), *x[:, :2].unbind(1))],
    lambda x: x.unfold(3, 3, 2) * 2,
    lambda x: x.repeat(1, 2, 1, 3),
    lambda x: x.transpose(1, 2).reshape(x.shape[0], -1) * 2,
    lambda x: F.embedding(x.argmax(1), x[0, :, 0]),
    lambda x: x.index_select(1, x[0, :, 0].argmin(0)),
    lambda x: (
        x[0, :, 0][x.argmax(1) - 12],
        x[:, :, x[0, :2].argmin(1)],
        x[:, :0][x[0].argmax(1) * 0],
    ),
    lambda x: (F.one_hot(x.argmax(1), 12), 3 - 2 * x.argmin(2), (x * 9).long() != 0),
    lambda x: ((x * 2**26).long() > 2**24 - 1, x.argmax(1) == x.argmin(1).flip(0)),
    _written_to,
]
FOLDS = [
    lambda x: (x.sum(), x.mean((0, 2)), x.amax(1), x.amin((2, 3), True), x.max(), x.argmax()),
    lambda x: (*x.max(-1), *x.min(1, keepdim=True)),
    lambda x: (x.var(1), x.std((2, 3)), *torch.var_mean(x, (1, 2, 3), correction=0)),
    lambda x: (x.softmax(1), x.log_softmax(-1), F.normalize(x), x.norm(1, 2)),
    lambda x: F.layer_norm(x.movedim(1, -1), (12,), x[0, :, 0, 0], x[0, :, 1, 1]),
    lambda x: (F.group_norm(x, 3), F.instance_norm(x), F.batch_norm(x, None, None, training=True)),
    lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x[0], 2), F.avg_pool1d(x[:, :, 0], 2)),
    lambda x: (F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, 1)),
    lambda x: F.linear(x.movedim(1, -1), x[0, :, :5, 0].T, x[0, 0, :5, 0]).relu(),
    lambda x: x.mean((2, 3)) @ x[0, :, :5, 0],
]
RESIZINGS = [
    *(
        lambda x, mode=mode, given=given: F.interpolate(x, mode=mode, **given)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
        for given in ({"scale_factor": 2}, {"size": (5, 31)})
    ),
    lambda x: F.interpolate(x, (13, 4), mode="bilinear", align_corners=True),
    lambda x: F.interpolate(x[:, :, 0], scale_factor=3.3, mode="linear"),
    lambda x: F.interpolate(x[:, None], scale_factor=(0.5, 2, 1.5), mode="trilinear"),
]


def test_integers_that_float32_would_spoil_stay_exact():
    def forward(m, x):
        place, byte = x.argmax(1), x.to(torch.uint8)
        large = x + 2**24, x == 2**24 + 1, x > x.flip(1), place * (2**24 + 1), place + 2**24
        return *large, byte > -1, byte == 257, byte + 255

    model, x = Model(forward), torch.tensor([[1, 2**24, 2**24 + 1], [2**24 + 1, 7, 2**24]])
    torch.testing.assert_close(dilconv.fuse(model)(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("place", [5, -6, 2**24 + 1, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_raises(place):
    fused = dilconv.fuse(Model(lambda m, x: m.table[x] * 2, table=torch.randn(5, 3)))
    assert left_to_torch(fused, torch.tensor([4, -5])) == []
    with pytest.raises(IndexError):
        fused(torch.tensor([0, place]))


def test_an_embedding_does_not_count_from_the_end():
    fused = dilconv.fuse(nn.Embedding(5, 3))
    with pytest.raises(IndexError):
        fused(torch.tensor([0, -1]))


def fused_calls(fused, *inputs):
    with region.timing() as calls:
        fused(*inputs)
    return [op for op, _, _ in calls]


@pytest.mark.parametrize("functions", [POINTWISE, MOVES, FOLDS, RESIZINGS], ids=range(4))
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_every_step_on_every_instruction_set(functions, memory_format):
    model = Model(lambda m, x: [function(x) for function in functions])
    fused, x = (
        dilconv.fuse(model),
        (2 * torch.randn(2, 12, 7, 19)).contiguous(memory_format=memory_format),
    )
    assert left_to_torch(fused, x) == []
    for isa in native.available_isas():
        with dilconv.options.override(isa=isa):
            for mine, theirs in zip(
                *map(torch.utils._pytree.tree_leaves, (fused(x), model(x))), strict=True
            ):
                torch.testing.assert_close(mine, theirs, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("functions", [MOVES, FOLDS, RESIZINGS], ids=range(3))
def test_one_program_serves_every_size(functions):
    model, free = Model(lambda m, x: [function(x) for function in functions]), torch.export.Dim.AUTO
    program = torch.export.export(
        model, (torch.randn(2, 12, 7, 19),), dynamic_shapes=(({0: free, 3: free},),)
    )
    words, constants = lower_program(program, [""] * len(program.graph_signature.output_specs))
    # torch 2.10 exports a strided pool only for widths of the example's parity.
    x = torch.randn(3, 12, 7, 151 if torch.__version__ < "2.11" else 150)
    expected = torch.utils._pytree.tree_leaves(model(x))
    torch.testing.assert_close(Region(words).bind(constants).run(x), expected, rtol=2e-5, atol=2e-5)


class GlobalNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = (nn.Parameter(torch.rand(1, 16, 1)) for _ in range(2))

    def forward(self, x):
        mean = x.mean(1, keepdim=True).mean(2, keepdim=True)
        variance = ((x - mean) ** 2).mean((1, 2), keepdim=True)
        return self.gain * (x - mean) / torch.pow(variance + 1e-8, 0.5) + self.shift


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(1, 16, 1) + 0.5)

    def forward(self, x):
        return x + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * x).pow(2)


class Gate(nn.Module):
    def forward(self, x):
        return x * x.mean(2, keepdim=True).sigmoid()


@pytest.mark.parametrize(
    "between",
    [
        lambda: [trained(nn.InstanceNorm1d(16, affine=True)), nn.LeakyReLU()],
        lambda: [trained(nn.GroupNorm(4, 16)), trained(nn.PReLU(16))],
        lambda: [nn.PReLU(), GlobalNorm()],
        lambda: [Snake()],
        lambda: [Gate()],
    ],
    ids=["instance", "group", "global", "snake", "gate"],
)
@pytest.mark.parametrize("batch", [1, 2])
def test_what_lies_between_two_convolutions_takes_no_pass(between, batch):
    model = nn.Sequential(nn.Conv1d(16, 16, 3), *between(), nn.Conv1d(16, 16, 3, padding=1)).eval()
    model[0].bias += 50
    fused, x = dilconv.fuse(model), torch.randn(batch, 16, 3000)
    assert_accurate(fused(x), model(x), copy.deepcopy(model).double()(x.double()))
    assert [("input:" in row.problem) for row in dilconv.explain(fused, x)] == [False, True]


def test_linear_layers_take_what_follows_them():
    def forward(m, x):
        y = m.norm(m.conv(x).permute(0, 2, 3, 1))
        return x + (m.down(F.gelu(m.up(y))) * m.gain).permute(0, 3, 1, 2)

    parts = {"norm": nn.LayerNorm(16), "up": nn.Linear(16, 64), "down": nn.Linear(64, 16)}
    model = Model(forward, conv=nn.Conv2d(16, 16, 3, padding=1), gain=torch.rand(16), **parts)
    fused, x = dilconv.fuse(model), torch.randn(2, 16, 9, 9)
    assert_same(fused(x), model(x))
    assert fused_calls(fused, x) == ["forward", "layer norm", "forward", "forward"]


def test_parts_are_written_straight_into_a_concatenation():
    def forward(m, x):
        return m.head(torch.cat([m.left(x).relu(), F.interpolate(m.right(x), scale_factor=2)], 1))

    branches = {"left": nn.Conv2d(8, 16, 1), "right": nn.Conv2d(8, 16, 2, 2)}
    model, x = Model(forward, head=nn.Conv2d(32, 2, 1), **branches), torch.randn(1, 8, 16, 16)
    fused = dilconv.fuse(model)
    assert_same(fused(x), model(x))
    assert fused_calls(fused, x) == ["forward", "forward", "resize", "forward"]


@pytest.mark.parametrize("finish", [torch.sigmoid, lambda y: y], ids=["inside", "last"])
@pytest.mark.parametrize("route", ["fuse", "program"])
def test_cells_that_a_crop_discards_are_not_computed(route, finish):
    def forward(m, x):
        x = m.stem(x)
        for layer in m.layers:
            x = x + layer(x.relu()).cos()
        return finish(x[..., 100:-90])

    layers = nn.ModuleList(nn.Conv1d(8, 8, 3, padding=gap, dilation=gap) for gap in (1, 4))
    model, x = Model(forward, stem=nn.Conv1d(4, 8, 3, 2, 1), layers=layers), torch.randn(1, 4, 600)
    fast = (
        dilconv.fuse(model)
        if route == "fuse"
        else dilconv.fuse(torch.export.export(model, (x,))).module()
    )
    assert_same(fast(x), model(x))
    assert [row.problem.split()[3] for row in dilconv.explain(fast, x)] == [
        "i241",
        "i120",
        "i118",
    ]


@pytest.mark.parametrize("batch", [1, 3])
def test_strips_give_the_same_result(batch):
    def forward(m, x):
        return m.project(F.relu6(m.spread(F.relu6(m.expand(x))))) + x[:, :, ::2, ::2]

    parts = {"expand": nn.Conv2d(8, 48, 1), "spread": nn.Conv2d(48, 48, 3, 2, 2, 2, 48)}
    model, x = Model(forward, project=nn.Conv2d(48, 8, 1), **parts), torch.randn(batch, 8, 37, 20)
    fused = dilconv.fuse(model)
    with dilconv.options._override_state(strips=True):
        assert_same(fused(x), model(x))
        assert all("in strips" in row.variant for row in dilconv.explain(fused, x))


def test_a_chain_holds_two_activations_and_few_plans():
    model = nn.Sequential(*(nn.Conv1d(16, 16, 1) for _ in range(8)))
    program = torch.export.export(
        model, (torch.ones(1, 16, 9),), dynamic_shapes=({2: torch.export.Dim.AUTO},)
    )
    words, constants = lower_program(program, [""] * len(program.graph_signature.output_specs))
    bound = Region(words).bind(constants)
    for length in range(64, 64 * 41, 64):
        schedule = bound.model.schedule([(0, (1, 16, length), (16 * length, length, 1))])
        assert schedule.arena_bytes <= 2 * 16 * length * 4
    assert bound.model.schedules() == 16


def test_threads_share_a_model_and_new_sizes_trace_nothing():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.InstanceNorm2d(16), nn.Upsample(scale_factor=2), nn.Conv2d(16, 2, 3)
    ).eval()
    fused, inputs = (
        dilconv.fuse(model),
        [torch.randn(2, 3, side, side + 3) for side in range(20, 32)],
    )
    fused(inputs[0]), fused(inputs[1])
    graphs = counters["stats"]["unique_graphs"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(fused), inputs))
    assert_same(results, [model(x) for x in inputs])
    assert counters["stats"]["unique_graphs"] == graphs


def test_explain_says_what_torch_runs_and_why():
    def forward(m, x):
        y = m.last(m.sort(m.first(x)))
        return y if y.sum() < math.inf else -y

    sort = Model(lambda m, x: x.sort().values)
    model, x = (
        Model(forward, first=nn.Conv1d(2, 2, 1), sort=sort, last=nn.Conv1d(2, 2, 1)),
        torch.randn(1, 2, 9),
    )
    fused = dilconv.fuse(model)
    assert_same(fused(x), model(x))
    left = {row.op: row for row in dilconv.explain(fused, x) if row.algorithm == "torch"}
    assert (left["sort"].layer, left["sort"].reason) == ("sort", "it has no native step")
    assert left["graph break"].problem.startswith("test_engine.py:")


def test_an_index_out_of_range_is_an_error():
    fused = dilconv.fuse(nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(3, 2, 1)))
    fused(torch.tensor([[0, 4, 2]]))
    with pytest.raises(IndexError):
        fused(torch.tensor([[0, 5, 2]]))


def test_torch_s_own_kernels_can_still_be_forced():
    model, x = (
        nn.Sequential(nn.Conv1d(8, 8, 3), nn.GroupNorm(2, 8), nn.Conv1d(8, 8, 1)),
        torch.randn(2, 8, 9),
    )
    fused = dilconv.fuse(model)
    with dilconv.options.override(vendor=True, algorithm="vendor"):
        assert_same(fused(x), model(x))
        assert {row.algorithm for row in dilconv.explain(fused, x) if row.op == "forward"} == {
            "vendor"
        }
