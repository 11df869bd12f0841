"""Audio from a file, its bytes or an array, as a stream of mono float32 samples at the rate that a model wants."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from accel.errors import RequestError, naming
from accel.media.audio_files import audio_library, block_frames, open_file
from accel.options import check_number

MAX_SECONDS = 24 * 3600
MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_CHANNELS = 1024
MAX_AMPLITUDE = 256.0  # float recordings may pass full scale, which is 1; integers that were only cast go much further


@dataclass(frozen=True, eq=False)
class Audio:
    """Audio whose header has been checked. It holds no open file, and may be read any number of times."""

    source: Path | bytes | np.ndarray  # an array is (frames, channels)
    name: str  # for messages
    rate: int
    frames: int  # as its header states them; 0 if it does not

    @property
    def seconds(self) -> float:
        return self.frames / self.rate

    def blocks(self, rate: int) -> Generator[np.ndarray]:
        """Its samples at `rate`, with the channels averaged, a few seconds at a time. Raises where it is damaged."""
        with naming(self.name):
            blocks = self._mono_blocks()
            yield from blocks if rate == self.rate else _resampled(blocks, self.rate, rate)

    def samples(self, rate: int, limit: int) -> np.ndarray | None:
        """All its samples at `rate`, or None if there are more than `limit`."""
        if self.seconds > (limit + 1) / rate:
            return None
        blocks, count = [], 0
        for block in self.blocks(rate):
            blocks.append(block)
            count += len(block)
            if count > limit:
                return None
        return np.concatenate(blocks)

    def check(self) -> None:
        """Decodes all of it, to raise now whatever reading it later would."""
        for _ in self.blocks(self.rate):
            pass

    def _mono_blocks(self) -> Iterator[np.ndarray]:
        count = 0
        for block in _array_blocks(self.source, self.rate) if isinstance(self.source, np.ndarray) else self._decoded():
            _check_amplitude(block, count, self.rate)
            count += len(block)
            _check_duration(count / self.rate)
            channels = block.astype(np.float32, copy=False).T
            yield sum(channels[1:], channels[0]) / np.float32(len(channels))
        if not count:
            raise RequestError("it has no samples")

    def _decoded(self) -> Iterator[np.ndarray]:
        assert not isinstance(self.source, np.ndarray)
        with open_file(self.source) as file:
            if (file.rate, file.frames) != (self.rate, self.frames):
                raise RequestError("it changed while it was being read")
            yield from file.blocks()


def open_audio(audio: Any, name: str | None = None) -> Audio:
    """Checks a path, a file's bytes or a (samples, rate) pair, without decoding it. `name` is for messages."""
    if isinstance(audio, Audio):
        return audio
    is_path = isinstance(audio, str | os.PathLike)
    name = name or (f"{os.fsdecode(audio):.300}" if is_path else "the audio")
    source: Path | bytes | np.ndarray
    with naming(name):
        if is_path or isinstance(audio, bytes | bytearray | memoryview):
            source = Path(os.fsdecode(audio)) if is_path else bytes(audio)
            with open_file(source) as file:
                rate, frames = file.rate, file.frames
        elif is_pair(audio):
            source, rate = _as_frames(audio[0]), audio[1]
            frames = len(source)
        else:
            raise RequestError(f"it must be a path, a file's bytes or (samples, rate), not {type(audio).__name__}")
        check_number("its sample rate", rate, MIN_RATE, MAX_RATE)
        if rate != int(rate):
            raise RequestError(f"its sample rate must be a whole number, not {rate}")
        _check_duration(frames / rate)
    return Audio(source, name, int(rate), frames)


def is_pair(audio: Any) -> bool:
    """Whether `audio` has the form (samples, rate), and so is not a list of two recordings."""
    return isinstance(audio, tuple | list) and len(audio) == 2 and isinstance(audio[1], int | float | np.number)


def _as_frames(samples: Any) -> np.ndarray:
    """`samples` as (frames, channels). Of two axes, the shorter is the channels."""
    try:
        array = np.asarray(samples)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu":
        raise RequestError(f"samples must be an array of numbers with one or two axes, not {samples!r:.60}")
    if not array.size:
        raise RequestError("it has no samples")
    if array.dtype.kind != "f" and array.itemsize > 4:
        raise RequestError(f"{array.dtype} samples have no known full scale; give int16, int32, or floats in [-1, 1]")
    array = array.reshape(len(array), -1)
    array = array.T if array.shape[0] < array.shape[1] else array
    if array.shape[1] > MAX_CHANNELS:
        raise RequestError(f"it has {array.shape[1]:,} channels, and the most is {MAX_CHANNELS:,}")
    return array


def _array_blocks(array: np.ndarray, rate: int) -> Iterator[np.ndarray]:
    """Slices of `array` as floats. Integers span their type's range, as they do in a WAV file."""
    step = block_frames(rate, array.shape[1])
    for start in range(0, len(array), step):
        block = array[start : start + step]
        if block.dtype.kind != "f":
            full_scale = 2.0 ** (8 * block.itemsize - 1)
            block = block / full_scale - (block.dtype.kind == "u")
        yield block


def _resampled(blocks: Iterator[np.ndarray], rate: int, wanted: int) -> Iterator[np.ndarray]:
    stream = audio_library("soxr").ResampleStream(rate, wanted, 1, dtype="float32")
    for block in blocks:
        yield stream.resample_chunk(block)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def _check_amplitude(block: np.ndarray, first_frame: int, rate: int) -> None:
    is_valid = np.abs(block) <= MAX_AMPLITUDE
    if not is_valid.all():
        frame, channel = np.argwhere(~is_valid)[0]
        value, seconds = block[frame, channel], (first_frame + frame) / rate
        raise RequestError(f"the sample at {seconds:.2f} s is {value:g}; samples must be finite, and scaled to [-1, 1]")


def _check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise RequestError(f"it lasts {seconds / 3600:,.1f} hours or more, and the limit is {MAX_SECONDS // 3600}")
