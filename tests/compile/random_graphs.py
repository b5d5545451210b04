"""Small random models: branches, shared values, in-place ops, views, broadcasts and state."""

import random

import torch
import torch.nn.functional as F
from graph_cases import trained
from torch import nn

import dilconv

_ACTIVATIONS = [
    *(F.relu, F.relu6, F.elu, F.gelu, F.silu, F.hardswish, F.softplus, torch.tanh, torch.sigmoid),
    lambda x: F.leaky_relu(x, 0.2),
    lambda x: x * x.sigmoid(),
]
_IN_PLACE = [torch.relu_, lambda x: x.mul_(1.5), lambda x: x[:, :3].add_(1)._base]
_RESHAPES = [
    lambda x: x[..., 1:],
    lambda x: x[:, :, :-1].contiguous(),
    lambda x: F.pad(x, (2, 1)),
    lambda x: F.pad(x, (1, 1), value=0.5),
    lambda x: x.transpose(2, -1),
    lambda x: x.flip(1),
    lambda x: x.contiguous().view(x.shape[0], -1).mul(2).view(x.shape),
    lambda x: x - x.mean(-1, keepdim=True),
    lambda x: x * x.mean(list(range(2, x.dim())), keepdim=True).sigmoid(),
    lambda x: x.cumsum(-1),
    lambda x: x.chunk(2, 1)[-1],
    lambda x: x.softmax(1),
    lambda x: F.interpolate(x, scale_factor=2),
    lambda x: 1 - x / 3,
    lambda x: x.clone(),
    lambda x: F.interpolate(x, scale_factor=2.1),
    lambda x: F.interpolate(x, scale_factor=1.15),
    lambda x: F.pad(x, (1, 2) * (x.dim() - 2), "reflect"),
    lambda x: x[..., 1:-1].tanh(),
    lambda x: torch.ops.foreign.relu(x),
    lambda x: torch.ops.foreign.mul(x, 2.0),
]


def _spatial(x):
    return list(range(2, x.dim()))


def _min_max(x):
    lo, hi = x.amin(_spatial(x), keepdim=True), x.amax(_spatial(x), keepdim=True)
    return (x - lo) / (hi - lo + 1e-8)


def _z_score(x):
    return (x - x.mean(_spatial(x), keepdim=True)) / (x.std(_spatial(x), keepdim=True) + 1e-3)


# Another library's ops, which only share their names with ATen's.
_foreign = torch.library.Library("foreign", "DEF")
for _schema, _function in {
    "relu(Tensor x) -> Tensor": torch.abs,
    "gelu(Tensor x) -> Tensor": torch.neg,
    "mul(Tensor x, float y) -> Tensor": torch.add,
}.items():
    _name = _foreign.define(_schema)
    _foreign.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"foreign::{_name}", _function, lib=_foreign)
    torch.library.register_autograd(
        f"foreign::{_name}",
        lambda ctx, grad: (grad, None)[: len(ctx.needs_input_grad)],
        lib=_foreign,
    )


def _with_troubles(x, choose):
    """A large mean, a constant channel or outliers, and what a model does about it."""
    trouble = choose.choice(["none", "mean", "constant", "outliers"])
    if trouble == "mean":
        return x * 30 + 101325, choose.choice([lambda x: (x - 101325) / 32, _z_score])
    if trouble == "constant":
        x = x * 40 + 128
        x[:, -1] = 255
        return x, choose.choice([_min_max, _z_score])
    return x.masked_fill(torch.rand_like(x) < 0.01 * (trouble == "outliers"), -9999), None


