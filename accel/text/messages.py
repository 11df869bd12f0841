"""Conversations in one plain form, whether they come from Python, the OpenAI SDK, JSON or a table.

A normalised message is a dict with a role and content, and no other field is null. Its content is a string, a list of
text parts, a tool's result as it was given, or None in a turn of only tool calls. It has `tool_calls` only if there are
some, and each has `arguments`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from accel.errors import RequestError

Message = dict[str, Any]

# The types of content part that hold text, and the field that it is in.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_NULLABLE_KEYWORDS = ("default", "const")  # where null is a value in a JSON schema


def is_conversation(value: Any) -> bool:
    """Whether `value` is a list or an array, and so no single message."""
    if isinstance(value, dict | str | bytes):
        return False
    return isinstance(value, list | Sequence) or getattr(value, "ndim", 0) > 0


def normalize_messages(conversation: Any) -> list[Message]:
    """The conversation in the plain form. The caller's objects are never changed."""
    messages = _checked_plain(conversation, "the conversation")
    if not isinstance(messages, list) or not messages:
        raise RequestError("a conversation is a non-empty list of messages, each with a role and content")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise RequestError(f"message {index}: expected a dict with a role and content, got {message!r:.80}")

    # A table gives every message the fields of all others, and every call the arguments of all others.
    is_from_table = any(x["role"] != "assistant" and x.get("tool_calls", ()) is None for x in messages)
    normalized = []
    for index, message in enumerate(messages):
        try:
            normalized.append(_message(message, is_from_table))
        except RequestError as error:
            raise RequestError(f"message {index}: {error}") from None
    return normalized


def normalize_tools(tools: Any) -> list[dict[str, Any]] | None:
    """The schemas without their null fields, or None if there are no tools."""
    tools = _checked_plain(tools, "tools")
    if tools is None:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RequestError("tools is a list of dicts, each the JSON schema of a function")
    return _without_nulls(tools, keep=_NULLABLE_KEYWORDS) or None


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def joined_text(content: Any) -> Any:
    """Content with its parts, if it has any, as the lines of one string."""
    return "\n".join(part["text"] for part in content) if isinstance(content, list) else content


def called_function(call: dict[str, Any]) -> dict[str, Any]:
    """What holds a tool call's name and arguments: OpenAI nests them, and some data sets do not."""
    return call.get("function", call)


def _checked_plain(value: Any, name: str) -> Any:
    try:
        return _plain(value)
    except RecursionError:
        raise RequestError(f"{name} is nested too deeply") from None


def _plain(value: Any) -> Any:
    """A copy made of dicts, lists and scalars. NaN, which pandas writes for a missing value, becomes None."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, dict | Mapping):
        return {key: item if type(item) is str else _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str):  # an enum's member, say
        return str.__str__(value)
    if isinstance(value, float) and value != value:
        return None
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return _plain(value.model_dump())
    return value


def _without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item, keep) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return value


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _message(fields: dict[str, Any], is_from_table: bool) -> Message:
    if len(fields) == 2 and type(fields.get("content")) is str:
        return fields
    message = _present(fields)
    calls = message.pop("tool_calls", [])
    if not calls and message.get("function_call"):  # the older form of one call
        calls = [{"type": "function", "function": message.pop("function_call")}]
    if calls and not isinstance(calls, list):
        raise RequestError(f"tool_calls must be a list, not {calls!r:.60}")
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (_without_nulls(calls) if is_from_table else calls)]

    if "content" in message:
        message["content"] = _content(message["content"])
    elif message["role"] == "assistant":
        message["content"] = message.pop("refusal", None if calls else "")
    else:
        raise RequestError("has no content")
    return message


def _content(content: Any) -> Any:
    if isinstance(content, dict) and content.get("type") == "text":
        content = [content]
    if isinstance(content, list):
        return [text_part(_part_text(part)) for part in content] or ""
    if not isinstance(content, str | dict | int | float):
        raise RequestError(f"content must be text or a list of text parts, not {content!r:.60}")
    return content


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict):
        field = _TEXT_FIELDS.get(str(part.get("type") or "text"))
        if field is not None and isinstance(part.get(field), str):
            return part[field]
        part = _present(part)
    raise RequestError(f"content has a part that is not text: {part!r:.60}")


def _tool_call(fields: Any) -> dict[str, Any]:
    call = _present(fields) if isinstance(fields, dict) else {}
    function = called_function(call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError(f"a tool call needs a function with a name, and this is {fields!r:.80}")
    if function.get("arguments") in (None, ""):
        function["arguments"] = {}
    return call
