"""Result lines: OpenAI's batch output for its requests, and for a plain row the row itself with more fields."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from accel.jobs.rows import Row
from accel.reader import kept_name

OPENINGS = b'{"row":', b'{"id":"batch_req_'  # how every line starts; its row's number comes next
_NUMBER = re.compile(b"(?:%s)([1-9][0-9]{0,17})\\b" % b"|".join(map(re.escape, OPENINGS)))


class Result(NamedTuple):
    number: int
    line: bytes
    error: str | None = None
    output_tokens: int = 0


class Stamp(NamedTuple):
    """What OpenAI's responses say of the job."""

    model: str
    created: int


class _Outcome(msgspec.Struct):
    error: dict[str, Any] | None


def read_result(line: bytes) -> tuple[int, bool] | None:
    """The row that a line is the result of, and whether it failed. None if it is not a result line."""
    try:
        failed = msgspec.json.decode(line, type=_Outcome).error is not None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return (int(match[1]), failed) if (match := _NUMBER.match(line)) else None


def failure(row: Row, cause: str, columns: Collection[str]) -> Result:
    """`columns` are the fields that a plain row would have got."""
    message = f"{row.place}: {cause}".encode(errors="backslashreplace").decode()
    error = {"code": "invalid_request", "message": message, "line": row.line}
    if row.openai:
        record = {**_envelope(row), "response": None, "error": error}
    else:
        record = {**_kept_fields(row, columns), next(iter(columns)): None, "error": error}
    return Result(row.number, msgspec.json.encode(record) + b"\n", message)


def response(row: Row, body: dict[str, Any], output_tokens: int = 0, truncated: bool = False) -> Result:
    """The answer to an OpenAI batch request."""
    record = {**_envelope(row), "response": {"status_code": 200, "request_id": f"req_{row.number}", "body": body}}
    if truncated:
        record["truncated"] = True
    return _success(row, record, output_tokens)


def extended_row(row: Row, added: dict[str, Any], columns: Collection[str], output_tokens: int = 0) -> Result:
    """The answer to a plain row. `added` has some of the `columns`."""
    return _success(row, _kept_fields(row, columns) | added, output_tokens)


def _success(row: Row, record: dict[str, Any], output_tokens: int) -> Result:
    return Result(row.number, msgspec.json.encode(record | {"error": None}) + b"\n", None, output_tokens)


def _envelope(row: Row) -> dict[str, Any]:
    return {"id": f"batch_req_{row.number}", "custom_id": row.fields.get("custom_id")}


def _kept_fields(row: Row, columns: Collection[str]) -> dict[str, Any]:
    taken = {"row", *columns, "error"}
    return {"row": row.number} | {kept_name(name, row.fields, taken): value for name, value in row.fields.items()}
