"""Takes one recording through the model, window after window: which to run next, and what to keep of each."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from accel.api.runtime import Runtime
from accel.api.transcription.options import TranscribeOptions, checked_language, earlier_ids
from accel.engine import Request, Update
from accel.engine.step import not_finite_message
from accel.errors import RequestError, naming
from accel.media.audio import Audio
from accel.media.mel import MelSettings
from accel.media.segments import Segment, Span, split_window
from accel.media.spectrogram import Spectrogram
from accel.package.speech import SpeechTokens

MAX_PROMPTING_TEMPERATURE = 0.5  # text that was drawn above this is too unsure to prompt the next window


@dataclass(slots=True)
class Transcription:
    request_id: str  # the audio's index in its call
    text: str = ""
    language: str | None = None  # its code, as given or as detected in the first window
    token_ids: list[int] = field(default_factory=list)  # what the model wrote in each window, EOS included
    segments: list[Segment] = field(default_factory=list)
    duration: float = 0.0  # in seconds
    error: str | None = None  # why it failed; the other fields then hold what came before


class _Quality(NamedTuple):
    """Of one try at a window, in the order of a segment's last fields."""

    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcriber:
    """Has one request at a time, since a window begins where the text of the last one ends."""

    def __init__(
        self, runtime: Runtime, settings: MelSettings, audio: Audio, options: TranscribeOptions, result: Transcription
    ) -> None:
        assert runtime.speech is not None
        self.result, self._runtime, self._options, self._name = result, runtime, options, audio.name
        self._speech: SpeechTokens = runtime.speech
        self._tokenizer = runtime.maker.need_tokenizer("audio to transcribe")
        result.language = checked_language(options, self._speech)
        self._earlier = earlier_ids(options, runtime.maker)

        self.spectrogram = Spectrogram(audio, settings)
        result.duration = self.spectrogram.seconds
        self._timestamps = options.timestamps or self.spectrogram.is_long
        self._frames_per_timestamp = settings.window_frames // runtime.memory_rows
        self._seek = 0
        self._retries = 0  # of this window
        self._seed = options.seed or 0
        self._tokens: list[int] = []  # of the running request, its opening included
        self._logprobs: list[float] = []
        self._no_speech_prob = 0.0

    def next_request(self) -> Request:
        """The request for the window at which it stands."""
        runtime, options = self._runtime, self._options
        item = self.spectrogram.window(self._seek, runtime.memory_rows)
        del self._earlier[: -(runtime.engine.model.max_len // 2 - 1)]
        with naming(self._name):
            request = runtime.maker.window_request(
                item,
                [] if self._only_detects else self._earlier,
                self.result.language if self._speech.languages else None,
                options.task,
                self._timestamps,
                options.temperatures[self._retries],
                self._seed,
                1 if self._only_detects else options.max_tokens,
            )
        request.owner = self
        self._seed += 1
        self._tokens, self._logprobs = [], []
        return request

    def add(self, update: Update) -> None:
        """Takes the tokens of one device call."""
        assert update.scores is not None
        if len(update.tokens) and not self._tokens:
            self._no_speech_prob = math.exp(update.scores.logprobs[0, -1])
        self._tokens += update.tokens.tolist()
        self._logprobs += update.scores.logprobs[:, 0].tolist()
        if update.failed or math.isnan(sum(self._logprobs)):
            raise RequestError(f"{self._name}: {not_finite_message(self._runtime.engine.model)}")

    def finish_window(self) -> bool:
        """Judges the request that has ended, and moves on unless it must be tried again. True at the very end."""
        options, speech = self._options, self._speech
        only_detected = self._only_detects
        if self.result.language is None:
            self.result.language = next(code for code, token in speech.languages.items() if token == self._tokens[0])
        if only_detected:
            return False
        opening = self._runtime.maker.opening_length(self._timestamps)
        written = self._tokens[opening:]
        tokens = written[:-1] if written[-1:] == [speech.end] else written
        quality = self._quality(tokens, sum(self._logprobs[opening:]))

        is_unsure = quality.avg_logprob < options.logprob_threshold
        repeats = quality.compression_ratio > options.compression_ratio_threshold
        threshold = options.no_speech_threshold
        if is_unsure and threshold is not None and quality.no_speech_prob > threshold:
            self._seek += self.spectrogram.settings.window_frames
        elif (is_unsure or repeats) and self._retries + 1 < len(options.temperatures):
            self._retries += 1
            return False
        else:
            self.result.token_ids += written
            self._keep(tokens, quality, was_cut=tokens is written)
        self._retries = 0
        return self._seek >= self.spectrogram.frames

    def close(self) -> Transcription:
        """Closes the file, and completes the result."""
        self.spectrogram.close()
        self.result.text = self._text([token for segment in self.result.segments for token in segment.tokens])
        return self.result

    @property
    def _only_detects(self) -> bool:
        """A prompt would sway the choice of language, so that is made by a request of its own."""
        return self.result.language is None and bool(self._earlier)

    def _quality(self, tokens: list[int], logprob: float) -> _Quality:
        text = self._text(tokens).strip().encode()
        return _Quality(
            temperature=float(self._options.temperatures[self._retries]),
            avg_logprob=logprob / (len(tokens) + 1),  # EOS counts
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=self._no_speech_prob,
        )

    def _keep(self, tokens: list[int], quality: _Quality, was_cut: bool) -> None:
        """Adds the window's segments to the result, and seeks to the end of the last."""
        spectrogram, options = self.spectrogram, self._options
        spans, resume = [Span(0, None, tokens)], None
        if self._timestamps:
            spans, resume = split_window(tokens, self._speech.no_timestamps + 1)
        window_end = min(self._seek + spectrogram.settings.window_frames, spectrogram.frames)
        is_limited_clip = was_cut and options.max_tokens is not None and not spectrogram.is_long
        next_seek = window_end if resume is None or is_limited_clip else min(self._frame(resume), window_end)
        if resume is not None and (spectrogram.is_long or next_seek < spectrogram.frames):
            spans.pop()  # the next window hears it whole

        for span in spans:
            segment = self._segment(span, window_end, quality)
            if segment.text.strip():
                self.result.segments.append(segment)
                self._earlier += segment.tokens
        if not options.condition_on_previous_text or quality.temperature > MAX_PROMPTING_TEMPERATURE:
            self._earlier = []
        self._seek = next_seek

    def _segment(self, span: Span, window_end: int, quality: _Quality) -> Segment:
        start = self._frame(span.start)
        end = max(window_end, start) if span.end is None else self._frame(span.end)
        rate = self.spectrogram.settings.frame_rate
        number, text = len(self.result.segments), self._text(span.tokens)
        return Segment(number, self._seek, start / rate, end / rate, text, span.tokens, *quality)

    def _frame(self, timestamp: int) -> int:
        return self._seek + timestamp * self._frames_per_timestamp

    def _text(self, tokens: list[int]) -> str:
        """Leaves out timestamps by their ids: a tokenizer may lack them, or not know them to be special."""
        return self._tokenizer.decode([token for token in tokens if token < self._speech.end])
