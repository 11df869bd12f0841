"""Chat templates, rendered as transformers renders them, in a sandbox: a template is a stranger's program."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from accel.errors import PackageError, RequestError

Message = Mapping[str, Any]

# Marks the end of a message that is to be continued. The space shows whether the template trims messages.
_CURSOR = "\ue000cursor\ue000 "


def render_chat(
    template: str, origin: str, messages: Sequence[Message], continue_final_message: bool, variables: Mapping[str, Any]
) -> str:
    """`messages` as one prompt. `origin` names the template in errors."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("a conversation is a non-empty list of messages, each with a role and content")
    checked = [_checked(index, message) for index, message in enumerate(messages)]
    if continue_final_message:
        if not isinstance(checked[-1].get("content"), str):
            raise RequestError("continue_final_message: the last message has no text to continue")
        checked[-1]["content"] += _CURSOR
    try:
        compiled = _compile(template)
    except jinja2.TemplateSyntaxError as error:
        raise PackageError(f"{origin}, line {error.lineno}: {error.message}") from None
    try:
        prompt = compiled.render({**variables, "messages": checked})
    except Exception as error:  # a template can fail in any way that Python can
        raise RequestError(f"{origin} cannot render this conversation: {error}") from None
    if not continue_final_message:
        return prompt
    before, found, after = prompt.rpartition(_CURSOR.rstrip())
    if not found:
        raise RequestError(f"continue_final_message: {origin} does not write out the last message")
    return before if after.startswith(" ") else before.rstrip()


def _checked(index: int, message: Message) -> dict[str, Any]:
    """A copy in which content given as a list of text parts is one string, which is what text models expect."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"message {index}: expected a dict with a role and content, got {message!r:.80}")
    content = message.get("content")
    if isinstance(content, list | tuple):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < len(parts):
            raise RequestError(f"message {index}: content has a part that is not text")
        return {**message, "content": "\n".join(texts)}
    if content is None and message["role"] != "assistant":  # whose turn may be only tool calls
        raise RequestError(f"message {index}: has no content")
    return dict(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(template)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Unlike jinja's own filter, this neither escapes for HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
