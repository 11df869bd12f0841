"""Conversations in one plain form, whether they come from Python, the OpenAI SDK, JSON or a table.

A normalised message is a dict with a role and content, and no other field is null. Its content is a string, a list of
parts, a tool's result as it was given, or None in a turn of only tool calls. A part is text, or the bare place of an
image. A message has `tool_calls` only if there are some, and each has `arguments`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from accel.errors import RequestError

Message = dict[str, Any]

# The types of content part that hold text, and the field that it is in.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_TYPES = ("image", "image_url", "image_pil", "input_image")
IMAGE_FIELDS = ("image_url", "image_pil", "image", "url", "path", "base64")  # where such a part may hold its image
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


def is_image_place(part: Any) -> bool:
    """Whether a part only says where an image stands, for the template to write its placeholder."""
    return part == {"type": "image"}


def take_image_parts(conversation: Any) -> tuple[Any, list[tuple[str, dict[str, Any]]]]:
    """The conversation with each image part made bare, and those parts, each after its place. No image is copied."""
    if not is_conversation(conversation):
        return conversation, []
    messages = list(conversation)
    found = []
    for index, message in enumerate(messages):
        fields = _fields(message)
        content: Any = fields.get("content")
        if isinstance(content, dict) and fields.get("role") == "user":  # one part; a tool's would be its result
            content = [content]
        parts = list(content) if is_conversation(content) else []
        for position, part in enumerate(map(_fields, parts)):
            if _is_image_part(part):
                present = {name: value for name, value in part.items() if not _is_null(value)}
                found.append((f"message {index}, part {position}", present))
                parts[position] = {"type": "image"}
                messages[index] = {**fields, "content": parts}
    return messages if found else conversation, found


def joined_text(content: Any) -> Any:
    """Content with its parts, if it has any, as the lines of one string."""
    if not isinstance(content, list):
        return content
    if any(map(is_image_place, content)):
        raise RequestError("content has an image, which is not text, in a message that the template takes as text")
    return "\n".join(part["text"] for part in content)


def called_function(call: dict[str, Any]) -> dict[str, Any]:
    """What holds a tool call's name and arguments: OpenAI nests them, and some data sets do not."""
    return call.get("function", call)


def _fields(value: Any) -> Mapping[str, Any]:
    """The fields of a message or a part, one level deep; none for anything else."""
    if isinstance(value, dict | Mapping):
        return value
    if isinstance(value, str | type):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else {}


def _is_image_part(part: Mapping[str, Any]) -> bool:
    """vLLM lets a part leave out its type."""
    if isinstance(kind := part.get("type"), str):
        return kind in _IMAGE_TYPES
    return not (_is_null(part.get("image_url")) and _is_null(part.get("image_pil")))


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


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
        return [_part(part) for part in content] or ""
    if not isinstance(content, str | dict | int | float):
        raise RequestError(f"content must be text or a list of text parts, not {content!r:.60}")
    return content


def _part(part: Any) -> dict[str, str]:
    if isinstance(part, str):
        return text_part(part)
    if isinstance(part, dict):
        field = _TEXT_FIELDS.get(str(part.get("type") or "text"))
        if field is not None and isinstance(part.get(field), str):
            return text_part(part[field])
        part = _present(part)
        if is_image_place(part):
            return part
    raise RequestError(f"content has a part that is not text: {part!r:.60}")


def _tool_call(fields: Any) -> dict[str, Any]:
    call = _present(fields) if isinstance(fields, dict) else {}
    function = called_function(call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError(f"a tool call needs a function with a name, and this is {fields!r:.80}")
    if function.get("arguments") in (None, ""):
        function["arguments"] = {}
    return call
