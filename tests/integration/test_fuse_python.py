"""Whatever a model's Python does, the fused model does too, call after call."""

import collections
import copy
import dataclasses
import functools
import random
import threading
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from fuse_cases import BUILDS, Block, chain, check, conv, norm, unfused_work, wired_in_its_class
from networks import assert_close, image
from torch import nn

import dilconv

GAIN = 1.0
CALLS = []


def same_calls(fused, stock, *rest, **keywords):
    with torch.no_grad():
        for seed in range(3):
            x, results = image(), []
            for model in (fused, stock):
                random.seed(seed)
                torch.manual_seed(seed)
                results.append(model(x, *rest, **keywords))
            assert_close(*results)


def remembers_in_a_deque(m, x):
    m.state.append(x)
    return m.body(sum(m.state))


def remembers_in_a_nested_list(m, x):
    m.state["past"][0] = x + m.state["past"][0]
    return m.body(m.state["past"][0])


def remembers_in_an_object(m, x):
    m.state.calls += 1
    return m.body(x) * m.state.calls


def draws_from_an_iterator(m, x):
    return m.body(x) * next(m.state)


def assigns_data(m, x):
    m.past.data = m.past + x
    return m.body(m.past)


def updates_a_buffer(m, x):
    return m.body(m.past.add_(x))


def replaces_a_buffer(m, x):
    m.past = m.past + x
    return m.body(m.past)


def catches_an_error(m, x):
    y = m.body(x)
    try:
        return y.view(5, -1)
    except RuntimeError:
        return y


def catches_everything(m, x):
    try:
        gain = next(m.state)
    except:  # noqa: E722
        gain = 0
    return m.body(x) * gain


def tries_a_setting(m, x):
    def gain():
        try:
            return next(m.state)
        except Exception:
            return 0

    return m.body(x) * gain()


@pytest.mark.parametrize(
    ("wiring", "state"),
    [
        (remembers_in_a_deque, collections.deque(maxlen=2)),
        (remembers_in_a_deque, []),
        (remembers_in_a_nested_list, {"past": [0]}),
        (remembers_in_an_object, types.SimpleNamespace(calls=0)),
        (draws_from_an_iterator, iter(range(1, 99))),
        (assigns_data, None),
        (updates_a_buffer, None),
        (replaces_a_buffer, None),
        (catches_an_error, None),
        (catches_everything, iter(range(1, 99))),
        (tries_a_setting, iter(range(1, 99))),
        (lambda m, x: m.body(x) * random.random(), None),
        (lambda m, x: m.body(x) + torch.rand(1), None),
        (lambda m, x: F.dropout(m.body(x), training=True), None),
        (lambda m, x: m.body(x) * (2 if torch.is_grad_enabled() else 3), None),
    ],
)
@pytest.mark.parametrize("build", BUILDS)
def test_state_goes_on_changing(build, wiring, state):
    stock = build(wiring).eval()
    stock.body, stock.state = chain().eval(), copy.deepcopy(state)
    stock.register_buffer("past", torch.zeros_like(image()))
    fused = dilconv.fuse(stock)
    same_calls(fused, stock)
    assert "batch_norm" not in unfused_work(fused, image())


def test_fuse_itself_has_no_effects(capsys):
    count = 0

    def counts(m, x):
        nonlocal count
        count += 1
        return m.norm(m.conv(x))

    def logs(m, x):
        CALLS.append(x)
        return m.norm(m.conv(x))

    wirings = counts, logs, lambda m, x: print("called") or m.norm(m.conv(x))
    models = [dilconv.fuse(wired_in_its_class(wiring)) for wiring in wirings]
    assert (count, CALLS, capsys.readouterr().out) == (0, [], "")
    for model in models * 2:
        model(image())
    assert (count, len(CALLS), capsys.readouterr().out) == (2, 2, "called\n" * 2)
    CALLS.clear()


@dataclasses.dataclass
class Config:
    gain: float = 1.0


class Adjustable(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = conv(), norm(), nn.LeakyReLU(0.1)
        self.drop, self.post, self.finish = nn.Dropout(), None, torch.tanh
        self.use_norm, self.gains, self.config = True, {"out": [1.0]}, Config()
        self.mask = torch.ones(3, 1, 1)

    @property
    def gain(self):
        return self.gains["out"][0] * self.config.gain * getattr(self, "extra", 1)

    def forward(self, x):
        y = self.conv(x)
        y = self.act(self.drop(self.norm(y) if self.use_norm else y) + x)
        if self.post is not None:
            y = self.post(y)
        return self.finish(y * self.gain * self.mask) + self.offset


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "use_norm", False),
        lambda m: setattr(m, "offset", 2.0),
        lambda m: setattr(m, "extra", 2.0),
        lambda m: setattr(m, "post", nn.Softplus()),
        lambda m: setattr(m, "finish", torch.cos),
        lambda m: setattr(m, "mask", torch.arange(3.0).view(3, 1, 1)),
        lambda m: setattr(m, "act", nn.Mish()),
        lambda m: setattr(m, "norm", nn.GroupNorm(1, 3)),
        lambda m: setattr(m.config, "gain", 0.5),
        lambda m: setattr(m.act, "negative_slope", 0.7),
        lambda m: setattr(m.norm, "eps", 0.7),
        lambda m: vars(m.conv).update(dilation=(1, 1), padding=(1, 1)),
        lambda m: setattr(m.conv, "forward", torch.neg),
        lambda m: m.gains["out"].insert(0, 0.5),
        lambda m: m.conv.weight.data.neg_(),
        lambda m: m.norm.running_var.data.mul_(2),
        lambda m: m.norm.train(),
        lambda m: m.drop.train(),
        lambda m: m.train(),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_change_after_fusing_is_seen(nested, change):
    stock = (nn.Sequential(chain(), Adjustable()) if nested else Adjustable()).eval()
    fused = check(stock)
    assert "batch_norm" not in unfused_work(fused, image())
    for model in (fused, stock):
        change(model[1] if nested else model)
    same_calls(fused, stock)


