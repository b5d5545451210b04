"""Small models and streams that hold every kind of step between them.

    python tests/runtime/saved_cases.py tests/runtime/formatN

saves them, with inputs and PyTorch's results, as the fixtures of a new format version. Those of
earlier versions stay as they are. The fuzzer starts from the same files.
"""

import functools
import io
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import dilconv

FREE = torch.export.Dim.DYNAMIC


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry, self.norm = nn.Conv2d(3, 16, 3, padding=2, dilation=2), nn.GroupNorm(4, 16)
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.project, self.up = nn.Conv2d(16, 8, 1), nn.ConvTranspose2d(8, 4, 3, 2)
        self.head = nn.Conv2d(11, 3, 3, padding=1)

    def forward(self, image):
        x = F.max_pool2d(F.silu(self.norm(self.entry(image))), 3, 2, 1)
        x = self.project(F.relu(self.depthwise(x)) + x)
        x = x * torch.sigmoid(x.mean((2, 3), keepdim=True))
        large = F.interpolate(x, image.shape[2:], mode="bilinear")
        scores = self.head(torch.cat([large, image], 1))
        return scores.softmax(1), F.avg_pool2d(self.up(x), 2)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(7, 8), nn.LayerNorm(8)
        self.conv, self.linear = nn.Conv1d(8, 8, 5, padding=4, dilation=2), nn.Linear(8, 4)

    def forward(self, ids, gain):
        x = self.norm(self.table(ids)) + torch.arange(ids.shape[1])[:, None] / 16
        x = self.linear(F.gelu(self.conv(x.transpose(1, 2))).transpose(1, 2)) * gain
        windows = x[:, 1:].unfold(1, 3, 2).amax(-1)
        return windows.flatten(1), x.argmax(-1), gain.expand(ids.shape[0], 4) > 0


