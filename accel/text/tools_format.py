"""How a chat template writes calls of tools, found by rendering some; and the calls in a text of that format."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from accel.errors import UnsupportedError
from accel.text.chat import ANY_TOOL
from accel.text.dialect import mark
from accel.text.probes import ANSWER, TAG, after_question, whole_prompt
from accel.text.reasoning import Markers
from accel.text.tokenizer import Tokenizer

# What stands for the parts of a call, in a format.
NAME, ARGUMENTS, CALL_ID = "look_up_" + mark(20), mark(21), "a7301b037"
_WORD = mark(22)
_PROBE_ARGUMENTS = {"word": _WORD, "count": 2}
_ARGUMENT_KEYS = "arguments", "parameters"  # models mix them up
_DECODER = json.JSONDecoder()


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object's text


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as `opening`, then each as `call` with `between` between them, and then `closing`."""

    opening: str
    call: str
    between: str | None  # None if a reply holds only one
    closing: str
    keys: tuple[str, str] | None = None  # of the name and the arguments, if `call` is a JSON object

    @property
    def texts(self) -> str:
        return "\n".join([self.opening, self.call, self.between or "", self.closing])


_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
PLAIN_JSON = CallFormat("", _OBJECT, "\n", "", ("name", "arguments"))
_IN_TAGS = CallFormat("<tool_call>\n", _OBJECT, "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", PLAIN_JSON.keys)


def find_format(
    tokenizer: Tokenizer, template: str | None, markers: Markers | None, eos_ids: Sequence[int]
) -> CallFormat:
    """The format of the template's calls. If it is none that can be parsed, the `UnsupportedError` shows it."""
    ends = [tokenizer.decode([token]) for token in eos_ids]
    one, two = (_written_calls(tokenizer, template, count, markers, ends) for count in (1, 2))
    if NAME not in one:
        instructions = whole_prompt(tokenizer, template, None, tools=[ANY_TOOL])
        if all(word in instructions for word in ("<tool_call>", "</tool_call>", '"name"', '"arguments"')):
            return _IN_TAGS  # it only tells the model how to write them
        raise UnsupportedError("the chat template does not show how a call of a tool is written")

    spans, pair = list(_call_spans(one)), list(_call_spans(two))
    opening = one[: spans[0].start] if spans else ""
    if one.count(NAME) != 1 or not spans or not (TAG.match(opening) or opening[:1] in "[`"):
        shown = one.replace(NAME, "look_up").replace(_WORD, "tide")
        raise UnsupportedError(
            f"the chat template writes a call as {shown!r:.240}, and accel parses only JSON calls, or a name and "
            "then JSON arguments after a tag"
        )
    between = two[pair[0].end : pair[1].start] if len(pair) == 2 else None
    return CallFormat(opening, spans[0].call, between, one[spans[0].end :], spans[0].keys)


def _written_calls(
    tokenizer: Tokenizer, template: str | None, count: int, markers: Markers | None, ends: list[str]
) -> str:
    """A reply of `count` calls, without what the template writes round any reply."""
    call = {"id": CALL_ID, "type": "function", "function": {"name": NAME, "arguments": _PROBE_ARGUMENTS}}
    replies = None, {"content": ANSWER}, {"content": "", "tool_calls": [call] * count}
    prompt, plain, text = (after_question(tokenizer, template, reply, tools=[ANY_TOOL]) for reply in replies)
    turn, _, ending = plain.partition(ANSWER)
    if markers and markers.end in text.partition(NAME)[0]:
        text = text.partition(markers.end)[2]
    elif prompt and text.startswith(prompt):
        text = text.removeprefix(prompt)
    else:
        common = os.path.commonprefix([turn, text])  # noqa: RUF071
        text = text.removeprefix(re.sub("<[^<>]*$", "", common))  # two tags begin alike
    for end in filter(None, ends):
        text = text.partition(end)[0]
    return text.removesuffix(ending).strip()


class _Span(NamedTuple):
    start: int
    end: int
    call: str
    keys: tuple[str, str] | None


