"""The pools and their layers, against torch's."""

import itertools
import math
import pickle

import pytest
import torch
from torch.nn import functional as stock
from window_reference import assert_equal, channels_last

import dilconv
from dilconv import functional as F
from dilconv._runtime import planning as _planning

POOLS = [f"{kind}_pool{ndims}d" for kind in ("max", "avg") for ndims in (1, 2, 3)]
LAYERS = [f"{kind}Pool{ndims}d" for kind in ("Max", "Avg") for ndims in (1, 2, 3)]


def run(pool, x, *args, **keywords):
    """Every result, then the gradient."""
    x = x.detach().requires_grad_()
    results = pool(x, *args, **keywords)
    results = results if isinstance(results, tuple) else (results,)
    grad = torch.arange(results[0].numel(), device=x.device).view_as(results[0]) % 7
    return *results, *torch.autograd.grad(results[0], x, grad.to(x.dtype))


def oracle(name, x, *args, **keywords):
    """torch's, in float64 on CPU. On CUDA its channels-last average has a wrong gradient."""
    return run(getattr(stock, name), x.cpu().double(), *args, **keywords)


def compare(name, x, *args, **keywords):
    actual = run(getattr(F, name), x, *args, **keywords)
    expected = [
        result.to(x.device, x.dtype if result.is_floating_point() else result.dtype)
        for result in oracle(name, x, *args, **keywords)
    ]
    torch.testing.assert_close(actual, expected, equal_nan=True)
    return actual


@pytest.mark.parametrize("name", POOLS)
def test_opinfo_samples(name, device):
    pytest.importorskip("expecttest")  # which torch's tables import
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == f"nn.functional.{name}")
    samples = list(info.sample_inputs(device, torch.float64))
    assert samples
    for sample in samples:
        compare(name, sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_common_pools_keep_the_layout(name, layout, device, isa):
    ndims = int(name[-2])
    x = layout(
        torch.randn(1, 20, *[(1500,), (58, 45), (9, 14, 17)][ndims - 1], device=device).relu()
    )
    for window, flag in itertools.product([(3, 2, 1), (2, 2, 0), (5, 1, 2)], [False, True]):
        extra = {"return_indices": flag} if "max" in name else {"count_include_pad": not flag}
        for result in compare(name, x, *window, ceil_mode=flag, **extra):
            assert (
                result.stride() == (layout(result) if ndims > 1 else result.contiguous()).stride()
            )


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("channels", [5, 16, 70])
def test_whole_maps(name, layout, channels, device, isa):
    size = [(301,), (7, 9), (3, 6, 5)][int(name[-2]) - 1]
    x = torch.randint(-3, 4, (3, channels, *size), device=device).float()
    x[0, 0], x[1, 1, 1], x[2, 2, 2] = -math.inf, math.nan, math.inf
    compare(name, layout(x), size, **({"return_indices": True} if "max" in name else {}))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_the_average_of_a_large_map_stays_accurate(layout, device, isa):
    x = layout(torch.full((1, 16, 300, 300), 0.1, device=device))
    torch.testing.assert_close(F.avg_pool2d(x, 300), x[..., :1, :1], rtol=3e-6, atol=0)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("window", [2, 56])
def test_windows_that_do_not_overlap_need_no_scratch_copy(layout, window, isa):
    x = layout(torch.randn(2, 64, 56, 56))
    with _planning.recording() as choices:
        F.max_pool2d(x, window, return_indices=True)
        F.avg_pool2d(x, window)
    assert [choice.algorithm for choice in choices] == ["direct", "direct"]


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (3, 1, 1)])
def test_threads_change_no_bit_of_an_ordinary_pool(layout, window):
    x, results = layout(torch.randn(1, 40, 61, 67)), []
    for threads in (1, 3, 16):
        torch.set_num_threads(threads)
        results.append([run(pool, x, *window) for pool in (F.avg_pool2d, F.max_pool2d)])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_output_sizes_match_torch(device):
    for size, taps, stride, ceil in itertools.product(range(1, 7), range(1, 6), (1, 2, 4), (0, 1)):
        x = torch.randn(1, size, 1, device=device)
        for pad, name in itertools.product(range(taps // 2 + 1), ("max_pool2d", "avg_pool2d")):
            args, keywords = ((taps, 1), (stride, 1), (pad, 0)), {"ceil_mode": bool(ceil)}
            try:
                expected = getattr(stock, name)(x, *args, **keywords)
            except RuntimeError:
                with pytest.raises(RuntimeError, match="output size is too small"):
                    getattr(F, name)(x, *args, **keywords)
            else:
                torch.testing.assert_close(getattr(F, name)(x, *args, **keywords), expected)


def test_nans_and_infinities_give_torchs_indices(device, isa):
    x = torch.tensor([math.nan, -math.inf, -math.inf, -math.inf, 0])[torch.randint(5, (2, 3, 9, 9))]
    compare("max_pool2d", x.to(device), 2, 1, 1, return_indices=True)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 8e-3), (torch.float16, 1e-3)])
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_half_types(name, dtype, limit, device, isa):
    x = torch.randn(2, 5, 30, 30, device=device).to(dtype)
    pairs = run(getattr(F, name), x, 9, 2, 4), oracle(name, x, 9, 2, 4)
    for actual, expected in zip(*pairs, strict=True):
        assert actual.dtype == dtype
        assert (actual.cpu() - expected).norm() <= limit * expected.norm()


