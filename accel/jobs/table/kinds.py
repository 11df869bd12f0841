"""The type of a column, found from its values, and how a JSON value is stored in it.

A kind is the name of a scalar type, a list of one kind, or a dict of kinds for a struct. None has seen only nulls.
"""

from __future__ import annotations

import math
import re
from datetime import date, datetime
from typing import Any

import msgspec

from accel.reader import is_null

Kind = str | list[Any] | dict[str, Any] | None

BOOL, INT, FLOAT, FLOAT32 = "bool", "int64", "double", "float32"
LONG = "long"  # an integer of 64 bits that a double cannot hold
TEXT = "string"  # any other value is written as JSON
DATE, INSTANT, LOCAL_TIME = "date32", "instant", "timestamp[us]"
MAX_STRUCT_FIELDS = 256

_NUMBER = re.compile(r"-?[0-9]{1,19}(\.[0-9]{1,20})?(e[-+][0-9]{2,3})?")
_TRUTH = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_WIDER = {frozenset({INT, FLOAT}): FLOAT, frozenset({INT, LONG}): LONG}


class MisfitError(ValueError):
    """A value is not of its column's kind."""


def widened(kind: Kind, value: Any) -> Kind:
    """The narrowest kind that holds what `kind` does, and `value` too, without a loss."""
    if is_null(value) or kind == TEXT:
        return kind
    if isinstance(value, list) and isinstance(kind, list | None):
        inner = kind[0] if kind else None
        for item in value:
            inner = widened(inner, item)
        return [inner]
    if isinstance(value, dict) and isinstance(kind, dict | None):
        fields = kind or {}
        fields = fields | {name: widened(fields.get(name), item) for name, item in value.items()}
        return fields if len(fields) <= MAX_STRUCT_FIELDS else TEXT
    own = _scalar_kind(value)
    if kind in (None, own):
        return own
    return _WIDER.get(frozenset({kind, own}), TEXT) if isinstance(kind, str) else TEXT


def _scalar_kind(value: Any) -> str:
    if type(value) is int:
        return INT if abs(value) <= 2**53 else LONG if -(2**63) <= value < 2**63 else TEXT
    return BOOL if isinstance(value, bool) else FLOAT if isinstance(value, float) else TEXT


def from_text(cell: str) -> Any:
    """A CSV's cell as a number if that is written back the same, so 007 and 1.50 stay text.

    True and false are booleans, as JSON, pandas and spreadsheets spell them. An empty cell is null.
    """
    if match := _NUMBER.fullmatch(cell):
        number = float(cell) if match[1] or match[2] else int(cell)
        return number if repr(number) == cell else cell
    return _TRUTH.get(cell, cell or None)


def as_text(value: Any) -> str:
    if isinstance(value, float) and math.isinf(value):  # JSON has only null for it
        return repr(value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def stored(kind: Kind, value: Any) -> Any:
    """`value` as Arrow takes it for a column of this kind."""
    if is_null(value):
        return None
    if not kind or kind == TEXT:  # Parquet has no struct without fields
        return as_text(value)
    if isinstance(kind, list) and isinstance(value, list):
        return value if kind == [FLOAT32] else [stored(kind[0], item) for item in value]
    if isinstance(kind, dict) and isinstance(value, dict):
        return {name: stored(inner, value.get(name)) for name, inner in kind.items()}
    try:
        return _stored_scalar(kind, value)
    except (ValueError, OverflowError):
        name = "list" if isinstance(kind, list) else "struct" if isinstance(kind, dict) else kind
        raise MisfitError(f"{as_text(value):.60} does not fit the type {name}") from None


def _stored_scalar(kind: Kind, value: Any) -> Any:
    is_number = type(value) in (int, float)
    if kind == BOOL and isinstance(value, bool):
        return value
    if kind in (INT, LONG) and is_number and value == math.floor(value) and -(2**63) <= value < 2**63:
        return int(value)
    if kind == FLOAT and is_number:
        return float(value)
    if kind == DATE and isinstance(value, str):
        return date.fromisoformat(value)
    if kind in (INSTANT, LOCAL_TIME) and isinstance(value, str):
        moment = datetime.fromisoformat(value.upper())
        if moment.tzinfo is None or kind == INSTANT:  # Arrow takes a time with no offset for UTC
            return moment
    raise ValueError(value)
