"""Result lines: OpenAI's batch output for its requests, and for a plain row the row itself with more fields."""

from __future__ import annotations

import re
from collections.abc import Collection, Container
from typing import Any, NamedTuple

import msgspec

from accel.jobs.rows import Row
from accel.reader import kept_name

OPENINGS = b'{"row":', b'{"id":"batch_req_'  # how every line starts; its row's number comes next
_NUMBER = re.compile(b"(?:%s)([1-9][0-9]{0,17})\\b" % b"|".join(map(re.escape, OPENINGS)))
FILE_FIELD = "source_file"  # of a row from a folder or a glob
# Results that few rows have. A row's own field of such a name keeps it, and the result's gets another.
YIELDING = ("reasoning", "tool_calls", "prompt_logprobs")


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
    return (number, failed) if (number := line_number(line)) else None


def line_number(line: bytes) -> int:
    """The number of the row that a line opens with, or 0."""
    return int(match[1]) if (match := _NUMBER.match(line)) else 0


def output_name(name: str, taken: Container[str]) -> str:
    """The name of a result's field that gives way to those that are `taken`."""
    while name in taken:
        name = f"output_{name}"
    return name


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
    """The answer to a plain row. `added` has some of the `columns` and of `YIELDING`."""
    kept = _kept_fields(row, columns)
    return _success(row, kept | {output_name(name, kept): value for name, value in added.items()}, output_tokens)


def _success(row: Row, record: dict[str, Any], output_tokens: int) -> Result:
    return Result(row.number, msgspec.json.encode(record | {"error": None}) + b"\n", None, output_tokens)


def _envelope(row: Row) -> dict[str, Any]:
    return {"id": f"batch_req_{row.number}", "custom_id": row.fields.get("custom_id")}


def _kept_fields(row: Row, columns: Collection[str]) -> dict[str, Any]:
    place: dict[str, Any] = {"row": row.number}
    if not row.is_echoed:
        return place
    if row.file is not None:
        place[FILE_FIELD] = row.file
    taken = {*place, *columns, "error"}
    return place | {kept_name(name, row.fields, taken): value for name, value in row.fields.items()}
