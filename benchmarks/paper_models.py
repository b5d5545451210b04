"""Networks that no model library builds, written from their papers' descriptions."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def meshnet(channels: int = 15, classes: int = 3) -> nn.Module:
    """MeshNet segments a whole brain volume with one narrow chain that never downsamples."""
    layers: list[nn.Module] = []
    for dilation in (1, 2, 4, 8, 16, 8, 4, 2, 1):
        inputs = channels if layers else 1
        conv = nn.Conv3d(inputs, channels, 3, padding=dilation, dilation=dilation)
        layers += [conv, nn.InstanceNorm3d(channels, affine=True), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Conv3d(channels, classes, 1))


class GlobalLayerNorm(nn.Module):
    """Normalises over channels and time together, in the plain ops that separators use for it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels, 1))
        self.bias = nn.Parameter(torch.zeros(channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean((1, 2), keepdim=True)
        variance = (x - mean).pow(2).mean((1, 2), keepdim=True)
        return self.gain * (x - mean) / torch.sqrt(variance + 1e-8) + self.bias


class SeparatorBlock(nn.Module):
    def __init__(self, channels: int, hidden: int, dilation: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(channels, hidden, 1),
            nn.PReLU(),
            GlobalLayerNorm(hidden),
            nn.Conv1d(hidden, hidden, 3, padding=dilation, dilation=dilation, groups=hidden),
            nn.PReLU(),
            GlobalLayerNorm(hidden),
        )
        self.residual = nn.Conv1d(hidden, channels, 1)
        self.skip = nn.Conv1d(hidden, channels, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = self.body(x)
        return x + self.residual(y), self.skip(y)


class ConvTasNet(nn.Module):
    """Conv-TasNet in its best non-causal size. It splits a waveform into two speakers' own."""

    def __init__(self, filters: int = 512, channels: int = 128, hidden: int = 512) -> None:
        super().__init__()
        self.speakers = 2
        self.encoder = nn.Conv1d(1, filters, 16, stride=8, bias=False)
        self.entry = nn.Sequential(GlobalLayerNorm(filters), nn.Conv1d(filters, channels, 1))
        dilations = 3 * [2**i for i in range(8)]
        self.blocks = nn.ModuleList(SeparatorBlock(channels, hidden, d) for d in dilations)
        self.masks = nn.Sequential(
            nn.PReLU(), nn.Conv1d(channels, self.speakers * filters, 1), nn.Sigmoid()
        )
        self.decoder = nn.ConvTranspose1d(filters, 1, 16, stride=8, bias=False)

    def forward(self, mixture: Tensor) -> Tensor:
        encoded = self.encoder(mixture).relu()
        batch, filters, frames = encoded.shape
        x, total = self.entry(encoded), 0
        for block in self.blocks:
            x, skip = block(x)
            total = total + skip
        sources = self.masks(total).view(batch, self.speakers, filters, frames) * encoded[:, None]
        return self.decoder(sources.view(-1, filters, frames)).view(batch, self.speakers, -1)


def _conv_norm_relu(inputs: int, outputs: int, dilation: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _halved(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 2, ceil_mode=True)


def _resized_like(x: Tensor, other: Tensor) -> Tensor:
    if x.shape[2:] == other.shape[2:]:
        return x
    return F.interpolate(x, other.shape[2:], mode="bilinear")


class ResidualU(nn.Module):
    """A U-Net with a residual path. Its levels are pooled, or on small maps dilated instead."""

    def __init__(self, inputs: int, levels: int, pools: bool, inner: int, outputs: int) -> None:
        super().__init__()
        self.pools = pools
        *dilations, deepest = [1] * (levels - 1) + [2] if pools else [2**i for i in range(levels)]
        widths = [outputs] + [inner] * (levels - 2)
        sizes = list(zip(widths, dilations, strict=True))
        self.entry = _conv_norm_relu(inputs, outputs)
        self.down = nn.ModuleList(_conv_norm_relu(width, inner, d) for width, d in sizes)
        self.bottom = _conv_norm_relu(inner, inner, deepest)
        self.up = nn.ModuleList(_conv_norm_relu(2 * inner, width, d) for width, d in sizes[::-1])

    def forward(self, x: Tensor) -> Tensor:
        x = entered = self.entry(x)
        skips: list[Tensor] = []
        for layer in self.down:
            x = layer(_halved(x) if self.pools and skips else x)
            skips.append(x)
        x = self.bottom(x)
        for layer in self.up:
            skip = skips.pop()
            x = layer(torch.cat([_resized_like(x, skip), skip], 1))
        return x + entered


class U2Net(nn.Module):
    """The small U2-Net, a U-Net of U-Nets. It gives an image's map of salient objects."""

    def __init__(self, inner: int = 16, channels: int = 64) -> None:
        super().__init__()
        stages = [(7, True), (6, True), (5, True), (4, True), (4, False), (4, False)]
        self.down = nn.ModuleList(
            ResidualU(channels if i else 3, *stage, inner, channels)
            for i, stage in enumerate(stages)
        )
        self.up = nn.ModuleList(
            ResidualU(2 * channels, *stage, inner, channels) for stage in reversed(stages[:-1])
        )
        self.sides = nn.ModuleList(nn.Conv2d(channels, 1, 3, padding=1) for _ in stages)
        self.merge = nn.Conv2d(len(stages), 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.down:
            skips.append(stage(_halved(skips[-1]) if skips else image))
        decoded = [skips.pop()]
        for stage in self.up:
            skip = skips.pop()
            decoded.append(stage(torch.cat([_resized_like(decoded[-1], skip), skip], 1)))
        maps = [_resized_like(side(decoded[i]), image) for i, side in enumerate(self.sides)]
        return self.merge(torch.cat(maps, 1)).sigmoid()


class SpliceUnit(nn.Module):
    def __init__(self, channels: int, taps: int, dilation: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        padding = dilation * (taps // 2)
        for _ in range(2):
            conv = nn.Conv1d(channels, channels, taps, padding=padding, dilation=dilation)
            self.body.extend([nn.BatchNorm1d(channels), nn.ReLU(), conv])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class SpliceAI(nn.Module):
    """SpliceAI-10k classifies each base of a DNA sequence that has 5,000 more on either side."""

    def __init__(
        self,
        channels: int = 32,
        kernels: Sequence[tuple[int, int]] = ((11, 1), (11, 4), (21, 10), (41, 25)),
    ) -> None:
        super().__init__()
        units = 4  # for each kernel, which is its taps and its dilation
        self.entry = nn.Conv1d(4, channels, 1)
        self.groups = nn.ModuleList(
            nn.Sequential(*(SpliceUnit(channels, *kernel) for _ in range(units)))
            for kernel in kernels
        )
        self.entry_skip = nn.Conv1d(channels, channels, 1)
        self.skips = nn.ModuleList(nn.Conv1d(channels, channels, 1) for _ in kernels)
        self.head = nn.Conv1d(channels, 3, 1)
        self.context = units * sum((taps - 1) * dilation for taps, dilation in kernels)

    def forward(self, bases: Tensor) -> Tensor:
        x = self.entry(bases)
        total = self.entry_skip(x)
        for group, skip in zip(self.groups, self.skips, strict=True):
            x = group(x)
            total = total + skip(x)
        return self.head(total[..., self.context : -self.context]).softmax(1)
