"""The means and variances that norms take, against float64."""

import pytest
import torch
from conv_cases import as_reference, laid_out, threads

import dilconv

moments = torch.ops.dilconv.moments
# Each shape with its groups.
SHAPES = [
    ((2, 6, 1), 6),
    ((3, 21, 50), 7),
    ((2, 35, 9, 13), 35),
    ((2, 3, 150, 170), 3),
    ((1, 40, 5, 6, 70), 1),
]


def assert_right(input, groups, per_sample):
    """Errors count as a norm feels them: against the deviation, or else the last bit."""
    grouped = as_reference(input).view(len(input), groups, -1)
    variance, mean = torch.var_mean(grouped, [2] if per_sample else [0, 2], correction=0)
    result = moments(input, groups, per_sample)
    assert (result.shape, result.dtype) == (
        (2, len(input) if per_sample else 1, groups),
        torch.float,
    )
    assert ((result[0] - mean).abs() <= 2e-6 * variance.sqrt() + 1.2e-7 * mean.abs()).all()
    assert ((result[1] - variance).abs() <= 1e-5 * variance + (6e-8 * mean) ** 2).all()


@pytest.mark.parametrize("layout", ["first", "last", "sliced", "reversed"])
@pytest.mark.parametrize(("shape", "groups"), SHAPES, ids=str)
def test_any_mean_and_layout(shape, groups, layout, isa):
    for mean, deviation in [(0, 1), (101325, 30), (1.7e9, 3600), (0.9, 1e-3), (1e-12, 1e-12)]:
        input = laid_out(mean + deviation * torch.randn(shape), layout)
        for per_sample in (False, True):
            assert_right(input, groups, per_sample)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(("shape", "groups"), SHAPES[1:], ids=str)
def test_an_outlier_in_the_first_cell(shape, groups, layout, isa):
    input = torch.randn(shape)
    input.flatten(2)[..., 0] = -9999
    assert_right(laid_out(input, layout), groups, True)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_constant_channel_has_its_value_and_no_variance(layout, isa):
    values = torch.tensor([0, 0.1, 255, -1.7e9, 3e38])
    input = laid_out(values.view(5, 1, 1).repeat(2, 1, 61, 67), layout)
    for per_sample in (False, True):
        means, variances = moments(input, 5, per_sample)
        assert (means == values).all()
        assert (variances <= (6e-8 * values) ** 2).all()


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types(dtype, layout, isa):
    assert_right(laid_out((40 + torch.randn(2, 18, 31, 9)).to(dtype), layout), 6, True)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_nan_stays_in_its_group(layout, isa):
    input = torch.randn(2, 6, 7, 9)
    input[1, 3, 2, 2] = torch.nan
    assert moments(laid_out(input, layout), 3, True).isnan().nonzero().tolist() == [
        [0, 1, 1],
        [1, 1, 1],
    ]


@pytest.mark.parametrize("layout", ["first", "last"])
def test_many_threads_give_one_answer(layout):
    input = laid_out(5 + torch.randn(1, 6, 300, 301), layout)
    with threads(7):
        assert_right(input, 2, True)
        assert torch.equal(moments(input, 2, True), moments(input, 2, True))


@pytest.mark.parametrize("per_sample", [False, True])
def test_vendor(per_sample):
    with dilconv.options._override_state(vendor=True, libraries=False):
        assert_right(3 + torch.randn(2, 6, 5, 7), 3, per_sample)


@pytest.mark.parametrize(
    ("input", "groups", "message"),
    [
        (torch.ones(2, 6, 3), 4, "must divide"),
        (torch.ones(2, 6, 3), 0, "must divide"),
        (torch.ones(2, 6, 0), 3, "some elements"),
        (torch.ones(2, 6), 3, "3 to 5 axes"),
        (torch.ones(2, 6, 3).double(), 3, "float32 or a half type"),
    ],
)
def test_bad_arguments_are_refused(input, groups, message):
    with pytest.raises(ValueError, match=message):
        moments(input, groups, True)
