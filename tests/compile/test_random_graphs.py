"""Random graphs give the eager model's outputs, strides, gradients and buffers."""

import pytest
import torch
from graph_cases import assert_same, check, rewritten
from random_graphs import RandomGraph

import dilconv
from dilconv._passes import nodes


def seeds(quick, slow):
    later = range(quick, quick + slow)
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in later)]


@pytest.mark.parametrize("seed", seeds(6, 54))
def test_the_passes(seed):
    model = RandomGraph(seed)
    graph = rewritten(model, model.input, train=seed % 2 == 1)
    left = [nodes.name(node) for node in graph.nodes if not nodes.is_ours(node)]
    assert not [name for name in left if "convolution" in name or "pool" in name]


@pytest.mark.parametrize("seed", seeds(0, 6))
def test_the_passes_with_dynamic_shapes(seed):
    model = RandomGraph(seed)
    rewritten(model, model.input, train=seed % 2 == 1, dynamic=True)


@pytest.mark.parametrize("seed", seeds(4, 56))
def test_exported_programs(seed, request):
    if seed == 50:
        reason = "torch.export predicts other strides than eager's for a channels-last conv3d"
        request.applymarker(pytest.mark.xfail(reason=reason))
    model = RandomGraph(seed).eval()
    fused = dilconv.fuse(torch.export.export(model, (model.input,))).module()
    with torch.no_grad():
        for _ in range(2):
            assert_same(fused(model.input), model(model.input))
    assert_same(fused.total, model.total)


@pytest.mark.parametrize("seed", seeds(0, 6))
def test_the_backend(seed):
    model = RandomGraph(seed)
    options = {"freeze": seed % 3 == 0}
    check(model, model.input, backend="dilconv", train=seed % 3 == 1, options=options)
