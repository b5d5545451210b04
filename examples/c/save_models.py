"""Saves a stream for play_wav.c and a model for segment_volume.c. Their weights are random.

python examples/c/save_models.py FOLDER
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import dilconv


class Amp(nn.Module):
    """An ordinary offline WaveNet, which looks 15 samples ahead."""

    def __init__(self, channels: int = 8) -> None:
        super().__init__()
        self.entry, self.head = nn.Conv1d(1, channels, 1), nn.Conv1d(channels, 1, 1, bias=False)
        self.layers = nn.ModuleList(
            nn.Conv1d(channels, channels, 3, padding=d, dilation=d) for d in (1, 2, 4, 8)
        )

    def forward(self, audio: Tensor) -> Tensor:
        x = self.entry(audio)
        for layer in self.layers:
            x = x + torch.tanh(layer(x))
        return torch.tanh(audio + self.head(x) / 4)


def segmenter(channels: int = 16, classes: int = 3) -> nn.Module:
    """Dilated 3D layers at full resolution, as in MeshNet."""
    layers: list[nn.Module] = []
    for d in (1, 2, 4, 2):
        layers.append(nn.Conv3d(channels if layers else 1, channels, 3, padding=d, dilation=d))
        layers += [nn.InstanceNorm3d(channels, affine=True), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv3d(channels, classes, 1)).eval()


def save_amp(model: nn.Module, path: Path) -> None:
    dilconv.save(dilconv.stream(model, torch.zeros(1, 1, 1024)), path)


def save_segmenter(model: nn.Module, path: Path) -> None:
    free = dict.fromkeys((2, 3, 4), torch.export.Dim.DYNAMIC)
    program = torch.export.export(model, (torch.zeros(1, 1, 24, 32, 40),), dynamic_shapes=(free,))
    dilconv.save(program, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    save_amp(Amp(), folder / "amp.dilconv")
    save_segmenter(segmenter(), folder / "segmenter.dilconv")


if __name__ == "__main__":
    main()
