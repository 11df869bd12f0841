"""Joins each row of the input to its result line, in the input's order."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from accel.errors import RequestError
from accel.jobs.journal import RESUME
from accel.jobs.results import line_number
from accel.jobs.rows import Row
from accel.jobs.table.expand import expanded
from accel.jobs.table.kinds import Kind


class Entry(NamedTuple):
    """A row of the table."""

    row: Row
    result: dict[str, Any]
    fields: dict[str, Any]  # that `--expand` takes from the result
    error: str | None
    size: int  # of its text


class ResultLines:
    """Finds a row's line by an index, which is on disk so that memory stays flat."""

    def __init__(self, path: Path, offsets: np.ndarray) -> None:
        self._path, self._offsets = path, offsets
        offset = 0
        with path.open("rb") as file:
            for line in file:
                offsets[line_number(line)] = offset
                offset += len(line)

    def entries(self, rows: Iterable[Row], known: Mapping[str, Kind] | None) -> Iterator[Entry]:
        """`known` has the kinds that a schema gives the expanded fields, and is None if none are wanted."""
        with self._path.open("rb") as file:
            for row in rows:
                file.seek(self._offsets[row.number])
                line = file.readline()
                if line_number(line) != row.number:
                    raise RequestError(f"{self._path} was changed by another program during the job; {RESUME}")
                result = msgspec.json.decode(line)
                error = (result.pop("error") or {}).get("message")
                result = _answer(result) if row.openai else result
                result.pop("row", None)
                fields, problem = ({}, None) if known is None else expanded(result, known)
                yield Entry(row, result, fields, error or (problem and f"{row.place}: {problem}"), row.size + len(line))


@contextmanager
def open_lines(path: Path, rows: int) -> Iterator[ResultLines]:
    with tempfile.TemporaryFile(dir=path.parent) as file:
        for _ in range(0, rows + 1, 1024):  # written and not sparse, or a full disk would be a bus error
            file.write(bytes(8 * 1024))
        file.flush()
        yield ResultLines(path, np.memmap(file, np.int64, "r+"))


def _answer(line: dict[str, Any]) -> dict[str, Any]:
    """The columns for an OpenAI request: its response's body, and the text of its first choice."""
    body = (line["response"] or {}).get("body")
    columns: dict[str, Any] = {}
    match body:
        case {"choices": [{"message": {"content": text}} | {"text": text} as choice, *_]}:
            columns = {"generated_text": text, "finish_reason": choice["finish_reason"]}
        case {"text": text}:
            columns = {"generated_text": text}
    return columns | {"response": body} | ({"truncated": True} if line.get("truncated") else {})
