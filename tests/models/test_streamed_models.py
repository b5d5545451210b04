"""Audio models as their libraries build them, streamed and compared with their offline result."""

import copy

import pytest
import torch
from stream_cases import Apply, check

import dilconv
from benchmarks.audio_models import Amp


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
    kept = [layer for layer in coder.layers if "LSTM" not in type(layer).__name__]
    coder.layers = torch.nn.ModuleList(kept)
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
    assert "torch" not in {row.algorithm for row in dilconv.explain(live)}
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


def test_a_codecs_recurrent_layer_is_named():
    transformers = library()
    model = transformers.EncodecModel(transformers.EncodecConfig(num_filters=4, hidden_size=16))
    with pytest.raises(ValueError, match=r"layers\.13\.lstm \(LSTM\): lstm is a recurrent layer"):
        dilconv.stream(model.encoder, torch.randn(1, 1, 3200))
