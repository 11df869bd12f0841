"""A manifest's audio program, against transformers' feature extractors and NumPy."""

import io
import itertools
import wave

import numpy as np
import pytest

from accel.errors import PackageError, RequestError, UnsupportedError
from accel.media.audio_program import front_end
from accel.media.mel import MelSettings
from accel.package import locate, open_package
from tests.peers import require
from tests.workflow.literal_packages import adapter, build, contract, emit, invoke

require("soundfile")

RESAMPLE = {"op": "resample", "sample_rate": 16000}
WINDOW = {"op": "pad", "mode": "fixed_window", "target_length": 16000}
LOG_MEL = {"op": "log_mel", "num_mel_bins": 20, "n_fft": 200, "hop_length": 100, "outputs": ["features"]}
NORMALIZE = {"op": "normalize", "mode": "whisper_log_mel", "outputs": ["features"]}


def noise(count, seed=0):
    """Samples that a 16-bit file holds exactly."""
    return np.random.default_rng(seed).integers(-8000, 8000, count) / 32768


def wav(samples, rate=16000):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples[0].size, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples * 32768).astype("<i2").tobytes())
    return file.getvalue()


def processor(folder, transforms, **contents):
    """A workflow that emits each of the program's `contents`, which a transform makes under the same name."""
    outputs = [
        {"name": name, "content": name, "dtype": text.split()[0], "source": name, "contract": contract(text)}
        for name, text in contents.items()
    ]
    return build(
        folder,
        inputs={"file": "uint8 bytes"},
        outputs=contents,
        components={"prepare": adapter("audio-preprocess")},
        steps=[invoke("prepare", {x: x for x in contents}, encoded="file"), *(emit(x, x) for x in contents)],
        preprocessing={"audio": {"transforms": [{"op": "decode"}, *transforms], "outputs": outputs}},
    )


@pytest.mark.parametrize(
    "transforms",
    [
        [{"op": "downmix", "channels": 1}, RESAMPLE, WINDOW, LOG_MEL],
        [RESAMPLE, WINDOW, LOG_MEL | {"outputs": ["mel"]}, NORMALIZE],
        [
            {"op": "resample", "sampling_rate": 16000},
            {"op": "trim", "target_samples": 16000},
            {"op": "pad", "target_samples": 16000},
            LOG_MEL | {"op": "log_mel_spectrogram"},
        ],
    ],
    ids=["plain", "normalized", "other spellings"],
)
def test_log_mel_matches_transformers(tmp_path, transforms, caplog):
    module = require("transformers.models.whisper.feature_extraction_whisper")
    reference = module.WhisperFeatureExtractor(feature_size=20, n_fft=200, hop_length=100, chunk_length=1)
    workflow = processor(tmp_path, transforms, features="float32 batch 20 160")
    for count in (7000, 20000):
        stereo = np.stack([noise(count), noise(count, seed=1)], axis=1)
        expected = reference(stereo.mean(axis=1), sampling_rate=16000)["input_features"]
        np.testing.assert_allclose(workflow({"file": wav(stereo)})["features"], expected, atol=1e-4)
        assert ("keeps only the first 1 s" in caplog.text) == (count > 16000)
    assert front_end(open_package(locate(tmp_path))) == MelSettings(16000, 200, 100, 20, 16000)


def test_a_waveform_is_standardized_without_its_padding(tmp_path):
    transforms = [
        {"op": "rescale", "scale": 3},
        {"op": "pad", "mode": "left", "target_length": 1000, "pad_value": 9},
        {"op": "zero_mean_unit_variance", "epsilon": 0.5, "outputs": ["waveform"]},
        {"op": "emit_validity_mask", "outputs": ["validity_mask"]},
        {"op": "emit_valid_samples", "inputs": ["waveform"], "outputs": ["valid_samples"]},
        {"op": "emit_valid_frames", "hop_length": 100, "inputs": ["waveform"], "outputs": ["valid_frames"]},
    ]
    counts = {"valid_samples": "int64 batch", "valid_frames": "int32 batch"}
    workflow = processor(tmp_path, transforms, waveform="float32 batch n", validity_mask="int64 batch n", **counts)
    samples = noise(650)
    outputs = workflow({"file": wav(samples)})
    expected = 3 * (samples - samples.mean()) / np.sqrt(9 * samples.var() + 0.5)
    np.testing.assert_allclose(outputs["waveform"], [[9] * 350 + list(expected)], atol=1e-6)
    assert outputs["validity_mask"].tolist() == [[0] * 350 + [1] * 650]
    assert (outputs["valid_samples"].tolist(), outputs["valid_frames"].tolist()) == ([650], [7])
    with pytest.raises(UnsupportedError, match="is not the log-mel of one window"):
        front_end(open_package(locate(tmp_path)))


def test_resampling_keeps_a_tone(tmp_path):
    require("soxr")
    workflow = processor(tmp_path, [RESAMPLE | {"outputs": ["waveform"]}], waveform="float32 batch n")
    source, expected = (np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2 for rate in (44100, 16000))
    (found,) = workflow({"file": wav(source, 44100)})["waveform"]
    np.testing.assert_allclose(found[200:-200], expected[200:-200], atol=1e-3)


@pytest.mark.parametrize(
    ("transforms", "file", "error", "message"),
    [
        ([RESAMPLE, LOG_MEL], b"not a sound", RequestError, r"inputs\.file: "),
        ([RESAMPLE, LOG_MEL], wav(noise(50)), RequestError, "it makes 0 frames"),
        ([RESAMPLE, LOG_MEL], wav(noise(500)), PackageError, r"'features' is declared as \[batch, 20, 160\]"),
        ([LOG_MEL | {"sample_rate": 16000}], wav(noise(500), 8000), RequestError, "is 8000, .* with no resample"),
        ([{"op": "spectrogram"}], None, UnsupportedError, r"transforms\[1\]: the audio transform 'spectrogram'"),
        ([{"op": "downmix", "channels": 2}], None, UnsupportedError, "channels is 2"),
        ([RESAMPLE, LOG_MEL | {"mel_scale": "htk"}], None, UnsupportedError, "mel_scale is 'htk'"),
        ([WINDOW | {"mode": "reflect"}], None, UnsupportedError, "the pad mode 'reflect'"),
        ([WINDOW, RESAMPLE], None, UnsupportedError, "resample cannot follow pad"),
        ([WINDOW | {"target_length": 2**40}], None, PackageError, "target_length"),
        ([WINDOW | {"dither": 1}], None, PackageError, "unknown field `dither`"),
        ([WINDOW | {"inputs": ["later"]}], None, PackageError, "no earlier transform makes its input"),
        ([{"op": "resample"}], None, PackageError, "sample_rate is missing"),
        ([RESAMPLE], None, PackageError, r"outputs\[0\]\.source: no transform makes 'features'"),
        ([RESAMPLE | {"outputs": ["features"]}], None, PackageError, "is waveform, not features"),
    ],
    ids=itertools.count(),
)
def test_bad_audio_and_programs(tmp_path, transforms, file, error, message):
    with pytest.raises(error, match=message):
        processor(tmp_path, transforms, features="float32 batch 20 160")({"file": file})
