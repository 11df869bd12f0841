"""Renders conversations with a chat template, and reports whatever the template keeps from the model."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Mapping, Sized
from functools import cached_property
from typing import Any

import jinja2

from accel.errors import PackageError, RequestError
from accel.text.dialect import REASONING_FIELDS, ROLES, Dialect, adapt, find_dialect, mark, marks_in, needs_merging
from accel.text.messages import Message, called_function, is_image_place, normalize_messages, text_part
from accel.text.sandbox import compile_template

log = logging.getLogger(__name__)

# Marks the end of a message that is to be continued. The space shows whether the template trims messages.
_CURSOR = "\ue000cursor\ue000 "
_MAX_SHAPES = 4096
_MAX_WARNINGS = 100  # a field's name is the user's, so there may be no end of them
_CHECKED_APART = ("role", "content", "tool_calls", "tool_call_id")
ANY_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}


class Probe(list[Message]):
    """A conversation that accel makes to study a template. What is left out of it is no news for the user."""


class ChatTemplate:
    """One template. `origin` names it in messages, and `special_tokens` are variables that it always gets.

    What a template leaves out depends on a conversation's shape: its roles and fields, but not its text. So each shape
    is checked once, by rendering it with a mark in place of each text and looking for the marks.
    """

    def __init__(self, source: str, origin: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._origin = origin
        self._defaults = {**special_tokens, "tools": None, "documents": None, "add_generation_prompt": False}
        self._checked_shapes: set[int] = set()  # their hashes, since a conversation may be long
        self._warnings: set[str] = set()

    def render(self, conversation: Any, continue_final_message: bool, variables: Mapping[str, Any]) -> str:
        """The prompt for one conversation."""
        given = normalize_messages(conversation)
        messages = adapt(given, self._dialect)
        if continue_final_message:
            prompt = self._render_unfinished(messages, variables)
        else:
            prompt = self._render(messages, variables)

        shape = hash(_shape(given, variables))
        if shape not in self._checked_shapes and not isinstance(conversation, Probe):
            if needs_merging(given, self._dialect):
                self._warn("shows one instruction, at the start, so system and developer messages are merged there")
            self._check_images(messages, variables)
            self._check_messages(messages, variables)
            self._check_variables(messages, variables)
            if len(self._checked_shapes) >= _MAX_SHAPES:
                self._checked_shapes.clear()
            self._checked_shapes.add(shape)
        return prompt

    @cached_property
    def _dialect(self) -> Dialect:
        try:
            words = compile_template(self._source).words
        except jinja2.TemplateSyntaxError as error:
            raise PackageError(f"{self._origin}, line {error.lineno}: {error.message}") from None

        def render(messages: list[Message]) -> str:
            return self._try_render(messages, {}) or self._try_render(messages, {"tools": [ANY_TOOL]}) or ""

        return find_dialect(render, words)

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        template = compile_template(self._source).template
        try:
            return template.render({**self._defaults, **variables, "messages": messages})
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(f"{self._origin} cannot render this conversation: {error}") from None

    def _try_render(self, messages: list[Message], variables: Mapping[str, Any]) -> str | None:
        try:
            return self._render(messages, variables)
        except RequestError:
            return None

    def _render_unfinished(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """The prompt up to the end of the last message's text."""
        content = messages[-1]["content"]
        if isinstance(content, list) and not is_image_place(content[-1]):
            content = [*content[:-1], text_part(content[-1]["text"] + _CURSOR)]
        elif isinstance(content, str) and (content or "tool_calls" not in messages[-1]):
            content += _CURSOR
        else:
            raise RequestError("continue_final_message: the last message has no text to continue")
        prompt = self._render([*messages[:-1], {**messages[-1], "content": content}], variables)
        before, found, after = prompt.rpartition(_CURSOR.rstrip())
        if not found:
            raise RequestError(f"continue_final_message: {self._origin} does not write out the last message")
        return before if after.startswith(" ") else before.rstrip()

    def _check_images(self, messages: list[Message], variables: Mapping[str, Any]) -> None:
        """Refuses a message whose images the template shows no more than it would an empty text."""
        for index, message in enumerate(messages):
            parts = message["content"]
            if not isinstance(parts, list) or not any(map(is_image_place, parts)):
                continue
            blanked = {**message, "content": [text_part("") if is_image_place(part) else part for part in parts]}
            without = [*messages[:index], blanked, *messages[index + 1 :]]
            if self._try_render(without, variables) == self._try_render(messages, variables):
                raise RequestError(f"{self._origin} leaves out the images of {message['role']:.60} messages")

    def _check_messages(self, messages: list[Message], variables: Mapping[str, Any]) -> None:
        marks = _Marks(compile_template(self._source).words)
        prompt = self._try_render([marks.put_in(message) for message in messages], variables)
        if prompt is None:
            self._warn("depends on the text of messages, so accel cannot check that it shows them all")
            return
        shown = marks_in(prompt)
        for text, (role, what) in marks.places.items():
            if text in shown:
                continue
            if what == "content" and role not in (*ROLES, "developer"):
                raise RequestError(f"{self._origin} drops messages with the role {role!r:.60}; use {', '.join(ROLES)}")
            self._warn(f"leaves out the {what:.60} of some or all {role:.60} messages, so the model does not see that")

    def _check_variables(self, messages: list[Message], variables: Mapping[str, Any]) -> None:
        known = compile_template(self._source).variables
        for name, value in variables.items():
            if name in ("tools", "documents"):
                if _is_empty(value):
                    continue
                if self._try_render(messages, {**variables, name: None}) == self._try_render(messages, variables):
                    self._warn(f"leaves out {name}, so the model does not see them")
            elif name == "enable_thinking" and value is False and "think" not in self._source:
                continue  # there is no thinking to switch off
            elif name not in known and name not in self._defaults:
                self._warn(f"has no variable {name:.60}, so setting it has no effect")

    def _warn(self, problem: str) -> None:
        if problem not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(problem)
            log.warning("%s %s", self._origin, problem)


