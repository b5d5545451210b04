"""Random graphs give the eager model's outputs, strides, gradients and buffers."""

import copy

import pytest
import torch
from graph_cases import ROUTES, Rewriter, assert_accurate, assert_same, step
from random_graphs import RandomGraph

from dilconv._passes import nodes


def seeds(quick, slow):
    later = range(quick, quick + slow)
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in later)]


def compare(model, ours, fast, train=False):
    """`ours` holds the weights and buffers of `fast`."""
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    runs = (
        (ours, fast, model.input),
        (stock, stock, model.input),
        (exact, exact, model.input.double()),
    )
    if train:
        results = [step(owner, call, [x]) for owner, call, x in runs]
    else:
        with torch.no_grad():
            results = [(call(x), owner.total) for owner, call, x in runs]
    assert_accurate(*results)
    if model.input.abs().max() < 10:  # float64 may pick other cells when it resizes
        assert_same(*results[:2])
    ours.total.zero_()


def compile_and_compare(seed, backend, train, **settings):
    model = RandomGraph(seed).train(train)
    ours = copy.deepcopy(model)
    torch.compiler.reset()
    compare(model, ours, torch.compile(ours, backend=backend, fullgraph=True, **settings), train)


@pytest.mark.parametrize("seed", seeds(4, 56))
def test_the_passes(seed):
    compile_and_compare(seed, rewriter := Rewriter(), seed % 2 == 1)
    left = [nodes.name(node) for node in rewriter.graphs[0].nodes if not nodes.is_ours(node)]
    assert not [name for name in left if "convolution" in name or "pool" in name]


@pytest.mark.parametrize("seed", seeds(2, 28))
def test_dynamic_shapes(seed):
    compile_and_compare(seed, "dilconv", seed % 3 != 0, dynamic=True)


@pytest.mark.parametrize("seed", seeds(8, 142))
def test_training(seed):
    compile_and_compare(seed, "dilconv", True)


@pytest.mark.parametrize("seed", seeds(3, 57))
def test_exported_programs(seed):
    model = RandomGraph(seed).eval()
    fused = ROUTES["program"](model, model.input)
    for _ in range(2):
        compare(model, fused, fused)


@pytest.mark.parametrize("seed", seeds(8, 92))
def test_fused_models_whose_weights_change(seed):
    model = RandomGraph(seed).eval()
    fused = ROUTES["fuse"](model)
    compare(model, fused, fused)
    for mine, theirs in list(zip(fused.parameters(), model.parameters(), strict=True))[
        seed % 2 :: 2
    ]:
        mine.data.copy_(theirs.data.mul_(0.75))
    compare(model, fused, fused)


@pytest.mark.parametrize("seed", seeds(2, 7))
def test_the_backend(seed):
    compile_and_compare(seed, "dilconv", False, options={"freeze": seed % 2 == 0})
