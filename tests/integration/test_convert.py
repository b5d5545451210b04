import copy
import io
import pickle

import pytest
import torch
from networks import Network, assert_close, assert_same_step, image, kernels_run, pair
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import dilconv

STOCK_LAYERS = [
    (f"{kind}{rank}d", rank, arguments, keywords)
    for rank in (1, 2, 3)
    for kind, arguments, keywords in [
        ("Conv", (4, 6, 3), {"padding": 2, "dilation": 2, "groups": 2}),
        ("Conv", (4, 6, 2), {"padding": "same", "dilation": 3, "padding_mode": "reflect"}),
        ("ConvTranspose", (4, 6, 3), {"stride": 2, "dilation": 2, "output_padding": 1}),
        ("MaxPool", (3,), {"stride": 2, "padding": 1, "dilation": 2, "ceil_mode": True}),
        ("AvgPool", (3,), {"stride": 2, "padding": 1, "count_include_pad": False}),
    ]
]


class ZeroBias(nn.Conv2d):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.bias)


@pytest.mark.parametrize(("name", "rank", "arguments", "keywords"), STOCK_LAYERS)
def test_round_trip(name, rank, arguments, keywords):
    stock, layer = pair(getattr(nn, name)(*arguments, **keywords).double())
    x = torch.randn(2, 4, *[8] * rank).double()
    assert type(layer) is getattr(dilconv.nn, name)
    assert kernels_run(layer, x)
    assert_same_step(layer, stock, x)
    assert dilconv.revert(layer) is layer
    assert type(layer) is type(stock)
    assert vars(layer).keys() == vars(stock).keys()
    assert repr(layer) == repr(stock)
    assert torch.equal(layer(x), stock(x))


def test_keeps_objects_ties_hooks_mode_and_random_state():
    model = Network()
    model.twin = nn.Conv2d(8, 8, 3, bias=False)
    model.eval()
    model.twin.weight = model.dilated.weight
    seen = []
    handle = model.dilated.register_forward_hook(lambda *_: seen.append("forward"))
    model.dilated.register_full_backward_hook(lambda *_: seen.append("backward"))
    objects = [*model.modules(), *model.parameters()]
    keys, state = list(model.state_dict()), torch.get_rng_state()

    assert dilconv.convert(model) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, objects))
    assert list(model.state_dict()) == keys
    assert model.twin.weight is model.dilated.weight
    assert not any(module.training for module in model.modules())
    model(image()).sum().backward()
    handle.remove()
    model(image())
    assert seen == ["forward", "backward"]


def test_an_existing_optimiser_goes_on_training():
    stock = Network()
    model = copy.deepcopy(stock)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (stock, model)]
    dilconv.convert(model)
    for x in (image(), image(), image()):
        for each, optimizer in zip((stock, model), optimizers, strict=True):
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
    assert_close(model.state_dict(), stock.state_dict())


def test_is_idempotent():
    model = nn.Sequential(
        Network(), ZeroBias(2, 2, 1), parametrizations.weight_norm(nn.Conv2d(2, 2, 1))
    )
    classes = list(map(type, dilconv.convert(model).modules()))
    assert list(map(type, dilconv.convert(model).modules())) == classes


def test_only_dilated():
    model = dilconv.convert(Network(), only_dilated=True)
    ours = [name for name, m in model.named_children() if type(m).__module__ == "dilconv.nn"]
    assert ours == ["dilated", "depthwise", "largest", "up"]


def test_a_subclass_keeps_its_methods_and_pickles():
    stock, layer = pair(ZeroBias(3, 4, 3, dilation=2))
    x = image()
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, ZeroBias)
        assert kernels_run(each, x) == ["forward"]
        assert_same_step(each, stock, x)
    assert type(dilconv.revert(layer)) is ZeroBias


def test_a_lazy_layer_becomes_ours():
    layer = dilconv.convert(nn.LazyConv2d(4, 3, dilation=2))
    assert kernels_run(layer, image()) == ["forward"]
    assert type(layer) is dilconv.nn.Conv2d


def test_a_parametrized_copy_does_not_change_its_original():
    stock, layer = pair(parametrizations.weight_norm(nn.Conv2d(3, 4, 3, dilation=2)))
    assert kernels_run(layer, image()) == ["forward"]
    assert kernels_run(stock, image()) == []
    reverted = dilconv.revert(copy.deepcopy(layer))
    assert type(parametrize.remove_parametrizations(reverted, "weight")) is nn.Conv2d
    assert type(parametrize.remove_parametrizations(layer, "weight")) is dilconv.nn.Conv2d


@pytest.mark.parametrize("padding", [[(2, 2), (1, 1)], "SAME", "Valid", [2, 1], 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "replicate"])
def test_revert_spells_padding_as_torch_does(padding, padding_mode):
    layer = dilconv.nn.Conv2d(3, 4, 3, padding=padding, dilations=2, padding_mode=padding_mode)
    x = image()
    expected = layer(x)
    assert type(dilconv.revert(layer)) is nn.Conv2d
    assert_close(layer(x), expected)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: dilconv.nn.Conv2d(3, 3, 3, padding="causal"), "causal"),
        (lambda: dilconv.nn.Conv2d(3, 3, 3, padding="same", stride=2), "stride"),
        (lambda: dilconv.nn.Conv2d(3, 3, 3, padding=[(1, 2), (0, 0)]), "uneven"),
        (lambda: dilconv.nn.MaxPool2d(3, 1, padding=2, dilation=2), "over half"),
        (lambda: dilconv.nn.AvgPool2d(3, dilation=2), "dilation"),
        (lambda: dilconv.nn.ConvBiasActivation2d(3, 3, 3), "fused"),
    ],
)
def test_revert_leaves_what_torch_cannot_express(build, cause):
    model = nn.Sequential(build(), dilconv.nn.Conv2d(3, 3, 1))
    x, cls = image(), type(model[0])
    expected = model(x)
    with pytest.warns(UserWarning, match=f"layer '0'.*{cause}"):
        dilconv.revert(model)
    assert list(map(type, model)) == [cls, nn.Conv2d]
    assert_close(model(x), expected)


def test_checkpoints_load_both_ways():
    stock, model = Network(), dilconv.convert(Network())
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    stock.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_step(model, stock, image())
    stock = Network()
    model.load_state_dict(stock.state_dict())
    assert_same_step(model, stock, image())


@pytest.mark.parametrize("tool", [dilconv.convert, dilconv.revert, dilconv.fuse, dilconv.explain])
def test_a_state_dict_is_not_a_model(tool):
    with pytest.raises(TypeError, match="got OrderedDict"):
        tool(Network().state_dict())
