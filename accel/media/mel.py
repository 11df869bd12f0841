"""The log-mel front end of a speech encoder, in float32."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from accel.errors import PackageError, RequestError, UnsupportedError, naming
from accel.media.audio import MAX_RATE, MIN_RATE, open_audio
from accel.media.item import Item, digest_of
from accel.package.configs import Configs

SILENCE = -10.0  # the log10 of the least power
DYNAMIC_RANGE = 8.0  # in log10, below the loudest value of the whole recording

_FILE = "preprocessor_config.json"
_FRAMES_AT_ONCE = 256  # so that a spectrum stays in the CPU's cache


@dataclass(frozen=True)
class MelSettings:
    """A periodic Hann window of `n_fft` samples, and Slaney's area-normalised filters from 0 Hz to `max_hertz`."""

    sample_rate: int = 16_000
    n_fft: int = 400
    hop_length: int = 160
    mel_bins: int = 80
    window_samples: int = 480_000  # what the encoder hears at once
    max_hertz: int = 8_000

    def __post_init__(self) -> None:
        limits = {
            "sample_rate": (MIN_RATE, MAX_RATE),
            "n_fft": (2, 2**13),
            "hop_length": (1, self.n_fft),
            "mel_bins": (1, 2**10),
            "window_samples": (self.n_fft, min(2**24, 2**16 * self.hop_length)),
            "max_hertz": (1, MAX_RATE),
        }
        for name, (low, high) in limits.items():
            value = getattr(self, name)
            if not low <= value <= high:
                raise PackageError(f"the log-mel setting {name} is {value:,}, and must be from {low:,} to {high:,}")

    @property
    def window_frames(self) -> int:
        return self.window_samples // self.hop_length

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.hop_length

    @cached_property
    def taper(self) -> np.ndarray:
        return np.hanning(self.n_fft + 1)[:-1].astype(np.float32)

    @cached_property
    def filters(self) -> tuple[np.ndarray, np.ndarray]:
        """Each filter's few frequencies and their weights, as (taps, mel bins). BLAS would wake threads that spin."""
        hertz = np.fft.rfftfreq(self.n_fft, 1 / self.sample_rate)
        corners = _mel_corners(self.mel_bins + 2, self.max_hertz)
        triangles = [np.interp(hertz, corners[i : i + 3], [0, 1, 0]) for i in range(self.mel_bins)]
        weights = np.stack(triangles, axis=1) * 2 / (corners[2:] - corners[:-2])
        taps = max(np.count_nonzero(weights, axis=0).max(), 1)
        frequencies = np.argsort(-weights, axis=0)[:taps]
        return frequencies, np.take_along_axis(weights, frequencies, axis=0).astype(np.float32)


def mel_settings(configs: Configs) -> MelSettings:
    """The settings in preprocessor_config.json. Those that it lacks are Whisper's, with config.json's mel bins."""

    def setting(key: str, default: Any) -> Any:
        value = configs.get(_FILE, key, type(default))
        return default if value is None else value

    fixed = {"feature_extractor_type": "WhisperFeatureExtractor", "padding_side": "right"}
    for key, supported in (fixed | {"padding_value": 0.0, "dither": 0.0, "do_normalize": False}).items():
        if (value := setting(key, supported)) != supported:
            raise UnsupportedError(f"{configs.find(_FILE)}: {key} is {value!r:.60}; only {supported!r} is supported")
    rate = setting("sampling_rate", MelSettings.sample_rate)
    bins = setting("feature_size", configs.model_setting("num_mel_bins", int) or MelSettings.mel_bins)
    n_fft, hop_length = setting("n_fft", MelSettings.n_fft), setting("hop_length", MelSettings.hop_length)
    seconds = setting("chunk_length", 30)
    with naming(str(configs.find(_FILE) or configs.find("config.json"))):
        return MelSettings(rate, n_fft, hop_length, bins, seconds * rate)


def audio_item(audio: Any, settings: MelSettings, rows: int) -> Item:
    """The encoder's input for audio that fits one window: a path, a file's bytes or (samples, rate)."""
    opened = open_audio(audio)
    samples = opened.samples(settings.sample_rate, settings.window_samples)
    if samples is None:
        seconds = settings.window_samples / settings.sample_rate
        raise RequestError(f"{opened.name}: the model hears {seconds:g} s at once; use `transcribe` for longer audio")
    return window_item(*clip_frames(samples, settings), settings, rows)


def log_mel(samples: np.ndarray, settings: MelSettings) -> np.ndarray:
    """The (mel bins, window frames) features of at most a window of mono samples, padded with silence."""
    return _padded(*clip_frames(samples, settings), settings)


def clip_frames(samples: np.ndarray, settings: MelSettings) -> tuple[np.ndarray, float]:
    """The scaled frames that hear a clip of at most a window, and the one value of the silent frames after them."""
    heard = np.zeros(min(len(samples) + settings.n_fft, settings.window_samples), np.float32)
    heard[: len(samples)] = samples
    frames = log_power(np.pad(heard, settings.n_fft // 2, mode="reflect"), settings)[:, : settings.window_frames]
    peak = frames.max()
    return scaled(frames, peak), float(scaled(np.float32(SILENCE), peak))


def window_item(frames: np.ndarray, padding: float, settings: MelSettings, rows: int) -> Item:
    """The item of a window that begins with `frames` and is `padding` from there on."""
    digest = digest_of(frames, np.array(padding))
    return Item(digest, rows, lambda: {"input_features": _padded(frames, padding, settings)[None]})


def log_power(samples: np.ndarray, settings: MelSettings) -> np.ndarray:
    """The log10 of the mel power of each whole frame of `samples`, as (mel bins, frames)."""
    frames = sliding_window_view(samples, settings.n_fft)[:: settings.hop_length]
    frequencies, weights = settings.filters
    mel = np.empty((settings.mel_bins, len(frames)), np.float32)
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        part = slice(start, start + _FRAMES_AT_ONCE)
        spectrum = np.fft.rfft(frames[part] * settings.taper)
        power = np.square(spectrum.real) + np.square(spectrum.imag)
        mel[:, part] = np.einsum("tmf,tm->mf", np.ascontiguousarray(power.T)[frequencies], weights)
    return np.log10(np.maximum(mel, np.float32(10**SILENCE)))


def scaled(frames: Any, peak: Any) -> np.ndarray:
    """`log_power` as the encoder takes it, given the loudest value of the whole recording."""
    return (np.maximum(frames, np.float32(peak - DYNAMIC_RANGE)) + 4) / 4


def _padded(frames: np.ndarray, padding: float, settings: MelSettings) -> np.ndarray:
    window = np.full((settings.mel_bins, settings.window_frames), padding, np.float32)
    window[:, : frames.shape[1]] = frames
    return window


def _mel_corners(count: int, max_hertz: float) -> np.ndarray:
    """Frequencies at even steps of Slaney's scale: 15 mels up to 1 kHz, and above that 27 for each factor of 6.4."""
    top = 15 * max_hertz / 1000 if max_hertz < 1000 else 15 + 27 * np.log(max_hertz / 1000) / np.log(6.4)
    mels = np.linspace(0, top, count)
    return np.where(mels < 15, 1000 * mels / 15, 1000 * 6.4 ** ((mels - 15) / 27))