def test_integers():
    x = torch.randint(-99, 99, (2, 3, 8, 9))
    assert_equal(F.avg_pool2d(x, 3, 2, 1, True, False), stock.avg_pool2d(x, 3, 2, 1, True, False))
    for dtype in (torch.int8, torch.int32, torch.int64):
        args = x.to(dtype), 3, 2, 1
        assert_equal(F.max_pool2d(*args, return_indices=True), stock.max_pool2d_with_indices(*args))


def test_dilated_average(device):
    x = torch.arange(1.0, 17, device=device).view(1, 4, 4)
    assert F.avg_pool2d(x, 2, 1, dilation=2).tolist() == [[[6, 7], [10, 11]]]
    x, ones = torch.randn(3, 1, 9, 8, device=device), torch.ones(1, 1, 3, 3, device=device)
    sums, counts = (stock.conv2d(t, ones, None, 2, 3, 2) for t in (x, torch.ones_like(x)))
    for keywords, divisor in [
        ({}, 9),
        ({"count_include_pad": False}, counts),
        ({"divisor_override": -4}, -4),
    ]:
        torch.testing.assert_close(F.avg_pool2d(x, 3, 2, 3, dilation=2, **keywords), sums / divisor)


def test_same_size_dilated_max_pool(device):
    x = torch.randn(2, 3, 7, 8, device=device)

    def padded(t):
        return stock.max_pool2d(stock.pad(t, (2, 2, 2, 2), value=-math.inf), 3, 1, 0, 2)

    assert_equal(run(F.max_pool2d, x, 3, 1, 2, 2), run(padded, x))


def test_windows_with_no_element(device):
    x = torch.ones(1, 1, device=device)
    values, indices, grad = run(F.max_pool1d, x, 2, 1, 1, 2, return_indices=True)
    assert (values.item(), indices.item(), grad.item()) == (-math.inf, -1, 0)
    for include in (True, False):
        assert F.avg_pool1d(x, 2, 1, 1, count_include_pad=include, dilation=2).item() == 0


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("padding", [1, 2])
def test_vendor_matches(name, padding, device, request):
    x = torch.randn(2, 3, *[6] * int(name[-2]), device=device)
    extra = {"return_indices": True} if "max" in name else {"count_include_pad": False}
    expected = run(getattr(F, name), x, 3, 2, padding, ceil_mode=True, **extra)
    request.getfixturevalue("without_libraries")
    with _planning.recording() as choices:
        actual = run(getattr(F, name), x, 3, 2, padding, ceil_mode=True, **extra)
    torch.testing.assert_close(actual, expected)
    assert {choice.algorithm for choice in choices} == {"vendor"}


