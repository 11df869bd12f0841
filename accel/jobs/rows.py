"""A job's rows: the input's records, each told to be a plain row or an OpenAI batch request."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from accel.errors import RequestError
from accel.jobs.protocol import URLS
from accel.reader import Record, Source, Sources, Wanted

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
AUDIO_FIELD = "audio"
COLUMN_ADVICE = "Choose columns with --column or --template (media with --media-column)"
CHUNK_BYTES = 1 << 24  # of the rows that are sent to a worker together


@dataclass(slots=True)
class Row(Record):
    openai: bool = False  # whether it is in the OpenAI batch format, and so is its result
    identity: str | None = None  # what its seed is drawn from, if not its number
    is_echoed: bool = True  # whether its result line repeats its fields

    @classmethod
    def of(cls, record: Record) -> Row:
        return cls(*(getattr(record, name) for name in Record.__dataclass_fields__))


def prompt_columns(chosen: Sequence[str], with_audio: bool = False) -> Wanted:
    """What a job looks for in its input: the fields that its flags name, or else the usual ones."""
    if chosen:
        return Wanted.named(chosen)
    choices = (*((name,) for name in PROMPT_FIELDS), ("custom_id", "url", "body"))
    advice = f"{COLUMN_ADVICE}, or take each line as a prompt with --format text"
    if with_audio:
        return Wanted((*choices, (AUDIO_FIELD,)), "prompt, messages or audio", advice)
    return Wanted(choices, "prompt or messages", advice)


class Rows:
    """Each iteration starts at the first row, and ends any earlier one."""

    def __init__(self, source: Source | Sources, are_echoed: bool = True) -> None:
        self.name, self.source, self._are_echoed = source.name, source, are_echoed
        self._is_batch_file = next((_is_openai(record.fields) for record in source if record.error is None), False)

    def __iter__(self) -> Iterator[Row]:
        with closing(sqlite3.connect("")) as seen:  # on disk, so that memory stays flat
            seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, place TEXT) WITHOUT ROWID")
            for row in map(Row.of, self.source):
                row.is_echoed = self._are_echoed
                has_prompt = bool(row.fields.keys() & {"prompt", "messages", AUDIO_FIELD})
                row.openai = _is_openai(row.fields) or (self._is_batch_file and not has_prompt)
                if row.openai and isinstance(key := row.fields.get("custom_id"), str):
                    first = self._first_use(seen, key, row.place)
                    if first is not None:
                        row.error = f"custom_id {key!r:.80} is already that of {first}"
                yield row

    def _first_use(self, seen: sqlite3.Connection, key: str, place: str) -> str | None:
        """Records a `custom_id`, and gives the place of an earlier row that has it."""
        try:
            if seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, place)).rowcount:
                return None
            return seen.execute("SELECT place FROM ids WHERE id = ?", (key,)).fetchone()[0]
        except sqlite3.OperationalError as error:
            raise RequestError(f"{self.name}: {error}") from None


def take(rows: Iterable[Row], count: int) -> list[Row]:
    """The next `count` rows, or as many as come to `CHUNK_BYTES`."""
    chunk, size = [], 0
    for _, row in zip(range(count), rows, strict=False):
        chunk.append(row)
        size += row.size
        if size >= CHUNK_BYTES:
            break
    return chunk


def _is_openai(fields: Mapping[str, Any]) -> bool:
    """Two of the format's marks, since plain data may well have a `url`, a `body` or a `custom_id`."""
    marks = (
        "custom_id" in fields,
        isinstance(fields.get("body"), dict),
        str(fields.get("url")).startswith("/v1/") or fields.get("url") in URLS,
    )
    return sum(marks) >= 2
