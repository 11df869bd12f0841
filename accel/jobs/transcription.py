"""The service of a speech model: OpenAI's transcriptions and translations, and plain rows with a field of audio."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from accel.api.runtime import Runtime
from accel.api.transcription.stream import TranscribeOptions, Transcription, check_options, stream_transcriptions
from accel.errors import AccelError, RequestError, UnsupportedError
from accel.jobs.envelope import open_request, take_field
from accel.jobs.protocol import TRANSCRIPTION_URL, TRANSLATION_URL, what_is_asked
from accel.jobs.recipe import Recipe, filled_field, media_source
from accel.jobs.results import Result, extended_row, failure, response
from accel.jobs.rows import AUDIO_FIELD, Row
from accel.jobs.work import Work
from accel.media.sources import read_media
from accel.media.subtitles import as_srt, as_vtt

MODEL_KIND = "a speech model"
COLUMNS = {"generated_text": str, "language": str, "duration": float, "completion_tokens": int, "segments": list}
SETTINGS = frozenset(field.name for field in dataclasses.fields(TranscribeOptions))

_TASKS = {TRANSCRIPTION_URL: "transcribe", TRANSLATION_URL: "translate"}
_BODY_FIELDS = (SETTINGS - {"task", "timestamps"}) | {"response_format", "max_completion_tokens"}
_SUBTITLES = {"srt": as_srt, "vtt": as_vtt}
_FORMATS = ("json", "text", "verbose_json", *_SUBTITLES)


class _Task(NamedTuple):
    row: Row
    options: TranscribeOptions
    response_format: str = "json"
    error: str | None = None


class TranscriptionService:
    columns = COLUMNS

    def __init__(self, work: Work, runtime: Runtime) -> None:
        self._work, self._runtime = work, runtime
        work.check_flags({*SETTINGS, "column", "media_column"}, MODEL_KIND)
        if len(work.recipe.columns) > 1:
            raise RequestError(f"a row has one recording, and the flags name {' and '.join(work.recipe.columns)}")
        self._defaults = {name: value for name, value in work.sampling.items() if name in SETTINGS} | work.settings
        self._flags = TranscribeOptions.of(self._defaults)
        check_options(runtime, self._flags)  # a bad flag fails the job, and not each of its rows

    def setting_fields(self, fields: Mapping[str, Any]) -> list[str]:
        return [] if _is_a_line(fields, self._work.recipe) else self._work.recipe.fields_named(fields, SETTINGS)

    def run(self, rows: Iterator[Row]) -> Iterator[Result]:
        running: dict[int, _Task] = {}
        indices = count()

        def recordings() -> Iterator[tuple[bytes | Path | None, TranscribeOptions]]:
            for row in rows:
                try:
                    audio, task = self._read(row)
                except AccelError as error:
                    audio, task = None, _Task(row, self._flags, error=str(error))
                running[next(indices)] = task
                yield audio, task.options  # a bad row has no audio, and so is refused

        for result in stream_transcriptions(self._runtime, recordings()):
            task = running.pop(int(result.request_id))
            if error := task.error or result.error:
                yield failure(task.row, error, COLUMNS)
            elif task.row.openai:
                yield response(task.row, _body(task, result), len(result.token_ids))
            else:
                yield extended_row(task.row, _added_fields(task, result), COLUMNS, len(result.token_ids))

    def summary(self, served: int, seconds: float) -> str:
        return f"{served:,} recordings in {seconds:.1f} s"

    def _read(self, row: Row) -> tuple[bytes | Path | None, _Task]:
        if row.error is not None:
            raise RequestError(row.error)
        name, source, given = self._request(row) if row.openai else self._plain(row.content)
        response_format = given.pop("response_format", "json")
        options = TranscribeOptions.of({**self._defaults, "seed": self._work.seed(row), **given})
        return read_media(source, self._work.media_folder, name), _Task(row, options, response_format)

    def _plain(self, fields: Mapping[str, Any]) -> tuple[str, Any, dict[str, Any]]:
        """The name of the field with the audio, its value, and the row's settings."""
        recipe = self._work.recipe
        if _is_a_line(fields, recipe):
            return "audio", fields["prompt"], {}
        name, source = filled_field(fields, recipe.columns or [AUDIO_FIELD], "the audio's path")
        return name, media_source(source), what_is_asked(recipe.settings(fields, SETTINGS), SETTINGS)

    def _request(self, row: Row) -> tuple[str, Any, dict[str, Any]]:
        """As `_plain`, for an OpenAI batch request."""
        url, body = open_request(row, self._work.recipe, list(_TASKS), MODEL_KIND)
        source = take_field(body, url, "file_url")
        if url == TRANSLATION_URL and body.pop("to_language", "en") != "en":
            raise UnsupportedError("to_language must be en: the model translates only into English")
        given = what_is_asked(body, _BODY_FIELDS)
        if "max_completion_tokens" in given:
            given["max_tokens"] = take_field(given, url, "max_completion_tokens", "max_tokens")
        response_format = given.get("response_format", "json")
        if response_format not in _FORMATS:
            raise UnsupportedError(f"response_format must be one of {', '.join(_FORMATS)}, not {response_format!r:.60}")
        if response_format not in ("json", "text"):
            given["timestamps"] = True
        return "file_url", source, given | {"task": _TASKS[url]}


def _is_a_line(fields: Mapping[str, Any], recipe: Recipe) -> bool:
    """A line of a text file, or a JSON string, is read as a row with a prompt alone. Here that names the audio."""
    return fields.keys() == {"prompt"} and not recipe.columns


def _body(task: _Task, result: Transcription) -> dict[str, Any]:
    write_subtitles = _SUBTITLES.get(task.response_format)
    body: dict[str, Any] = {"text": write_subtitles(result.segments) if write_subtitles else result.text}
    if task.response_format == "verbose_json":
        body |= {"task": task.options.task, "language": result.language, "duration": result.duration}
        body["segments"] = result.segments
    return body | {"usage": {"type": "duration", "seconds": math.ceil(result.duration)}}


def _added_fields(task: _Task, result: Transcription) -> dict[str, Any]:
    added: dict[str, Any] = {"generated_text": result.text, "language": result.language, "duration": result.duration}
    added["completion_tokens"] = len(result.token_ids)
    if task.options.timestamps:
        added["segments"] = result.segments
    return added
