"""The layers that suites measure: their geometry, their tensors, and random ones."""

import dataclasses
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

FORMATS = ("first", "last")  # where the channels lie in memory
Sizes = tuple[int, ...]
# A table's columns in their usual order, each with what an empty cell stands for.
COLUMNS = {
    "name": "",
    "family": "other",
    "batch": "1",
    "in_channels": "",
    "out_channels": "",
    "size": "",
    "kernel": "",
    "stride": "1",
    "dilation": "1",
    "padding": "0",
    "groups": "1",
    "bias": "0",
    "transposed": "0",
    "output_padding": "0",
}
_FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


def _numbers(column: str, text: str, counts: Sizes) -> Sizes:
    """One whole number, or several with `x` between, as many as one of `counts`."""
    least = 0 if column.endswith("padding") else 1
    parts = [
        part.strip().removesuffix(".0")
        for part in text.lower().replace("\N{MULTIPLICATION SIGN}", "x").split("x")
    ]
    if len(parts) not in counts or not all(p.isdecimal() and int(p) >= least for p in parts):
        several = f", or {counts[-1]} of them with x between" if counts[-1] > 1 else ""
        raise ValueError(f"{column} must be a whole number from {least} up{several}, got {text!r}")
    return tuple(map(int, parts))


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
    transposed: bool = False
    output_padding: Sizes = (0,)

    @classmethod
    def from_cells(cls, cells: Mapping[str, str]) -> "Layer":
        """From a row of a table. One number serves every axis; `3x1` gives each its own.

        A layer without a name is called by its columns.
        """
        texts = {column: cells.get(column) or default for column, default in COLUMNS.items()}
        fields: dict[str, Any] = {**texts, "size": _numbers("size", texts["size"], (1, 2, 3))}
        rank = len(fields["size"])
        for column in ("batch", "in_channels", "out_channels", "groups"):
            (fields[column],) = _numbers(column, texts[column], (1,))
        for column in ("kernel", "stride", "dilation", "padding", "output_padding"):
            sizes = _numbers(column, texts[column], (1, rank))
            fields[column] = sizes * (rank // len(sizes))
        for column in ("bias", "transposed"):
            if texts[column].lower() not in _FLAGS:
                raise ValueError(f"{column} must be 0 or 1, got {texts[column]!r}")
            fields[column] = _FLAGS[texts[column].lower()]
        layer = cls(**fields)
        layer._check()
        return layer if layer.name else dataclasses.replace(layer, name=layer.columns)

    @classmethod
    def parse(cls, line: str) -> "Layer":
        """From cells in the usual order. The last ones may be left out."""
        return cls.from_cells(dict(zip(COLUMNS, line.split(","), strict=False)))

    def _check(self) -> None:
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(f"groups must divide both channel counts, got {self.groups}")
        limits = map(max, self.stride, self.dilation) if self.transposed else [1] * self.rank
        if any(extra >= limit for extra, limit in zip(self.output_padding, limits, strict=True)):
            raise ValueError("output_padding needs a transposed layer with a larger stride")
        if min(self.output_size) < 1:
            raise ValueError(f"size, kernel and padding leave no output: {self.output_size}")

    @property
    def columns(self) -> str:
        """Its cells in a table, from `batch` on."""

        def cell(column: str) -> str:
            value = getattr(self, column)
            if not isinstance(value, tuple):
                return str(int(value))
            alike = column != "size" and len(set(value)) == 1
            return "x".join(map(str, value[:1] if alike else value))

        names = list(COLUMNS)[2 : None if self.transposed else -2]
        return ",".join(map(cell, names))

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def function(self) -> str:
        """Its name in `torch.nn.functional`."""
        return f"conv{'_transpose' * self.transposed}{self.rank}d"

    @property
    def geometry(self) -> tuple[Any, ...]:
        """The arguments of that function that follow the bias."""
        if self.transposed:
            return self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return self.stride, self.padding, self.dilation, self.groups

    def module(self) -> torch.nn.Module:
        kind = getattr(torch.nn, f"Conv{'Transpose' * self.transposed}{self.rank}d")
        extra = {"output_padding": self.output_padding} if self.transposed else {}
        leading = self.in_channels, self.out_channels, self.kernel, self.stride, self.padding
        return kind(*leading, dilation=self.dilation, groups=self.groups, bias=self.bias, **extra)

    def _axes(self) -> Iterator[tuple[int, int, int, int, int]]:
        return zip(self.size, self.kernel, self.stride, self.dilation, self.padding, strict=True)

    @property
    def output_size(self) -> Sizes:
        if not self.transposed:
            return tuple((n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, d, p in self._axes())
        return tuple(
            (n - 1) * s - 2 * p + (k - 1) * d + 1 + extra
            for (n, k, s, d, p), extra in zip(self._axes(), self.output_padding, strict=True)
        )

    @property
    def shapes(self) -> tuple[Sizes, Sizes, Sizes]:
        """Of the input, the weight and the output."""
        channels = self.in_channels, self.out_channels
        rows, columns = channels if self.transposed else channels[::-1]
        return (
            (self.batch, self.in_channels, *self.size),
            (rows, columns // self.groups, *self.kernel),
            (self.batch, self.out_channels, *self.output_size),
        )

    @property
    def elements(self) -> int:
        """How many one pass must read or write."""
        return sum(map(math.prod, self.shapes))

    @property
    def operations(self) -> int:
        """The multiplications and additions of one direct pass, less the taps in the padding."""
        live = []
        for outputs, (n, k, s, d, p) in zip(self.output_size, self._axes(), strict=True):
            windows, cells = (n, outputs) if self.transposed else (outputs, n)
            # A tap at `offset` is live in the windows w with 0 <= w * s + offset < cells.
            live.append(
                sum(
                    len(range(max(0, -(offset // s)), min(windows, (cells - 1 - offset) // s + 1)))
                    for offset in range(-p, k * d - p, d)
                )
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
        if any(c % groups for c in channels):
            continue
        layer = Layer.parse(f"random{len(layers)},random,{line}")
        if 2e7 < layer.operations < 1e9 and layer.elements < 4e6:
            layers.append(layer)
    return layers
