"""The input of `accel score`: rows of pairs or of documents, or plain text as one document."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from accel.errors import RequestError
from accel.reader import Record, Wanted, find_field, is_null, open_source

log = logging.getLogger(__name__)

PAIR = ("context", "continuation")
_USUAL = Wanted(
    (PAIR, ("text",), ("prompt",)),
    "context and continuation, or text",
    "Choose columns with --column, or score the file as one document with --format text",
)
_FORMS = 'every row has "context" and "continuation", or every row has "text"; --column names other fields'


class Inputs(NamedTuple):
    are_pairs: bool
    items: list[Any]
    names: list[str]  # the file and line of each
    scored_fields: list[dict[str, Any]]  # of each row
    other_fields: list[dict[str, Any]]


def read_inputs(name: str, form: str | None = None, encoding: str | None = None, columns: Sequence[str] = ()) -> Inputs:
    """Reads the whole input. `columns` is the field of a document, or those of a context and its continuation."""
    if len(columns) > len(PAIR):
        raise RequestError("give --column once for documents, or twice for a context and its continuation")
    wanted = replace(Wanted.named(columns) if columns else _USUAL, as_a_whole=True)
    with open_source(name, form, encoding, wanted) as source:
        if source.format == "text" and columns:
            raise RequestError(f"{source.name} is read as plain text, which has no columns; name its --format")
        if source.format == "text":
            text = source.read_text()
            records = [Record(1, {"text": text})] if text.strip() else []
            places = [source.name]
        else:
            records = list(source)
            places = [f"{source.name}, {record.place}" for record in records]
    if not records:
        raise RequestError(f"{source.name}: there is nothing to score")

    columns = columns or _usual_columns(records[0], source.name)
    inputs = Inputs(len(columns) == len(PAIR), [], places, [], [])
    for place, record in zip(places, records, strict=True):
        try:
            keys = [_key(record, column) for column in columns]
            values = tuple(_text_or_ids(record, key) for key in keys)
        except RequestError as error:
            raise RequestError(f"{place}: {error}") from None
        inputs.items.append(values if inputs.are_pairs else values[0])
        inputs.scored_fields.append({key: record.fields[key] for key in keys})
        inputs.other_fields.append({key: value for key, value in record.fields.items() if key not in keys})
    return inputs


def _usual_columns(first: Record, source: str) -> Sequence[str]:
    """What is scored, going by the first row."""
    if "text" in first.fields and first.fields.keys().isdisjoint(PAIR):  # exact names come before those in another case
        return ["text"]
    if any(find_field(first.fields, name) for name in PAIR):
        return PAIR
    if find_field(first.fields, "prompt") and not find_field(first.fields, "text"):
        log.info("%s: each row's prompt is scored as a document; --column chooses other fields", source)
        return ["prompt"]
    return ["text"]


def _key(record: Record, column: str) -> str:
    if record.error is not None:
        raise RequestError(record.error)
    key = find_field(record.fields, column)
    if key is None:
        raise RequestError(f'no "{column}" among {list(record.fields)!r:.80}; {_FORMS}')
    return key


def _text_or_ids(record: Record, key: str) -> Any:
    value = record.content[key]
    if is_null(value):
        return ""
    if not isinstance(value, str | list):
        raise RequestError(f'"{key}" must be text or token ids, not {json.dumps(value):.60}')
    return value
