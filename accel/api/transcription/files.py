"""Writes transcriptions as text, JSON or subtitles: to standard output, to one file, or each to a file in a folder."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from accel.api.transcription.windows import Transcription
from accel.errors import RequestError
from accel.media.subtitles import as_srt, as_vtt, one_line

FORMATS = ("txt", "json", "jsonl", "srt", "vtt")  # each is also its suffix
SUBTITLES = {"srt": as_srt, "vtt": as_vtt}


@dataclass(frozen=True)
class Destination:
    format: str
    files: Sequence[str]  # of audio
    path: Path | None  # None is standard output
    is_folder: bool

    def target(self, file: str) -> Path | None:
        if self.path is None or not self.is_folder:
            return self.path
        return self.path / f"{'stdin' if file == '-' else Path(file).stem}.{self.format}"

    def write(self, results: Iterable[Transcription]) -> None:
        """Writes each result as soon as it can. One that failed is left out, and replaces no earlier output."""
        if self.is_folder:
            for result in (result for result in results if result.error is None):
                file = self.files[int(result.request_id)]
                _write(self.target(file), [_render(result, file, self.format)])
        else:
            _write(self.path, self._joined(result for result in _in_order(results) if result.error is None))

    def _joined(self, results: Iterable[Transcription]) -> Iterator[str]:
        """The pieces of one output. Of several files, text has a line for each after its name, and JSON is a list."""
        are_several = len(self.files) > 1
        is_list = are_several and self.format == "json"
        count = 0
        for count, result in enumerate(results, start=1):
            file = self.files[int(result.request_id)]
            piece = _render(result, file, self.format)
            if is_list:
                piece = ("[\n" if count == 1 else ",\n") + piece.rstrip("\n")
            elif are_several and self.format == "txt":
                piece = f"{one_line(file)}\t{piece}"
            yield piece
        if is_list and count:
            yield "\n]\n"


def plan_output(files: Sequence[str], output: str, format: str | None) -> Destination:
    """Where the results for `files` go. Raises if they could not be written, or would replace audio or each other."""
    path = None if output == "-" else Path(output)
    is_folder = path is not None and (path.is_dir() or output.endswith(("/", os.sep)))
    is_folder = is_folder or (path is not None and len(files) > 1 and not path.suffix and not path.exists())
    suffix = "" if path is None or is_folder else path.suffix[1:].lower()
    chosen = (format or suffix or "txt").lower().replace("text", "txt")
    if chosen not in FORMATS:
        cause = f"there is no format {format!r}" if format else f"{output}: its suffix names no format"
        raise RequestError(f"{cause}; --format takes {', '.join(FORMATS)}")
    if suffix in FORMATS and suffix not in (chosen, "txt"):
        raise RequestError(f"{output} is named as {suffix}, but the format is {chosen}")
    if chosen in SUBTITLES and len(files) > 1 and not is_folder:
        raise RequestError(f"each of the {len(files)} files needs its own {chosen} file; give --output a folder")

    destination = Destination(chosen, files, path, is_folder)
    if path is not None:
        _check_targets(destination)
        folder = path if is_folder else path.parent
        if is_folder:
            folder.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else folder, os.W_OK) or not folder.is_dir():
            raise RequestError(f"{output} cannot be written: its folder is missing, or it is read-only")
    return destination


def _check_targets(destination: Destination) -> None:
    inputs = {os.path.realpath(file) for file in destination.files}
    writers: dict[str, str] = {}
    for file in destination.files:
        target = destination.target(file)
        assert target is not None
        if os.path.realpath(target) in inputs:
            raise RequestError(f"{target} is one of the files to transcribe, and would be overwritten")
        other = writers.setdefault(str(target).casefold(), file)  # as some file systems compare names
        if destination.is_folder and other != file:
            raise RequestError(f"{other} and {file} would both be written to {target}; transcribe them apart")


def _render(result: Transcription, file: str, format: str) -> str:
    if format in SUBTITLES:
        return SUBTITLES[format](result.segments)
    if format == "txt":
        return one_line(result.text) + "\n"
    record = {"file": file, **dataclasses.asdict(result)}
    del record["request_id"], record["error"]
    return json.dumps(record, ensure_ascii=False) + "\n"


def _in_order(results: Iterable[Transcription]) -> Iterator[Transcription]:
    early: dict[int, Transcription] = {}
    due = 0
    for result in results:
        early[int(result.request_id)] = result
        while due in early:
            yield early.pop(due)
            due += 1


def _write(path: Path | None, pieces: Iterable[str]) -> None:
    """Opens the file only once there is something for it."""
    with ExitStack() as stack:
        stream = None
        for piece in pieces:
            if stream is None:
                stream = sys.stdout.buffer if path is None else stack.enter_context(path.open("wb"))
            stream.write(piece.encode(errors="backslashreplace"))  # a file's name need not be Unicode
            stream.flush()
