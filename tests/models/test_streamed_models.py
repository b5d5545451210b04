"""Audio models as their libraries build them, streamed and compared with their offline result."""

import copy

import pytest
import torch
from research_models import NoisyDecoder, WaveformDenoiser
from stream_cases import Apply, check, is_native, run_in_chunks

import dilconv
from benchmarks.audio_models import Amp, SpectralDenoiser


def library(name="transformers"):
    return pytest.importorskip(name)


def lively(model):
    """These libraries start from weights so small that the signal would die on its way."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
            layer.reset_parameters()
    return model


def tcn(**keywords):
    model = library("pytorch_tcn").TCN(4, [16] * 4, use_skip_connections=True, **keywords)
    return model, (2, 4, 100), -1, [61, 500]


def hifi_gan():
    transformers = library()
    config = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=32)
    return lively(transformers.SpeechT5HifiGan(config)), (1, 8, 80), 1, [2, 37]


def encodec(part, **keywords):
    transformers = library()
    config = transformers.EncodecConfig(num_filters=4, hidden_size=16, **keywords)
    coder = getattr(lively(transformers.EncodecModel(config)), part)
    if part == "encoder":
        return coder, (1, 1, 3200), -1, [321, 3200, 3201, 3519, 5003]
    return coder, (1, 16, 10), -1, [2, 7, 23]


def mimi(part):
    from transformers.models.mimi import modeling_mimi

    config = library().MimiConfig(num_filters=4, hidden_size=16)
    if part == "encoder":
        return lively(modeling_mimi.MimiEncoder(config)), (1, 1, 1920), -1, [1920, 1921, 5003]
    return lively(modeling_mimi.MimiDecoder(config)), (1, 16, 4), -1, [2, 9]


def dac(part):
    transformers = library()
    config = transformers.DacConfig(encoder_hidden_size=4, decoder_hidden_size=32, n_codebooks=2)
    model = lively(transformers.DacModel(config))
    if part == "encoder":
        return model.encoder, (1, 1, 2048), -1, [2048, 2049, 5003]
    return model.decoder, (1, config.hidden_size, 4), -1, [2, 19]


MODELS = {
    "amp": lambda: (Amp(), (1, 1, 64), -1, [100, 9000]),
    "causal tcn": tcn,
    "centred tcn": lambda: tcn(causal=False, kernel_size=3, use_norm="batch_norm"),
    "gated tcn": lambda: tcn(use_gate=True, use_norm="layer_norm", output_projection=3),
    "hifi-gan": hifi_gan,
    "encodec encoder": lambda: encodec("encoder"),
    "encodec decoder": lambda: encodec("decoder"),
    "centred encodec encoder": lambda: encodec("encoder", use_causal_conv=False),
    "centred encodec decoder": lambda: encodec("decoder", use_causal_conv=False),
    "waveform denoiser": lambda: (WaveformDenoiser(), (1, 1, 400), -1, [300, 301, 2003]),
    "spectral denoiser": lambda: (SpectralDenoiser(64, 4, 2), (2, 400), -1, [300, 301, 2003]),
    "mimi encoder": lambda: library() and mimi("encoder"),
    "mimi decoder": lambda: library() and mimi("decoder"),
    "dac encoder": lambda: dac("encoder"),
    "dac decoder": lambda: dac("decoder"),
}


@pytest.mark.parametrize("converted", [False, True], ids=["stock", "converted"])
@pytest.mark.parametrize("name", MODELS)
def test_streams_as_it_runs_offline(name, converted):
    model, shape, dim, lengths = MODELS[name]()
    exact = MODELS[name]()[0].double().eval()  # weight norm's hooks do not survive a copy
    exact.load_state_dict(copy.deepcopy(model.state_dict()))
    reference = torch.no_grad()(lambda _, x: exact(x.double()))
    model = dilconv.convert(model) if converted else model
    live = check(model, torch.randn(shape), lengths, dim, reference=reference)
    assert is_native(live)
    if name in ("amp", "causal tcn", "encodec encoder", "encodec decoder", "mimi decoder"):
        assert live.latency == 0


def test_a_codec_from_audio_to_codes_and_back():
    transformers = library()
    config = transformers.DacConfig(encoder_hidden_size=4, decoder_hidden_size=32, n_codebooks=2)

    def round_trip(audio, codec):
        codes = codec.encode(audio).audio_codes
        return codes, codec.decode(audio_codes=codes).audio_values

    model = Apply(round_trip, lively(transformers.DacModel(config))).double()
    check(model, torch.randn(1, 1, 2048, dtype=torch.float64), [5003])


def test_encodec_from_audio_to_codes_and_from_codes_to_audio(tmp_path):
    transformers = library()
    config = transformers.EncodecConfig(num_filters=4, hidden_size=16, codebook_size=64)
    codec = lively(transformers.EncodecModel(config)).double().eval()
    for layer in codec.quantizer.layers:
        layer.codebook.embed.normal_(0, 0.1)

    def encode(audio):
        return codec.encode(audio, bandwidth=3.0).audio_codes

    def decode(codes):
        return codec.decode(codes, [None]).audio_values

    audio = torch.randn(1, 1, 5003, dtype=torch.float64)
    for function, x in (encode, audio), (decode, encode(audio)):
        dilconv.save(dilconv.stream(function, x), tmp_path / "codec")
        pieces = run_in_chunks(dilconv.load(tmp_path / "codec"), x, 7)
        torch.testing.assert_close(torch.cat(pieces, -1), function(x))


def test_a_decoder_with_noise():
    """Its noise is all that parts the stream from the model, as it parts two runs of the model."""
    model, x = NoisyDecoder().eval(), torch.randn(1, 16, 400)
    with torch.no_grad():
        runs = [model(x) for _ in range(2)]
        live = dilconv.stream(model, x[..., :8])
        streamed = torch.cat(run_in_chunks(live, x, 4), -1)
        assert is_native(live)
        assert 0.9 < (streamed - runs[0]).norm() / (runs[1] - runs[0]).norm() < 1.1
        for name, weight in model.named_parameters():
            if "gain" in name:
                weight.zero_()
    check(model, x[..., :8], [2, 37])
