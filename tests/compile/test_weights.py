"""Frozen weights follow their model, however it is changed."""

import copy
import io

import pytest
import torch
from graph_cases import ROUTES, Model, assert_same, frozen, trained
from torch import nn
from torch._dynamo.utils import counters

import dilconv
from dilconv._passes.constants import Constants


@pytest.fixture(autouse=True)
def _without_gradients():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def block():
    convs = (nn.Conv2d(16, 16, 3, padding=gap, dilation=gap) for gap in (1, 2))
    return nn.Sequential(next(convs), trained(nn.BatchNorm2d(16)), nn.ReLU(), *convs).eval()


def image(batch=1):
    return torch.randn(batch, 16, 12, 12)


def optimiser_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 0.1)
    torch.optim.SGD(model.parameters(), 0.1).step()


def through_a_kept_array(model):
    model.array *= 2


CHANGES = [
    lambda model: model.load_state_dict(block().state_dict()),
    optimiser_step,
    lambda model: model[0].weight.data.mul_(2),
    lambda model: model[1].running_var.data.add_(1),
    lambda model: setattr(model[3].weight, "data", torch.randn(16, 16, 3, 3)),
    lambda model: setattr(
        model[3], "weight", nn.Parameter(torch.randn(16, 16, 3, 3), model[3].weight.requires_grad)
    ),
    lambda model: torch.save(model.state_dict(), io.BytesIO()),
    lambda model: model.double().float()[0].bias.neg_(),
    lambda model: setattr(model, "array", model[3].weight.detach().numpy()),
    through_a_kept_array,
    lambda model: model.share_memory()[0].weight.neg_(),
    lambda model: model[0].weight.data.mul_(3),
]


@pytest.mark.parametrize("route", ["freeze", "fuse"])
def test_every_change_is_seen_without_tracing_again(route):
    model = dilconv.fuse(block()) if route == "fuse" else block()
    fast, inputs = model if route == "fuse" else frozen(model), [image(), image(3)]
    for x in inputs:
        fast(x)
    graphs, stock = counters["stats"]["unique_graphs"], block()
    for change in CHANGES:
        change(model)
        stock.load_state_dict(model.state_dict())
        for x in inputs:
            assert_same(fast(x), stock(x))
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_models_that_share_a_graph_keep_their_own_weights(dtype):
    models, x = [block().to(dtype) for _ in range(2)], image().to(dtype)
    fasts = [frozen(model) for model in models]
    for _ in range(2):
        for fast, model in zip(fasts, models, strict=True):
            assert_same(fast(x), model(x))
            model[0].weight.data.mul_(2)


def test_only_what_depends_on_a_changed_weight_is_computed_again(monkeypatch):
    fused, x, computed = dilconv.fuse(block()), image(), []
    fused(x)
    compute = Constants.compute
    monkeypatch.setattr(Constants, "compute", lambda *args: computed.append(1) or compute(*args))
    torch.save(fused.state_dict(), io.BytesIO())
    fused(x)
    assert not computed
    fused[3].bias.add_(1)
    fused(x)
    assert len(computed) == 1


def test_an_argument_is_no_weight_whatever_its_name():
    class Film(nn.Conv2d):
        def forward(self, x, film_parameters, my_buffers_weight):
            return super().forward(x) * film_parameters + my_buffers_weight

    model, x = Film(16, 16, 1), image()
    given = torch.randn(16, 1, 1), nn.Parameter(torch.randn(16, 1, 1))
    fast = frozen(model)
    for _ in range(2):
        assert_same(fast(x, *(each.normal_() for each in given)), model(x, *given))


def test_a_fused_program_loads_another_s_weights():
    models, x = [block(), block()], image()
    first, second = (ROUTES["program"](model, x) for model in models)
    first(x)
    first.load_state_dict(second.state_dict())
    assert_same(first(x), models[1](x))


def test_copies_of_a_shared_program_compute_with_their_own_layers():
    layers = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(6)))
    model, x = Model(lambda m, x: m.layers(x), layers=layers), image()
    fused = ROUTES["program"](model, x)
    fused(x)
    fused.share_memory()
    for each in (fused, *(copy.deepcopy(fused) for _ in range(4))):
        assert_same(each(x), model(x))
