"""Integers are exact or refused, and a branch on the length is followed or refused."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from stream_cases import Apply, assert_close, check, is_native, offline
from torch import nn

import dilconv

INTEGERS = {
    "remainder": lambda ids, table: table(ids % 1000),
    "differences": lambda ids, _: ids.diff(),
    "unchanged": lambda ids, _: ids[:, 1:],
    "quotients": lambda ids, _: (ids // -7, ids.div(-7, rounding_mode="trunc"), -ids % 13),
    "parity": lambda ids, _: (ids & 1, ids == ids // 2 * 2, ids.int() * 3),
    "sums": lambda ids, _: (ids.cumsum(-1), ids.sum(0), ids.amax(0)),
    "positions": lambda ids, _: torch.arange(ids.shape[-1]) * (2**24 + 1),
    "counts": lambda ids, _: ((ids > 0) * (2**24 + 1)).cumsum(-1),
}


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("name", INTEGERS)
def test_large_integers_are_exact(name, dtype):
    model = Apply(INTEGERS[name], nn.Embedding(1000, 4))
    ids = torch.randint(1_700_000_000, 1_800_000_000, (2, 50), dtype=dtype)
    live = dilconv.stream(model, torch.zeros_like(ids))
    torch.testing.assert_close(live(ids), model(ids), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "large"),
    [(torch.diff, 2**53 + 1), (lambda n: n * n % 7, 10**9), (lambda n: n << 40, 2**20 + 1)],
)
def test_an_integer_too_large_is_refused_and_changes_nothing(function, large):
    ids = torch.arange(9)
    live = dilconv.stream(function, ids)
    head = live(ids[:4])
    with pytest.raises(ValueError, match=r"exactly only below 2\^53"):
        live(torch.tensor([1, large]))
    assert torch.equal(torch.cat([head, live(ids[4:])]), function(ids))


def test_integers_from_floats_are_exact_or_refused():
    live = dilconv.stream(lambda x: (x.long(), x.long() + 1), torch.zeros(4))
    assert [y.tolist() for y in live(torch.tensor([-2.5, 9e6]))] == [[-2, 9e6], [-1, 9e6 + 1]]
    with pytest.raises(ValueError, match=r"exactly only below 2\^24"):
        live(torch.tensor([2.0**25]))


def test_codes_and_samples_stay_in_float32():
    def decode(codes, samples, table):
        rows = table(codes[0]) + table.weight[codes[1]]
        return rows + table.weight.T.index_select(1, codes[0]).T, samples / 2**31

    model = Apply(decode, nn.Embedding(9, 4))
    inputs = torch.randint(9, (2, 30)), torch.randint(2**31 - 1, (30,), dtype=torch.int32)
    live = dilconv.stream(model, *inputs)
    assert is_native(live) and live._blueprint._dtype == torch.float32
    assert_close(zip(live(*inputs), offline(model, *inputs), strict=True))


@functools.cache
def is_special(length):
    return length == 77777


CONDITIONS = {
    "multiple": lambda x: x.shape[-1] % 160 == 0,
    "one length": lambda x: x.size(2) == 12345,
    "one short length": lambda x: x.size()[-1] == 7,
    "far": lambda x: x.shape[-1] > 10**9,
    "seconds": lambda x: 60 < x.shape[-1] / 48000 < 61,
    "rare remainder": lambda x: x.shape[-1] > 10**6 and x.shape[-1] % 1009 == 5,
    "two remainders": lambda x: not x.shape[-1] % 1009 and not x.shape[-1] % 101,
    "bits": lambda x: x.shape[-1] > 9999 and x.shape[-1] & 4095 == 0,
    "int": lambda x: int(x.shape[-1] * 0.5) % 997 == 996,
    "float": lambda x: (float(x.shape[-1]) / 4001).is_integer(),
    "len": lambda x: len(x[0, 0]) % 997 == 0,
    "numel": lambda x: x.numel() == 4 * 54321,
    "ceil": lambda x: math.ceil(x.shape[-1] / 441) * 441 == x.shape[-1],
    "numpy": lambda x: np.ceil(x.shape[-1] / 441).astype(int) == 10**5,
    "tensor": lambda x: torch.tensor(x.shape[-1]) % 997 == 0,
    "item": lambda x: torch.tensor([x.shape[-1]] * 2).max().item() == 33333,
    "tuple": lambda x: x.shape in [(1, 4, 16000), (1, 4, 32000)],
    "set": lambda x: x.shape[-1] in {16000, 32000},
    "cache": lambda x: is_special(x.shape[-1]),
    "logarithm": lambda x: math.log2(x.shape[-1] + 3000).is_integer(),
    "loop": lambda x: any(True for _ in range(x.shape[-1] // 10**8)),
    "later layer": lambda x: F.avg_pool1d(x, 3).shape[-1] % 499 == 498,
    "constant": lambda x: len(torch.zeros(x.shape[-1])) == 4242,
    "min": lambda x: min(x.shape[-1], 10**8) != x.shape[-1],
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_branch_on_the_length_is_never_missed(name):
    layer = Apply(
        lambda x, conv: conv(x) * 2 if CONDITIONS[name](x) else conv(x), nn.Conv1d(4, 4, 3)
    )
    with pytest.raises(ValueError, match=r"cannot stream 1 \(Apply\)"):
        dilconv.stream(nn.Sequential(nn.Tanh(), layer), torch.randn(1, 4, 100))
    assert not {"int", "float", "len"} & set(globals())


@pytest.mark.parametrize(
    "change",
    [
        lambda x, rare: x * (1.00001 if rare else 1),
        lambda x, rare: x[..., :-1] if rare else x,
        lambda x, rare: x + torch.tensor([float(rare)]),
        lambda x, rare: F.pad(x, (0, 3), value=float(rare)),
    ],
)
def test_any_difference_between_branches_counts(change):
    with pytest.raises(ValueError, match="cannot stream"):
        dilconv.stream(lambda x: change(x, x.shape[-1] % 997 == 0), torch.randn(4, 100))


@pytest.mark.parametrize("condition", [lambda n: n == 7, lambda n: n < 48000])
@pytest.mark.parametrize(
    "change",
    [
        lambda x, short: x.clamp(-10, 10) if short else x * 1,
        lambda x, short: x * (1.00001 if short else 1.0),
        lambda x, short: x.clamp(max=50 if short else 60),
        lambda x, short: x + torch.tensor([1e-6 * bool(short)]),
        lambda x, short: x + 1e-6 * (x.sin(), x.cos())[bool(short)],
        lambda x, short: x.nan_to_num() if short else x,
    ],
)
def test_a_branch_for_short_signals_that_the_example_does_not_show(change, condition):
    with pytest.raises(ValueError, match="cannot stream"):
        dilconv.stream(lambda x: change(x, condition(x.shape[-1])), torch.randn(4, 100))


def test_branches_that_a_stream_can_follow():
    def model(x, conv):
        length = int(x.shape[-1])
        assert isinstance(length, int) and length < 10**9, f"{length / 16000:.1f} s is too long"
        if length % 997 == 0:
            x = x.clone().neg().neg()
        if length % 160:
            x = F.pad(x, (0, int(np.ceil(length / 160)) * 160 - length))
        return conv(x)[..., : min(length, x.shape[-1])]

    check(Apply(model, nn.Conv1d(4, 4, 3, padding=1)), torch.randn(1, 4, 100), [160, 161, 997])
