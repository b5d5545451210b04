"""Models of a user. The stored pickles name these classes, so none may change."""

import torch
from torch import nn
from torch.nn.utils import parametrizations

import dilconv


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, 4, 3, padding=2, dilation=2, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.second = nn.Conv2d(4, 4, 3, padding=1, groups=2, padding_mode="reflect")

    def forward(self, x):
        y = self.second(torch.relu(self.norm(self.first(x))))
        y += x
        return nn.functional.silu(y)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, 3, padding="same")
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.block = Block()
        self.up = nn.Sequential(nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.BatchNorm2d(2))
        self.smooth = nn.AvgPool2d(2, 1)

    def forward(self, x):
        y = self.up(self.block(self.pool(self.stem(x))))
        y *= 2
        return self.smooth(y)


class Branching(nn.Module):
    """Does not trace whole, since it looks at a value."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, 1)
        self.block = Block()

    def forward(self, x, gain=1.0):
        y = self.block(self.stem(x))
        return gain * y if x.isfinite().all() else y


class Configured(nn.Module):
    """Traces whole, but only for its present settings. It runs one block twice."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        self.block, self.repeats = Block(), 2

    def forward(self, x):
        x = self.stem(x)
        for _ in range(self.repeats):
            x = self.block(x)
        return x


class Tagged(nn.Conv2d):
    """A subclass, for which `convert` makes a class of its own."""

    def tag(self):
        return "tagged"


class Functions(nn.Module):
    """Calls the functions that no layer does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2, 3, 3) / 4)
        self.scale = nn.Parameter(torch.rand(2))

    def forward(self, x):
        F = dilconv.functional
        y = F.conv_bias_activation(
            x,
            self.weight,
            None,
            1,
            "same",
            2,
            activation="gelu",
            side_input=x,
            conv_scale=self.scale,
        )
        y = F.reduce_window(y, -1.0, "max", [1, 1, 2, 2], window_dilations=[1, 1, 2, 1])
        y = F.reduce_window(
            y, 0.5, "sum", [1, 1, 3, 1], base_dilations=[1, 1, 2, 1], padding="same"
        )
        y = F.max_pool2d(y, 2, return_indices=True)[0]
        return F.cumprod(F.cumsum(y, 2, reverse=True).tanh(), 3, exclusive=True)


def with_statistics(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_()
            layer.running_var.uniform_(0.5, 2)
    return model.eval()


def layers(rank):
    """Each layer of one rank, with the arguments that torch's own lack."""

    def make(name, *args, **keywords):
        return getattr(dilconv.nn, f"{name}{rank}d")(*args, **keywords)

    return nn.Sequential(
        make("Conv", 2, 4, 3, padding="causal", dilations=2),
        make("Conv", 4, 4, 2, padding=[(1, 2)] * rank, groups=2, padding_mode="circular"),
        make("ConvBiasActivation", 4, 2, 3, 2, "same", activation="elu", conv_scale=torch.rand(2)),
        make("ConvTranspose", 2, 2, 3, 2, 1, 1, dilations=2),
        make("MaxPool", 3, 2, 2, dilations=2, ceil_mode=True),
        make("AvgPool", 2, 1, 1, count_include_pad=False, dilations=2),
    )


def subclasses():
    return nn.Sequential(Tagged(2, 4, 3, dilation=2), nn.LazyConv2d(2, 1))


def parametrized():
    return nn.Sequential(parametrizations.weight_norm(nn.Conv2d(2, 4, 3, dilation=2)))


def network():
    return with_statistics(Network())


def branching():
    return with_statistics(Branching())


# Each model's builder and number of spatial axes.
MODELS = {
    "layers1d": (lambda: layers(1), 1),
    "layers2d": (lambda: layers(2), 2),
    "layers3d": (lambda: layers(3), 3),
    "functions": (Functions, 2),
    "converted": (lambda: dilconv.convert(network()), 2),
    "subclasses": (lambda: dilconv.convert(subclasses()), 2),
    "parametrized": (lambda: dilconv.convert(parametrized()), 2),
    "fused": (lambda: dilconv.fuse(network()), 2),
    "partly_fused": (lambda: dilconv.fuse(branching()), 2),
    "configured": (lambda: dilconv.fuse(with_statistics(Configured())), 2),
}
