"""What `fuse` returns is an ordinary module: it saves, loads, exports and takes hooks."""

import copy
import io
import pickle

import pytest
import torch
from fuse_cases import Configured, Residual, Untraceable, chain, check, unfused_work
from networks import assert_close, image
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import dilconv


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = chain()

    def forward(self, x):
        return self.tower(x) * self.tower(-x)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Residual(), chain()

    def forward(self, x):
        with torch.no_grad():
            return self.head(self.body(x)["out"])


BUILDS = [Residual, Configured, Siamese, Stateful]
each_model = pytest.mark.parametrize("build", BUILDS)


def size(tensors):
    return sum(tensor.numel() for tensor in tensors)


@each_model
def test_it_keeps_the_class_and_the_keys(build):
    stock = build()
    fused = dilconv.fuse(stock)
    assert type(fused) is build and list(fused.state_dict()) == list(stock.state_dict())


@each_model
def test_each_weight_is_held_once_and_none_is_shared(build):
    stock = build()
    fused = check(stock)
    assert "batch_norm" not in unfused_work(fused, image())
    assert size(fused.parameters()) <= size(stock.parameters())
    memory = [{t.data_ptr() for t in (*m.parameters(), *m.buffers())} for m in (fused, stock)]
    assert not memory[0] & memory[1]


@each_model
@pytest.mark.parametrize("inside_another", [False, True])
def test_it_loads_another_s_weights_through_safetensors(build, inside_another):
    safetensors = pytest.importorskip("safetensors.torch")
    wrap = nn.Sequential if inside_another else lambda model: model
    stock, x = build().eval(), image()
    target = wrap(dilconv.fuse(build()))
    saved = safetensors.save(wrap(dilconv.fuse(stock)).state_dict())
    target.load_state_dict(safetensors.load(saved))
    assert_close(target(x), stock(x))
    assert_close(
        dict(target.state_dict()), {k: safetensors.load(saved)[k] for k in target.state_dict()}
    )


@pytest.mark.parametrize("build", [*BUILDS, Untraceable])
def test_it_loads_stock_weights(build):
    stock, fused, x = build().eval(), dilconv.fuse(build()), image()
    fused.load_state_dict(stock.state_dict())
    assert_close(fused(x), stock(x))
    other = build().eval()
    for name, child in other.named_children():
        fused.get_submodule(name).load_state_dict(child.state_dict())
    assert_close(fused(x), other(x))


@pytest.mark.parametrize("build", [Configured, Stateful])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_a_hook_added_later_sees_the_stock_values(build, kind):
    stock, x = build().eval(), image()
    fused = dilconv.fuse(stock)
    for name, _ in stock.named_modules():
        seen = []
        for model in (fused, stock):
            register = getattr(model.get_submodule(name), f"register_{kind}")
            with register(lambda _, *values, seen=seen: seen.append(copy.deepcopy(values[-1]))):
                torch.no_grad()(model)(x)
        assert_close(*seen)


def test_a_global_hook_sees_every_layer():
    stock, seen = Stateful().eval(), []
    fused = dilconv.fuse(stock)
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.append(1)):
        fused(image())
    assert len(seen) == len(list(stock.modules()))
    assert "batch_norm" not in unfused_work(fused, image())


@each_model
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_export_with_named_dynamic_shapes(build, strict):
    stock, free = build().eval(), torch.export.Dim.DYNAMIC
    shapes = {"x": {0: torch.export.Dim("batch"), 2: free, 3: free}}
    program = torch.export.export(
        dilconv.fuse(stock), (image(),), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    x = image(3, 9, 17)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), stock(x))


@each_model
def test_copies_are_fused_and_independent(build):
    stock, x = build().eval(), image()
    fused = dilconv.fuse(stock)
    copies = copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), dilconv.fuse(fused)
    keys = list(fused.state_dict())
    for parameter in fused.parameters():
        parameter.zero_()
    for each in copies:
        assert_close(each(x), stock(x))
        assert "batch_norm" not in unfused_work(each, x)
        assert list(each.state_dict()) == keys


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("build", [Configured, Siamese])
def test_torchscript(build):
    stock, x = build().eval(), image(3, 9, 17)
    assert_close(torch.jit.trace(dilconv.fuse(stock), image())(x), stock(x))
    assert_close(torch.jit.script(dilconv.revert(dilconv.fuse(stock)))(x), stock(x))


@each_model
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(build, autocast):
    stock, x = build().eval(), image()
    fused = dilconv.fuse(stock)
    if not autocast:
        fused, stock, x = fused.bfloat16(), stock.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, autocast):
        assert_close(fused(x), stock(x), 3e-2)


def test_gradients_reach_the_input():
    stock, x = Configured().eval(), image().requires_grad_()
    assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (dilconv.fuse(stock), stock)))


@pytest.mark.parametrize("converted", [False, True])
def test_removing_the_copy_s_parametrization_spares_the_original(converted):
    stock, x = Configured().eval(), image()
    for layer in (stock.conv, stock.head):
        parametrizations.weight_norm(layer)
    expected = (dilconv.convert(stock) if converted else stock)(x)
    fused = dilconv.fuse(stock)
    for layer in (fused.conv, fused.head):
        parametrize.remove_parametrizations(layer, "weight")
    assert_close(fused(x), expected)
    assert torch.equal(stock(x), expected)


def test_explain_names_the_convolutions_and_leaves_them_fused():
    report = dilconv.explain(dilconv.fuse(Configured()), image())
    assert [row.layer for row in report] == ["stem.0", "conv", "up.0", "head"]
    assert "relu" in report[1].problem


@pytest.mark.parametrize("shallow", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_its_own_layers(shallow):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Tanh()), torch.randn(1, 2, 9)
    fused = dilconv.fuse(model)
    twin = shallow(fused)
    twin._modules = fused._modules | {"1": nn.Sigmoid()}
    assert_close(twin(x), model[0](x).sigmoid().detach())
    assert_close(fused(x), model(x).detach())
