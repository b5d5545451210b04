"""Winograd on weights that are packed once."""

import pytest
import torch
from conv_cases import Case, as_reference, limit, offered_plans, relative_error, threads

import dilconv
from dilconv._runtime.library import native


def frozen_call(case, input, weight):
    padding = [cells for pair in case.padding for cells in pair]
    geometry = case.stride, padding, case.dilation, case.groups, "explicit", False, []
    arguments = None, None, None, None, None, *geometry, "none", 0, "none", 0, False
    return lambda: torch.ops.dilconv.conv_chain(input, weight, *arguments, range(input.dim()), 7)


def on_packed_variants(compute):
    plans = [plan for plan in offered_plans(compute) if plan.algorithm == "winograd"]
    variants = [plan.variant for plan in plans if plan.variant.endswith("packed")]
    assert len(variants) >= 3
    for variant in variants:
        with dilconv.options._override_state(algorithm="winograd", variant=variant):
            result = compute()
        yield variant, result


@pytest.mark.parametrize(("kernel", "groups"), [((7,), 1), ((3, 3), 2), ((1, 5, 3), 1)])
def test_all_sizes_and_thread_counts_share_one_packing(kernel, groups, isa):
    dilconv.release_memory()
    rank = len(kernel)
    weight = torch.randn(groups * 80, 144, *kernel)
    packed = set()
    for size, dilation, count in [(2, 1, 1), (5, 2, 3), ([90, 11, 6][rank - 1], 1, 7)]:
        case = Case(144, 80, (size,) * rank, kernel, dilation, groups=groups)
        input = case.tensors()[0]
        expected = case.stock(as_reference(input), as_reference(weight))
        with threads(count):
            for variant, output in on_packed_variants(frozen_call(case, input, weight)):
                assert relative_error(output, expected) <= limit(torch.float32), variant
                packed.add((variant.partition(" by ")[0], native.packed_weight_bytes()))
    ((_, size),) = packed
    assert weight.nbytes < size <= 2 * weight.nbytes + 2**16


def test_subnormal_weights_count_as_zero():
    case = Case(32, 32, (10, 10))
    input, weight, _ = case.tensors()
    weight[:16] *= 1e-39
    for variant, output in on_packed_variants(frozen_call(case, 1e20 * input, weight)):
        assert not output[:, :16].any(), variant
        assert output[:, 16:].all(), variant


def test_packed_weights_count_exactly():
    case = Case(32, 32, (40,), kernel=7)
    input, weight, _ = case.tensors(fill=lambda shape: torch.randint(0, 5, shape))
    for variant, output in on_packed_variants(frozen_call(case, input, weight)):
        assert torch.equal(output, case.stock(input.double(), weight.double()).float()), variant


@pytest.mark.parametrize("poison", [100.0, float("nan")])
@pytest.mark.parametrize("taps", [2, 3, 7])
def test_packed_weights_stay_causal_and_keep_nan_local(taps, poison):
    case = Case(32, 32, (40,), taps, padding=((taps - 1, 0),))
    input, weight, _ = case.tensors()
    for cut in range(20, 24):
        changed = input.clone()
        changed[..., cut] = poison
        runs = (on_packed_variants(frozen_call(case, x, weight)) for x in (input, changed))
        for (variant, before), (_, after) in zip(*runs, strict=True):
            differs = (before != after).any(1).nonzero()[:, 1]
            assert differs.tolist() == list(range(cut, cut + taps)), variant