def _call_spans(text: str) -> Iterator[_Span]:
    """Each call of the probe whose arguments are JSON."""
    objects = [(at, *found) for at, letter in enumerate(text) if letter == "{" and (found := _json_at(text, at))]
    for start, arguments, end in objects:
        if arguments != _PROBE_ARGUMENTS:
            continue
        holders = [found for found in objects if found[0] < start and found[2] > end and NAME in found[1].values()]
        if holders:
            first, fields, last = holders[0]
            name_key = next(key for key, value in fields.items() if value == NAME)
            arguments_key = next((key for key, value in fields.items() if value == arguments), None)
            if arguments_key is not None:
                yield _Span(first, last, text[first:start] + ARGUMENTS + text[end:last], (name_key, arguments_key))
        elif (first := text.rfind(NAME, 0, start)) >= 0:
            yield _Span(first, end, text[first:start] + ARGUMENTS, None)


def parse_calls(text: str, form: CallFormat, names: Collection[str], parallel: bool) -> tuple[list[Call], str]:
    """The calls of the named tools in `text`, and the rest of it. With no tag to mark them, calls must be all of it."""
    is_bare = not TAG.search(form.opening)
    calls: list[Call] = []
    rest, kept = [], 0
    openings = [_loosely(form.opening).match(text)] if is_bare else _loosely(form.opening).finditer(text)
    for opening in filter(None, openings):
        if opening.end() < kept or (calls and not parallel):
            continue
        found, end = _series(text, opening.end(), form, names, parallel)
        if found and not (is_bare and text[end:].strip()):
            calls += found
            rest.append(text[kept : opening.start()])
            kept = end
    return calls, "".join([*rest, text[kept:]])


def _series(text: str, at: int, form: CallFormat, names: Collection[str], parallel: bool) -> tuple[list[Call], int]:
    """The calls from `at` on, as far as the last that is closed, and where that closing ends."""
    calls: list[Call] = []
    closed: tuple[list[Call], int] = [], at
    while (found := _call_at(text, _skip_space(text, at), form)) and found[0].name in names:
        calls.append(found[0])
        if closing := _loosely(form.closing).match(text, found[1]):
            closed = calls.copy(), closing.end()
        between = _loosely(form.between).match(text, found[1]) if parallel and form.between is not None else None
        if between is None:
            break
        at = between.end()
    return closed


def _call_at(text: str, at: int, form: CallFormat) -> tuple[Call, int] | None:
    arguments: Any
    if form.keys is None:
        head = _loosely(form.call.removesuffix(ARGUMENTS)).match(text, at)
        if head is None or (found := _json_at(text, _skip_space(text, head.end()))) is None:
            return None
        name, arguments = head["name"], found[0]
    else:
        if (found := _json_at(text, at)) is None:
            return None
        name = found[0].get(form.keys[0])
        arguments = next((found[0][key] for key in (form.keys[1], *_ARGUMENT_KEYS) if key in found[0]), None)
    if isinstance(name, str) and isinstance(arguments, dict):
        with suppress(ValueError, RecursionError):  # NaN is not JSON
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return Call(name, written.encode(errors="backslashreplace").decode()), found[1]  # a lone surrogate
    return None


def _json_at(text: str, at: int) -> tuple[dict[str, Any], int] | None:
    """The JSON object that starts at `at`, and its end."""
    with suppress(ValueError, RecursionError):
        return _DECODER.raw_decode(text, at) if text.startswith("{", at) else None
    return None


def _skip_space(text: str, at: int) -> int:
    while text[at : at + 1].isspace():
        at += 1
    return at


@lru_cache(256)
def _loosely(piece: str) -> re.Pattern[str]:
    """Matches a piece of a format, with any white space or none before each of its tags and words."""
    places = {NAME: r"(?P<name>[\w.:/-]+)", CALL_ID: r"[\w-]+"}
    parts = re.findall(f"{NAME}|{CALL_ID}|{TAG.pattern}|(?:(?!{NAME}|{CALL_ID})\\w)+|\\S", piece)
    return re.compile("".join(r"\s*" + places.get(part, re.escape(part)) for part in parts))