class RandomGraph(nn.Module):
    """Each step applies a function or layer to earlier values. `input` suits it."""

    def __init__(self, seed, length=12):
        super().__init__()
        torch.manual_seed(seed)
        choose = random.Random(seed)
        rank = choose.choice([1, 2, 2, 3])
        sizes = [choose.randint(4, 7) for _ in range(rank)]
        self.input = torch.randn(choose.randint(1, 2), choose.choice([3, 8]), *sizes)
        self.input, self.normalise = _with_troubles(self.input, choose)
        if choose.random() < 0.3 and rank > 1:
            self.input = self.input.movedim(1, -1).contiguous().movedim(-1, 1)
        self.layers, self.steps = nn.ModuleList(), []
        self.register_buffer("total", torch.zeros(()))
        values = [self.input.clone().requires_grad_().clone()]
        while len(self.steps) < length:
            latest = len(values) - 1
            source = latest if choose.random() < 0.8 else choose.randint(0, latest)
            function, others = self._draw(choose, values, source)
            try:
                result = function(*(values[i] for i in (source, *others)))
            except (RuntimeError, ValueError):
                continue
            # A norm of two or three values amplifies rounding without bound.
            if result.numel() < 20_000 and min(result.shape[2:]) > 1 and result[0, 0].numel() > 3:
                if isinstance(function, nn.Module):
                    self.layers.append(function)
                    function = len(self.layers) - 1
                self.steps.append((function, source, others))
                values.append(result)
        self.results = [length, *choose.sample(range(1, length), choose.randint(0, 2))]
        if choose.random() < 0.3:
            dilconv.convert(self)

    def _draw(self, choose, values, source):
        x = values[source]
        channels, rank = x.shape[1], x.dim() - 2

        def layer(kind, *args, **keywords):
            return getattr(nn, f"{kind}{rank}d")(*args, **keywords)

        kind = choose.choice("cccctnnaaiirrrsssjp") if self.steps else "c"
        if kind == "c":
            taps, gap = choose.choice([1, 2, 3, 3]), choose.randint(1, 2)
            outputs, groups = choose.choice([(4, 1), (8, 1), (16, 1), (channels, channels)])
            padding = choose.choice([0, taps // 2 * gap, taps // 2 * gap, (taps - 1) * gap])
            geometry = choose.choice([1, 1, 1, 2]), padding, gap, groups
            return layer("Conv", channels, outputs, taps, *geometry, choose.random() < 0.5), []
        if kind == "a" and choose.random() < 0.15:
            return trained(nn.PReLU(choose.choice([1, channels]))), []
        if kind == "t":
            return layer("ConvTranspose", channels, 8, 3, choose.randint(1, 2), 1), []
        if kind == "n":
            if choose.random() < 0.2:
                return _z_score, []
            norms = layer("BatchNorm", channels), layer("InstanceNorm", channels, affine=True)
            return trained(choose.choice([norms[0], *norms, nn.GroupNorm(1, channels)])), []
        if kind == "p":
            return layer(choose.choice(["MaxPool", "AvgPool"]), 3, choose.randint(1, 2), 1), []
        if kind in "sj":
            fitting = [i for i, y in enumerate(values) if y.shape[2:] == x.shape[2:]]
            joins = [lambda a, b: torch.cat([a, b], 1)]
            sums = [torch.add, torch.add, lambda a, b: b + a, torch.sub, torch.mul]
            return choose.choice(joins if kind == "j" else sums), [choose.choice(fitting)]
        if kind == "i" and self._may_overwrite(source):
            return choose.choice(_IN_PLACE), []
        return choose.choice(_RESHAPES if kind == "r" else _ACTIVATIONS), []

    def _may_overwrite(self, source):
        """A convolution's result that nothing has read yet: no gradient needs it."""
        if source != len(self.steps) or not isinstance(self.steps[-1][0], int):
            return False
        return isinstance(self.layers[-1], nn.modules.conv._ConvNd)

    def forward(self, x):
        values = [self.normalise(x) if self.normalise else x]
        for function, source, others in self.steps:
            function = self.layers[function] if isinstance(function, int) else function
            values.append(function(values[source], *(values[i] for i in others)))
        self.total += values[2].detach().square().mean()
        return [values[i] for i in self.results]
