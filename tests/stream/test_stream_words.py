"""A stream as words: it comes back the same, and damaged words do no harm."""

import contextlib
import functools
import random
import struct

import pytest
import torch
import torch.nn.functional as F
from stream_cases import Apply, run_in_chunks
from torch import nn

import dilconv


def every_step(x, table, conv, across, along):
    window = torch.hamming_window(8)
    spectrum = torch.stft(x, 8, 2, window=window, return_complex=True)
    y = conv(spectrum.abs().mT[:, None]).tanh()[0].permute(1, 2, 0)
    y = along(across(y)[0].flatten(1))[0]
    y = y + table(y.argmax(-1)) + torch.randn_like(y)
    y = y.cumsum(0) / torch.arange(1, len(y) + 1)[:, None]
    audio = torch.istft(spectrum * y.T, 8, 2, window=window)
    return {"audio": F.avg_pool1d(audio.expand(2, -1), 3), "more": [spectrum, None, y > 0]}


@functools.cache
def original():
    torch.manual_seed(0)
    across = nn.LSTM(2, 1, batch_first=True, bidirectional=True)
    layers = nn.Embedding(5, 5), nn.Conv2d(1, 2, 3, padding=1), across, nn.GRU(10, 5)
    return dilconv.stream(Apply(every_step, *layers), torch.randn(1, 32))


def test_a_stream_comes_back_the_same():
    live, x = original().clone(), torch.randn(1, 99)
    twin = dilconv.Stream._from_words(live._words())
    for _ in range(2):
        pieces = [run_in_chunks(each, x, [1, 0, 30, 68]) for each in (twin, live)]
        torch.testing.assert_close(*pieces, rtol=0, atol=0)
    assert (repr(twin), twin._words()) == (repr(live), live._words())
    assert str(dilconv.explain(twin)) == str(dilconv.explain(live))


def test_settings_come_back():
    def model(x, knob, speaker, gain, table, layer):
        voice = layer(table(speaker)).tanh() * 10 ** (knob / 20)
        return (x * voice[..., None] + knob).cumsum(-1) * gain

    x, module = torch.randn(1, 4, 9), Apply(model, nn.Embedding(3, 2), nn.Linear(2, 4))
    examples = x, torch.tensor(0.0), torch.tensor([0]), 0.5
    live = dilconv.stream(module, *examples, dim=(-1, None, None, None))
    twin = dilconv.Stream._from_words(live._words())
    for knob, speaker in (0.0, 0), (3.0, 0), (3.0, 2):
        inputs = x, torch.tensor(knob), torch.tensor([speaker]), 0.5
        torch.testing.assert_close(twin(*inputs), live(*inputs))
        with pytest.raises(IndexError):
            twin(x, torch.tensor(1.0), torch.tensor([3]), 0.5)
    with pytest.raises(ValueError, match=r"must stay 0\.5"):
        twin(*examples[:3], 1.0)


def test_ends_that_the_model_refuses_are_still_refused():
    def model(x):
        x = F.pad(x, (0, max(9 - x.shape[-1], 0)))
        return F.avg_pool1d(x + F.avg_pool1d(x, 3).repeat_interleave(3, -1), 9, 1)

    twin = dilconv.Stream._from_words(dilconv.stream(model, torch.randn(1, 24))._words())
    for length, why in (6, "needs 9"), (4, "would meet signals of 10 and 9"):
        twin(torch.randn(1, length))
        with pytest.raises(ValueError, match=why):
            twin.flush()


def test_a_step_of_torchs_is_named():
    live = dilconv.stream(nn.Sequential(nn.Tanh(), nn.Hardshrink()), torch.randn(9))
    with pytest.raises(ValueError, match=r"cannot save 1 \(Hardshrink\): hardshrink has no native"):
        live._words()


def test_truncated_words_are_refused():
    words = original()._words()
    for size in range(0, len(words) - 8, 61):
        with pytest.raises(ValueError, match="damaged"):
            dilconv.Stream._from_words(words[:size])


def run_damaged(seed, count):
    rng, words, x = random.Random(seed), original()._words(), torch.randn(1, 40)
    refused = 0
    for _ in range(count):
        damaged = bytearray(words)
        for at in rng.sample(range(0, len(words), 8), rng.choice([1, 1, 3])):
            (old,) = struct.unpack_from("q", words, at)
            new = rng.choice([0, 1, -1, old + 1, old - 1, 2 * old, 1 << rng.randrange(63), -old])
            struct.pack_into("Q", damaged, at, new % (1 << 64))
        try:
            live = dilconv.Stream._from_words(damaged)
        except (ValueError, IndexError):
            refused += 1
            continue
        with contextlib.suppress(ValueError, IndexError):
            run_in_chunks(live, x, [1, 9, 30])
    assert 0 < refused < count


def test_damaged_words_do_no_harm():
    run_damaged(0, 300)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 5))
def test_more_damaged_words(seed):
    run_damaged(seed, 2500)
