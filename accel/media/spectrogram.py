"""The log-mel features of audio of any length, a window at a time and in bounded memory."""

from __future__ import annotations

from collections.abc import Generator
from itertools import chain

import numpy as np

from accel.errors import RequestError
from accel.media.audio import Audio
from accel.media.item import Item
from accel.media.mel import SILENCE, MelSettings, clip_frames, log_power, scaled, window_item


class Spectrogram:
    """All windows share one scale, set by the loudest value. So audio longer than a window is read twice."""

    def __init__(self, audio: Audio, settings: MelSettings) -> None:
        self.settings, self._audio = settings, audio
        self._held = np.empty((settings.mel_bins, 0), np.float32)  # scaled frames, from `_start` on
        self._start = 0
        self._silence = 0.0
        self._peak = SILENCE
        self._second_pass = _log_power_blocks(audio, settings)  # it opens the file when it is first read

        clip = audio.samples(settings.sample_rate, settings.window_samples)
        self.is_long = clip is None
        if clip is not None:
            self._held, self._silence = clip_frames(clip, settings)
            samples = len(clip)
        else:
            for block, samples in _log_power_blocks(audio, settings):  # noqa: B007
                self._peak = max(self._peak, block.max())
        self.frames = samples // settings.hop_length
        self.seconds = samples / settings.sample_rate

    def window(self, seek: int, rows: int) -> Item:
        """The encoder's input from frame `seek` on. No call may seek to before the one before it.

        A clip is padded with silence, as in transformers. Any other window is padded with zeros, as OpenAI does it.
        """
        if seek == 0 and not self.is_long:
            return window_item(self._held, self._silence, self.settings, rows)
        end = min(seek + self.settings.window_frames, self.frames)
        while self._start + self._held.shape[1] < end:
            block, _ = next(self._second_pass, (None, 0))
            if block is None:
                raise RequestError(f"{self._audio.name}: it changed while it was being read")
            self._held = np.concatenate([self._held, scaled(block, self._peak)], axis=1)
        self._held, self._start = self._held[:, seek - self._start :], seek
        return window_item(self._held[:, : end - seek], 0.0, self.settings, rows)

    def close(self) -> None:
        self._second_pass.close()


def _log_power_blocks(audio: Audio, settings: MelSettings) -> Generator[tuple[np.ndarray, int]]:
    """The `log_power` of every frame that hears the audio, in blocks, each with the number of samples read so far."""
    reflected = settings.n_fft // 2
    pending = np.empty(0, np.float32)  # the samples from the next frame on
    samples = 0
    for block in chain(audio.blocks(settings.sample_rate), [None]):
        pending = np.concatenate([pending, np.zeros(settings.n_fft, np.float32) if block is None else block])
        samples += 0 if block is None else len(block)
        if len(pending) >= settings.n_fft:
            pending, reflected = np.pad(pending, (reflected, 0), mode="reflect"), 0
            frames = log_power(pending, settings)
            pending = pending[frames.shape[1] * settings.hop_length :]
            yield frames, samples
