"""The layers that suites measure: a table of them, random ones, and their tensors."""

import dataclasses
import math
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

TABLE = Path(__file__).with_name("layers.csv")
FORMATS = ("first", "last")  # where the channels lie in memory
Sizes = tuple[int, ...]


def in_format(tensor: Tensor, memory_format: str) -> Tensor:
    if memory_format == "first":
        return tensor.contiguous()
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    family: str
    batch: int
    in_channels: int
    out_channels: int
    size: Sizes
    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    padding: Sizes
    groups: int = 1
    bias: bool = False

    @classmethod
    def parse(cls, line: str) -> "Layer":
        """From a line of the table. One number serves every axis; `3x1` gives each its own."""
        name, family, batch, in_channels, out_channels, *sizes, groups, bias = line.split(",")
        size, *rest = (tuple(map(int, text.split("x"))) for text in sizes)
        kernel, stride, dilation, padding = (v * len(size) if len(v) == 1 else v for v in rest)
        counts = int(batch), int(in_channels), int(out_channels)
        geometry = size, kernel, stride, dilation, padding
        return cls(name, family, *counts, *geometry, int(groups), bool(int(bias)))

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def geometry(self) -> tuple[Sizes, Sizes, Sizes, int]:
        """The arguments of a convolution that follow its bias."""
        return self.stride, self.padding, self.dilation, self.groups

    def _axes(self) -> Iterator[tuple[int, int, int, int, int]]:
        return zip(self.size, self.kernel, self.stride, self.dilation, self.padding, strict=True)

    @property
    def shapes(self) -> tuple[Sizes, Sizes, Sizes]:
        """Of the input, the weight and the output."""
        output = [(n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, d, p in self._axes()]
        return (
            (self.batch, self.in_channels, *self.size),
            (self.out_channels, self.in_channels // self.groups, *self.kernel),
            (self.batch, self.out_channels, *output),
        )

    @property
    def elements(self) -> int:
        """How many one pass must read or write."""
        return sum(map(math.prod, self.shapes))

    @property
    def operations(self) -> int:
        """The multiplications and additions of one direct pass, less the taps in the padding."""
        live = (
            sum(0 <= o * s + t * d - p < n for o in range(outputs) for t in range(k))
            for outputs, (n, k, s, d, p) in zip(self.shapes[2][2:], self._axes(), strict=True)
        )
        pairs = self.out_channels * self.in_channels // self.groups
        return 2 * self.batch * pairs * math.prod(live)

    def tensors(self, dtype: torch.dtype, device: str) -> "Tensors":
        torch.manual_seed(0)
        if dtype == torch.int8:
            drawn = [torch.randint(-64, 64, s, dtype=dtype, device=device) for s in self.shapes]
        else:
            drawn = [torch.empty(s, device=device).uniform_(-1, 1).to(dtype) for s in self.shapes]
        bias_dtype = torch.float32 if dtype == torch.int8 else dtype
        bias = torch.randn(self.out_channels, dtype=bias_dtype, device=device)
        return Tensors(drawn[0], drawn[1], drawn[2], bias)

    def filling_a_gpu(self) -> "Layer":
        """The table's batches suit a small CPU. This one's holds about 2^25 activations."""
        input, _, output = map(math.prod, self.shapes)
        factor = min(32, max(1, (1 << 25) // max(input, output)))
        return dataclasses.replace(self, batch=self.batch * factor)

    def shrunk(self) -> "Layer":
        """A tiny layer of the same kind, to try a suite out."""
        depthwise = self.groups == self.in_channels
        return dataclasses.replace(
            self,
            batch=1,
            in_channels=4,
            out_channels=4,
            groups=4 if depthwise else min(self.groups, 2),
            size=(6,) * self.rank,
            kernel=tuple(min(k, 3) for k in self.kernel),
            dilation=tuple(min(d, 2) for d in self.dilation),
            padding=tuple(min(p, 2) for p in self.padding),
        )


@dataclasses.dataclass
class Tensors:
    input: Tensor
    weight: Tensor
    output: Tensor  # random values in the output's shape: its gradient, or a side input
    bias: Tensor

    def in_format(self, memory_format: str) -> "Tensors":
        input, weight, output = (
            in_format(tensor, memory_format) for tensor in (self.input, self.weight, self.output)
        )
        return Tensors(input, weight, output, self.bias)


def read_table(path: Path) -> list[Layer]:
    return [Layer.parse(line) for line in path.read_text().split()[1:]]


def first_of_each_family(layers: list[Layer]) -> list[Layer]:
    families: dict[str, Layer] = {}
    for layer in layers:
        families.setdefault(layer.family, layer)
    return list(families.values())


def random_layers(count: int, seed: int = 0) -> list[Layer]:
    """Same-padded layers of every rank, each a few milliseconds of work."""
    draw = random.Random(seed)
    layers: list[Layer] = []
    while len(layers) < count:
        rank = draw.choice((1, 2, 2, 2, 3))
        channels = draw.choices((3, 5, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512), k=2)
        groups = draw.choice((1, 1, 1, 1, 4, channels[0]))
        if groups == channels[0]:
            channels[1] = groups
        side = draw.randint(*{1: (200, 8000), 2: (14, 160), 3: (8, 48)}[rank])
        kernel = draw.choice((1, 3, 3, 3, 3, 5, 7))
        stride = draw.choice((1, 1, 1, 1, 2))
        dilation = draw.choice((1, 2, 2, 3, 4, 6, 8, 12, 16))
        size = "x".join([str(side)] * rank)
        fields = (draw.choice((1, 1, 2, 4, 8)), *channels, size, kernel, stride, dilation)
        line = ",".join(map(str, (*fields, kernel // 2 * dilation, groups, 0)))
        layer = Layer.parse(f"random{len(layers)},random,{line}")
        divides = all(c % groups == 0 for c in channels)
        if divides and 2e7 < layer.operations < 1e9 and layer.elements < 4e6:
            layers.append(layer)
    return layers
