"""What cannot stream is refused when the stream is made, by the name of its layer."""

import types

import pytest
import torch
import torch.nn.functional as F
from stream_cases import Apply
from torch import nn

import dilconv


def attention(x):
    return (x.transpose(1, 2) @ x).softmax(-1) @ x.transpose(1, 2)


def masked_attention(x):
    mask = torch.ones(x.shape[-1], x.shape[-1]).tril()
    return x @ (x.transpose(1, 2) @ x * mask)


def recurrence(x):
    states = [x[..., 0]]
    for t in range(1, x.shape[-1]):
        states.append(states[-1] / 2 + x[..., t])
    return torch.stack(states, -1)


def overwrite_start(x):
    y = x.clone()
    y[..., 1:-1] = x[..., 2:]
    return y


def on_frames(layer, *repeats):
    return Apply(lambda x, f: f(*[x.transpose(1, 2)] * max(len(repeats), 1))[0], layer)


LAYERS = {
    "group norm": (nn.GroupNorm(1, 4), "normalises over time"),
    "instance norm": (nn.InstanceNorm1d(4), "normalises over time"),
    "batch statistics": (nn.BatchNorm1d(4, track_running_stats=False), "normalises over time"),
    "layer norm": (Apply(lambda x: F.layer_norm(x, x.shape[1:])), "normalises over time"),
    "mean": (Apply(lambda x: x - x.mean(-1, keepdim=True)), "whole signal"),
    "adaptive pool": (nn.AdaptiveAvgPool1d(1), "whole signal"),
    "adaptive halving": (Apply(lambda x: F.adaptive_avg_pool1d(x, x.shape[-1] // 2)), "stride"),
    "packed": (
        Apply(lambda x: nn.utils.rnn.pack_padded_sequence(x.mT, [x.shape[-1]], True).data),
        "plain tensor",
    ),
    "softmax": (nn.Softmax(-1), "along time"),
    "flip": (Apply(lambda x: x.flip(-1)), "reorders time"),
    "roll": (Apply(lambda x: x.roll(1, -1)), "reorders time"),
    "running maximum": (Apply(lambda x: x.cummax(-1).values), "along time"),
    "both directions": (
        on_frames(nn.LSTM(4, 4, batch_first=True, bidirectional=True)),
        "bidirectional=False",
    ),
    "final state": (
        Apply(lambda x, gru: x + gru(x.mT)[1].mT, nn.GRU(4, 4, batch_first=True)),
        "final state",
    ),
    "loop": (Apply(recurrence), "recurrent"),
    "attention": (Apply(attention), "attention"),
    "masked attention": (Apply(masked_attention), "attention"),
    "attention layer": (
        on_frames(nn.MultiheadAttention(4, 1, batch_first=True), *"qkv"),
        "attention",
    ),
    "fused attention": (
        Apply(lambda x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT)),
        "attention",
    ),
    "circular": (nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"), "circular"),
    "centred stride": (dilconv.nn.Conv1d(4, 4, 5, 2, "same"), "before the start"),
    "corners": (nn.Upsample(scale_factor=2, mode="linear", align_corners=True), "whole length"),
    "fraction": (nn.Upsample(scale_factor=1.5), "whole factor"),
    "length": (Apply(lambda x: x / x.shape[-1]), "depends on the length"),
    "fade": (Apply(lambda x: x * torch.linspace(0, 1, x.shape[-1])), "depends on the length"),
    "second half": (Apply(lambda x: x[..., x.shape[-1] // 2 :]), "depends on the length"),
    "first sample": (Apply(lambda x: x - x[..., :1]), "fixed number of samples"),
    "last sample": (Apply(lambda x: x - x[..., -1:]), "fixed number of samples"),
    "wrapped": (Apply(lambda x: torch.cat([x[..., -2:], x], -1)), "not its padding"),
    "mask of the end": (
        Apply(lambda x: x * (torch.arange(x.shape[-1]) < x.shape[-1] - 2)),
        "depends on the length",
    ),
    "repeat": (Apply(lambda x: torch.cat([x, x], -1)), "end to end"),
    "overwrite": (Apply(overwrite_start), "stretch of time"),
    "one draw": (Apply(lambda x: x + torch.randn(4, 1)), "random and has no time axis"),
    "random integers": (Apply(lambda x: x + torch.randint(9, x.shape)), "random"),
    "huge factor": (nn.Upsample(scale_factor=1e7), "limits are 65536 samples"),
    "huge repeat": (Apply(lambda x: x.repeat_interleave(10**7, -1)), "limits are 65536 samples"),
    "huge stride": (nn.ConvTranspose1d(4, 4, 1, 10**7), "limits are 65536 samples"),
    "far end": (Apply(lambda x: x[..., : 10**9].tanh()), r"slice \[:1000000000\]"),
    "far start": (Apply(lambda x: x[..., -(10**9) :].tanh()), r"slice \[-1000000000:\]"),
    "complex logarithm": (Apply(lambda x: torch.complex(x, x).log().real), "complex signals"),
    "branch on data": (Apply(lambda x: x if x.max() > 0 else -x), "into Python"),
    "branch on parity": (Apply(lambda x: x.sin() if x.shape[-1] % 2 else x.cos()), "some lengths"),
    "selection": (Apply(lambda x: x[x > 0]), "shape needs the data"),
    "spectrum": (Apply(lambda x: torch.fft.irfft(torch.fft.rfft(x))), "whole signal"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_names_the_layer_and_the_reason(name):
    layer, reason = LAYERS[name]
    model = nn.ModuleDict({"first": nn.Conv1d(4, 4, 3, padding=1), "culprit": layer})
    with pytest.raises(ValueError, match=rf"cannot stream parts\.0\.culprit.*{reason}"):
        dilconv.stream(Apply(lambda x, m: m.culprit(m.first(x)), model), torch.randn(1, 4, 16))


@pytest.mark.parametrize(
    ("start", "end", "advice"),
    [(1000, 6000, "1000:-1000"), (None, 6000, ":-1000"), (-6000, None, "1000:")],
)
def test_a_crop_by_fixed_positions_is_blamed_on_the_slice(start, end, advice):
    layers = Apply(lambda x: x[..., start:end]), Apply(lambda x: x.permute(0, 2, 1))
    with pytest.raises(ValueError, match=rf"stream 1 \(Apply\): slice .* as in \[{advice}\]"):
        dilconv.stream(nn.Sequential(nn.Conv1d(4, 4, 1), *layers), torch.randn(1, 4, 7000))


def test_a_history_too_long_to_hold():
    model = nn.Sequential(nn.ConstantPad1d((10**7, 0), 0.0), nn.Conv1d(64, 1, 2, dilation=10**7))
    with pytest.raises(ValueError, match="more than 256 MiB"):
        dilconv.stream(nn.Sequential(nn.Conv1d(1, 64, 1), model), torch.randn(1, 1, 16))


@pytest.mark.parametrize("length", [16, 500])
def test_a_model_that_treats_short_signals_apart(length):
    with pytest.raises(ValueError, match="computes something else"):
        dilconv.stream(lambda x: x.sin() if x.shape[-1] > 99 else x, torch.randn(4, length))


def test_padding_to_one_multiple_and_at_once_to_another():
    def pad(x, multiple):
        return F.pad(x, (0, -x.shape[-1] % multiple))

    with pytest.raises(ValueError, match="follows no fixed rate"):
        dilconv.stream(lambda x: pad(pad(x, 5), 7), torch.randn(4, 16))


def test_a_result_that_hides_its_tensors():
    with pytest.raises(ValueError, match="has type SimpleNamespace"):
        dilconv.stream(lambda x: types.SimpleNamespace(audio=x), torch.randn(4, 16))


def test_a_model_of_one_length():
    with pytest.raises(ValueError, match=r"1 \(Linear\): it fails on inputs longer than the"):
        dilconv.stream(nn.Sequential(nn.Tanh(), nn.Linear(16, 16)), torch.randn(1, 4, 16))


@pytest.mark.parametrize(
    ("examples", "dim", "error", "message"),
    [
        ([], -1, ValueError, "needs an example"),
        ([torch.ones(3)], None, ValueError, "needs an example"),
        ([torch.ones(3)], 1, ValueError, "must have an axis 1"),
        ([torch.ones(2, 0)], -1, ValueError, "at least one sample"),
        ([torch.ones(3)], [0, 0], ValueError, "one entry for each"),
        ([torch.ones(3)], 0.5, TypeError, "dim takes integers"),
        ([[1.0, 2.0]], -1, TypeError, "must be a tensor"),
        ([torch.ones(3, device="meta")], -1, ValueError, "on the CPU"),
    ],
)
def test_bad_arguments(examples, dim, error, message):
    with pytest.raises(error, match=message):
        dilconv.stream(torch.tanh, *examples, dim=dim)
