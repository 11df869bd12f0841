"""Files and arrays give the samples that were put into them, or an error that names the cause."""

import io
import os
import struct
import sys
import threading

import numpy as np
import pytest
import soundfile

from accel.errors import RequestError, UnsupportedError
from accel.media.audio import open_audio

RATE = 16_000


def tone(seconds, rate=RATE):
    time = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 1234 * time)).astype(np.float32)


def encoded(samples, format, subtype=None, rate=RATE):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format, subtype=subtype)
    return file.getvalue()


def noise(seconds):
    return np.random.default_rng(0).uniform(-0.3, 0.3, seconds * RATE)


def read(audio):
    return np.concatenate(list(open_audio(audio).blocks(RATE)))


def without_length(mp3):
    """Drops the first frame, which holds the Xing header."""
    return mp3[mp3.index(mp3[:2], mp3.index(b"Xing")) :]


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "channels", "tolerance"),
    [
        ("WAV", "PCM_16", 16_000, 1, 1e-4),
        ("WAV", "PCM_U8", 8_000, 1, 2e-2),
        ("WAV", "ULAW", 8_000, 2, 2e-2),
        ("WAVEX", "PCM_24", 96_000, 6, 1e-4),
        ("WAV", "FLOAT", 11_025, 3, 1e-4),
        ("FLAC", "PCM_16", 44_100, 2, 1e-4),
        ("MP3", None, 44_100, 2, 3e-2),
        ("OGG", "VORBIS", 22_050, 2, 3e-2),
        ("OGG", "OPUS", 48_000, 1, 3e-2),
    ],
)
def test_a_file_gives_the_mean_of_its_channels_at_the_wanted_rate(tmp_path, format, subtype, rate, channels, tolerance):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    data = encoded(np.outer(tone(1, rate), gains), format, subtype, rate)
    path = tmp_path / "named wrongly.raw"
    path.write_bytes(data)
    samples = read(path)
    assert (samples.dtype, len(samples)) == (np.float32, RATE)
    np.testing.assert_allclose(samples[2000:-2000], tone(1)[2000:-2000], atol=tolerance)
    np.testing.assert_array_equal(read(data), samples)


def test_blocks_join_with_no_seam():
    np.testing.assert_allclose(read((tone(21, 44_100), 44_100))[500:-500], tone(21)[500:-500], atol=1e-4)
    mp3 = encoded(noise(21), "MP3")
    np.testing.assert_allclose(read(mp3), soundfile.read(io.BytesIO(mp3))[0], atol=1e-6)


@pytest.mark.parametrize("tag", [b"", b"ID3\3\0\0\0\4\0\0" + bytes(2**16)], ids=["bare", "tagged"])
def test_an_mp3_that_states_no_length_is_read_to_its_end(tag):
    samples = np.concatenate([noise(1), np.zeros(5 * RATE), tone(1)])  # its first frame is no guide to the others
    found = read(tag + without_length(encoded(samples, "MP3")))
    assert len(samples) <= len(found) < len(samples) + 3000
    assert found[-RATE // 2 : -RATE // 4].std() == pytest.approx(tone(1).std(), rel=0.05)


def test_a_reader_that_stops_early_leaves_no_thread():
    mp3 = without_length(encoded(noise(2), "MP3")) * 40
    assert open_audio(mp3).samples(RATE, RATE) is None
    assert "accel-audio" not in [thread.name for thread in threading.enumerate()]


def test_files_as_pipes_and_taggers_leave_them():
    wav, flac = encoded(tone(1), "WAV"), encoded(tone(1), "FLAC")
    piped_wav = wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:]
    piped_flac = flac[:22] + bytes(4) + flac[26:]
    for data in (piped_wav, piped_flac, flac + b"TAG" + bytes(125), wav + b"LIST\4\0\0\0INFO"):
        np.testing.assert_allclose(read(data), tone(1), atol=1e-4)


