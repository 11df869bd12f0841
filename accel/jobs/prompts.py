"""From a row's fields to token ids: `--template`, `--system`, the chat template and `--truncate`."""

from __future__ import annotations

import json
import re
import string
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from accel.errors import RequestError
from accel.reader import find_field, is_null
from accel.text import Tokenizer

# Text with more characters than this for each token of the context is refused unread: tokenizing it takes gigabytes.
MAX_CHARS_PER_TOKEN = 128
TEMPLATE_ADVICE = "write a field as {name}, and a brace as {{ or }}"
_INSTRUCTIONS = ("system", "developer")


@dataclass(frozen=True)
class Template:
    """Text with `{field}` in it. Unlike `str.format`, it reaches no attributes."""

    parts: tuple[tuple[str, str | None], ...]  # literal text, and the field after it

    @classmethod
    def parse(cls, text: str) -> Template:
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise RequestError(f"--template: {error}; {TEMPLATE_ADVICE}") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise RequestError(f"--template has braces round something that is not a field's name; {TEMPLATE_ADVICE}")
        return cls(tuple((literal, name) for literal, name, _, _ in parts))

    @classmethod
    def of_field(cls, name: str) -> Template:
        return cls((("", name),))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.parts if name is not None))

    def values(self, fields: Mapping[str, Any]) -> dict[str, str]:
        values = {}
        for name in self.names:
            if (key := find_field(fields, name)) is None:
                raise RequestError(f"the row has no field {name!r}; it has {', '.join(fields) or 'none':.200}")
            value = "" if is_null(fields[key]) else fields[key]
            values[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if values and not any(values.values()):
            raise RequestError(f"the prompt is empty: there is nothing in {', '.join(values)}")
        return values

    def fill(self, values: Mapping[str, str], cap: int | None) -> str:
        return "".join(literal + ("" if name is None else values[name][:cap]) for literal, name in self.parts)


@dataclass(frozen=True)
class Prompt:
    """`make(cap)` gives text or messages in which no piece of the row's data has more than `cap` characters."""

    make: Callable[[int | None], Any]
    options: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    add_special_tokens: bool | None = None


def check_messages(messages: Any) -> None:
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise RequestError(f"messages must be a non-empty list of objects with a role and content: {messages!r:.60}")
    for index, message in enumerate(messages):
        if not (isinstance(role := message.get("role"), str) and re.fullmatch("[a-z][a-z0-9_-]*", role)):
            # A template would write "User" out as it is, and the model would not know it.
            raise RequestError(f"message {index}: role must be a lower-case word such as 'user', not {role!r:.60}")


def conversation(messages: Any, system: str | None) -> Callable[[int | None], list[Any]]:
    """`system` opens a conversation that has no instructions of its own."""
    check_messages(messages)
    if system is not None and not any(message.get("role") in _INSTRUCTIONS for message in messages):
        messages = [{"role": "system", "content": system}, *messages]

    def shortened(content: Any, cap: int | None) -> Any:
        if isinstance(content, dict) and isinstance(content.get("text"), str):
            return {**content, "text": content["text"][:cap]}
        if isinstance(content, list):
            return [shortened(part, cap) for part in content]
        return content[:cap] if isinstance(content, str) else content

    return lambda cap: [
        {**message, "content": shortened(message.get("content"), None if message.get("role") in _INSTRUCTIONS else cap)}
        for message in messages
    ]


def render(prompt: Prompt, tokenizer: Tokenizer, cap: int | None) -> tuple[str, bool]:
    """The prompt's text, and whether the tokenizer is to add its special tokens to that."""
    content = prompt.make(cap)
    is_text = isinstance(content, str)
    text = content if is_text else tokenizer.apply_chat_template(content, tokenize=False, **prompt.options)
    return text, is_text if prompt.add_special_tokens is None else prompt.add_special_tokens  # a template has its own


def check_chat(tokenizer: Tokenizer, system: str | None) -> None:
    """Raises if the model has no chat template, or one that refuses the system message."""
    tokenizer.apply_chat_template(conversation([{"role": "user", "content": "Hello"}], system)(None))


def fit(
    prompt: Prompt, tokenizer: Tokenizer, max_len: int, room: int | None, for_encoder: bool = False
) -> tuple[list[int], int | None]:
    """The ids, and the cap on the pieces of data that brings them within `room` tokens, if they need one.

    A prompt `for_encoder` has all of `max_len` to itself, while a decoder's must leave a token for the output.
    """
    most_chars = MAX_CHARS_PER_TOKEN * max_len

    def ids(cap: int | None) -> list[int] | None:
        text, add_special_tokens = render(prompt, tokenizer, cap)
        return tokenizer.encode(text, add_special_tokens) if len(text) <= most_chars else None

    whole = ids(None)
    if room is None:
        if whole is None or len(whole) > (max_len if for_encoder else max_len - 1):
            size = f"over {most_chars:,} characters" if whole is None else f"{len(whole):,} tokens"
            limit = f"max_model_len is {max_len} for prompt and output together"
            if for_encoder:
                limit = f"the encoder's limit is {max_len}"
            raise RequestError(f"the prompt has {size}, but {limit}; --truncate would shorten it")
        return whole, None
    if whole is not None and len(whole) <= room:
        return whole, None

    def too_long(cap: int) -> bool:
        tokens = ids(cap)
        return tokens is None or len(tokens) > room

    high = room
    while not too_long(high):
        high *= 2
    cap = bisect_left(range(high), True, key=too_long) - 1  # one that was tried and fits, though length is not monotone
    if cap < 1:
        raise RequestError(f"the instructions alone take more than the {room} tokens that the output leaves the prompt")
    return ids(cap) or [], cap
