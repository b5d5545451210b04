"""The two things that rounding may not touch: causality and counting."""

import random

import pytest
import torch
import torch.nn.functional as F
from conv_cases import (
    TILED,
    Case,
    as_reference,
    limit,
    offered_plans,
    on_every_kernel,
    relative_error,
)

import dilconv
from dilconv.functional import conv_bias_activation

PASSES = ["forward", "input_grad", "weight_grad"]
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16]


def causal_case(seed):
    """Padded by the reach or more in front, by anything behind; or in 1D not padded at all."""
    rng = random.Random(seed)
    rank = [1, 1, 2, 3][seed % 4]
    first = [2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 3][seed % 11]
    kernel = (first, *(rng.choice([1, 3, 3, 5][: 5 - rank]) for _ in range(rank - 1)))
    dilation = tuple(rng.choice([1, 1, 2, 3]) for _ in range(rank))
    reach = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    front = (reach[0] + rng.choice([0, 0, 1, 3]), rng.choice([0, 1, reach[0]]))
    length = rng.randint(18, 24)
    if seed % 4 == 1:
        front, length = (0, 0), length + reach[0]
    size = (length, *(rng.randint(4, 7) for _ in range(rank - 1)))
    padding = (front, *((r // 2, r - r // 2) for r in reach[1:]))
    return Case(rng.randint(3, 17), rng.randint(3, 17), size, kernel, dilation, padding=padding)


def window_end(case, output):
    """The first sample that is later than all that outputs before `output` read."""
    return output + (case.kernel[0] - 1) * case.dilation[0] - case.padding[0][0]


def with_another_future(tensor, start):
    changed = tensor.clone()
    changed[:, :, max(start, 0) :] = 50 * torch.randn_like(changed[:, :, max(start, 0) :])
    return changed


def until(tensor, end):
    past = tensor.clone()
    past[:, :, end:] = 0
    return past


def assert_ignores_future(convolve, input, cuts, device, first_later=lambda cut: cut):
    """Outputs before each cut keep every bit when the samples from `first_later(cut)` change."""
    futures = [with_another_future(input, first_later(cut)) for cut in cuts]
    runs = on_every_kernel(lambda: [convolve(x) for x in (input, *futures)], device, input.dtype)
    for _, label, (original, *changed) in runs:
        for cut, output in zip(cuts, changed, strict=True):
            assert torch.equal(output[:, :, :cut], original[:, :, :cut]), (cut, label)


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("seed", range(16))
def test_causality(seed, name, device):
    case, dtype = causal_case(seed), DTYPES[seed // 4]
    input, weight, grad = case.tensors(device, dtype, ["first", "last"][seed // 2 % 2])
    cuts = random.Random(seed).sample(range(4, 17), 3)
    if name == "forward":
        assert_ignores_future(
            lambda x: case.ours(x, weight), input, cuts, device, lambda cut: window_end(case, cut)
        )
        return
    # Only outputs before the cut reach the loss.
    cut, later = cuts[0], window_end(case, cuts[0])
    grad = until(grad, cut)
    expected = case.stock_passes(input, weight, grad)[name]
    calls = [case.passes(x, weight, grad)[name] for x in (input, with_another_future(input, later))]
    for algorithm, label, (result, other) in on_every_kernel(
        lambda: [call() for call in calls], device, dtype
    ):
        assert relative_error(result, expected) <= limit(dtype, algorithm), label
        assert torch.equal(result, other), label
        assert name == "weight_grad" or not result[:, :, later:].any(), label


@pytest.mark.parametrize("seed", [0, 1, 2, 5])
def test_the_fused_op_is_causal(seed, device):
    case = causal_case(seed)
    input, weight, side = case.tensors(device)
    bias = torch.randn(case.outs, device=device)

    def fused(x):
        return conv_bias_activation(
            x, weight, bias, *case.geometry, activation="gelu", side_input=side
        )

    assert_ignores_future(fused, input, [7, 10], device, lambda cut: window_end(case, cut))


@pytest.mark.parametrize(("taps", "dilation"), [(2, 1), (3, 2), (5, 1), (7, 3), (8, 1)])
def test_transposed_layers_are_causal(taps, dilation, device):
    input, weight = torch.randn(1, 9, 30, device=device), torch.randn(9, 8, taps, device=device)

    def transposed(x):
        return dilconv.functional.conv_transpose1d(x, weight, dilation=dilation)

    assert_ignores_future(transposed, input, [9, 10, 11, 12], device)
    (towards,) = torch.autograd.grad(transposed(input.requires_grad_())[..., 13].sum(), input)
    assert towards[..., 13].all()
    assert not towards[..., 14:].any()


def test_integer_weights_stay_causal_when_the_future_is_huge(device):
    case = Case(64, 64, (200,), padding=((2, 0),))
    input, weight, _ = case.tensors(device)
    future = input.clone()
    future[..., 100:] *= 1e12
    with dilconv.options.override(algorithm="winograd" if device == "cpu" else None):
        outputs = [case.ours(x, weight.round())[..., :100] for x in (input, future)]
    assert torch.equal(*outputs)


@pytest.mark.parametrize("pads_itself", [False, True])
def test_causal_layers_as_models_write_them(pads_itself, device):
    layer = dilconv.nn.Conv1d(64, 64, 3, dilation=2, padding=0 if pads_itself else 4).to(device)
    input = torch.randn(1, 64, 256, device=device, requires_grad=True)
    output = layer(F.pad(input, (4, 0))) if pads_itself else layer(input)[..., :-4]
    for time in range(100, 112):
        (towards,) = torch.autograd.grad(output[..., time].sum(), input, retain_graph=True)
        assert towards[0].any(0).nonzero().flatten().tolist() == [time - 4, time - 2, time]


class PadsUnevenly(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(24, 24, 3, padding_mode="replicate")
        self._reversed_padding_repeated_twice = [2, 0, 1, 1]


def replicating(kind, padding):
    return kind(24, 24, 3, padding=padding, padding_mode="replicate")


# The layers of each model, and its causal axis.
CAUSAL_LAYERS = {
    "padded before": (
        lambda: [torch.nn.ZeroPad2d((2, 0, 0, 0)), torch.nn.Conv2d(24, 24, 3, padding=(1, 0))],
        3,
    ),
    "time first": (
        lambda: [torch.nn.ZeroPad2d((0, 0, 2, 0)), torch.nn.Conv2d(24, 24, 3, padding=(0, 1))],
        2,
    ),
    "time first in 3D": (
        lambda: [
            torch.nn.ZeroPad3d((0, 0, 0, 0, 2, 0)),
            torch.nn.Conv3d(24, 24, 3, padding=(0, 1, 1)),
        ],
        2,
    ),
    "time last": (lambda: [torch.nn.Conv2d(24, 24, 3, padding=(1, 2))], 3),
    "replicated": (lambda: [replicating(torch.nn.Conv2d, (1, 2))], 3),
    "replicated by name": (lambda: [replicating(dilconv.nn.Conv3d, "causal")], 2),
    "replicated and fused": (
        lambda: [replicating(dilconv.nn.ConvBiasActivation2d, ((1, 1), (2, 0)))],
        3,
    ),
    "replicated by a subclass": (lambda: [PadsUnevenly()], 3),
}
TRACERS = {
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "jit": lambda model, input: torch.jit.trace(model, input, check_trace=False),
    "export": lambda model, input: torch.export.export(model, (input,), strict=True).module(),
}


@pytest.mark.filterwarnings("ignore:.*jit.trace.*deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("name", "tracer"),
    [(name, None) for name in CAUSAL_LAYERS]
    + [(name, tracer) for name in list(CAUSAL_LAYERS)[5:] for tracer in TRACERS],
)
def test_converted_layers_are_causal_on_any_axis(name, tracer):
    make, axis = CAUSAL_LAYERS[name]
    model = torch.nn.Sequential(*make())
    input = torch.randn(1, 24, *[14] * (model[-1].weight.dim() - 2))
    with dilconv.options._override_state(vendor=True, libraries=False):
        expected = model(input).detach().double()
    model = dilconv.convert(model).requires_grad_(False)
    model = TRACERS[tracer](model, input) if tracer else model
    assert relative_error(model(input), expected) <= limit(input.dtype)
    assert_ignores_future(
        lambda x: model(x.transpose(2, axis)).transpose(2, axis), input, [7, 9], "cpu"
    )


@pytest.mark.parametrize("padding", [1, "same", 0, 2, "causal"])
@pytest.mark.parametrize("kind", [dilconv.nn.Conv1d, dilconv.nn.Conv2d])
def test_the_padding_mode_has_no_say_in_the_tiles(kind, padding):
    def tiles(mode):
        layer = kind(16, 16, 3, padding=padding, padding_mode=mode)
        plans = offered_plans(lambda: layer(torch.ones(1, 16, *[24] * layer._ndims)))
        return {plan.variant.partition(" by ")[0] for plan in plans if plan.algorithm in TILED}

    assert tiles("reflect") == tiles("zeros") != set()


def counting_case(seed):
    rng = random.Random(seed)
    rank = seed % 3 + 1
    kernel = tuple(rng.choice([2, 3, 3, 4, 5, 7, 9][: 9 - 2 * rank]) for _ in range(rank))
    dilation = tuple(rng.randint(1, 3) for _ in range(rank))
    size = tuple(rng.randint(1, 2) * [60, 11, 5][rank - 1] for _ in range(rank))
    channels = [rng.choice([5, 16, 40]) for _ in range(2)]
    return Case(*channels, size, kernel, dilation, groups=rng.randint(1, 2))


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("seed", range(8))
def test_counting(seed, name, device):
    case, dtype = counting_case(seed), DTYPES[seed % 4]
    layout = ["first", "last", "sliced"][seed // 3]
    tensors = case.tensors(device, dtype, layout, lambda shape: torch.randint(-2, 5, shape))
    expected = case.stock_passes(*tensors)[name].to(dtype)
    for _, label, result in on_every_kernel(case.passes(*tensors)[name], device, dtype):
        assert torch.equal(result.cpu(), expected), label


@pytest.mark.parametrize("largest", [1, 100, 1000, 14000])
def test_counting_is_exact_as_far_as_a_float_counts(largest, device):
    case = Case(64, 16, (14, 14))
    input, weight, _ = case.tensors(device, fill=torch.rand)
    input, weight = (largest * input).round(), (1 + weight).round()
    expected = case.stock(as_reference(input), as_reference(weight))
    for _, label, output in on_every_kernel(lambda: case.ours(input, weight), device, input.dtype):
        assert torch.equal(as_reference(output), expected), label


@pytest.mark.parametrize("seed", range(3))
def test_a_window_of_zeros_gives_zero_on_any_data(seed, device):
    case = counting_case(seed)
    input, weight, _ = case.tensors(device)
    weight, bias = weight.round(), torch.zeros(len(weight), device=device)
    input = until(input, case.size[0] // 4)
    empty = case.stock(input.abs(), torch.ones_like(weight)) == 0
    assert empty.any()

    def fused():
        return conv_bias_activation(input, weight, bias, *case.geometry, activation="leaky_relu")

    for _, label, output in on_every_kernel(fused, device, input.dtype):
        assert not output[empty].any(), label


def test_the_mask_update_of_a_partial_convolution(device):
    layer = dilconv.nn.Conv2d(32, 32, 3, padding=1, bias=False).to(device)
    mask = torch.ones(1, 32, 64, 64, device=device)
    mask[..., 21:42, 21:42] = 0
    layer(mask)  # the plan is made, and kept, while the weights are still ordinary
    layer.weight.data.fill_(1)
    counts = layer(mask)
    assert (counts == 0).sum() == 11552
    assert torch.equal(counts, counts.round())


@pytest.mark.parametrize("layout", ["first", "last", "sliced"])
def test_one_fraction_among_the_weights_is_noticed_wherever_it_lies(layout):
    case = Case(24, 24, (24, 24), groups=2)
    input, weight, _ = case.tensors(layout=layout, fill=lambda shape: torch.randint(1, 4, shape))
    with dilconv.options.override(algorithm="winograd"):
        for index in [(0, 0, 0, 0), (47, 23, 2, 2), (30, 7, 1, 2)]:
            weight[index] += 0.5
            # Halves would come out exact on the path that counts.
            assert (2 * case.ours(input, weight)).frac().any()
            weight[index] -= 0.5
            assert not case.ours(input, weight).frac().any()


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "case",
    [
        Case(80, 40, (7, 7), batch=9),
        Case(300, 70, (5, 5), kernel=1, batch=9),
        Case(3, 16, (20, 20), kernel=7, stride=2, batch=9),
        Case(512, 16, (1, 1), batch=9),
        *[Case(ins, outs, (3, 3), batch=9) for ins in (5, 70) for outs in (4, 8, 16, 33)],
    ],
    ids=str,
)
def test_direct_gives_a_sample_the_same_bits_in_any_batch(case, layout, isa):
    input, weight, _ = case.tensors(layout=layout)
    with dilconv.options.override(algorithm="direct"):
        whole = case.ours(input, weight)
        for size in (1, 2, 5):
            assert torch.equal(case.ours(input[-size:], weight), whole[-size:])
