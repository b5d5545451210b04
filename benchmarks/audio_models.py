"""Audio models as their authors write them for offline use, with random weights."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

AMP_DILATIONS = tuple(2**i for i in range(10))


class AmpLayer(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 3, dilation=dilation)
        self.mixer = nn.Conv1d(1, channels, 1, bias=False)
        self.residual = nn.Conv1d(channels, channels, 1)
        self.history = 2 * dilation

    def forward(self, x: Tensor, audio: Tensor) -> tuple[Tensor, Tensor]:
        y = self.conv(x)
        y = torch.tanh(y + self.mixer(audio)[..., -y.shape[-1] :])
        return x[..., self.history :] + self.residual(y), y


class AmpStack(nn.Module):
    def __init__(self, inputs: int, channels: int, outputs: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.entry = nn.Conv1d(inputs, channels, 1, bias=False)
        self.layers = nn.ModuleList(AmpLayer(channels, dilation) for dilation in dilations)
        self.head = nn.Conv1d(channels, outputs, 1)


class Amp(nn.Module):
    """A guitar amp's WaveNet: stacks of 16 and 8 channels, on an input that is padded once."""

    def __init__(self, dilations: Sequence[int] = AMP_DILATIONS) -> None:
        super().__init__()
        self.stacks: Any = nn.ModuleList(
            [AmpStack(1, 16, 8, dilations), AmpStack(16, 8, 1, dilations)]
        )
        self.history = 4 * sum(dilations)

    def forward(self, audio: Tensor) -> Tensor:
        length = audio.shape[-1]
        x = audio = torch.cat([torch.zeros(len(audio), 1, self.history).to(audio), audio], -1)
        total = None
        for stack in self.stacks:
            x = stack.entry(x)
            for layer in stack.layers:
                x, skip = layer(x, audio)
                total = skip[..., -length:] if total is None else total + skip[..., -length:]
            total = stack.head(total)
        assert total is not None
        return total

    def operations(self) -> int:
        """For each sample. The last layer's residual feeds nothing."""
        weights = [layer.weight for layer in self.modules() if isinstance(layer, nn.Conv1d)]
        unused = self.stacks[-1].layers[-1].residual.weight
        return 2 * (sum(weight.numel() for weight in weights) - unused.numel())


class CachedAmp(nn.Module):
    """The same model, rewritten by hand to take and return each layer's latest inputs."""

    def __init__(self, amp: Amp) -> None:
        super().__init__()
        self.stacks = amp.stacks

    def empty_caches(self) -> list[Tensor]:
        layers = [layer for stack in self.stacks for layer in stack.layers]
        return [torch.zeros(1, layer.conv.in_channels, layer.history) for layer in layers]

    def forward(self, audio: Tensor, *caches: Tensor) -> tuple[Tensor, ...]:
        x, total, kept = audio, None, list[Tensor]()
        for stack in self.stacks:
            x = stack.entry(x)
            for layer in stack.layers:
                window = torch.cat([caches[len(kept)], x], -1)
                kept.append(window[..., -layer.history :])
                y = torch.tanh(layer.conv(window) + layer.mixer(audio))
                x, total = x + layer.residual(y), y if total is None else total + y
            total = stack.head(total)
        assert total is not None
        return total, *kept


