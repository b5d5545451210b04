"""Real data, and models as people write them, on every route that rewrites a graph."""

import copy

import pytest
import random_graphs  # noqa: F401  (it defines the foreign ops)
import torch
import torch.nn.functional as F
from graph_cases import ROUTES, Model, assert_accurate, assert_same, frozen, trained
from torch import nn

import dilconv
from dilconv._passes import edges

each_route = pytest.mark.parametrize("route", ROUTES)
pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def on_branches(functions, make_layer, **parts):
    """One graph for many cases, since tracing is the cost. Each takes a layer and an input."""

    def forward(m, *inputs):
        return [f(layer, x) for f, layer, x in zip(functions, m.layers, inputs, strict=True)]

    return Model(forward, layers=nn.ModuleList(make_layer() for _ in functions), **parts).eval()


@each_route
def test_large_means_constant_channels_and_zero_divisors(route):
    rgba = torch.randint(256, (1, 4, 24, 24)).float().index_fill(1, torch.tensor(3), 255)
    noise, cells = torch.randn(1, 4, 24, 24), (2, 3)

    def min_max(c, x):
        lo, hi = x.amin(cells, keepdim=True), x.amax(cells, keepdim=True)
        return c((x - lo) / (hi - lo + 1e-8))

    def each(value, x, channels=4):
        return x.new_full((channels, 1, 1), value)

    def divisors(x):
        return torch.arange(8, dtype=x.dtype).view(8, 1, 1)

    cases = [
        (min_max, rgba),
        (lambda c, x: c((x - x.mean(cells, True)) / (x.std(cells, keepdim=True) + 1e-8)), rgba),
        (lambda c, x: c((x - each(101325, x)) / each(30, x)), noise * 30 + 101325),
        (lambda c, x: c((x - each(1.7e9, x)) / each(3600, x)), noise * 3600 + 1.7e9),
        (lambda c, x: c((x * each(1, x) - 101325) * 0.03), noise * 30 + 101325),
        (lambda c, x: c((x - 101000 - each(325.3, x)) * 0.03), noise * 30 + 101325),
        (lambda c, x: (c(x) / divisors(x)).tanh(), noise),
        (lambda c, x: (c(x) * divisors(x).reciprocal()).tanh(), noise),
        (lambda c, x: (c(x) * divisors(x).rsqrt() + 1).tanh(), noise),
        (lambda c, x: F.group_norm(c(x), 8), noise * 0.01 + 0.9),
        (lambda c, x: c(F.instance_norm(x)), noise + 1e4),
    ]
    functions, inputs = zip(*cases, strict=True)
    model = on_branches(functions, lambda: nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"))
    exact = copy.deepcopy(model).double()(*(x.double() for x in inputs))
    assert_accurate(ROUTES[route](model, *inputs)(*inputs), model(*inputs), exact)


@each_route
def test_rewrites_that_would_change_the_model(route):
    def resized(*factors):
        return lambda c, x: c(F.interpolate(c(x), scale_factor=factors))

    def oddly_shaped_norm(c, x):
        ones = x.new_ones(8)
        return F.batch_norm(c(x), ones, ones, c.bias.view(8, 1, 1), c.bias.view(8, 1, 1))

    wide, small = torch.randn(1, 8, 8, 70), torch.randn(1, 8, 6, 7)
    cases = [
        (lambda c, x: c(torch.ops.foreign.relu(x)), small),
        (lambda c, x: torch.ops.foreign.gelu(c(torch.ops.foreign.mul(x, 2.0))), small),
        (resized(2.1, 2.1), wide),
        (resized(2.15, 2.12), small),
        (resized(1.15, 1.7), small),
        (oddly_shaped_norm, small),
    ]
    functions, inputs = zip(*cases, strict=True)
    model = on_branches(functions, lambda: nn.Conv2d(8, 8, 1))
    assert_same(ROUTES[route](model, *inputs)(*inputs), model(*inputs))


@each_route
def test_a_model_that_pads_its_last_axis_in_front_is_causal_bit_for_bit(route):
    conv = nn.Conv2d(64, 64, 3, padding=(1, 0))
    model, x = Model(lambda m, x: m.conv(F.pad(x, (2, 0))), conv=conv), torch.randn(1, 64, 32, 32)
    fast, other = ROUTES[route](model, x), torch.cat([x[..., :13], x[..., 13:] * 3], -1)
    assert torch.equal(fast(x)[..., :13], fast(other)[..., :13])


@each_route
def test_a_channels_last_volume_stays_so(route):
    model = nn.Sequential(nn.Conv3d(8, 8, 3), nn.ReLU())
    x = torch.randn(2, 8, 12, 12, 12).contiguous(memory_format=torch.channels_last_3d)
    torch.export.export(model, (x,))  # which takes the result for contiguous
    assert_same(ROUTES[route](model, x)(x), model(x))


def test_an_unbatched_norm_takes_the_length_for_its_channels():
    model = nn.Sequential(nn.Conv1d(2, 5, 3), trained(nn.BatchNorm1d(5))).eval()
    fused, x = dilconv.fuse(model), torch.randn(2, 7)
    assert_same(fused(x), model(x))
    with pytest.raises(RuntimeError, match="running_mean"):
        fused(torch.randn(2, 9))
    assert "frozen" in dilconv.explain(fused, torch.randn(3, 2, 9))[0].problem


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("make", [dilconv.fuse, frozen])
def test_a_tensor_subclass_comes_out_as_it_went_in(make, dtype):
    model = Model(lambda m, x: m.conv(x).relu(), conv=nn.Conv2d(2, 8, 3)).to(dtype)
    x = torch.randn(1, 2, 6, 6, dtype=dtype)
    fast = make(model)
    for _ in range(2):
        result = fast(x.as_subclass(Tagged))
        assert type(result) is Tagged
        assert_same(result.as_subclass(torch.Tensor), model(x))


def test_a_fused_program_exports_to_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    layers = nn.Conv2d(2, 8, 3), nn.GroupNorm(2, 8), nn.PReLU(8), nn.ConvTranspose2d(8, 4, 2, 2)
    model, x = (
        nn.Sequential(*layers, trained(nn.BatchNorm2d(4)), nn.ELU(), nn.MaxPool2d(2)).eval(),
        torch.randn(2, 2, 7, 7),
    )
    exported = torch.onnx.export(dilconv.fuse(torch.export.export(model, (x,))), verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    (result,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_same(torch.from_numpy(result), model(x))


_CALLS = {
    **dict.fromkeys(("alias", "detach", "squeeze", "clone", "_to_copy", "max", "min"), ()),
    **dict.fromkeys(("argmax", "argmin", "unbind", "unsqueeze", "sym_size", "glu"), (1,)),
    **dict.fromkeys(("sum", "mean", "var", "var_mean", "std", "amax", "amin", "flip"), ([2, 3],)),
    **dict.fromkeys(("softmax", "log_softmax", "split", "pixel_shuffle", "pixel_unshuffle"), (2,)),
    **dict.fromkeys(("_softmax", "_log_softmax"), (1, False)),
    **dict.fromkeys(("constant_pad_nd", "reflection_pad2d", "replication_pad2d"), ([1, 2, 2, 1],)),
    **dict.fromkeys(("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"), ([3, 3],)),
    **dict.fromkeys(("index", "_unsafe_index"), ([None, torch.tensor([3, 0])],)),
    **dict.fromkeys(("transpose", "select", "slice"), (1, 2)),
    **dict.fromkeys(("matmul", "linear"), (torch.randn(140, 140),)),
    **dict.fromkeys(
        ("convolution",), (torch.randn(8, 8, 3, 3), None, [1], [1], [1], False, [0], 1)
    ),
    "upsample_nearest2d": (None, [1.7, 3.3]),
    "upsample_bilinear2d": (None, False, [1.7, 3.3]),
    "upsample_bicubic2d": (None, False, [1.7, 3.3]),
    "expand": ([3, -1, -1, -1, -1],),
    "permute": ([3, 1, 0, 2],),
    "reshape": ([2, -1],),
    "split_with_sizes": ([3, 5], 1),
    "index_select": (1, torch.tensor([3, 0])),
    "linalg_vector_norm": (2, [2, 3]),
    "layer_norm": ([140],),
    "native_layer_norm": ([140], None, None, 1e-5),
    "slice_scatter": (torch.ones(2, 2, 6, 140), 1, 0, 2),
    "select_scatter": (torch.ones(2, 6, 140), 1, 0),
    "_unsafe_index_put": ([torch.tensor([1])], torch.ones(8, 6, 140)),
}
# Those that take other operands, as functions of the tensor.
_OTHERS = {
    "t": lambda op, x: op(x[0, :, 0]),
    "cat": lambda op, x: op([x, x], 1),
    "stack": lambda op, x: op([x, x], 1),
    "mm": lambda op, x: op(x[0, :, 0], x[1, :, 0].T),
    "addmm": lambda op, x: op(x[0, :, 0, 0], x[0, :, 0], x[1, :, 0].T),
    "bmm": lambda op, x: op(x[0], x[1].mT),
    "glu_backward": lambda op, x: op(x[:, :4], x, 1),
    **dict.fromkeys(
        ("_softmax_backward_data", "_log_softmax_backward_data"),
        lambda op, x: op(x, (x - 1e3).tanh(), 1, x.dtype),
    ),
    "sym_numel": lambda op, x: op(x),
    "rev": lambda _, x: torch.ops.prims.rev(x, [1]),
    "convert_element_type": lambda _, x: torch.ops.prims.convert_element_type(x, torch.float64),
    "_convolution": lambda op, x: op(x, *_CALLS["convolution"], False, False, False, False),
    "convolution_backward": lambda op, x: op(x, x, *_CALLS["convolution"], [True, True, False])[:2],
}


def test_the_ops_that_are_said_to_ignore_strides_do():
    """A view becomes a reshape, and a check of metadata goes, before any stride changes."""
    rewritten = {"view", "_unsafe_view", "_assert_tensor_metadata"}
    assert edges._ANY_STRIDES - rewritten <= {*_CALLS, *_OTHERS}
    x = torch.randn(2, 8, 6, 140) + 1e3
    inputs = x.contiguous(memory_format=torch.channels_last), x, x.double()
    for name in [*_CALLS, *_OTHERS]:
        op = getattr(torch.ops.aten, name, None)
        results = []
        for input in inputs:
            args = torch.utils._pytree.tree_map_only(
                torch.Tensor,
                lambda t, like=input: t.to(like.dtype) if t.is_floating_point() else t,
                _CALLS.get(name),
            )
            if name in _OTHERS and "convolution" in name and input.dtype == torch.float64:
                results.append(results[-1])
                continue
            result = _OTHERS[name](op, input) if name in _OTHERS else op(input, *args)
            results.append(
                [torch.as_tensor(t).contiguous() for t in torch.utils._pytree.tree_leaves(result)]
            )
        assert_accurate(*results)
