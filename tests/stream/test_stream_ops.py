"""Each kind of op that streams, in the spellings that models use."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from stream_cases import Apply, check, is_native, offline
from torch import nn

import dilconv


def conv(*args, **keywords):
    return nn.Conv1d(4, 4, *args, **keywords)


def trained(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def codec_padding(x, layer):
    """Works out its padding in tensors, and treats a short signal apart."""
    size, stride = torch.tensor(layer.kernel_size[0]), torch.tensor(layer.stride[0])
    total = size - stride
    frames = torch.ceil((x.shape[-1] - size + total) / stride).long()
    sides = total, frames * stride + size - total - x.shape[-1]
    extra = max(max(sides) - x.shape[-1] + 1, 0)
    padded = F.pad(F.pad(x, (0, extra)) if extra else x, sides, "reflect")
    return layer(padded[..., : padded.shape[-1] - extra])


def pad_if_needed(x, down, up):
    length = x.shape[-1]
    if length % 12:
        x = F.pad(x, (0, 12 - length % 12))
    return up(down(x))[..., :length]


def pad_by_cat(x, down, up):
    rest = 8 - (4 + x.shape[-1] % 8) % 8
    edge = torch.zeros(2, 4, 4).type(x.type())
    x = torch.cat([x, x.new_zeros(2, 4, rest)], 2)
    return up(down(torch.cat([edge, x, edge], 2)))[:, :, 4 : -(rest + 4)].contiguous()


def cumulative_norm(x, count):
    mean = x.sum(1, keepdim=True).cumsum(-1) / count
    power = x.pow(2).sum(1, keepdim=True).cumsum(-1) / count
    return (x - mean) / (power - mean**2 + 1e-2).sqrt()


def pad_once(x, first, second):
    x = torch.cat([torch.zeros(2, 4, 2 + 16, dtype=x.dtype), x], -1)
    y = torch.tanh(first(x))
    z = second(y)
    return z + y[..., -z.shape[-1] :] + x[..., -z.shape[-1] :]


def in_place(x, layer):
    total = torch.zeros(x.shape, dtype=x.dtype)
    y = layer(x)
    view = y.transpose(1, 2)
    y.relu_()
    total += view.transpose(1, 2)
    y[:, 1:3] = x[:, :2]
    y[:, 0] *= 2
    return (total + y).unsqueeze_(1)


def overwritten(x, first, second):
    y, filled, counted = first(x), x.clone(), x.clone()
    y[:] = 0
    filled.fill_(2)
    counted.copy_(torch.arange(x.shape[-1]))
    return second(y) + x, second(filled.cumsum(1)), counted * x


def comparisons(x):
    y, mask = x.flip(1), (x > 0) & ~(x >= 1) | (x < -1)
    results = [x.masked_fill(mask, 3), (x <= y) * x, (x != y.clamp(max=0)) + x, x.bool(), mask]
    results += [f(3 * x) for f in (torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign)]
    results += [F.celu(x, 2), F.elu(x, 0.5), F.softplus(x, 3, 2), x.atan2(y), x.hypot(y)]
    return [*results, x.abs().log10(), x.expm1(), (9 * x).long(), x.argmax(1), *x.min(1)]


def trim_to_shorter(x, down, up):
    y = up(down(x))
    length = min(x.shape[-1], y.shape[-1])
    return x[..., :length] * y[..., :length]


def by_frames(x, layer):
    flat = layer(x.transpose(1, 2).reshape(-1, 4)).softmax(-1)
    return flat.view(2, -1, 6).transpose(1, 2)


def ends_by_hand(x):
    emphasised, delayed, faded = x.clone(), torch.zeros_like(x), x.clone()
    emphasised[..., 1:] -= 0.97 * x[..., :-1]
    delayed[..., 3:-1] = x[..., :-4]
    faded[..., :5] = 0
    return (
        (emphasised, delayed, faded),
        torch.cat([x[..., 0].unsqueeze(-1), x[..., 1:] - x[..., :-1]], -1),
        torch.cat([x[..., :1].repeat(1, 1, 3), x, x[..., -1:].expand(-1, -1, 2)], -1),
        torch.cat([x[..., 1:4].flip(-1), x, x[..., -3:-1].flip(-1)], -1),
        torch.cat([x[..., :1], x, x[..., -4:-1].flip(-1)], -1),
    )


def overlap_and_add(x):
    length = 2 * x.shape[-1] + 2
    places = torch.arange(length).unfold(0, 4, 2).flatten()
    summed = x.new_zeros(2, length).index_add_(1, places, x.mT.flatten(1))
    return summed, F.fold(x, (1, 3 * x.shape[-1] - 1), (1, 4), padding=(0, 1), stride=(1, 3))


def resample_by_three_halves(x, layer):
    y = layer(F.pad(x, (6, 8))).mT.flatten(1)
    return y[:, : math.ceil(1.5 * x.shape[-1])]


def enveloped(x):
    """An inverse STFT's last part, in both of its home-made forms."""
    window = torch.hann_window(6, dtype=x.dtype)[1:5]
    eye, length = torch.eye(4, dtype=x.dtype)[:, None], 2 * x.shape[-1] + 2
    squares = window.square()[:, None].repeat(1, 1, x.shape[-1])
    convolved = F.conv_transpose1d(x, eye, stride=2) / F.conv_transpose1d(squares, eye, stride=2)
    squares = window.square().expand(1, x.shape[-1], -1).mT
    envelope = F.fold(squares, (1, length), (1, 4), stride=(1, 2)).squeeze()[1:-1]
    assert (envelope > 1e-11).all()
    folded = F.fold(x, (1, length), (1, 4), stride=(1, 2))[:, 0, 0, 1:-1] / envelope
    return (
        convolved,
        folded,
        x / F.conv1d(torch.ones_like(x[:, :1]), window[None, None, 1:], None, 1, 1),
    )


