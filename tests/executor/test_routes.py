"""Which calls a layer makes: on the native kernels, and where PyTorch's come first, as on CUDA."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import dilconv
from dilconv import functional
from dilconv._ops import bound
from dilconv._ops import stock as stock_route
from dilconv._ops.conv import eager

LAYERS = [
    (nn.Conv1d(4, 6, 3, padding="same", dilation=2), (2, 4, 9)),
    (nn.Conv2d(4, 4, 3, 2, 1, groups=4), (2, 4, 9, 8)),
    (nn.Conv3d(4, 2, 1, bias=False), (4, 3, 3, 3)),
    (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), (2, 4, 5, 5)),
    (nn.MaxPool1d(3, 1, 1, 2), (2, 4, 9)),
    (nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 4, 9, 8)),
    (nn.AvgPool2d(3, 2, 1), (2, 4, 9, 8)),
    (nn.AvgPool3d(2, divisor_override=3), (2, 4, 4, 4, 4)),
]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))

    @property
    def ours(self):
        return [name.removeprefix("dilconv::") for name in self.names if "dilconv" in name]


def step(layer, input):
    input = input.detach().requires_grad_()
    output = layer(input)
    leaves = [input, *layer.parameters()]
    return output, torch.autograd.grad(output, leaves, torch.ones_like(output))


@pytest.fixture
def vendor_first():
    with dilconv.options._override_state(vendor=True, vendor_first=True):
        yield


@pytest.mark.parametrize(
    ("layer", "seen"),
    [
        (dilconv.nn.Conv2d(4, 4, 3), "conv conv_input_grad conv_weight_grad epilogue_grad"),
        (
            dilconv.nn.ConvTranspose2d(4, 6, 3, 2),
            "conv_transpose conv conv_weight_grad epilogue_grad",
        ),
        (
            dilconv.nn.ConvBiasActivation2d(4, 4, 3, activation="gelu", conv_scale=2.0),
            "conv_bias_activation epilogue_grad conv_input_grad conv_weight_grad",
        ),
        (dilconv.nn.MaxPool2d(3), "max_pool_with_indices window_scatter"),
        (dilconv.nn.AvgPool2d(3), "avg_pool avg_pool_backward"),
    ],
)
def test_a_backward_pass_is_one_native_call_unless_it_is_watched(layer, seen, monkeypatch):
    input, handles = torch.randn(2, 4, 8, 8, requires_grad=True), []
    leaves = [input, *layer.parameters()]

    def counting(run):
        return lambda *args: handles.append(args[-1]) or run(*args)

    with Calls() as calls:
        expected = step(layer, input)[1]
    assert calls.ours == seen.split()
    loss = layer(input).sum()
    monkeypatch.setattr(bound, "run", counting(bound.run))
    monkeypatch.setattr(bound, "run_tuple", counting(bound.run_tuple))
    torch.testing.assert_close(torch.autograd.grad(loss, leaves, retain_graph=True), expected)
    assert len(handles) == 1
    # A handle means nothing to another process, so a graph may not hold one.
    graph = make_fx(lambda: torch.autograd.grad(loss, leaves))()
    assert len(handles) == 1
    torch.testing.assert_close(graph(), expected)


@pytest.mark.parametrize("frozen", ["nothing", "input", "weight"])
@pytest.mark.parametrize("stock", [nn.Conv2d(4, 6, 3, 2), nn.ConvTranspose2d(4, 6, 3, 2)])
def test_a_step_has_the_stock_flops_and_layouts(stock, frozen):
    def run(layer):
        layer = layer.to(memory_format=torch.channels_last).requires_grad_(frozen != "weight")
        input = torch.ones(2, 4, 8, 8).to(memory_format=torch.channels_last)
        leaves = [
            t for t in (input.requires_grad_(frozen != "input"), layer.weight) if t.requires_grad
        ]
        with FlopCounterMode(display=False) as counter:
            layer.forward(input).sum().backward()
        return counter.get_total_flops(), [leaf.grad for leaf in leaves]

    ours, theirs = run(dilconv.convert(copy.deepcopy(stock))), run(copy.deepcopy(stock))
    torch.testing.assert_close(ours, theirs, check_stride=True)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("stock", "shape"), LAYERS, ids=str)
def test_what_torch_can_compute_goes_to_it_whole(stock, shape, last, vendor_first, device):
    layer, input = dilconv.convert(copy.deepcopy(stock)).to(device), torch.randn(shape)
    input = (
        input.to(device).movedim(1, -1).contiguous().movedim(-1, 1) if last else input.to(device)
    )
    with Calls() as calls:
        result = step(layer, input)
    assert calls.ours == []
    with dilconv.options.override(vendor=False):
        expected = step(layer, input)
    torch.testing.assert_close(result, expected)
    assert result[0].stride() == expected[0].stride()
    rows = dilconv.explain(step, layer, input)
    assert {row.algorithm for row in rows} == {"vendor"}


def test_scans_go_to_torch_too(vendor_first, device):
    input = torch.tensor([2.0, 0, 3], device=device, requires_grad=True)
    with Calls() as calls:
        functional.cumprod(input, 0, exclusive=True, reverse=True).sum().backward()
    assert (calls.ours, input.grad.tolist()) == ([], [0, 3, 1])


@pytest.mark.parametrize(
    ("compute", "algorithm"),
    [
        (lambda x: functional.conv1d(x, x[:, :, :3], padding="causal"), "vendor"),
        (lambda x: functional.conv_bias_activation(x, x[:, :, :3]), "vendor"),
        (lambda x: functional.max_pool1d(x, 3, 1, 2), "ours"),
        (lambda x: functional.avg_pool1d(x, 3, dilation=2), "ours"),
        (lambda x: functional.reduce_window(x, 0, "sum", [1, 1, 3]), "ours"),
    ],
)
def test_ours_run_where_torch_has_no_such_op(compute, algorithm, vendor_first, device):
    input = torch.randn(2, 2, 9, device=device)
    with dilconv.options.override(vendor=False):
        expected = compute(input)
    torch.testing.assert_close(compute(input), expected)
    (row,) = dilconv.explain(compute, input)
    assert (row.algorithm == "vendor") == (algorithm == "vendor")


def test_the_vendor_input_gradient_is_torchs_own(vendor_first):
    input = torch.randn(1, 4, 9, requires_grad=True)
    output = functional.conv1d(input, torch.randn(4, 1, 3), padding="causal", groups=4)
    with torch.profiler.profile() as profile:
        output.backward(torch.ones_like(output))
    names = [event.name for event in profile.events()]
    assert "aten::convolution_backward" in names
    assert "aten::convolution" not in names


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: functional.conv1d(x, x, dilation=3),
        lambda x: functional.conv1d(x, x, torch.ones(3)),
        lambda x: functional.conv1d(x, x.double()),
        lambda x: functional.conv1d(x, x, stride=0, padding="same"),
        lambda x: functional.conv1d(x, x[0]),
        lambda x: functional.conv_transpose1d(x, x, stride=0),
        lambda x: functional.conv_transpose1d(x, x, output_padding=1),
        lambda x: functional.max_pool1d(x, 20),
        lambda x: functional.avg_pool1d(x, 0),
        lambda x: functional.cumsum(x, 3),
    ],
)
def test_errors_do_not_depend_on_the_route(compute):
    errors = []
    for first in (False, True):
        with (
            dilconv.options._override_state(vendor=True, vendor_first=first),
            pytest.raises((RuntimeError, IndexError)) as caught,
        ):
            compute(torch.ones(2, 2, 9))
        errors.append((type(caught.value), str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("frozen", range(4))
@pytest.mark.parametrize(
    "layer",
    [
        dilconv.nn.Conv1d(2, 3, 2, 2, "causal", dtype=torch.float64),
        dilconv.nn.ConvTranspose1d(2, 3, 2, 2, 1, 1, dtype=torch.float64),
        dilconv.nn.ConvTranspose1d(2, 3, 2, 1, 1, 2, dilation=3, dtype=torch.float64),
    ],
    ids=str,
)
def test_a_layer_has_every_order_of_gradient(layer, frozen):
    def compute(input, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, input)

    tensors = torch.randn(2, 2, 5, dtype=torch.float64), layer.weight, layer.bias
    leaves = [t.detach().requires_grad_(i != frozen) for i, t in enumerate(tensors)]
    assert torch.autograd.gradcheck(compute, leaves, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(compute, leaves, check_batched_grad=True)


def test_a_handle_lasts_as_long_as_its_object():
    step = bound.Step(torch.ops.dilconv.max_pool.default, ([2], [2], [0], [1], False), [0])
    handle, input = bound.bind(step), torch.arange(4.0).view(1, 1, 4)
    number = handle.number
    assert bound.run(input, None, None, number).tolist() == [[[1, 3]]]
    del handle
    for stale in (number, -1, 1 << 60):
        with pytest.raises(ValueError, match="nothing is bound"):
            bound.run(input, None, None, stale)


def test_a_backward_pass_outlives_the_cache_of_geometries():
    input = torch.ones(1, 1, 4, requires_grad=True)
    output = functional.conv1d(input, torch.ones(1, 1, 2), dilation=2)
    eager.from_arguments.cache_clear()
    output.sum().backward()
    assert input.grad.tolist() == [[[1, 1, 1, 1]]]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("device lost")])
@pytest.mark.parametrize(
    ("table", "layer"),
    [
        ("_CONVOLUTIONS", dilconv.nn.Conv1d(2, 2, 3)),
        ("_TRANSPOSED", dilconv.nn.ConvTranspose1d(2, 2, 3)),
        ("_MAXIMA", dilconv.nn.MaxPool1d(2)),
        ("_INDEXED", dilconv.nn.MaxPool1d(2, return_indices=True)),
        ("_AVERAGES", dilconv.nn.AvgPool1d(2)),
    ],
)
def test_a_failure_of_torch_is_no_refusal(table, layer, error, vendor_first, monkeypatch):
    attempts = []

    def fail(*args):
        attempts.append(args)
        raise error

    monkeypatch.setitem(getattr(stock_route, table), 1, fail)
    with pytest.raises(type(error), match=error.args[0]):
        layer(torch.ones(1, 2, 8))
    assert len(attempts) == 1


def test_autocast_stays_on_the_way_to_torch(vendor_first):
    with Calls() as calls, torch.autocast("cpu"):
        output = dilconv.nn.Conv1d(2, 2, 3)(torch.ones(1, 2, 8, dtype=torch.bfloat16))
    assert (calls.ours, output.dtype) == ([], torch.bfloat16)


def random_call(rng):
    """Near the edges of what torch takes, and often past the edges of what anything does."""
    rank, kind = rng.randint(1, 3), rng.choice(["conv", "conv_transpose", "max_pool", "avg_pool"])

    def draw(*values):
        return tuple(rng.choice(values) for _ in range(rank))

    dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16])
    batch, channels = rng.choice([[], [0], [1], [2], [2]]), rng.choice([0, *[1, 3] * 9])
    input = torch.randint(-9, 9, (*batch, channels, *draw(1, 2, 4, 5, 7))).to(dtype)
    if batch and rng.random() < 0.5:
        input = input.movedim(1, -1).contiguous().movedim(-1, 1)
    huge = [1 << 30] if "pool" in kind else []
    kernel, spacing = draw(1, 2, 3), rng.choice([draw(1), draw(1, 2, *huge), draw(1, 3)])
    given = {"stride": draw(*[1, 2, 3] * 4, *huge), "padding": draw(0, 0, 1, 1, 2)}
    given["dilation"] = spacing
    if "pool" in kind:
        given |= {"kernel_size": kernel, "ceil_mode": rng.random() < 0.5}
        if kind == "max_pool":
            given["return_indices"] = rng.random() < 0.5
        elif rank > 1:
            given["divisor_override"] = rng.choice([None, None, 2, -4])
    else:
        given["weight"] = torch.randint(-1, 2, (channels or 2, channels, *kernel)).to(dtype)
        if kind == "conv_transpose":
            given["output_padding"] = draw(0, 0, 0, 1, 2)
        elif rng.random() < 0.5:
            given["padding"] = rng.choice(["same", "causal", draw((0, 1), (1, 1))])
    return getattr(functional, f"{kind}{rank}d"), input, given


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(4))
def test_torch_is_given_only_what_it_takes(seed, monkeypatch):
    # The CPU stands in for a GPU here, and oneDNN has crashes of its own in bfloat16.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    rng = random.Random(seed)
    for _ in range(400):
        function, input, given = random_call(rng)
        results = []
        for first in (False, True):
            with dilconv.options._override_state(vendor=first, vendor_first=first):
                try:
                    results.append(function(input, **given))
                except ValueError as error:
                    results.append(str(error))
        label = f"{function.__name__} of {input.dtype} {input.shape} {given}"
        if isinstance(results[0], str):
            assert results[0] == results[1], label
        else:
            torch.testing.assert_close(*results, msg=label)
