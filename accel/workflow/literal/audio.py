"""The manifest's audio preprocessing program, run on the host: encoded bytes to tensors."""

from __future__ import annotations

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from accel.errors import PackageError, RequestError
from accel.media.audio import Audio, open_audio
from accel.media.audio_program import MAX_SAMPLES, Step, Transform, read_audio_program
from accel.media.mel import MelSettings, log_power, scaled
from accel.package.manifest import Contract, Manifest, MediaOutput
from accel.workflow.literal.cells import check_type

log = logging.getLogger(__name__)

_MAX_FEATURES = 2**26


@dataclass(frozen=True)
class _File:
    """Audio that is not decoded yet, so that a program which keeps only its beginning reads no further."""

    audio: Audio
    rate: int


@dataclass(frozen=True)
class _Signal:
    """Samples or frames, along the last axis."""

    data: np.ndarray
    rate: int
    valid: slice  # the part that is no padding


class AudioProcessor:
    def __init__(self, manifest: Manifest) -> None:
        self._program = read_audio_program(manifest)
        # A log_mel scales its features itself, unless a later step is declared to.
        self._scaled_later = {step.reads for step in self._program.steps if step.transform.op == "normalize"}

    def __call__(self, encoded: np.ndarray, name: str) -> dict[str, np.ndarray]:
        """The program's outputs by name, for one recording."""
        audio = open_audio(encoded.tobytes(), name)
        values: list[Any] = []
        for index, step in enumerate(self._program.steps):
            value: Any = _File(audio, audio.rate) if step.reads is None else _apply(step, values[step.reads], name)
            values.append(_scaled(value) if step.mel and index not in self._scaled_later else value)
        return {output.name: self._finished(output, values[index], name) for output, index in self._program.outputs}

    def _finished(self, output: MediaOutput, value: Any, name: str) -> np.ndarray:
        """`value` as a batch of one, typed as the output is declared."""
        array = _signal(value).data if isinstance(value, _File | _Signal) else np.asarray(value)
        try:
            array = np.ascontiguousarray(array[None], Contract(output.dtype).numpy_dtype)
        except ValueError as error:
            raise PackageError(f"{self._program.place}: '{output.name}': {error}") from None
        shape = output.contract.shape if output.contract else None
        check_type(array, None, shape, f"{name}: with this audio, '{output.name}'")
        return array


def _apply(step: Step, value: Any, name: str) -> Any:
    transform = step.transform
    if transform.op == "downmix":  # decoding has averaged the channels
        return value
    if transform.op == "resample":
        return replace(value, rate=transform.sample_rate)
    cuts = transform.op == "trim" or transform.mode == "fixed_window"
    signal = _trimmed(value, transform.target_length or 0, name) if cuts else _signal(value)
    if step.mel is not None:
        return _log_mel(signal, step.mel, name)
    match transform.op:
        case "rescale":
            return replace(signal, data=signal.data * np.float32(transform.scale))
        case "zero_mean_unit_variance":
            return _standardized(signal, transform.epsilon)
        case "pad":
            return _padded(signal, transform)
        case "normalize":
            return _scaled(signal)
        case "emit_valid_samples":
            return signal.valid.stop - signal.valid.start
        case "emit_valid_frames":
            frames = signal.valid if signal.data.ndim == 2 else _valid_frames(signal, transform.hop_length)
            return frames.stop - frames.start
        case "emit_validity_mask":
            mask = np.zeros(signal.data.shape[-1], bool)
            mask[signal.valid] = True
            return mask
    return signal


def _signal(value: _File | _Signal) -> _Signal:
    if isinstance(value, _Signal):
        return value
    samples = value.audio.samples(value.rate, MAX_SAMPLES)
    if samples is None:
        raise RequestError(f"{value.audio.name}: a workflow takes at most {MAX_SAMPLES / value.rate:,.0f} s of audio")
    return _Signal(samples, value.rate, slice(0, len(samples)))


def _trimmed(value: _File | _Signal, length: int, name: str) -> _Signal:
    signal = value if isinstance(value, _Signal) else _beginning(value, length + 1)
    if signal.valid.stop > length:
        log.warning("%s: the manifest keeps only the first %g s of the audio", name, length / signal.rate)
    valid = slice(min(signal.valid.start, length), min(signal.valid.stop, length))
    return _Signal(signal.data[:length], signal.rate, valid)


def _beginning(file: _File, length: int) -> _Signal:
    """At least `length` samples, or all that there are."""
    blocks, count = [], 0
    with closing(file.audio.blocks(file.rate)) as stream:
        for block in stream:
            blocks.append(block)
            count += len(block)
            if count >= length:
                break
    return _Signal(np.concatenate(blocks), file.rate, slice(0, count))


def _standardized(signal: _Signal, epsilon: float) -> _Signal:
    data = signal.data.copy()
    heard = data[signal.valid].astype(np.float64)
    if heard.size:
        data[signal.valid] = (heard - heard.mean()) / np.sqrt(heard.var() + epsilon)
    return replace(signal, data=data)


def _padded(signal: _Signal, transform: Transform) -> _Signal:
    missing = max((transform.target_length or 0) - len(signal.data), 0)
    before = missing if transform.mode == "left" else 0
    data = np.pad(signal.data, (before, missing - before), constant_values=transform.pad_value)
    return _Signal(data, signal.rate, slice(signal.valid.start + before, signal.valid.stop + before))


def _log_mel(signal: _Signal, settings: MelSettings, name: str) -> _Signal:
    if signal.rate != settings.sample_rate:
        problem = f"its sample rate is {signal.rate}, and the manifest takes {settings.sample_rate} with no resample"
        raise RequestError(f"{name}: {problem}")
    frames = len(signal.data) // settings.hop_length
    most = _MAX_FEATURES // settings.mel_bins
    if not 0 < frames <= most:
        raise RequestError(f"{name}: it makes {frames:,} frames of features, and there must be from 1 to {most:,}")
    power = log_power(np.pad(signal.data, settings.n_fft // 2, mode="reflect"), settings)
    return _Signal(power[:, :frames], signal.rate, _valid_frames(signal, settings.hop_length))


def _scaled(features: _Signal) -> _Signal:
    return replace(features, data=scaled(features.data, features.data.max()))


def _valid_frames(signal: _Signal, hop_length: int) -> slice:
    frames = len(signal.data) // hop_length
    return slice(min(signal.valid.start // hop_length, frames), min(-(-signal.valid.stop // hop_length), frames))
