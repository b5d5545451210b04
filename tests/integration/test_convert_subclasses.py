"""Subclasses of torch's layers keep their own code, and it runs on our kernels."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from networks import assert_close, assert_same_step, image, kernels_run, pair
from torch import nn
from torch.nn.functional import conv2d
from torch.nn.utils import parametrizations, parametrize

import dilconv


class Causal(nn.Conv2d):
    def forward(self, x, gain=2):
        return super().forward(F.pad(x, (0, 0, 2, 0))) * gain


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


class Positive(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight.abs(), bias)


class Direct(nn.Conv2d):
    def __init__(self, *args):
        super().__init__(*args)
        self.padding = "at the end"

    def forward(self, x):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, self.bias, dilation=self.dilation)


def pad_and_convolve(x, weight, bias):
    return conv2d(input=x, weight=weight, bias=bias, padding="same")


class ThroughAHelper(nn.Conv2d):
    def forward(self, x):
        return pad_and_convolve(x, self.weight, self.bias)


class Chosen(nn.Conv2d):
    def __init__(self, *args):
        super().__init__(*args)
        self.convolve = F.conv2d

    def forward(self, x):
        return self.convolve(x, self.weight, self.bias)


class NamesItsBase(nn.ConvTranspose2d):
    def forward(self, x):
        return nn.ConvTranspose2d.forward(self, x)[..., :-2]


class Trimmed(nn.ConvTranspose2d):
    def forward(self, x):
        return super().forward(x, output_size=[size + 2 for size in x.shape[2:]])[..., :-2]


class WrapsOneSide(nn.Conv2d):
    def __init__(self, *args):
        super().__init__(*args, padding_mode="circular")
        self._reversed_padding_repeated_twice = (2, 0, 2, 0)


class Doubling:
    def forward(self, x):
        return 2 * super().forward(x)


class FromAMixin(Doubling, Causal):
    pass


class MinPool(nn.MaxPool2d):
    def forward(self, x):
        return -super().forward(-x)


class SamePool(nn.MaxPool2d):
    def forward(self, x):
        values, _ = F.max_pool2d(F.pad(x, (0, 1, 0, 1)), self.kernel_size, return_indices=True)
        return values


class SumPool(nn.AvgPool2d):
    def forward(self, x):
        return 4 * F.avg_pool2d(x, self.kernel_size, count_include_pad=False)


CONVOLUTIONS = [
    Causal,
    Standardised,
    Positive,
    Direct,
    ThroughAHelper,
    Chosen,
    NamesItsBase,
    Trimmed,
    WrapsOneSide,
    FromAMixin,
]


@pytest.mark.parametrize("cls", [*CONVOLUTIONS, MinPool, SamePool, SumPool])
def test_a_subclass_converts_copies_and_reverts(cls):
    stock, layer = pair(cls(3, 4, 3) if cls in CONVOLUTIONS else cls(2))
    x = image()
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, cls)
        (row,) = dilconv.explain(each, x)
        assert row.algorithm != "torch"
        assert_same_step(each, stock, x)
    assert type(dilconv.revert(layer)) is cls
    assert vars(layer).keys() == vars(stock).keys()
    assert torch.equal(layer(x), stock(x))


@pytest.mark.parametrize("cls", [Causal, Direct])
def test_a_parametrized_subclass(cls):
    stock, layer = pair(parametrizations.weight_norm(cls(3, 4, 3)))
    x = image()
    assert kernels_run(layer, x) == ["forward"]
    assert_same_step(layer, stock, x)
    with parametrize.cached():
        assert layer.weight is not stock.weight
    reverted = dilconv.revert(copy.deepcopy(layer))
    assert type(parametrize.remove_parametrizations(reverted, "weight")) is cls
    assert kernels_run(parametrize.remove_parametrizations(layer, "weight"), x) == ["forward"]
    assert_close(layer(x), stock(x))


def test_direct_calls_are_captured_as_ours():
    stock, model = pair(nn.Sequential(Direct(3, 4, 3), SumPool(2)))
    x = image()
    for captured in (
        torch.export.export(model, (x,)).module(),
        torch.compile(model, backend="aot_eager", fullgraph=True),
        torch.fx.symbolic_trace(model),
    ):
        assert len(kernels_run(captured, x)) == 2
        assert_close(captured(x), stock(x))


class AsksItsOwnType(nn.Conv2d):
    def forward(self, x):
        return super(type(self), self).forward(x)


class ManyDilations(nn.Conv2d):
    def __init__(self, *args):
        super().__init__(*args)
        self.dilations = [1, 2, 3]

    def forward(self, x):
        return super().forward(x) * len(self.dilations)


def patched():
    layer = nn.Conv2d(3, 3, 1)
    layer.forward = lambda x: F.conv2d(x, layer.weight)
    return layer


def padded_late():
    layer = nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect")
    layer.padding = (2, 2)
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: AsksItsOwnType(3, 3, 1), "AsksItsOwnType passes its run-time class to super"),
        (lambda: ManyDilations(3, 3, 1), "ManyDilations has its own dilations"),
        (patched, "Conv2d has its own forward"),
        (padded_late, "Conv2d ignores its padding, which was set late"),
    ],
)
def test_a_layer_that_would_change_is_left_and_explained(build, reason):
    model, x = nn.Sequential(build()), image()
    expected = model(x)
    assert torch.equal(dilconv.convert(model)(x), expected)
    report = dilconv.explain(model, x)
    assert report.unconverted == {"0": reason}
    assert [(row.layer, row.algorithm, row.reason) for row in report] == [("0", "torch", reason)]