class _Marks:
    """Replaces what the model should see of each message with marks, and records what each mark stands for."""

    def __init__(self, words: frozenset[str]) -> None:
        self.places: dict[str, tuple[str, str]] = {}  # a role and a field
        # A field that the template names may be left out by design, as the reasoning of earlier turns is.
        self._exempt = {*_CHECKED_APART, *words}
        if not words.isdisjoint(REASONING_FIELDS):
            self._exempt.update(REASONING_FIELDS)

    def put_in(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        marked = dict(message)
        if isinstance(content, list):
            marked["content"] = [self._in_part(role, part) for part in content]
        elif isinstance(content, dict):
            marked["content"] = {"result": self._new(role, "content")}
        elif content not in ("", None):
            marked["content"] = self._new(role, "content")
        if "tool_calls" in message:
            marked["tool_calls"] = [self._in_call(role, call) for call in message["tool_calls"]]
        for name, value in message.items():
            repeats_call = role in ("tool", "function") and name == "name"
            if value and name not in self._exempt and not repeats_call:
                marked[name] = self._new(role, str(name))
        return marked

    def _in_part(self, role: str, part: dict[str, str]) -> dict[str, str]:
        return part if is_image_place(part) else text_part(part["text"] and self._new(role, "content"))

    def _in_call(self, role: str, call: dict[str, Any]) -> dict[str, Any]:
        function = {**called_function(call), "name": self._new(role, "tool calls")}
        return {**call, "function": function} if "function" in call else function

    def _new(self, role: str, what: str) -> str:
        text = mark(len(self.places))
        self.places[text] = role, what
        return text


def _shape(messages: list[Message], variables: Mapping[str, Any]) -> Hashable:
    """All that the checks depend on."""
    switches = tuple((name, _is_empty(value), value is False) for name, value in variables.items())
    return switches, *map(_message_shape, messages)


def _message_shape(message: Message) -> Hashable:
    content = message["content"]
    if len(message) == 2 and content and type(content) is str:
        return message["role"]
    sizes = ((name, len(value) if isinstance(value, list) else bool(value)) for name, value in message.items())
    images = tuple(map(is_image_place, content)) if isinstance(content, list) else ()
    return message["role"], type(content).__name__, images, *sizes


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, Sized) and len(value) == 0)
