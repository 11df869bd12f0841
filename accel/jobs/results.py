"""Result lines: OpenAI's batch output for its requests, and for a plain row the row itself with more fields."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, NamedTuple

import msgspec

from accel.api.outputs import CompletionOutput, RequestOutput
from accel.api.params import SamplingParams
from accel.jobs.logprobs import LogprobWriter
from accel.jobs.protocol import CHAT_URL
from accel.jobs.rows import Row
from accel.reader import kept_name

OPENINGS = b'{"row":', b'{"id":"batch_req_'  # how every line starts; its row's number comes next
_NUMBER = re.compile(b"(?:%s)([1-9][0-9]{0,17})\\b" % b"|".join(map(re.escape, OPENINGS)))
_OWN_FIELDS = (
    *("row", "generated_text", "finish_reason", "prompt_tokens", "completion_tokens"),
    *("outputs", "truncated", "error"),
)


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


def failure(row: Row, cause: str) -> Result:
    message = f"{row.place}: {cause}".encode(errors="backslashreplace").decode()
    error = {"code": "invalid_request", "message": message, "line": row.line}
    if row.openai:
        record = {**_envelope(row), "response": None, "error": error}
    else:
        record = {"row": row.number, **_kept_fields(row), "generated_text": None, "error": error}
    return Result(row.number, msgspec.json.encode(record) + b"\n", message)


def success(
    row: Row,
    result: RequestOutput,
    params: SamplingParams,
    stamp: Stamp,
    logprobs: LogprobWriter,
    *,
    truncated: bool,
    gave_ids: bool,
) -> Result:
    tokens = sum(len(output.token_ids) for output in result.outputs)
    usage = {"prompt_tokens": len(result.prompt_token_ids), "completion_tokens": tokens}
    if row.openai:
        is_chat = row.fields["url"] == CHAT_URL
        choice = _chat_choice if is_chat else _text_choice
        body = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{row.number}",
            "object": "chat.completion" if is_chat else "text_completion",
            **stamp._asdict(),
            "choices": [
                {"index": output.index, **choice(output, params, logprobs), "finish_reason": output.finish_reason}
                for output in result.outputs
            ],
            "usage": {**usage, "total_tokens": sum(usage.values())},
        }
        record = {**_envelope(row), "response": {"status_code": 200, "request_id": f"req_{row.number}", "body": body}}
    else:
        first = result.outputs[0]
        record = {"row": row.number, **_kept_fields(row), "generated_text": first.text}
        record |= {"finish_reason": first.finish_reason, **usage}
        if len(result.outputs) > 1 or params.logprobs is not None or gave_ids:
            record["outputs"] = [dataclasses.asdict(output) for output in result.outputs]
    if truncated:
        record["truncated"] = True
    return Result(row.number, msgspec.json.encode(record | {"error": None}) + b"\n", None, tokens)


def _envelope(row: Row) -> dict[str, Any]:
    return {"id": f"batch_req_{row.number}", "custom_id": row.fields.get("custom_id")}


def _kept_fields(row: Row) -> dict[str, Any]:
    return {kept_name(name, row.fields, _OWN_FIELDS): value for name, value in row.fields.items()}


def _chat_choice(output: CompletionOutput, params: SamplingParams, logprobs: LogprobWriter) -> dict[str, Any]:
    message = {"role": "assistant", "content": output.text, "refusal": None}
    return {"message": message, "logprobs": logprobs.for_chat(output, params)}


def _text_choice(output: CompletionOutput, params: SamplingParams, logprobs: LogprobWriter) -> dict[str, Any]:
    return {"text": output.text, "logprobs": logprobs.for_completion(output, params)}