@pytest.mark.parametrize("name", POOLS)
def test_autocast_and_empty_batch(name):
    x = torch.randn(0, 2, *[4] * int(name[-2]), dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert_equal(run(getattr(F, name), x, 2), run(getattr(stock, name), x, 2))


@pytest.mark.parametrize(
    ("shape", "args", "message"),
    [
        ((4, 4), (2,), "input must have 3 or 4 axes"),
        ((1, 0, 4, 4), (2,), "at least 1 channel"),
        ((1, 1, 0, 4), (2, 1, 1), "pooled axis cannot be empty"),
        ((1, 4, 4), (0,), "kernel_size must be at least 1, got 0"),
        ((1, 4, 4), ((2, 2, 2),), "kernel_size needs one value"),
        ((1, 4, 4), (2, 0), "stride must be at least 1, got 0"),
        ((1, 4, 4), (2, 1, -1), "padding must be at least 0, got -1"),
        ((1, 4, 4), (5,), "spans 5 cells of an axis padded to 4"),
        ((1, 4, 4), (2, 1, 2**40), "padding would overflow"),
    ],
)
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_bad_arguments(name, shape, args, message):
    for place in ("cpu", "meta"):
        with pytest.raises(RuntimeError, match=message):
            getattr(F, name)(torch.ones(shape, device=place), *args)


def test_zero_divisor():
    with pytest.raises(RuntimeError, match="divisor_override must not be 0"):
        F.avg_pool2d(torch.ones(1, 4, 4), 2, divisor_override=0)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, device):
    ours, theirs, ndims = getattr(dilconv.nn, name), getattr(torch.nn, name), int(name[-2])
    x = torch.randn(2, 3, *[8] * ndims, device=device)
    args = (3, 2, 1, 1, True, True) if "Max" in name else (3, 2, 1, True, False)
    assert issubclass(ours, theirs)
    torch.testing.assert_close(ours(*args)(x), theirs(*args)(x))

    layer = pickle.loads(pickle.dumps(ours(2, 1, dilations=3)))
    assert type(layer).__module__ == "dilconv.nn"
    assert layer.dilations == (3,) * ndims
    assert "dilation=3" in repr(layer)
    assert layer(x).shape[2:] == (5,) * ndims
    layer.dilations = 2
    assert_equal(layer(x), ours(2, 1, dilation=2)(x))
    with pytest.raises(TypeError, match="not both"):
        ours(2, dilation=1, dilations=1)


@pytest.mark.parametrize("name", ["MaxPool2d", "AvgPool2d"])
def test_a_layer_has_gradients_of_every_order_and_follows_its_attributes(name):
    layer = getattr(dilconv.nn, name)(3, 2, 1)
    x = torch.randn(1, 2, 5, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x).square(), x)
    for stride in (1, (1, 2), [2, 1]):
        layer.stride = stride
        torch.testing.assert_close(layer(x), getattr(torch.nn, name)(3, stride, 1)(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_operands_whose_channels_lie_at_the_other_end(dtype, isa):
    signal = torch.randn(2, 37, 19, dtype=dtype).transpose(1, 2)
    assert torch.equal(F.max_pool1d(signal, 3, 1), stock.max_pool1d(signal, 3, 1))
    image = torch.randn(2, 19, 6, 10, dtype=dtype)
    for x, layout in ((image, channels_last), (channels_last(image), torch.Tensor.contiguous)):
        x = x.detach().requires_grad_()
        grad = layout(torch.randn(2, 19, 3, 5, dtype=dtype))
        for name in ("max_pool2d", "avg_pool2d"):
            ours, theirs = (getattr(side, name)(x, 2) for side in (F, stock))
            assert torch.equal(*(torch.autograd.grad(y, x, grad)[0] for y in (ours, theirs)))


def test_tracers_keep_sizes_dynamic():
    pools = dilconv.nn.MaxPool2d(3, 2, 1, ceil_mode=True), dilconv.nn.AvgPool2d(2, dilations=2)
    model, x = torch.nn.Sequential(*pools), torch.randn(2, 3, 16, 18, requires_grad=True)
    sizes = {"input": {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}}
    exported = torch.export.export(model, (x.detach(),), dynamic_shapes=sizes).module()
    for traced in (exported, torch.jit.trace(model, x), torch.fx.symbolic_trace(model)):
        for shape in ((21, 24), (30, 27)):
            other = torch.randn(2, 3, *shape)
            assert_equal(run(traced, other), run(model, other))
