"""A table's columns: their names, their order and their kinds."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from accel.errors import RequestError
from accel.jobs.results import FILE_FIELD, YIELDING, output_name
from accel.jobs.rows import Row
from accel.jobs.table import kinds
from accel.jobs.table.entries import Entry
from accel.jobs.table.kinds import Kind
from accel.reader import kept_name

log = logging.getLogger(__name__)

MAX_COLUMNS = 16_384  # as in Excel

# Any other column of a result has the kind of its values.
_RESULT_KINDS: dict[str, Kind] = {
    "embedding": [kinds.FLOAT32],
    **dict.fromkeys(("duration", "score", "confidence"), kinds.FLOAT),
    **dict.fromkeys(("outputs", "segments", "tool_calls", "prompt_logprobs", "response"), kinds.TEXT),
}


class Column(NamedTuple):
    name: str
    part: Literal["place", "input", "result", "field", "error"]
    key: str  # within its part
    kind: Kind

    def value(self, entry: Entry) -> Any:
        match self.part:
            case "place":
                return entry.row.number if self.key == "row" else entry.row.file
            case "input":
                return entry.row.fields.get(self.key)
            case "result":
                return entry.result.get(self.key, False if self.kind == kinds.BOOL else None)
            case "field":
                return entry.fields.get(self.key)
        return entry.error


@dataclass(frozen=True)
class Layout:
    columns: list[Column]
    errors: int  # rows that have one


def input_kinds(rows: Iterable[Row]) -> dict[str, Kind]:
    """The input's columns. They are found from all its rows, so that every shard and every limit has the same."""
    inputs: dict[str, Kind] = {}
    for row in rows:
        for name, cell in row.fields.items():
            if (kind := inputs.get(name)) != kinds.TEXT:
                inputs[name] = kinds.widened(kind, kinds.from_text(cell) if row.is_delimited else cell)
        _check_width(len(inputs), row, "write JSON Lines")
    return inputs


def find_layout(inputs: dict[str, Kind], entries: Iterable[Entry], known: Mapping[str, Kind]) -> Layout:
    """`known` are the expanded fields that a schema names, with their kinds."""
    results: dict[str, Kind] = {}
    fields = dict(known)
    places: dict[str, Kind] = {"row": kinds.INT}
    errors = 0
    for entry in entries:
        row = entry.row
        errors += entry.error is not None
        if row.file is not None:
            places[FILE_FIELD] = kinds.TEXT
        for name, value in entry.result.items():
            results[name] = _RESULT_KINDS.get(name) or kinds.widened(results.get(name), value)
        for name, value in entry.fields.items():
            if name not in known:
                fields[name] = kinds.widened(fields.get(name), value)
        _check_width(len(inputs) + len(fields), row, "leave out --expand")
    return Layout(_named(places, inputs, results, fields), errors)


def _check_width(columns: int, row: Row, advice: str) -> None:
    if columns > MAX_COLUMNS:
        raise RequestError(f"{row.place}: the table would have more than {MAX_COLUMNS:,} columns; {advice}")


def _named(
    places: dict[str, Kind], inputs: dict[str, Kind], results: dict[str, Kind], fields: dict[str, Kind]
) -> list[Column]:
    """Names clash as they do in a result line. An expanded field gives way to all others, so a key keeps its name."""
    own = {*places, *results.keys() - YIELDING, "error"}
    columns = [Column(key, "place", key, kind) for key, kind in places.items()]
    columns += [Column(kept_name(key, inputs, own), "input", key, kind) for key, kind in inputs.items()]
    taken = {column.name for column in columns}
    columns += [Column(output_name(key, taken), "result", key, kind) for key, kind in results.items()]
    taken = {"error", *(column.name for column in columns)}
    for key, kind in fields.items():
        name = output_name(key, taken | fields.keys()) if key in taken else key
        columns.append(Column(name, "field", key, kind))
        taken.add(name)
    for column in columns:
        if column.name != column.key:
            whose = "input" if column.part == "input" else "result"
            log.info("The %s's %s is the column %s, since another has its name", whose, column.key, column.name)
    return [*columns, Column("error", "error", "error", kinds.TEXT)]
