"""Plays a 16-bit WAV file through a model a block at a time, as an audio callback would.

python examples/stream_wav.py input.wav output.wav [--block 64] [--weights amp.pt]

Without --weights the model is random, and only colours the sound.
"""

import argparse
import time
import wave
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dilconv

FULL_SCALE = 32768


class Amp(nn.Module):
    """An ordinary offline WaveNet. Nothing in it knows of chunks."""

    def __init__(self, channels: int = 8, layers: int = 8) -> None:
        super().__init__()
        self.entry, self.head = nn.Conv1d(1, channels, 1), nn.Conv1d(channels, 1, 1, bias=False)
        self.layers = nn.ModuleList(
            nn.Conv1d(channels, channels, 3, dilation=2**i) for i in range(layers)
        )

    def forward(self, audio: Tensor) -> Tensor:
        x = self.entry(audio)
        for i, layer in enumerate(self.layers):
            x = x + torch.tanh(layer(F.pad(x, (2 * 2**i, 0))))
        return torch.tanh(audio + self.head(x) / 4)


def decode(frames: bytes, channels: int) -> Tensor:
    """Each of the file's channels becomes one item of a batch."""
    samples = torch.frombuffer(bytearray(frames), dtype=torch.int16)
    return samples.view(-1, 1, channels).permute(2, 1, 0) / FULL_SCALE


def encode(audio: Tensor) -> bytes:
    samples = (audio * FULL_SCALE).round().clamp(-FULL_SCALE, FULL_SCALE - 1).to(torch.int16)
    return bytes(samples.permute(2, 1, 0).flatten().view(torch.uint8).tolist())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--block", type=int, default=64, help="samples at a time")
    parser.add_argument("--weights", help="a state dict of this file's Amp")
    args = parser.parse_args(arguments)
    if args.block < 1:
        parser.error("--block must be at least 1")

    torch.manual_seed(0)
    model = Amp()
    if args.weights:
        model.load_state_dict(torch.load(args.weights, weights_only=True))

    with wave.open(args.input, "rb") as source:
        if source.getsampwidth() != 2:
            parser.error(f"{args.input} must have 16-bit samples")
        channels, rate, busy = source.getnchannels(), source.getframerate(), 0.0
        live = dilconv.stream(model, torch.zeros(channels, 1, 1024))
        with wave.open(args.output, "wb") as target:
            target.setparams(source.getparams())
            while frames := source.readframes(args.block):
                chunk, start = decode(frames, channels), time.perf_counter()
                played = live(chunk)
                busy += time.perf_counter() - start
                target.writeframes(encode(played))
            target.writeframes(encode(live.flush()))
        seconds = source.getnframes() / rate
    print(f"{seconds:.2f} s of audio took {busy:.3f} s, with {live.latency} samples of delay")


if __name__ == "__main__":
    main()
