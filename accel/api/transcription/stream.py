"""Speech to text, with the windows of many recordings in one batch. See docs/audio.md."""

from __future__ import annotations

import io
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from accel.api.outputs import warn_of_errors
from accel.api.progress import progress_bar
from accel.api.runtime import Runtime
from accel.api.transcription.options import TranscribeOptions, checked_language, earlier_ids
from accel.api.transcription.windows import Transcriber, Transcription
from accel.engine import Update
from accel.engine.run import READ_SECONDS
from accel.errors import AccelError, RequestError
from accel.media.audio import is_pair, open_audio
from accel.media.audio_program import front_end

__all__ = ["TranscribeOptions", "Transcription", "check_options", "stream_transcriptions", "transcribe"]

MAX_LONG_RECORDINGS = 256  # in progress at once; each holds its file open
REFUSAL_BACKLOG = 1024


def transcribe(runtime: Runtime, audios: Any, *, use_tqdm: bool = True, **settings: Any) -> list[Transcription]:
    """A result for each audio, in order. `settings` are the fields of `TranscribeOptions`.

    All audio is decoded once first, so a bad file raises before it can cost any work.
    """
    options = TranscribeOptions.of(settings)
    check_options(runtime, options)
    opened = [open_audio(audio, _name(index, audio)) for index, audio in enumerate(_as_batch(audios))]
    for audio in opened:
        audio.check()

    results = []
    with runtime.turn(), progress_bar(runtime.engine, len(opened), use_tqdm and bool(opened)) as advance:
        for result in stream_transcriptions(runtime, [(audio, options) for audio in opened]):
            results.append(result)
            advance(1)
    results.sort(key=lambda result: int(result.request_id))
    warn_of_errors("audio", [result.error for result in results])
    return results


def stream_transcriptions(runtime: Runtime, items: Iterable[tuple[Any, TranscribeOptions]]) -> Iterator[Transcription]:
    """Results as they finish, for any number of (audio, options), in bounded memory.

    `request_id` is the item's index. One that cannot run gives a result with `error`, and the rest go on.
    Items are read ahead, so their source must not wait for results.
    """
    check_options(runtime, TranscribeOptions())
    return runtime.engine.turn.each(_results(runtime, items))


def check_options(runtime: Runtime, options: TranscribeOptions) -> None:
    """Raises unless the model can transcribe with these options."""
    if runtime.media_kind != "audio" or runtime.speech is None:
        raise RequestError(
            "the model cannot transcribe: that takes an audio encoder, and a generation_config.json with "
            "no_timestamps_token_id"
        )
    runtime.maker.need_tokenizer("audio to transcribe")
    checked_language(options, runtime.speech)
    earlier_ids(options, runtime.maker)


def _results(runtime: Runtime, items: Iterable[tuple[Any, TranscribeOptions]]) -> Iterator[Transcription]:
    """As `run_requests`, except that the end of one request may bring another."""
    runtime.settle_pages()
    engine = runtime.engine
    batch = _Batch(runtime, enumerate(engine.turn.outside(items)))
    caller = batch.caller
    try:
        while batch.more or batch.active:
            if not caller.waiting:
                batch.read_ahead(engine.sizes.slots)
            engine.launch(caller, batch.can_grow)
            batch.read_ahead(2 * engine.sizes.slots)
            # A call that is launched ahead leaves out the next windows, so it pays only if others are waiting.
            for update in engine.step(caller, run_ahead=len(batch.active) > engine.sizes.slots, more=batch.can_grow):
                batch.take(update)
            engine.launch(caller, batch.can_grow)
            while batch.finished:
                caller.thread = threading.current_thread()
                yield batch.finished.popleft()
                caller.thread = None
                if caller.ended:
                    raise RequestError("this stream was ended by a later call on the same model")
    finally:
        caller.ended = True
        for transcriber in batch.active:
            transcriber.spectrogram.close()


class _Batch:
    """The recordings in progress. Each has one request in the engine."""

    def __init__(self, runtime: Runtime, source: Iterator[tuple[int, tuple[Any, TranscribeOptions]]]) -> None:
        self._runtime, self._engine, self._source = runtime, runtime.engine, source
        self._settings = front_end(runtime.package)
        self._long = 0
        self.caller = runtime.engine.new_caller()
        self.more = True  # the source may have more
        self.active = set[Transcriber]()
        self.finished = deque[Transcription]()

    @property
    def can_grow(self) -> bool:
        return self.more and self._long < MAX_LONG_RECORDINGS

    def read_ahead(self, count: int) -> None:
        """Starts recordings until `count` are in progress, or the device has been idle for too long."""
        deadline = time.monotonic() + READ_SECONDS
        while self.can_grow and len(self.active) < count and len(self.finished) < REFUSAL_BACKLOG:
            if self.active and time.monotonic() > deadline and not self._engine.is_busy:
                return
            index, item = next(self._source, (0, None))
            if item is None:
                self.more = False
            else:
                self._start(index, *item)

    def take(self, update: Update) -> None:
        transcriber: Transcriber = update.request.owner
        try:
            transcriber.add(update)
            if update.trips is None:
                return
            if not transcriber.finish_window():
                self._queue(transcriber)
                return
        except AccelError as error:
            transcriber.result.error = str(error)
            self._engine.abort_request(update.request)
        self.active.remove(transcriber)
        self._long -= transcriber.spectrogram.is_long
        self.finished.append(transcriber.close())

    def _start(self, index: int, audio: Any, options: TranscribeOptions) -> None:
        result = Transcription(str(index))
        try:
            transcriber = Transcriber(self._runtime, self._settings, open_audio(audio), options, result)
            self._queue(transcriber)
        except AccelError as error:
            result.error = str(error)
            self.finished.append(result)
        else:
            self._long += transcriber.spectrogram.is_long

    def _queue(self, transcriber: Transcriber) -> None:
        self._engine.add_request(self.caller, transcriber.next_request())
        self.active.add(transcriber)


def _as_batch(audios: Any) -> list[Any]:
    no_batch = str | bytes | bytearray | memoryview | Mapping | np.ndarray | io.IOBase
    is_one = isinstance(audios, no_batch) or is_pair(audios)
    return [audios] if is_one or not isinstance(audios, Iterable) else list(audios)


def _name(index: int, audio: Any) -> str | None:
    return None if isinstance(audio, str | os.PathLike) else f"audio {index}"
