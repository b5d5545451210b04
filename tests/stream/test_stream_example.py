"""The example's WAV file is the offline model's, to the last bit but for rounding."""

import wave

import pytest
import torch

from examples import stream_wav


@pytest.mark.parametrize("channels", [1, 2])
def test_streams_a_wav_file(channels, tmp_path):
    paths = [str(tmp_path / name) for name in ("in.wav", "out.wav", "amp.pt")]
    model, frames = stream_wav.Amp(), stream_wav.encode(torch.rand(channels, 1, 1500) - 0.5)
    torch.save(model.state_dict(), paths[2])
    with wave.open(paths[0], "wb") as file:
        file.setparams((channels, 2, 48000, 0, "NONE", ""))
        file.writeframes(frames)

    stream_wav.main([*paths[:2], "--block", "100", "--weights", paths[2]])

    with wave.open(paths[1], "rb") as file:
        assert file.getparams()[:4] == (channels, 2, 48000, 1500)
        played = stream_wav.decode(file.readframes(1500), channels)
    expected = model(stream_wav.decode(frames, channels))
    assert (played - expected).abs().max() < 0.6 / stream_wav.FULL_SCALE
