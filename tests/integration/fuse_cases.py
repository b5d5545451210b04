"""Small models for `fuse`, and comparisons of its result with the original."""

import copy
import re
from collections import OrderedDict

import pytest
import torch
from networks import assert_close, image
from torch import nn

import dilconv


def norm(channels=3, rank=2, **keywords):
    layer = getattr(nn, f"BatchNorm{rank}d")(channels, **keywords)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        if tensor is not None:
            tensor.data.uniform_(0.5, 1.5)
    return layer


def conv(**keywords):
    return nn.Conv2d(3, 3, 3, padding=2, dilation=2, **keywords)


def chain():
    return nn.Sequential(conv(), norm(), nn.ReLU(inplace=True))


class Block(nn.Module):
    """A convolution and a norm, wired by a function of (self, x)."""

    def __init__(self, wiring, **children):
        super().__init__()
        self.conv, self.norm, self.wiring = conv(), norm(), wiring
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.wiring(self, x)


def wired_in_its_class(wiring):
    """A `Block` that reads no attribute."""

    class Wired(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = conv(), norm()

        def forward(self, x):
            return wiring(self, x)

    return Wired()


BUILDS = [Block, pytest.param(wired_in_its_class, marks=pytest.mark.slow)]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.conv, self.norm = chain(), conv(bias=False), norm()
        self.skip = nn.Sequential(nn.Conv2d(3, 3, 1), norm())
        self.relu, self.drop = nn.ReLU(inplace=True), nn.Dropout()

    def forward(self, x):
        out = self.drop(self.norm(self.conv(self.first(x))))
        out += self.skip(x)
        return OrderedDict(out=self.relu(out))


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.norm = chain(), conv(bias=False), norm()
        self.up = nn.Sequential(nn.ConvTranspose2d(3, 3, 2, 2), norm())
        self.head, self.shortcut = nn.Conv2d(3, 2, 1), None
        self.register_buffer("mean", torch.ones(1), persistent=False)

    def forward(self, x):
        x = self.stem(x - self.mean)
        side = x if self.shortcut is None else self.shortcut(x)
        return self.head(self.up(torch.relu(side + self.norm(self.conv(x)))))


class Untraceable(nn.Module):
    classes = 21

    def __init__(self):
        super().__init__()
        self.body, self.tapped = Residual(), chain()

    def forward(self, x):
        if x.shape[-1] % 2:
            x = x[..., 1:]
        x = self.body(x)["out"]
        return self.tapped(x), self.tapped[0](x)


def unfused_work(model, *inputs):
    """Which of batch norm, add and ReLU still run as ops of their own."""
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(*inputs)

    def is_traced(event):
        return event is not None and ("dynamo_timed" in event.name or is_traced(event.cpu_parent))

    names = " ".join(event.name for event in profile.events() if not is_traced(event))
    return set(re.findall(r"aten::(?:_native_)?(batch_norm|add|relu)(?:_legit\w*|_|)\b", names))


def check(model, *inputs):
    """Fuses the model, and holds the result to the model's own in eval mode."""
    inputs = inputs or (image(),)
    fused = dilconv.fuse(model)
    mine, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    with torch.no_grad():
        for _ in range(2):
            assert_close(fused(*mine), model.eval()(*theirs))
    assert_close(mine, theirs)
    return fused
