"""The input of `accel score`: JSON Lines of pairs or of documents, or plain text as one document."""

from __future__ import annotations

import codecs
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from accel.errors import RequestError

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_FORMS = 'a record has "context" and "continuation", or "text"'
_BETWEEN = re.compile(r"[\s\ufeff]*")  # joined files keep their byte order marks


class Inputs(NamedTuple):
    are_pairs: bool
    items: list[Any]
    names: list[str]  # the file and line of each


def read_inputs(source: str) -> Inputs:
    """`-` is standard input. A file is JSON if its name says so or, unless that ends in .txt, if it begins as such."""
    name = "standard input" if source == "-" else source
    text = _decode(sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes(), name)
    if not text.strip():
        raise RequestError(f"{name}: there is nothing to score")
    suffix = Path(source).suffix.lower()
    if suffix not in JSON_SUFFIXES and (suffix == ".txt" or not re.match(r'\s*\[?\s*\{\s*"', text)):
        return Inputs(False, [text], [name])

    records = list(_records(text, name))
    if not records:
        raise RequestError(f"{name}: there is nothing to score")
    fields = ("context", "continuation") if {"context", "continuation"} & records[0][1].keys() else ("text",)
    for place, record in records:
        for field in fields:
            if field not in record:
                raise RequestError(f'{place}: no "{field}" among {list(record)!r:.80}; {_FORMS}, all alike')
            if not isinstance(record[field], str | list):
                raise RequestError(f'{place}: "{field}" must be text or token ids, not {json.dumps(record[field]):.60}')
    items = [tuple(record[field] for field in fields) if len(fields) == 2 else record["text"] for _, record in records]
    return Inputs(len(fields) == 2, items, [place for place, _ in records])


def _decode(data: bytes, name: str) -> str:
    """Line ends become \\n, so that a text scores the same wherever it was saved."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise RequestError(f"{name}: not UTF-8 text ({error}); save it as UTF-8") from None
    if "\0" in text:
        raise RequestError(f"{name}: it has NUL characters, so it is binary or UTF-16; save it as UTF-8 text")
    return re.sub(r"\r\n?", "\n", text)


def _records(text: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Objects one after another, on one line each or on several, or in an array."""
    decoder, end, counted, line = json.JSONDecoder(), 0, 0, 1
    while (start := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{name}, line {line}: not valid JSON: {error}") from None
        for index, record in enumerate(value if isinstance(value, list) else [value]):
            place = f"{name}, line {line}" + (f", item {index}" if isinstance(value, list) else "")
            if not isinstance(record, dict):
                raise RequestError(f"{place}: {json.dumps(record):.60} is not an object; {_FORMS}")
            yield place, record