class VocoderBlock(nn.Module):
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.pairs: Any = nn.ModuleList(
            nn.ModuleList(
                nn.Conv1d(channels, channels, taps, dilation=d, padding=d * (taps // 2))
                for d in (dilation, 1)
            )
            for dilation in (1, 3, 5)
        )

    def forward(self, x: Tensor) -> Tensor:
        for first, second in self.pairs:
            x = x + second(F.leaky_relu(first(F.leaky_relu(x, 0.1)), 0.1))
        return x


class Vocoder(nn.Module):
    """HiFi-GAN's generator: with rates of 8, 8, 2 and 2, V1 has 512 channels and V2 128."""

    def __init__(self, channels: int, rates: Sequence[int]) -> None:
        super().__init__()
        self.entry = nn.Conv1d(80, channels, 7, padding=3)
        self.upsamplers = nn.ModuleList()
        self.blocks: Any = nn.ModuleList()
        for rate in rates:
            channels //= 2
            self.upsamplers.append(
                nn.ConvTranspose1d(2 * channels, channels, 2 * rate, rate, rate // 2)
            )
            self.blocks.append(nn.ModuleList(VocoderBlock(channels, taps) for taps in (3, 7, 11)))
        self.exit = nn.Conv1d(channels, 1, 7, padding=3)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.entry(frames)
        for upsampler, (first, second, third) in zip(self.upsamplers, self.blocks, strict=True):
            x = upsampler(F.leaky_relu(x, 0.1))
            x = (first(x) + second(x) + third(x)) / 3
        return torch.tanh(self.exit(F.leaky_relu(x)))


class SpectralDenoiser(nn.Module):
    """A convolutional-recurrent network that masks a spectrogram, causal along its frames."""

    def __init__(self, size: int = 512, channels: int = 8, depth: int = 5) -> None:
        super().__init__()
        widths = [2, *(channels << min(level, 2) for level in range(depth))]
        pairs = list(itertools.pairwise(widths))
        self.encoders = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, (2, 3), (1, 2), (0, 1)), nn.BatchNorm2d(b), nn.ELU())
            for a, b in pairs
        )
        features = widths[-1] * ((size >> depth + 1) + 1)
        self.recurrent = nn.GRU(features, features, 2, batch_first=True)
        self.decoders = nn.ModuleList(
            nn.ConvTranspose2d(2 * b, a, (1, 3), (1, 2), (0, 1)) for a, b in reversed(pairs)
        )
        self.window: Tensor
        self.register_buffer("window", torch.hann_window(size).sqrt())

    def mask(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """From real and imaginary parts by frames and bins, and with the state after them.

        `state` is each encoder's previous frame and the GRU's state, or else empty.
        """
        skips, kept = list[Tensor](), []
        for level, encoder in enumerate(self.encoders):
            kept.append(x[:, :, -1:])
            x = encoder(torch.cat([state[level], x], 2) if state else F.pad(x, (0, 0, 1, 0)))
            skips.append(x)
        y, last = self.recurrent(x.transpose(1, 2).flatten(2), state[-1] if state else None)
        x = y.unflatten(2, (x.shape[1], -1)).transpose(1, 2)
        for decoder in self.decoders:
            x = decoder(torch.cat([x, skips.pop()], 1))
            x = F.elu(x) if skips else x.tanh()
        return x, *kept, last

    def forward(self, audio: Tensor) -> Tensor:
        size = len(self.window)
        spectrum = torch.stft(audio, size, size // 2, window=self.window, return_complex=True)
        mask = self.mask(torch.stack([spectrum.real.mT, spectrum.imag.mT], 1), ())[0]
        masked = spectrum * torch.complex(mask[:, 0], mask[:, 1]).mT
        return torch.istft(masked, size, size // 2, window=self.window, length=audio.shape[-1])


class CachedDenoiser(nn.Module):
    """The same model, rewritten by hand for one frame of a spectrum, with explicit state."""

    def __init__(self, denoiser: SpectralDenoiser) -> None:
        super().__init__()
        self.denoiser = denoiser

    def empty_caches(self) -> list[Tensor]:
        frame = torch.zeros(1, 2, 1, len(self.denoiser.window) // 2 + 1)
        return [torch.zeros_like(x) for x in self.denoiser.mask(frame, ())[1:]]

    def forward(self, frame: Tensor, *caches: Tensor) -> tuple[Tensor, ...]:
        mask, *kept = self.denoiser.mask(frame, caches)
        (a, b), (c, d) = frame.unbind(1), mask.unbind(1)
        return torch.stack([a * c - b * d, a * d + b * c], 1), *kept


class CodecBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.narrow, self.widen = (
            nn.Conv1d(channels, channels // 2, 3),
            nn.Conv1d(channels // 2, channels, 1),
        )
        self.shortcut = nn.Conv1d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.narrow(F.pad(F.elu(x), (2, 0), "reflect"))
        return self.shortcut(x) + self.widen(F.elu(y))


class CodecDecoder(nn.Module):
    """EnCodec's causal decoder. At 24 kHz it has 512 channels, and rates of 8, 5, 4 and 2."""

    def __init__(self, channels: int, rates: Sequence[int]) -> None:
        super().__init__()
        self.entry, self.recurrent = nn.Conv1d(128, channels, 7), nn.LSTM(channels, channels, 2)
        self.upsamplers: Any = nn.ModuleList()
        self.blocks = nn.ModuleList()
        for rate in rates:
            channels //= 2
            self.upsamplers.append(nn.ConvTranspose1d(2 * channels, channels, 2 * rate, rate))
            self.blocks.append(CodecBlock(channels))
        self.exit = nn.Conv1d(channels, 1, 7)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.entry(F.pad(frames, (6, 0), "reflect")).permute(2, 0, 1)
        x = (self.recurrent(x)[0] + x).permute(1, 2, 0)
        for upsampler, block in zip(self.upsamplers, self.blocks, strict=True):
            x = block(upsampler(F.elu(x))[..., : -upsampler.stride[0]])
        return self.exit(F.pad(F.elu(x), (6, 0), "reflect"))
