"""Carries the fields of `accel score`'s rows over to its output."""

from __future__ import annotations

import json
import re
from typing import Any

from accel.evaluate.files import Inputs
from accel.reader import kept_name

_FORMULA = re.compile(r"\s*[=+@-](?![0-9.]*$)")  # what a spreadsheet would run


def with_fields(records: list[dict[str, Any]], inputs: Inputs) -> list[dict[str, Any]]:
    """Each pair's scores after its row's fields. The one record of documents gets a list of their other fields."""
    if not inputs.are_pairs:
        return [{**records[0], "document_fields": inputs.other_fields}] if any(inputs.other_fields) else records
    joined = []
    for scores, scored, others in zip(records, inputs.scored_fields, inputs.other_fields, strict=True):
        fields = others | scored
        kept = {kept_name(name, fields, scores): value for name, value in fields.items()}
        joined.append(kept | scores)
    return joined


def with_columns(table: str, inputs: Inputs) -> str:
    """Adds the other fields to a tab-separated table that has a header and a line for each pair."""
    lines = table.split("\n")
    names = list(dict.fromkeys(name for fields in inputs.other_fields for name in fields))
    header = [kept_name(name, names, lines[0].split("\t")) for name in names]
    rows: list[list[Any]] = [header]
    rows += ([fields.get(name) for name in names] for fields in inputs.other_fields)
    return "\n".join("\t".join([line, *map(_cell, row)]) for line, row in zip(lines, rows, strict=True))


def _cell(value: Any) -> str:
    """A value on one line, as JSON unless it is simple text. A spreadsheet shows it and does not run it."""
    if value is None:
        return ""
    if isinstance(value, str) and _FORMULA.match(value):
        value = f"'{value}"
    is_simple = isinstance(value, str) and value.isprintable() and not value.startswith('"')
    return value if is_simple else json.dumps(value, ensure_ascii=False)