def test_it_is_fast_again_after_a_change():
    fused = dilconv.fuse(Adjustable())
    fused.offset = 2.0
    assert "batch_norm" not in unfused_work(fused, image())


def test_globals_and_class_attributes_are_seen(monkeypatch):
    models = wired_in_its_class(lambda m, x: m.norm(m.conv(x)) * GAIN), Adjustable()
    pairs = [(check(stock), stock) for stock in models]
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    monkeypatch.setattr(Adjustable, "offset", 1.0)
    for fused, stock in pairs:
        same_calls(fused, stock)


class Argued(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.conv, self.norm, self.choose = conv(), norm(), choose

    def forward(self, x, other):
        return self.norm(self.conv(x)) * self.choose(other)


@pytest.mark.parametrize(
    "choose",
    [
        lambda other: 2 if other is None else 3,
        lambda other: 2 if other is True else 3,
        lambda other: 2 if hasattr(other, "tensors") else 3,
        lambda other: 2 if isinstance(other, bool) else 3,
        lambda other: 2 if callable(other) else 3,
    ],
)
def test_arguments_of_any_kind(choose):
    stock = Argued(choose).eval()
    fused = dilconv.fuse(stock)
    for other in (None, True, False, torch.ones(1), types.SimpleNamespace(tensors=1), print):
        same_calls(fused, stock, other)
        same_calls(fused, stock, other=other)


def test_an_input_that_can_only_be_iterated():
    def wiring(m, features):
        low, high = features.values()
        return m.norm(m.conv(low)) + high

    features = {"low": image(), "high": image()}
    assert not unfused_work(check(wired_in_its_class(wiring), features), features)


def test_a_child_may_return_none_or_change_its_parent_s_settings():
    class Gate(nn.Module):
        def forward(self, x):
            self.is_open = bool(x.sum() > 0)
            return x if self.is_open else None

    for wiring in (
        lambda m, x: m.norm(m.conv(x)) * (2 if m.gate(x) is None else 3),
        lambda m, x: (m.gate(x), m.norm(m.conv(x)) * (2 if m.gate.is_open else 3))[1],
    ):
        stock = Block(wiring, gate=Gate()).eval()
        stock(image())
        fused = dilconv.fuse(stock)
        for sign in (1, -1, 1):
            x = sign * image().abs()
            assert_close(fused(x), stock(x).detach())


class AdaptsItsNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].train()


class DoublesWhenCalled(nn.Sequential):
    def __call__(self, x):
        return 2 * super().__call__(x)


class ExtendsItsBase(nn.Sequential):
    def forward(self, x):
        return F.relu(super().forward(x) + x)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("cls", [AdaptsItsNorm, DoublesWhenCalled, ExtendsItsBase])
def test_overrides_are_kept(cls, nested):
    stock = cls(conv(), norm())
    stock = nn.Sequential(stock, chain()) if nested else stock
    fused = dilconv.fuse(stock)
    for model in (fused, stock):
        model.eval()
    same_calls(fused, stock)
    assert_close(dict(fused.named_buffers()), dict(stock.named_buffers()))
    assert "batch_norm" not in unfused_work(fused, image())


def test_other_methods_are_kept():
    class Codec(nn.Sequential):
        def encode(self, x):
            return self[0](x)

    stock, x = Codec(chain(), chain()).eval(), image()
    assert_close(dilconv.fuse(stock).encode(x), stock.encode(x).detach())


def store(features, _module, _inputs, output):
    features["tap"] = output


class Tapped(nn.Module):
    """Its forward reads what its hook stores."""

    def __init__(self, style):
        super().__init__()
        self.body, self.features, self.lock = chain(), {}, threading.Lock()
        hooks = {
            "method": self.store,
            "closure": lambda *args: store(self.features, *args),
            "default": lambda *args, features=self.features: store(features, *args),
            "partial": functools.partial(store, self.features),
        }
        self.body[0].register_forward_hook(hooks[style])

    def store(self, *args):
        store(self.features, *args)

    def forward(self, x):
        with self.lock:
            return self.body(x) + self.features["tap"]


@pytest.mark.parametrize("style", ["method", "closure", "default", "partial"])
def test_a_hook_that_stores_features_serves_the_copy(style):
    stock = Tapped(style).eval()
    stock(image())
    before = stock.features["tap"]
    fused = dilconv.fuse(stock)
    fused(image())
    assert stock.features["tap"] is before
    same_calls(fused, stock)


def test_a_forward_wrapped_on_the_instance_serves_the_copy():
    stock = chain().eval()
    inner = stock.forward
    stock.forward = lambda x: 2 * inner(x)
    fused, x = check(stock), image()
    expected = fused(x)
    stock[0].weight.data.zero_()
    assert torch.equal(fused(x), expected)


def test_a_weak_reference_to_the_parent_serves_the_copy():
    stock = Block(lambda m, x: m.inner(x), inner=Block(lambda m, x: m.parent().conv(x)))
    stock.inner.parent = weakref.ref(stock)
    fused = check(stock)
    assert fused.inner.parent() is fused


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_scripted_and_captured_models():
    scripted = torch.jit.script(chain())
    check(scripted)
    check(nn.Sequential(chain(), scripted))
    assert not unfused_work(check(torch.fx.symbolic_trace(chain())), image())
