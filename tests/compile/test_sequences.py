"""Recurrent layers, spectra and noise as the engine's steps, in fused and in saved models."""

import io

import pytest
import torch
import torch.nn.functional as F
from graph_cases import left_to_torch
from stream_cases import Apply
from test_stream_sequences import NOISES, RECURRENT, istft, stft
from torch import nn

import dilconv
from benchmarks.audio_models import CodecDecoder, SpectralDenoiser
from dilconv._runtime.library import native

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
FREE = torch.export.Dim.DYNAMIC


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def reloaded(model, *examples, free=None):
    program = torch.export.export(model.eval(), examples, dynamic_shapes=free)
    dilconv.save(program, file := io.BytesIO())
    return dilconv.load(io.BytesIO(file.getvalue()))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("keywords", [{}, {"batch_first": True, "bidirectional": True}], ids=str)
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_with_its_last_states(name, keywords):
    model = RECURRENT[name](**keywords).eval()
    x = torch.randn(7, 110, 4)
    runner = reloaded(model, x)
    for isa in native.available_isas():
        with dilconv.options.override(isa=isa):
            assert_close(runner(x), model(x))


def test_first_states_that_are_given():
    model, x = nn.LSTM(4, 6, 2), torch.randn(5, 3, 4)
    states = torch.randn(2, 3, 6), torch.randn(2, 3, 6)
    assert_close(reloaded(model, x, states)(x, states), model(x, states))


def arithmetic(x):
    z = stft(x)
    w = torch.polar(z.real.sigmoid(), z.imag)
    results = [z * w.conj(), z / (w + 2), 1 / (w + 2), z * (1 - 2j), z / 2j, 1 - z + w.real, z**2]
    results += [w.exp(), z.abs(), w.angle().cos(), z.sum(1), z.flip(1), F.pad(z, (2, 0))]
    results += [torch.where(z.real > 0, z, w), z[0, 1:], torch.cat([z, w], 1), (z * 1e30).abs()]
    return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]


SPECTRA = {
    "centred": lambda x: istft(stft(x) * 0.5),
    "to the input's length": lambda x: istft(stft(x).conj(), length=x.shape[-1]) + x,
    "not centred": lambda x: istft(stft(x, center=False), center=False),
    "odd sizes": lambda x: istft(
        stft(x, 22, 5, 13, normalized=True, pad_mode="constant"), 22, 5, 13, normalized=True
    ),
    "arithmetic": arithmetic,
    "by frames": lambda x: torch.fft.irfft(
        torch.fft.rfft(x.unfold(-1, 12, 5).mT, 15, dim=1, norm="ortho")[:, :5], 15, dim=1
    ),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_spectra(name):
    model, x = Apply(SPECTRA[name]), torch.randn(2, 67)
    fused = dilconv.fuse(model)
    assert left_to_torch(fused, x) == []
    assert_close(fused(x), model(x))
    assert_close(reloaded(model, x)(x), model(x))


def test_complex_tensors_cross_between_regions_and_torch():
    model = Apply(lambda x, z: ((stft(x) / 8).cos() * z.conj(), stft(x) * 2))
    x, z = torch.randn(2, 64), torch.randn(2, 9, 17, dtype=torch.complex64)
    assert_close(dilconv.fuse(model)(x, z), model(x, z))


def test_a_complex_result_is_not_saved():
    with pytest.raises(ValueError, match="view_as_real"):
        reloaded(Apply(stft), torch.randn(64))


def test_a_gap_between_windows_is_nan():
    window = torch.hann_window(16)
    model = Apply(lambda x: torch.istft(stft(x), 16, 16, window=window))
    gaps = dilconv.fuse(model)(torch.randn(64)).isnan()
    assert torch.equal(gaps, torch.arange(len(gaps)) % 16 == 8)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda: SpectralDenoiser(64, 4, 2), (2, 400)),
        (lambda: CodecDecoder(16, (4, 2)), (2, 128, 9)),
    ],
    ids=["denoiser", "codec"],
)
def test_audio_models(model, shape):
    model, x = model().eval(), torch.randn(shape)
    fused, runner = dilconv.fuse(model), reloaded(model, x, free=({0: FREE},))
    assert set(left_to_torch(fused, x)) == {"graph break"}  # Dynamo's, at the recurrent layer
    longer, more = torch.cat([x, x[..., 2:]], -1), torch.cat([x, x[:1] * 2])
    for run, each in (fused, x), (fused, longer), (runner, x), (runner, more):
        assert_close(run(each), model(each))


@pytest.mark.parametrize("name", ["randn", "like", "in place", "rand", "uniform"])
def test_a_saved_model_draws_fresh_noise(name):
    function, mean, spread = NOISES[name]
    x = torch.zeros(2, 3, 40000)
    runner = reloaded(Apply(function), x)
    first, second = runner(x).double(), runner(x).double()
    assert abs(first.mean() - mean) < 0.02 * spread and abs(first.std() / spread - 1) < 0.02
    assert abs(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1]) < 0.02


def test_a_fused_model_draws_what_torch_draws():
    model, x = Apply(lambda x: x.sin() + torch.randn_like(x)), torch.randn(3, 50)
    results = []
    for each in model, dilconv.fuse(model):
        torch.manual_seed(1)
        results.append(each(x))
    assert_close(*results)
