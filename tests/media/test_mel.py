"""The front end against transformers and the goldens, for clips and for streams."""

import json
import tracemalloc

import numpy as np
import pytest
import soundfile

from accel.errors import AccelError, RequestError
from accel.media.audio import open_audio
from accel.media.mel import MelSettings, audio_item, log_mel, mel_settings
from accel.media.spectrogram import Spectrogram
from accel.package.configs import Configs
from tests import peers

RATE = 16_000


def swelling_noise(count):
    """From 120 dB below full scale up to it, so that the floor under the loudest value is met."""
    return (np.random.default_rng(count).uniform(-1, 1, count) * np.logspace(-6, 0, count)).astype(np.float32)


def configs_with(folder, **settings):
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return Configs([folder])


def features(item):
    return item.load()["input_features"][0]


def reference(samples, length, **settings):
    """transformers' features of `samples` and then silence, up to `length`."""
    extractor = peers.require("transformers").WhisperFeatureExtractor(**settings)
    return extractor(samples, sampling_rate=extractor.sampling_rate, max_length=length)["input_features"][0]


def test_the_features_are_the_goldens(shared):
    folder = shared / "encoders" / "whisper-optimum"
    for case in json.loads((folder / "expected.json").read_text())["cases"][:3]:
        found = features(audio_item(folder / case["audio"], mel_settings(Configs([folder])), 1500))
        assert (found.shape, found.dtype) == ((80, 3000), np.float32)
        flat, golden = found[:, :200].ravel(), case["features"]
        summary = [flat.mean(), flat.std(), *flat[np.linspace(0, flat.size - 1, 8).astype(int)]]
        np.testing.assert_allclose(summary, [golden["mean"], golden["std"], *golden["spread8"]], atol=1e-4)


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        *((count, {}) for count in (1, 150, 33_333, 479_700, 479_990, 480_000)),
        (50_000, {"feature_size": 128}),
        (50_000, {"sampling_rate": 24_000, "n_fft": 512, "hop_length": 240, "chunk_length": 10}),
    ],
)
def test_a_clip_agrees_with_transformers(tmp_path, count, settings):
    samples, mel = swelling_noise(count), mel_settings(configs_with(tmp_path, **settings))
    np.testing.assert_allclose(log_mel(samples, mel), reference(samples, mel.window_samples, **settings), atol=1e-4)


def test_the_windows_of_long_audio_are_slices_of_one_spectrogram_padded_with_zeros():
    samples = swelling_noise(65 * RATE + 77)
    whole = reference(samples, len(samples) + 30 * RATE)[:, :6500]
    padded = np.pad(whole, [(0, 0), (0, 3000)])
    spectrogram = Spectrogram(open_audio((samples, RATE)), MelSettings())
    assert (spectrogram.is_long, spectrogram.frames, spectrogram.seconds) == (True, 6500, len(samples) / RATE)
    for seek in (0, 0, 2, 1998, 4998, 6499):
        np.testing.assert_allclose(features(spectrogram.window(seek, 1500)), padded[:, seek : seek + 3000], atol=1e-4)


def test_memory_does_not_grow_with_the_length_of_a_file(tmp_path):
    def peak_bytes(minutes):
        soundfile.write(tmp_path / "a.wav", np.resize(swelling_noise(8000), minutes * 60 * 8000), 8000)
        tracemalloc.start()
        spectrogram = Spectrogram(open_audio(tmp_path / "a.wav"), MelSettings())
        for seek in range(0, spectrogram.frames, 3000):
            spectrogram.window(seek, 1500).load()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(10) < peak_bytes(2) + 2**20  # eight minutes are 31 MB of samples, and 15 MB of features


def test_equal_audio_alone_has_an_equal_digest():
    samples = swelling_noise(RATE)
    same, again, other = (
        audio_item((x, RATE), MelSettings(), 1500).digest for x in (samples, samples + 0, samples / 2)
    )
    assert same == again != other


def test_one_window_is_the_most_for_an_item():
    with pytest.raises(RequestError, match="hears 30 s at once; use `transcribe`"):
        audio_item((np.zeros(30 * RATE + 1), RATE), MelSettings(), 1500)


@pytest.mark.parametrize(
    "setting",
    [{"dither": 0.1}, {"padding_side": "left"}, {"feature_extractor_type": "Other"}, {"hop_length": 0}, {"n_fft": "a"}],
)
def test_a_setting_that_cannot_be_followed_is_named(tmp_path, setting):
    with pytest.raises(AccelError, match=rf"preprocessor_config\.json: .*{next(iter(setting))}"):
        mel_settings(configs_with(tmp_path, **setting))
