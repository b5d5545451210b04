"""A Stream's promises beyond its values: when samples come, and what its state does."""

import collections
import copy
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from stream_cases import Apply, assert_close, check, cuts, offline
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import dilconv


def causal(taps=3, dilation=1, stride=1, channels=4):
    layer = nn.Conv1d(channels, channels, taps, stride, dilation=dilation)
    return nn.Sequential(
        nn.ConstantPad1d(((taps - 1) * dilation - stride + 1, 0), 0.0), layer, nn.Tanh()
    )


@pytest.fixture(scope="module")
def stack():
    torch.manual_seed(0)
    model = nn.Sequential(*(causal(3, 4**i) for i in range(4)), nn.Conv1d(4, 2, 3, padding=1))
    return model, dilconv.stream(model, torch.randn(1, 4, 32))


@pytest.fixture
def model(stack):
    return stack[0]


@pytest.fixture
def live(stack):
    return stack[1].clone()


@pytest.mark.parametrize(
    ("make", "latency", "field", "settled"),
    [
        (lambda: nn.Sequential(causal(3, 1), causal(2, 8)), 0, 11, lambda n: n),
        (lambda: nn.Conv1d(4, 4, 5, padding=6, dilation=3), 6, 13, lambda n: n - 6),
        (lambda: nn.Sequential(causal(4, 1, 2), causal(6, 1, 3)), 0, 14, lambda n: n // 6),
        (lambda: nn.ConvTranspose1d(4, 4, 8, 4, 2), 1, 2, lambda n: 4 * n - 2),
        (lambda: nn.Upsample(scale_factor=4, mode="linear"), 1, 2, lambda n: 4 * n - 2),
        (lambda: Apply(lambda x, c: c(x)[..., :-4], nn.Conv1d(4, 4, 5, 1, 4)), 0, 5, lambda n: n),
        (lambda: Apply(lambda x: x.cumsum(-1)), 0, math.inf, lambda n: n),
    ],
)
def test_samples_come_as_soon_as_they_are_settled(make, latency, field, settled):
    live = dilconv.stream(make(), torch.randn(1, 4, 24))
    assert (live.latency, live.receptive_field) == (latency, field)
    total = 0
    for count in range(1, 30):
        total += live(torch.randn(1, 4, 1)).shape[-1]
        assert total == max(settled(count), 0)


def test_reset_and_clone(model, live):
    x, other = torch.randn(2, 1, 4, 400)
    live(other)
    live.reset()
    head = live(x[..., :333])
    twins = live.clone(), copy.deepcopy(live)
    live(other)
    for twin in twins:
        assert_close([(torch.cat([head, twin(x[..., 333:]), twin.flush()], -1), offline(model, x))])
    assert twins[0].flush().shape == (1, 2, 0)
    with pytest.raises(TypeError, match="save its model"):
        pickle.dumps(live)


def test_chunks_of_any_strides_and_results_that_stay(model, live):
    x = torch.randn(1, 600, 8)[:, ::2, 4:].mT.requires_grad_()
    pieces = [live(chunk) for chunk in x.split(7, -1)] + [live.flush()]
    assert all(piece.is_contiguous() and not piece.requires_grad for piece in pieces)
    assert_close([(torch.cat(pieces, -1), offline(model, x))])


def test_a_refused_chunk_changes_nothing(model, live):
    x, freed = torch.randn(1, 4, 50), torch.randn(2, 4, 9)[1:]
    freed.untyped_storage().resize_(0)
    head = live(x[..., :20])
    for chunks, error, message in [
        ([x[:, :3]], ValueError, r"of shape \(1, 4, any length\)"),
        ([x[0]], ValueError, r"got torch.float32 of shape \(4, 50\)"),
        ([x.double()], ValueError, "must be torch.float32"),
        ([x.to("meta")], ValueError, "on the CPU"),
        ([x.to_sparse()], ValueError, "dense"),
        ([x.numpy()], TypeError, "must be a tensor"),
        ([freed], RuntimeError, "storage"),
        ([x, x], TypeError, "takes 1 inputs"),
    ]:
        with pytest.raises(error, match=message):
            live(*chunks)
    assert_close([(torch.cat([head, live(x[..., 20:]), live.flush()], -1), offline(model, x))])


@pytest.mark.parametrize(
    "look_up",
    [
        lambda codes, table: table(codes),
        lambda codes, table: table.weight.T[:, codes].movedim(0, 2),
    ],
    ids=["native", "torch"],
)
def test_an_error_in_a_step_changes_nothing(look_up):
    model = Apply(
        lambda codes, table, tail: tail(look_up(codes, table).mT), nn.Embedding(9, 4), causal(3, 5)
    )
    codes = torch.randint(9, (1, 900))
    live = dilconv.stream(model, codes[:, :8])
    head = live(codes[:, :40])
    with pytest.raises(IndexError):
        live(F.pad(codes, (0, 1), value=9))
    assert_close([(torch.cat([head, live(codes[:, 40:])], -1), offline(model, codes))])


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "trace",
    [
        lambda live, x: torch.jit.trace(lambda chunk: live(chunk), x),
        lambda live, x: torch.jit.trace(lambda chunk: chunk.sum() + live.flush(), x),
        lambda live, x: make_fx(lambda chunk: live(chunk))(x),
        lambda live, x: torch.export.export(Apply(live), (x,), strict=False),
    ],
)
def test_tracers_are_refused(model, live, trace):
    x = torch.randn(1, 4, 50)
    with pytest.raises(RuntimeError, match="cannot be traced or exported"):
        trace(live, x)
    assert_close([(torch.cat([live(x), live.flush()], -1), offline(model, x))])


