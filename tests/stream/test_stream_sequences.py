"""Recurrent layers, spectra, convolutions across them, and noise."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from stream_cases import Apply, check, cuts, is_native, run_in_chunks
from torch import nn

import dilconv

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

RECURRENT = {
    "lstm": lambda **keywords: nn.LSTM(4, 19, 2, **keywords),
    "projected lstm": lambda **keywords: nn.LSTM(4, 9, 2, proj_size=5, **keywords),
    "gru": lambda **keywords: nn.GRU(4, 33, 3, dropout=0.5, **keywords),
    "tanh": lambda **keywords: nn.RNN(4, 3, bias=False, **keywords),
    "relu": lambda **keywords: nn.RNN(4, 8, nonlinearity="relu", **keywords),
}


def run(x, layer):
    return layer(x)[0]


@pytest.mark.parametrize("name", RECURRENT)
def test_along_time(name):
    model = Apply(run, RECURRENT[name](batch_first=True))
    live = check(model, torch.randn(3, 9, 4), [1, 30, 700], dim=1)
    assert is_native(live) and (live.latency, live.receptive_field) == (0, math.inf)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_unbatched_sequence_on_every_instruction_set(isa, dtype):
    model = Apply(lambda x, a, b: run(run(x, a), b)[2:].tanh(), nn.LSTM(4, 37), nn.GRU(37, 16))
    check(model.to(dtype), torch.randn(9, 4, dtype=dtype), [50], dim=0)


@pytest.mark.parametrize("batch", [1, 13])
@pytest.mark.parametrize("name", ["projected lstm", "gru"])
def test_both_ways_over_frequency_and_then_along_time(name, batch):
    def dual_path(x, across, along):
        _, frames, bins, _ = x.shape
        y = run(x.reshape(batch * frames, bins, 4), across).reshape(batch, frames, bins, -1)
        return run(y.transpose(0, 1).reshape(frames, batch * bins, -1), along)

    across = RECURRENT[name](batch_first=True, bidirectional=True)
    model = Apply(dual_path, across, nn.GRU(2 * (across.proj_size or across.hidden_size), 6))
    assert is_native(check(model, torch.randn(batch, 6, 5, 4), [3, 70], dim=1))


def test_a_first_state_that_is_learned_or_given():
    model, x = nn.LSTM(4, 6), torch.randn(20, 2, 4)
    learned, given = torch.randn(2, 1, 2, 6)
    live = dilconv.stream(lambda x, c: model(x, (learned, c))[0], x, 0 * given, dim=(0, None))
    for _ in range(2):
        pieces = [live(chunk, given) for chunk in x.split(3)] + [live.flush()]
        torch.testing.assert_close(torch.cat(pieces), model(x, (learned, given))[0])


def stft(x, size=16, hop=4, length=None, **keywords):
    window = torch.hamming_window(length or size, dtype=x.dtype)
    return torch.stft(x, size, hop, length, window, return_complex=True, **keywords)


def istft(spectrum, size=16, hop=4, window_length=None, **keywords):
    window = torch.hamming_window(window_length or size, dtype=spectrum.real.dtype)
    return torch.istft(spectrum, size, hop, window_length, window, **keywords)


def arithmetic(x):
    z = stft(x)
    w = torch.polar(z.real.sigmoid(), z.imag)
    gains = torch.linspace(1, 2, 9, dtype=x.dtype)[:, None] * (1 - 2j)
    results = [z * w.conj(), z / (w + 2), 1 / (w + 2), z * gains, z / 2j, 1 - z + w.real, z**2]
    results += [w.exp(), z.sgn(), z.abs(), w.angle().cos(), z.sum(1), z.mT @ gains, z.flip(1)]
    results += [torch.einsum("bft,bft->bt", z, w), torch.where(z.real > 0, z, 0), z[0, 1:]]
    return [*results, F.pad(z, (2, 0)), torch.cat([z, w.real], 1), torch.view_as_real(z).clone()]


def in_place(x):
    z, low = stft(x), torch.zeros_like(stft(x))
    parts = torch.view_as_real(z)
    z[:, 0] = 0
    z *= 1j
    z.imag.mul_(2)
    low[:, :4] = z[:, 2:6]
    return istft(low), parts.square()


def by_frames(x):
    frames = x.unfold(-1, 12, 5)
    mixed = torch.fft.ifft(torch.fft.fft(frames * (1 + 2j), norm="ortho") * 1j, 14)
    return torch.fft.irfft(torch.fft.rfft(frames.mT, 15, dim=1)[:, :5], 15, dim=1), mixed


SPECTRA = {
    "centred": lambda x: istft(stft(x) * 0.5),
    "to the input's length": lambda x: istft(stft(x).conj(), length=x.shape[-1]) + x,
    "past the last frame": lambda x: istft(
        stft(x, 16, 6, center=False), 16, 6, center=False, length=x.shape[-1]
    ),
    "not centred": lambda x: istft(stft(x, center=False), center=False),
    "odd sizes": lambda x: istft(
        stft(x, 21, 5, 13, normalized=True, pad_mode="constant"), 21, 5, 13, normalized=True
    ),
    "two sides": lambda x: (stft(x[0], 10, onesided=False), istft(stft(x, onesided=False))),
    "arithmetic": arithmetic,
    "in place": in_place,
    "by frames": by_frames,
}


@pytest.mark.filterwarnings("ignore:The length of signal is shorter")
@pytest.mark.parametrize("name", SPECTRA)
def test_spectra(name):
    assert is_native(check(Apply(SPECTRA[name]), torch.randn(2, 64), [*range(40, 47), 900]))


@pytest.mark.parametrize("size", [1, 2, 3, 30, 49, 320, 512, 1021])
def test_transforms_of_any_size(size):
    model = Apply(lambda x: (torch.fft.rfft(x), torch.fft.irfft(torch.complex(x, x * x), size)))
    check(model, torch.randn(4, size, dtype=torch.float64), [5], dim=0)


def test_a_complex_input():
    check(Apply(istft), torch.randn(1, 9, 12, dtype=torch.complex64), [2, 40])


def test_windows_that_leave_gaps_are_refused_as_torch_refuses_them():
    window = torch.hann_window(16)
    with pytest.raises(RuntimeError, match="window overlap add"):
        dilconv.stream(lambda x: torch.istft(stft(x), 16, 16, window=window), torch.randn(64))


@pytest.mark.parametrize("seed", range(10))
def test_transposed_convolutions_with_time_on_any_axis(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([2, 2, 3]), rng.choice([1, 1, 2, 4])
    kernel, stride, dilation = ([rng.randint(1, top) for _ in range(rank)] for top in (4, 3, 2))
    crop, extra = [rng.randint(0, 1) for _ in stride], [rng.randrange(n) for n in stride]
    kind = nn.ConvTranspose2d if rank == 2 else nn.ConvTranspose3d
    layer = kind(4, 4, kernel, stride, crop, extra, groups, dilation=dilation)
    example = torch.randn(2, 4, *[7, 6, 4][:rank])
    assert is_native(check(layer, example, [4, 33], dim=2 + seed % rank))


def by_frame(x, *layers):
    return nn.Sequential(*layers)(x.transpose(1, 2).flatten(0, 1)).view(2, x.shape[2], -1)


ACROSS = {
    "transposed": lambda: nn.ConvTranspose2d(4, 3, (1, 3), (1, 2)),
    "joined": lambda: Apply(
        lambda x, a, b, c: c(torch.cat([a(x), b(x)], 1)) + a(x),
        nn.Conv2d(4, 9, (2, 3), (1, 2), 1),
        nn.Conv2d(4, 8, (2, 1), (1, 2), (1, 0)),
        nn.Conv2d(17, 9, 3, padding=1),
    ),
    "upsampled": lambda: nn.Sequential(
        nn.Upsample(scale_factor=(1, 2)),
        nn.Upsample(scale_factor=(2, 1.5), mode="bilinear"),
        nn.Upsample(scale_factor=(1, 2), mode="bilinear", align_corners=True),
    ),
    "frame by frame": lambda: Apply(
        by_frame, nn.Conv1d(4, 6, 3, 2), nn.GroupNorm(2, 6), nn.ConvTranspose1d(6, 2, 3, 2)
    ),
}


@pytest.mark.parametrize("name", ACROSS)
def test_layers_across_frequency(name):
    assert is_native(check(ACROSS[name](), torch.randn(2, 4, 9, 11), [2, 60], dim=2))


NOISES = {
    "randn": (lambda x: torch.randn(x.shape[0], 1, x.shape[2]), 0, 1),
    "like": (lambda x: x + torch.randn_like(x), 0, 1),
    "normal": (lambda x: torch.normal(x + 2, 3.0), 2, 3),
    "in place": (lambda x: torch.empty_like(x).normal_(1, 2), 1, 2),
    "rand": (torch.rand_like, 0.5, 12**-0.5),
    "uniform": (lambda x: x.new_empty(x.shape).uniform_(-1, 3), 1, 4 * 12**-0.5),
    "dropout": (lambda x: F.dropout(x + 1, 0.2, training=True), 1, 0.5),
}


@pytest.mark.parametrize("name", NOISES)
def test_noise_has_the_models_distribution(name):
    model, mean, spread = NOISES[name]
    live = dilconv.stream(model, torch.zeros(2, 3, 16))
    y = live(torch.zeros(2, 3, 40000)).double().flatten(0, 1)
    assert is_native(live)
    assert abs(y.mean() - mean) < 0.02 * spread and abs(y.std() / spread - 1) < 0.02
    others = torch.corrcoef(torch.cat([y[:, 1:], y[:, :-1]])) - torch.eye(2 * len(y))
    assert others.abs().max() < 0.03
    expected = model(torch.zeros(2, 3, 40000)).double()
    for bound in mean + spread * torch.tensor([-2.1, -0.9, 0.1, 1.5]):
        assert abs((y < bound).double().mean() - (expected < bound).double().mean()) < 0.01


def test_noise_repeats_by_the_seed_alone():
    layer, x = nn.Conv1d(1, 1, 5, padding=2), torch.zeros(1, 1, 300)

    def signals(seed, cuts_seed):
        torch.manual_seed(seed)
        live = dilconv.stream(lambda x: layer(torch.randn_like(x) - torch.randn_like(x)), x)
        sizes = cuts(300, random.Random(cuts_seed))
        return torch.stack([torch.cat(run_in_chunks(live, x, sizes), -1) for _ in range(2)])

    first = signals(1, 1)
    torch.testing.assert_close(first, signals(1, 2))
    assert (first[0] - first[1]).std() > 0.1 and (first - signals(2, 1)).std() > 0.1


def test_noise_in_a_model_that_treats_short_signals_apart():
    def model(x):
        return (F.pad(x, (1, 0))[..., 1:] if x.shape[-1] < 9 else x) + torch.randn_like(x)

    assert dilconv.stream(model, torch.zeros(30))(torch.zeros(3)).shape == (3,)