@pytest.mark.parametrize(
    "samples",
    [
        [0.5, -0.25, 0, -1],
        np.array([0.5, -0.25, 0, -1], np.float16),
        np.array([2**14, -(2**13), 0, -(2**15)], np.int16),
        np.array([2**30, -(2**29), 0, -(2**31)], ">i4"),
        np.array([192, 96, 128, 0], np.uint8),
        np.array([[1, 0, 1, -1], [0, -0.5, -1, -1]]),
        np.array([[1, 0, 1, -1], [0, -0.5, -1, -1]]).T,
    ],
)
def test_arrays_are_scaled_by_their_type(samples):
    assert read((samples, 16_000.0)).tolist() == [0.5, -0.25, 0, -1]


@pytest.mark.parametrize("form", ["WAV", "RF64", "FLAC", "MP3", "OGG VORBIS", "OGG OPUS"])
def test_half_a_file_is_refused(tmp_path, form):
    data = encoded(noise(6), *form.split())
    (tmp_path / "half").write_bytes(data[: len(data) // 2])
    with pytest.raises(RequestError, match=r"half: it is .*cut short"):
        read(tmp_path / "half")


@pytest.mark.parametrize("format", ["FLAC", "MP3", "OGG"])
def test_a_hole_or_a_second_file_is_not_passed_over(format):
    data = encoded(noise(6), format)
    middle = len(data) // 2
    with pytest.raises(RequestError, match="damaged"):
        read(data[:middle] + bytes(3000) + data[middle + 3000 :])
    with pytest.raises(RequestError, match=r"goes on after the 6\.00 s"):
        read(data + encoded(noise(5), format))


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (b"", "it is empty"),
        (b"<html>" * 100, "not WAV, FLAC, MP3 or Ogg"),
        (encoded(np.zeros(0), "WAV"), "no samples"),
        (encoded(np.append(tone(1), np.nan), "WAV", "FLOAT"), "at 1.00 s is nan"),
        ("missing.wav", "missing.wav: No such file"),
        ("a\0b", "not a valid path"),
        (".", "not a regular file"),
        (np.zeros(9), r"\(samples, rate\), not ndarray"),
        (([], RATE), "no samples"),
        (([0.0, np.inf], RATE), "is inf"),
        (([0.0, 20_000.0], RATE), r"scaled to \[-1, 1\]"),
        (([1, 2], RATE), "int64 samples have no known full scale"),
        ((["a"], RATE), "array of numbers"),
        ((np.zeros((2, 2, 2)), RATE), "one or two axes"),
        (([0.0], 0), "sample rate must be"),
        (([0.0], np.nan), "sample rate must be"),
        (([0.0], 8000.5), "whole number"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_bad_audio_is_refused_with_its_cause(audio, message):
    with pytest.raises(RequestError, match=message):
        read(audio)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RequestError, match="not a regular file"):
        open_audio(tmp_path / "pipe")


def test_the_limit_on_duration_is_checked_from_the_header_and_else_while_decoding(monkeypatch):
    flac = encoded(tone(2), "FLAC")
    with pytest.raises(RequestError, match=r"lasts 25\.0 hours or more, and the limit is 24"):
        open_audio(flac[:22] + struct.pack(">I", 25 * 3600 * RATE) + flac[26:])
    monkeypatch.setattr("accel.media.audio.MAX_SECONDS", 1)
    of_unknown_length = open_audio(flac[:22] + bytes(4) + flac[26:])
    with pytest.raises(RequestError, match="the limit is"):
        of_unknown_length.check()


def test_a_file_that_changes_after_it_was_opened_is_refused(tmp_path):
    path = tmp_path / "a.wav"
    path.write_bytes(encoded(tone(1), "WAV"))
    audio = open_audio(path)
    path.write_bytes(encoded(tone(2), "WAV"))
    with pytest.raises(RequestError, match="changed while"):
        audio.check()


@pytest.mark.parametrize("library", ["soundfile", "soxr"])
def test_a_missing_library_names_its_extra(monkeypatch, library):
    data = encoded(tone(1), "WAV", rate=8000)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UnsupportedError, match=f"needs {library}.*`audio` extra"):
        read(data)
    assert len(read((tone(1), RATE))) == RATE