def alternated(x):
    signs = torch.ones_like(x)
    signs[..., 1::2, ::2] = -1
    signs[..., 0, 1::3] = 5
    return x * signs


def patches(x):
    by_frequency = F.unfold(x.mT[:, None], (1, 3), padding=(0, 1)).reshape(2, 3, -1, 4)
    return by_frequency, F.unfold(x[:, None], (2, 3), (2, 1), (1, 2), (1, 2)).view(2, 6, 4, -1)


def pixel_shuffles(x):
    planes = torch.stack([x, x.sin(), x.cos()], 2)
    shuffled = [F.pixel_shuffle(each, 2) for each in (planes, planes.mT)]
    return shuffled, [F.pixel_unshuffle(each.tanh(), 2) for each in shuffled]


def pools_of_planes(x):
    x = torch.cat([x, x.sin(), x[:, :3].cos()], 1)[:, None]
    return [
        (
            F.max_pool2d(planes, 3, 2, 1, (2, 1), ceil_mode=True),
            F.avg_pool2d(planes, 2),
            F.avg_pool2d(planes, 4, 3, (2, 1), ceil_mode=True),
            F.avg_pool2d(planes, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(planes, (2, 3), divisor_override=5),
            F.adaptive_avg_pool2d(planes, sizes),
            F.adaptive_max_pool2d(planes, sizes),
        )
        for planes, sizes in [(x, (4, None)), (x.mT, (None, 1))]
    ], F.max_pool1d(x[:, 0].mT, 3)


def masked(x, layer):
    lengths = torch.tensor([x.shape[-1]] * 2)
    return layer(x * (torch.arange(x.shape[-1]) < lengths[:, None]).unsqueeze(1))


def activations(x):
    names = [
        "relu",
        "relu6",
        "elu",
        "selu",
        "gelu",
        "silu",
        "mish",
        "softplus",
        "hardswish",
        "hardsigmoid",
        "leaky_relu",
    ]
    results = [getattr(F, name)(3 * x) for name in names] + [F.gelu(x, approximate="tanh")]
    results += [f(x) for f in (torch.tanh, torch.sigmoid, torch.exp, torch.neg, torch.erf)]
    results += [f(x.abs() + 0.1) for f in (torch.log, torch.log1p, torch.rsqrt, torch.reciprocal)]
    results += [x**3, 2**x, 1 - x, x.clamp(-0.5, 1), x.add(x * x, alpha=3), x.where(x > 0, -x / 2)]
    return [*results, torch.sin(5 * x), torch.cos(5 * x), F.glu(x, 1), x.maximum(x.flip(1))]


def across_channels(x):
    return {
        "sums": (x.sum(1), x.mean((0, 1)), x.var(1), x.std(1, correction=0), F.normalize(x)),
        "extremes": (x.amax(1), x.max(1, keepdim=True).values, x.sort(1).values, x.cumsum(1)),
        "products": torch.einsum("bct,dc->btd", x, torch.eye(4, dtype=x.dtype).roll(1, 0)),
        "moves": (x[:, [3, 0]], x[1, 1:], F.pad(x, (0, 0, 1, 2)), torch.stack(x.unbind(1), -1)),
        "nothing": None,
    }


MODELS = {
    "dilated": lambda: nn.Sequential(
        conv(3, dilation=9, padding=9), nn.Tanh(), conv(2, dilation=5)
    ),
    "strided": lambda: nn.Sequential(conv(5, 2, 3, groups=2), conv(2, 3, groups=4, bias=False)),
    "even same": lambda: conv(4, padding="same", dilation=3),
    "crop": lambda: Apply(lambda x, c: c(x)[:, :, :-8].relu_(), conv(3, padding=8, dilation=4)),
    "pad once": lambda: Apply(pad_once, conv(3), conv(3, dilation=8)),
    "reflect": lambda: conv(7, 2, 3, padding_mode="reflect"),
    "replicate": lambda: conv(3, 1, 6, 6, padding_mode="replicate"),
    "pads": lambda: Apply(lambda x: F.pad(F.pad(x, (3, -2), value=2), (-1, 4), "reflect")),
    "codec padding": lambda: Apply(codec_padding, conv(10, 5)),
    "pad if needed": lambda: Apply(pad_if_needed, conv(12, 12), nn.ConvTranspose1d(4, 1, 12, 12)),
    "pad by cat": lambda: Apply(pad_by_cat, conv(8, 4), nn.ConvTranspose1d(4, 1, 8, 4)),
    "trim": lambda: Apply(trim_to_shorter, conv(3, 4, 1), nn.ConvTranspose1d(4, 4, 2, 4)),
    "transposed": lambda: nn.Sequential(
        nn.ConvTranspose1d(4, 6, 7, 3, 2, 1, groups=2),
        nn.ConvTranspose1d(6, 6, 3, 2, 0, 1, 6, dilation=4),
    ),
    "pools": lambda: nn.Sequential(
        nn.MaxPool1d(3, 2, 1, 2, ceil_mode=True),
        nn.AvgPool1d(4, 1, 2, count_include_pad=False),
        nn.AvgPool1d(3, 2, 1, ceil_mode=True),
    ),
    "resampling": lambda: nn.Sequential(
        nn.Upsample(scale_factor=3),
        nn.Upsample(scale_factor=0.5, mode="linear"),
        nn.Upsample(scale_factor=4, mode="linear"),
        Apply(lambda x: x.repeat_interleave(2, -1)[..., 1::3]),
        Apply(lambda x: F.interpolate(x, size=2 * x.shape[-1])),
    ),
    "shuffles": lambda: Apply(
        lambda x: x.view(2, 2, 2, -1).transpose(2, 3).reshape(2, 2, -1).unfold(2, 4, 3).flatten(2)
    ),
    "norms": lambda: Apply(
        lambda x, batch, layer, rms: rms(layer(batch(x).transpose(1, 2))),
        trained(nn.BatchNorm1d(4)),
        nn.LayerNorm(4),
        nn.RMSNorm(4, 1e-3),
    ),
    "cumulative norm": lambda: Apply(
        lambda x: (
            cumulative_norm(x, 4 * torch.arange(1, x.shape[-1] + 1))
            + cumulative_norm(x, torch.from_numpy(np.arange(4, 4 * x.shape[-1] + 4, 4)).to(x))
        )
    ),
    "positions": lambda: Apply(lambda x: x * (torch.arange(x.shape[-1]) % 5) + x.new_ones(1)),
    "in place": lambda: Apply(in_place, conv(3, padding=1)),
    "overwritten": lambda: Apply(overwritten, conv(3, padding=1), conv(3, padding=1)),
    "comparisons": lambda: Apply(comparisons),
    "softmax": lambda: Apply(lambda x: (x.softmax(1), x.log_softmax(0))),
    "ends by hand": lambda: Apply(ends_by_hand),
    "overlap and add": lambda: Apply(overlap_and_add),
    "three halves": lambda: Apply(resample_by_three_halves, nn.Conv1d(4, 3, 14, 2)),
    "masked": lambda: Apply(masked, conv(3, padding=1)),
    "shuffled and rounded": lambda: nn.Sequential(
        Apply(lambda x: x.bfloat16().to(x.dtype)), nn.ChannelShuffle(2), nn.RReLU()
    ),
    "by frames": lambda: Apply(by_frames, nn.Linear(4, 6)),
    "activations": lambda: Apply(activations),
    "across channels": lambda: Apply(across_channels),
    "weight norm": lambda: nn.Sequential(
        nn.utils.parametrizations.weight_norm(conv(3)), nn.PReLU(4), nn.Dropout()
    ),
    "spectrogram": lambda: Apply(
        lambda x, layer: layer(x[:, None]).flatten(1, 2),
        nn.Conv2d(1, 3, (3, 2), (2, 1), (1, 1), (1, 4)),
    ),
    "converted": lambda: dilconv.convert(
        nn.Sequential(
            conv(3, 1, 4, 4), nn.ConvTranspose1d(4, 4, 4, 2, 1), nn.MaxPool1d(2), nn.AvgPool1d(3)
        )
    ),
    "own layers": lambda: nn.Sequential(
        dilconv.nn.Conv1d(4, 4, 3, padding="causal", dilation=3),
        dilconv.nn.Conv1d(4, 4, 4, 2, "same"),
        dilconv.nn.ConvBiasActivation1d(4, 4, 3, padding=[(0, 3)], activation="silu"),
        dilconv.nn.AvgPool1d(2, 1, 3, dilation=2),
        Apply(lambda x: dilconv.functional.cumsum(x, -1, exclusive=True)),
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODELS)
def test_equals_the_whole_signal(name):
    check(MODELS[name](), torch.randn(2, 4, 48), [*range(36, 49), 700])


@pytest.mark.parametrize(
    "function",
    [
        *(enveloped, alternated, patches, pixel_shuffles, pools_of_planes),
        lambda x: ((8 * x) % 1, (8 * x) % 2, F.one_hot(x.argmax(1), 4)),
    ],
)
def test_equals_the_whole_signal_in_native_steps(function):
    assert is_native(check(Apply(function), torch.randn(2, 4, 48), [*range(36, 43), 700]))


def test_a_signal_shorter_than_a_codecs_padding():
    check(MODELS["codec padding"](), torch.randn(2, 4, 3), range(1, 12))


def test_a_length_that_only_torchs_kernel_refuses():
    layers = nn.Conv1d(2, 2, 2, padding=1, dilation=3), nn.Conv1d(2, 2, 3, padding=5, dilation=2)
    check(Apply(lambda x, a, b: b(a(x)[..., :-2]), *layers), torch.randn(1, 2, 40), [4, 5, 90])


def test_a_model_that_pads_short_signals_to_a_least_length():
    model = Apply(lambda x, c: c(F.pad(x, (0, max(9 - x.shape[-1], 0)))), conv(9))
    live = check(model, torch.randn(1, 4, 24), [9, 30])
    live(torch.randn(1, 4, 8))
    with pytest.raises(ValueError, match="treats short signals apart, so the stream needs 9"):
        live.flush()


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("form", ["fused", "traced", "program"])
def test_rewritten_models(form):
    layers = conv(3, 1, 2, 2), trained(nn.BatchNorm1d(4)), nn.ELU(), nn.ConvTranspose1d(4, 4, 4, 2)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 4, 16)
    if form == "program":
        free = ({2: torch.export.Dim.DYNAMIC},)
        rewritten = dilconv.fuse(torch.export.export(model, (x,), dynamic_shapes=free)).module()
    else:
        rewritten = dilconv.fuse(model) if form == "fused" else torch.jit.trace(model, x)
    check(rewritten, x, [50], reference=lambda _, signal: offline(model, signal))


def test_a_model_that_takes_only_multiples_of_its_stride():
    def u_net(x, down, up):
        return torch.cat([x, up(down(F.max_pool1d(x, 2)))], 1)

    model = Apply(u_net, conv(4, 2, 1), nn.ConvTranspose1d(4, 4, 4, 4))
    live = check(model, torch.randn(1, 4, 24), [4, 20, 100])
    live(torch.randn(1, 4, 22))
    with pytest.raises(ValueError, match="cannot end after 22 samples"):
        live.flush()
    live(torch.randn(1, 4, 2))
    assert live.flush().shape[-1] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_tile_of_every_instruction_set(isa, dtype):
    widths = [3, 8, 17, 40, 70, 300, 1]
    layers = [nn.Conv1d(a, b, 2, padding=1) for a, b in itertools.pairwise(widths)]
    layers[3:3] = [nn.Conv1d(40, 40, 3, groups=40), nn.Tanh(), Apply(torch.sin)]
    live = check(nn.Sequential(*layers).to(dtype), torch.randn(1, 3, 9, dtype=dtype), [60, 300])
    assert {row.variant for row in dilconv.explain(live)} == {isa}


def test_sines_of_large_arguments(isa):
    model = Apply(lambda x: (torch.sin(x), torch.cos(x)))
    live = dilconv.stream(model, torch.zeros(4))
    x = torch.cat([torch.linspace(-9000, 9000, 5000), torch.tensor([1e9, math.pi, 0])])
    for got, expected in zip(live(x), model(x.double()), strict=True):
        assert (got - expected).abs().max() < 3e-7