def test_a_nan_leaves_with_the_receptive_field(model, live):
    x = torch.randn(1, 4, 400)
    x[0, 1, 50] = math.nan
    y = torch.cat([*map(live, x.split(16, -1)), live.flush()], -1)
    assert torch.equal(y.isnan(), offline(model, x).isnan())
    assert y[..., 50 + live.receptive_field :].isfinite().all()


@pytest.mark.slow
def test_an_hour_of_audio():
    """The rings do not grow, and a running mean keeps its digits."""

    def less_its_mean(x, layer):
        return layer(x - x.cumsum(-1) / torch.arange(1, x.shape[-1] + 1))

    layer, second = causal(3, 512, channels=1), 1 + torch.randn(1, 1, 48000)
    live = dilconv.stream(Apply(less_its_mean, layer), second)
    room = live._state.bytes()
    for _ in range(3600):
        last = live(second)
    assert live._state.bytes() == room
    expected = offline(layer, (second - second.double().mean()).repeat(1, 1, 2))[..., 48000:]
    assert_close([(last, expected)])


def test_subnormals_count_as_zero_only_inside_a_chunk():
    tiny = torch.full((4,), 1e-40)
    assert not dilconv.stream(lambda x: x * 2, tiny)(tiny).any()
    assert (tiny * 2).all()


def test_streams_on_several_threads(model, live):
    signals = torch.randn(4, 1, 4, 3000)

    def feed(x):
        own = live.clone()
        return torch.cat([*map(own, x.split(50, -1)), own.flush()], -1)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(feed, signals))
    assert all(torch.equal(y, feed(x)) for x, y in zip(signals, results, strict=True))
    assert_close([(results[0], offline(model, signals[0]))])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.BatchNorm1d(4), causal()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", torch.zeros(1, 4, 1))
        self.seen = collections.deque()

    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        self.last.copy_(x[..., -1:])
        self.latest = x
        x = F.pad(x, (1, 0))[..., 1:] if x.shape[-1] < 9 else x  # so that it is run for real, too
        return self.layer(self.norm(x)).softmax(1).erf() * self.calls


def test_the_model_is_read_once_and_left_as_it_was():
    model, x = Stateful(), torch.randn(1, 4, 40)
    expected, before = offline(model, x), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    live = dilconv.stream(model, x)
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert not model.seen and not hasattr(model, "latest")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(random_state, torch.get_rng_state())
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_close([(live(x), expected)])


def conditioned(x, frames, speaker, gain, layer, project):
    x = F.pad(x + frames.mT.repeat_interleave(4, -1), (2, 0))
    voice = project(speaker).tanh().unsqueeze(-1)
    y = layer(torch.cat([x * voice, voice.expand(-1, -1, x.shape[-1])], 1)) * gain
    return y, F.conv1d(y, voice[0].view(1, 4, 1).repeat(2, 1, 3), padding=2, dilation=2)[0].t()


@pytest.mark.parametrize("in_step", [True, False])
def test_conditioning_with_and_without_a_time_axis(in_step):
    model, rng = Apply(conditioned, nn.Conv1d(8, 4, 3), nn.Linear(3, 4)), random.Random(0)
    examples = torch.randn(1, 4, 32), torch.randn(1, 8, 4), torch.randn(1, 3), 0.5
    live = dilconv.stream(model, *examples, dim=(-1, 1, None, None))
    for count in (5, 900):
        x, frames, speaker = (
            torch.randn(1, 4, 4 * count),
            torch.randn(1, count, 4),
            torch.randn(1, 3),
        )
        sizes = cuts(count, rng)
        samples = [4 * size for size in sizes] if in_step else [4 * count] + [0] * (len(sizes) - 1)
        chunks = zip(x.split(samples, -1), frames.split(sizes, 1), strict=True)
        first, second = zip(
            *[live(*pair, speaker, 0.5) for pair in chunks], live.flush(), strict=True
        )
        got = torch.cat(first, -1), torch.cat(second, 0)
        assert_close(zip(got, offline(model, x, frames, speaker, 0.5), strict=True))
    with pytest.raises(ValueError, match=r"must stay 0\.5"):
        live(*examples[:3], 1.0)
    with pytest.raises(ValueError, match=r"input 2 must be torch.float32 of shape \(1, 3\)"):
        live(*examples[:2], torch.ones(3), 0.5)


def test_a_knob_acts_from_the_chunk_that_it_comes_with():
    knob, x = torch.ones(1), torch.ones(3)
    live = dilconv.stream(lambda x, knob: (x * knob.square()).cumsum(0), x, knob, dim=[0, None])
    assert live(x, knob).tolist() == [1, 2, 3]
    twin = live.clone()
    assert live(x, knob.mul_(2)).tolist() == [7, 11, 15]
    assert twin(x, torch.ones(1)).tolist() == [4, 5, 6]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
def test_half_precision(dtype, limit):
    example = torch.randn(1, 4, 9).to(dtype)
    assert check(causal().to(dtype), example, [40], limit=limit)(example).dtype == dtype


def test_explain_lists_the_steps_and_those_that_torch_runs():
    model = nn.Sequential(causal(3, 8), nn.Hardshrink())
    report = dilconv.explain(dilconv.stream(model, torch.randn(1, 4, 9)))
    assert [(row.layer, row.op, row.algorithm) for row in report][1:-1] == [
        ("0.1", "convolution+tanh", "product"),
        ("1", "hardshrink", "torch"),
    ]
    assert "3 taps over 17" in str(report)
