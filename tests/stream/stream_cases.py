"""Feeds a stream in pieces, and compares the result with the whole-signal one."""

import copy
import random

import torch
from torch.utils import _pytree as pytree

import dilconv

LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5}


class Apply(torch.nn.Module):
    """`function(*inputs, *parts)` as a model that owns its parts."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = torch.nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)


def cuts(length, rng, longest=None):
    """Chunk lengths that add up to `length`, with 0 and 1 among them."""
    sizes = []
    while sum(sizes) < length:
        size = rng.choice([0, 1, 1, 2, rng.randint(3, 17), rng.randint(1, longest or length)])
        sizes.append(min(size, length - sum(sizes)))
    return sizes


def joined(pieces, whole):
    """Each tensor of the pieces end to end, along the axis that makes them `whole`'s shape."""
    results = []
    for parts, like in zip(
        zip(*map(pytree.tree_leaves, pieces), strict=True), pytree.tree_leaves(whole), strict=True
    ):
        if isinstance(like, torch.Tensor):
            axes = [i for i, n in enumerate(like.shape) if any(p.shape[i] != n for p in parts)]
            results.append((torch.cat(parts, axes[0]), like))
    return results


def assert_close(pairs, limit=None):
    """The whole, and the start and the end by themselves, where streams go wrong."""
    for got, expected in pairs:
        assert got.shape == expected.shape
        if expected.is_complex():
            got, expected = (torch.view_as_real(x.resolve_conj()) for x in (got, expected))
        infinite = expected.isinf()  # a max pool's window may hold nothing
        assert torch.equal(got[infinite].double(), expected[infinite].double())
        got, expected = got.masked_fill(infinite, 0), expected.masked_fill(infinite, 0)
        bound = limit or LIMITS.get(got.dtype, 0)
        error = got.double() - expected.double()
        assert error.norm() <= bound * expected.double().norm()
        assert error.abs().max() <= 10 * bound * expected.double().abs().max()


def run_in_chunks(live, x, sizes, dim=-1):
    return [live(chunk) for chunk in x.split(sizes, dim)] + [live.flush()]


def offline(model, *inputs):
    """The model's result in float64."""

    def widen(x):
        is_inexact = isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
        return x.to(torch.promote_types(x.dtype, torch.float64)) if is_inexact else x

    with torch.no_grad():
        return copy.deepcopy(model).double().eval()(*map(widen, inputs))


def is_native(live):
    return "torch" not in {row.algorithm for row in dilconv.explain(live)}


def check(model, example, lengths, dim=-1, seed=0, reference=offline, limit=None):
    """Streams one signal of each length in turn, and returns the stream."""
    rng, live = random.Random(seed), dilconv.stream(model, example, dim=dim)
    room = live._state.bytes()
    for length in lengths:
        shape = list(example.shape)
        shape[dim] = length
        x = torch.randn(shape, dtype=example.dtype)
        whole = reference(model, x)
        assert_close(joined(run_in_chunks(live, x, cuts(length, rng), dim), whole), limit)
    assert live._state.bytes() == room, "a ring was too small"
    return live
