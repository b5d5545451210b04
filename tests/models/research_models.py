"""Small audio models in the style of published ones, whose own packages are not installed."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn


class Snake(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.alpha = nn.Parameter(0.5 + torch.rand(1, channels, 1))

    def forward(self, x):
        flat = x.reshape(x.shape[0], x.shape[1], -1)
        return (flat + torch.sin(self.alpha * flat).pow(2) / (self.alpha + 1e-9)).reshape(x.shape)


class AddNoise(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Conv1d(channels, channels, 1, bias=False)

    def forward(self, x):
        batch, _, length = x.shape
        return x + torch.randn((batch, 1, length), device=x.device, dtype=x.dtype) * self.gain(x)


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        if (margin := (x.shape[-1] - y.shape[-1]) // 2) > 0:
            x = x[..., margin:-margin]
        return x + y


class NoisyDecoder(nn.Sequential):
    """As SNAC's: Snake, depthwise residual units, and noise after each upsampling."""

    def __init__(self, channels=32, rates=(8, 3, 2)):
        layers = [nn.Conv1d(16, 16, 7, padding=3, groups=16), nn.Conv1d(16, channels, 1)]
        for rate in rates:
            wide, channels = channels, channels // 2
            up = nn.ConvTranspose1d(wide, channels, 2 * rate, rate, math.ceil(rate / 2), rate % 2)
            layers += [Snake(wide), up, AddNoise(channels)]
            for dilation in (1, 3, 9):
                depthwise = nn.Conv1d(channels, channels, 7, 1, 3 * dilation, dilation, channels)
                mixer = nn.Conv1d(channels, channels, 1)
                layers.append(Residual(Snake(channels), depthwise, Snake(channels), mixer))
        super().__init__(*layers, Snake(channels), nn.Conv1d(channels, 1, 7, padding=3), nn.Tanh())


def half_step(x, zeros=8):
    """The samples halfway between these, by a windowed sinc. It gives one more than it takes."""
    times = torch.linspace(0.5 - zeros, zeros - 0.5, 2 * zeros, dtype=torch.float64)
    window = torch.hann_window(4 * zeros + 1, periodic=False, dtype=torch.float64)[1::2]
    kernel = (times.sinc() * window).view(1, 1, -1).to(x)
    return F.conv1d(x.reshape(-1, 1, x.shape[-1]), kernel, padding=zeros).view(*x.shape[:-1], -1)


class WaveformDenoiser(nn.Module):
    """As the causal Demucs: a gated U-Net around an LSTM, at twice the sampling rate."""

    def __init__(self, widths=(1, 4, 8, 16)):
        super().__init__()
        self.encoders, self.decoders = nn.ModuleList(), nn.ModuleList()
        for narrow, wide in itertools.pairwise(widths):
            gates = [nn.Sequential(nn.Conv1d(wide, 2 * wide, 1), nn.GLU(1)) for _ in range(2)]
            self.encoders.append(nn.Sequential(nn.Conv1d(narrow, wide, 8, 4), nn.ReLU(), gates[0]))
            last = nn.ReLU() if narrow > 1 else nn.Identity()
            up = nn.ConvTranspose1d(wide, narrow, 8, 4)
            self.decoders.insert(0, nn.Sequential(gates[1], up, last))
        self.recurrent = nn.LSTM(widths[-1], widths[-1], 2)

    def whole_length(self, length):
        """The least that leaves no sample over in any layer."""
        length = math.ceil(length * 2)
        for _ in self.encoders:
            length = max(math.ceil((length - 8) / 4) + 1, 1)
        for _ in self.encoders:
            length = (length - 1) * 4 + 8
        return int(math.ceil(length / 2))  # noqa: RUF046 (such models spell it so)

    def forward(self, audio):
        length = audio.shape[-1]
        x = F.pad(audio, (0, self.whole_length(length) - length))
        x = torch.stack([x, half_step(x)[..., 1:]], -1).flatten(-2)
        skips = []
        for encoder in self.encoders:
            skips.append(x := encoder(x))
        x = self.recurrent(x.permute(2, 0, 1))[0].permute(1, 2, 0)
        for decoder in self.decoders:
            x = decoder(x + skips.pop()[..., : x.shape[-1]])
        if x.shape[-1] % 2:
            x = F.pad(x, (0, 1))
        return ((x[..., ::2] + half_step(x[..., 1::2])[..., :-1]) / 2)[..., :length]
