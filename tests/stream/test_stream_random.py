"""Seeded random models, cut into random chunks, equal the whole-signal result."""

import contextlib
import copy
import random

import pytest
import torch
import torch.nn.functional as F
from stream_cases import Apply, assert_close, cuts, joined, run_in_chunks
from torch import nn

import dilconv


class Generator:
    """Each method gives a layer on `channels` channels, and updates that number."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.channels = self.rng.choice([1, 2, 4, 6])
        self.changes_of_rate = 0

    def stride(self):
        if self.changes_of_rate > 2 or self.rng.random() < 0.5:
            return 1
        self.changes_of_rate += 1
        return self.rng.randint(2, 4)

    def geometry(self):
        rng, inputs = self.rng, self.channels
        groups = rng.choice([1, 1, *(g for g in (2, 3, inputs) if inputs % g == 0)])
        self.channels = groups * rng.choice([1, 1, 2, 3, 9] if groups < 5 else [1])
        options = {
            "dilation": rng.choice([1, 1, 2, 5]),
            "groups": groups,
            "bias": rng.random() < 0.7,
        }
        return (inputs, self.channels, rng.randint(1, 5), self.stride(), rng.randint(0, 4)), options

    def convolution(self):
        sizes, options = self.geometry()
        mode = self.rng.choice(["zeros", "zeros", "reflect", "replicate"])
        return nn.Conv1d(*sizes, **options, padding_mode=mode)

    def transposed(self):
        sizes, options = self.geometry()
        return nn.ConvTranspose1d(*sizes, self.rng.randrange(sizes[3]), **options)

    def pool(self):
        rng, taps = self.rng, self.rng.randint(1, 5)
        sizes = taps, self.stride(), rng.randint(0, taps // 2)
        if rng.random() < 0.5:
            return nn.MaxPool1d(*sizes, rng.randint(1, 2), ceil_mode=rng.random() < 0.5)
        return nn.AvgPool1d(*sizes, rng.random() < 0.5, rng.random() < 0.5)

    def upsampling(self):
        return nn.Upsample(scale_factor=self.stride(), mode=self.rng.choice(["nearest", "linear"]))

    def padding(self):
        sides = self.rng.randint(-3, 6), self.rng.randint(-3, 6)
        mode = self.rng.choice(["constant", "reflect", "replicate"])
        return Apply(lambda x: F.pad(x, sides, mode, 0.5 if mode == "constant" else None))

    def padding_to_a_multiple(self):
        multiple, mode = self.rng.randint(2, 7), self.rng.choice(["constant", "reflect"])
        return Apply(lambda x: F.pad(x, (0, -x.shape[-1] % multiple), mode))

    def running_sum(self):
        return Apply(lambda x: x.cumsum(-1) / torch.arange(1, x.shape[-1] + 1))

    def pointwise(self):
        snake = Apply(lambda x: x + torch.sin(2 * x) ** 2 / 2)
        norm = nn.BatchNorm1d(self.channels)
        norm.running_var.uniform_(0.5, 2)
        return self.rng.choice([nn.Tanh(), nn.ELU(), nn.Softsign(), nn.Softmax(1), snake, norm])

    def linear(self):
        inputs, self.channels = self.channels, self.rng.randint(1, 9)
        return Apply(lambda x, layer: layer(x.mT).mT, nn.Linear(inputs, self.channels))

    def branches(self):
        """Two delays that meet again, lined up by their starts or by their ends."""
        rng, channels = self.rng, self.channels
        layers = [
            nn.Conv1d(
                channels, channels, rng.randint(1, 4), 1, rng.randint(0, 9), rng.randint(1, 7)
            )
            for _ in range(2)
        ]
        by_ends, way = rng.random() < 0.5, rng.choice(["sum", "gate", "cat"])
        self.channels *= 3 if way == "cat" else 1

        def meet(x, first, second):
            parts = x, first(x), second(x)
            length = min(part.shape[-1] for part in parts)
            x, a, b = (p[..., -length:] if by_ends else p[..., :length] for p in parts)
            if way == "cat":
                return torch.cat([a, x, b], 1)
            return a + b - x if way == "sum" else x + a.tanh() * b.sigmoid()

        return Apply(meet, *layers)

    def model(self):
        makers = [self.convolution, self.convolution, self.transposed, self.pool, self.upsampling]
        makers += [self.padding, self.padding_to_a_multiple, self.running_sum, self.pointwise]
        makers += [self.linear, self.branches, self.branches]
        layers = []
        for _ in range(self.rng.randint(2, 7)):
            make = self.rng.choice(makers)
            layers.append(make())
            if make == self.padding_to_a_multiple:
                layers.append(nn.Tanh())  # two of these in a row are refused
        return nn.Sequential(*layers).double().eval()


def check_random_model(seed):
    generator = Generator(seed)
    rng, shape = generator.rng, (generator.rng.choice([1, 1, 3]), generator.channels)
    model, length = generator.model(), 16
    dtype = torch.float32 if seed % 2 else torch.float64

    def whole(x):
        try:
            with torch.no_grad():
                return model(x.double())
        except RuntimeError:  # too short for some layer
            return None

    while (y := whole(torch.randn(*shape, length))) is None or y.shape[-1] < 2:
        length *= 2
    live = dilconv.stream(copy.deepcopy(model).to(dtype), torch.randn(*shape, 2 * length).to(dtype))
    room = live._state.bytes()
    for total in (length + rng.randrange(length), 3 * length + 1, 40 * length + rng.randrange(64)):
        x = torch.randn(*shape, total).to(dtype)
        pieces = run_in_chunks(live, x, cuts(total, rng))
        assert_close(joined(pieces, whole(x)))
    for total in range(0, length, 1 + length // 16):  # too short for the model, or barely not
        x = torch.randn(*shape, total).to(dtype)
        pieces = [live(x)]
        if total and (y := whole(x)) is not None and y.numel():
            assert_close([(torch.cat([*pieces, live.flush()], -1), y)])
        else:
            with contextlib.suppress(ValueError):
                assert live.flush().shape[0] == shape[0]
            live.reset()
    assert live._state.bytes() == room, "a ring was too small"


@pytest.mark.parametrize("seed", range(30))
def test_random_models(seed):
    check_random_model(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 600))
def test_more_random_models(seed):
    check_random_model(seed)