class Volume(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv3d(1, 6, 3, padding=1), nn.InstanceNorm3d(6, affine=True)
        self.second, self.slope = nn.Conv3d(6, 4, 3, (1, 2, 1), 2, 2, groups=2), nn.PReLU(4)

    def forward(self, volume):
        x = self.slope(self.second(F.leaky_relu(self.norm(self.first(volume)))))
        return (F.interpolate(F.pad(x, (1, 2, 0, 0, 0, 0), "reflect"), scale_factor=2.0),)


class Branches(nn.Module):
    """No step reads another's result, so the fuzzer may change any shape and still be heard."""

    def __init__(self):
        super().__init__()
        self.planes = nn.ModuleList(
            [
                nn.Conv2d(8, 8, 3, padding=2, dilation=2),
                nn.Conv2d(8, 8, 3, 2, 1, groups=8),
                nn.Conv2d(8, 4, (1, 2), groups=2),
                nn.ConvTranspose2d(8, 2, 3, 2, 1, 1, dilation=2),
                nn.MaxPool2d(3, 2, 1, 2, ceil_mode=True),
                nn.AvgPool2d(3, 1, 1, count_include_pad=False),
                nn.AdaptiveAvgPool2d(5),
                nn.Upsample(size=(7, 20), mode="bicubic"),
            ]
        )
        self.lines = nn.ModuleList([nn.Conv1d(8, 8, 21, padding=10), nn.AvgPool1d(4, 3)])

    def forward(self, x):
        results = [layer(x) for layer in self.planes] + [layer(x[:, :, 0]) for layer in self.lines]
        views = x.unfold(3, 3, 2), x.flip(3), x[:, :1].expand(2, 3, -1, -1), x.permute(2, 0, 3, 1)
        return *results, *views, x.amin((1, 3)), x.sum(2), (x * 9).to(torch.int8)


class Gradients(nn.Module):
    """A model that takes derivatives by itself has the steps of training."""

    def forward(self, x):
        through = torch.ops.aten.silu_backward(x.flip(1), x)
        weights = nn.grad.conv2d_weight(x, (8, 8, 3, 2), through[..., 1:], padding=(1, 0))
        spread = torch.ops.aten._adaptive_avg_pool2d_backward(x[..., :4], x)
        return through, through.mean((0, 2)), (through * x).sum(1), weights, spread


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv1d(1, 8, 4, 2, 1, padding_mode="reflect")
        self.depthwise = nn.Conv1d(8, 8, 3, padding=3, dilation=3, groups=8)
        self.norm, self.up = nn.LayerNorm(8), nn.ConvTranspose1d(8, 2, 4, 2, 1)

    def forward(self, audio, gain):
        x = torch.tanh(self.down(audio))
        x = self.norm((x + self.depthwise(x)).transpose(1, 2)).transpose(1, 2)
        return self.up(x * gain.exp()), F.max_pool1d(x, 3, 1, 1).cumsum(-1)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.lstm = nn.GRU(7, 8, batch_first=True), nn.LSTM(8, 7, batch_first=True)
        self.window = nn.Buffer(torch.hamming_window(12))

    def forward(self, audio):
        spectrum = torch.stft(audio, 12, 4, window=self.window, return_complex=True)
        mask = self.lstm(self.gru(spectrum.abs().mT)[0])[0].sigmoid().mT
        clean = torch.istft(spectrum * mask, 12, 4, window=self.window)
        return (clean + 1e-7 * torch.randn_like(clean),)


class Codes(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(7, 4), nn.Conv1d(4, 5, 3, padding=1)

    def forward(self, ids):
        x = self.conv(self.table(ids).mT) + (torch.arange(ids.shape[1]) / 16).sin()
        return x.repeat_interleave(2, -1), x.argmax(1)


def _image(n):
    return (torch.randn(n % 2 + 2, 3, n, n + 3),)


def _tokens(n):
    return torch.randint(7, (2, n)), torch.randn(4)


def _volume(n):
    return (torch.randn(1, 1, 5, n, 6),)


def _branches(n):
    return (torch.randn(1, 8, 10, n),)


def _audio(n):
    return torch.randn(1, 1, 4 * n), torch.randn(8, 1)


# The model, its inputs for some size, and their free axes.
MODELS = {
    "image": (Image, _image, ({0: FREE, 2: FREE, 3: FREE},)),
    "tokens": (Tokens, _tokens, ({1: FREE}, None)),
    "volume": (Volume, _volume, ({3: FREE},)),
    "branches": (Branches, _branches, ({3: FREE},)),
    "gradients": (Gradients, _branches, ({3: FREE},)),
    "spectra": (Denoiser, lambda n: (torch.randn(n // 3, 48),), ({0: FREE},)),
}
# The same, with their time axes.
STREAMS = {
    "codec": (Codec, _audio, (-1, None)),
    "denoiser": (Denoiser, lambda n: (torch.randn(1, 4 * n),), -1),
    "codes": (Codes, lambda n: (torch.randint(7, (2, n)),), -1),
}


def saved(thing):
    dilconv.save(thing, file := io.BytesIO())
    return file.getvalue()


@functools.cache
def case(name):
    """The model, a function that makes its inputs, and its file."""
    kind, inputs, axes = (MODELS | STREAMS)[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, examples = kind().eval().requires_grad_(False), inputs(12)
    if name in STREAMS:
        return model, inputs, saved(dilconv.stream(model, *examples, dim=axes))
    return model, inputs, saved(torch.export.export(model, examples, dynamic_shapes=axes))


def played(live, inputs, lengths=(5, 1, 0, 17)):
    """A stream's whole results. The first input is cut into chunks, and the others are settings."""
    signal, *settings = inputs
    pieces = []
    while signal.shape[-1]:
        length = lengths[len(pieces) % len(lengths)]
        pieces.append(live(signal[..., :length], *settings))
        signal = signal[..., length:]
    return [torch.cat(parts, -1) for parts in zip(*pieces, live.flush(), strict=True)]


def assert_close(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    folder.mkdir()
    torch.manual_seed(0)
    for name in MODELS | STREAMS:
        model, inputs, data = case(name)
        (folder / f"{name}.dilconv").write_bytes(data)
        results[name] = (given := inputs(9)), model(*given)
    torch.save(results, folder / "results.pt")
