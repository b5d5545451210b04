"""Small stock networks, and comparisons of a converted one with its original."""

import copy

import torch
from torch import nn

import dilconv


class Network(nn.Module):
    """One of each kind of layer that `convert` takes."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.dilated = nn.Conv2d(8, 8, 3, padding=2, dilation=2, bias=False)
        self.depthwise = nn.Conv2d(8, 8, 3, padding="same", dilation=3, groups=8)
        self.largest = nn.MaxPool2d(2, stride=1, padding=1, dilation=2)
        self.mean = nn.AvgPool2d(3, stride=1, padding=1)
        self.up = nn.ConvTranspose2d(8, 2, 3, stride=2, padding=2, dilation=2, output_padding=1)

    def forward(self, x):
        x = torch.tanh(self.stem(x))
        x = x + self.depthwise(torch.tanh(self.dilated(x)))
        return self.up(self.mean(self.largest(x)))


def pair(stock=None):
    """A stock model and its converted copy."""
    stock = Network() if stock is None else stock
    return stock, dilconv.convert(copy.deepcopy(stock))


def image(batch=2, height=12, width=14):
    return torch.randn(batch, 3, height, width)


def assert_close(actual, expected, tolerance=2e-5):
    """Relative L2 error, of each tensor in any nesting of lists, tuples and dicts."""
    (mine, my_spec), (theirs, their_spec) = map(
        torch.utils._pytree.tree_flatten, (actual, expected)
    )
    assert my_spec == their_spec
    for a, e in zip(mine, theirs, strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        assert (a.double() - e.double()).norm() <= tolerance * e.double().norm()


def output_and_gradients(model, x):
    x = x.detach().requires_grad_()
    output = model(x)
    return output, torch.autograd.grad(output.square().sum(), [x, *model.parameters()])


def assert_same_step(model, stock, x, tolerance=2e-5):
    """The same output and gradients."""
    assert_close(output_and_gradients(model, x), output_and_gradients(stock, x), tolerance)


def kernels_run(function, *inputs):
    return [row.op for row in dilconv.explain(function, *inputs) if row.algorithm != "torch"]
