"""`fuse` of an exported program."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from graph_cases import Model, assert_same, chains_of, ops_on_images, trained
from torch import nn
from torch.export import Dim, export

import dilconv


def residual():
    def forward(m, x):
        weight = m.second.weight
        standard = (weight - weight.mean((1, 2), keepdim=True)) / weight.std((1, 2), keepdim=True)
        y = m.drop(F.gelu(m.norm(m.first(F.pad(x, (4, 0))))))
        return {"out": F.silu(x + F.conv1d(y, standard, padding="same"))}

    first = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3, dilation=2))
    parts = {"norm": trained(nn.BatchNorm1d(8)), "drop": nn.Dropout(), "second": nn.Conv1d(8, 8, 2)}
    return Model(forward, first=first, **parts).eval()


@torch.no_grad()
def test_it_folds_keeps_dynamic_shapes_saves_and_leaves_its_argument_alone():
    model, x = residual(), torch.randn(2, 8, 20)
    program = export(model, (x,), dynamic_shapes=(({0: Dim.DYNAMIC, 2: Dim.DYNAMIC},),))
    code, state = program.graph_module.code, copy.deepcopy(program.state_dict)
    fused = dilconv.fuse(program)
    assert ops_on_images(fused.graph) == ["conv_chain"] * 2
    assert all(chain.frozen for chain in chains_of(fused.graph))
    assert program.graph_module.code == code
    assert_same(program.state_dict, state)

    file = io.BytesIO()
    torch.export.save(fused, file)
    other = torch.randn(3, 8, 33)
    expected = model(other)
    model.second.weight.add_(torch.randn(8, 8, 2))
    with dilconv.options.override(isa="generic"):
        assert_same(torch.export.load(io.BytesIO(file.getvalue())).module()(other), expected)
    assert_same(dilconv.fuse(fused).module()(other), expected)


def test_results_have_no_gradient():
    x = torch.randn(2, 8, 20, requires_grad=True)
    assert not dilconv.fuse(export(residual(), (x,))).module()(x)["out"].requires_grad


def test_a_count_over_its_total_is_exactly_one():
    model = Model(lambda m, x: F.conv1d(x, torch.ones(1, 1, 41)) / 41 == 1)
    x = torch.ones(1, 1, 50)
    assert dilconv.fuse(export(model, (x,))).module()(x).all()


def test_a_constant_result_is_the_callers_to_change():
    model = Model(lambda m, x: (m.c(x), m.c.weight * 2, m.c.bias), c=nn.Conv1d(2, 2, 1))
    x = torch.ones(1, 2, 3)
    fused = dilconv.fuse(export(model, (x,))).module()
    with torch.no_grad():
        fused(x)[1].zero_()
        assert_same(fused(x), model(x))


@pytest.mark.slow
def test_it_compiles_ahead_of_time(tmp_path):
    model, x = residual(), torch.randn(2, 8, 20)
    fused, path = dilconv.fuse(export(model, (x,))), str(tmp_path / "model.pt2")
    with torch.no_grad():
        torch._inductor.aoti_compile_and_package(fused, package_path=path)
        assert_same(torch._inductor.aoti_load_package(path)(x), model(x))
