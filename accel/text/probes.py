"""Renders small conversations, to see how a chat template writes a reply."""

from __future__ import annotations

import re
from typing import Any

from accel.errors import AccelError
from accel.text.chat import Probe
from accel.text.dialect import mark
from accel.text.tokenizer import Tokenizer

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # how templates spell their markers
ANSWER = mark(11)
_QUESTION = mark(10)


def after_question(tokenizer: Tokenizer, template: str | None, reply: dict[str, Any] | None, **variables: Any) -> str:
    """What the template writes after a question's text: an assistant's `reply`, or else the generation prompt.

    It is empty if there is no template, or that refuses the conversation.
    """
    return whole_prompt(tokenizer, template, reply, **variables).partition(_QUESTION)[2]


def whole_prompt(tokenizer: Tokenizer, template: str | None, reply: dict[str, Any] | None, **variables: Any) -> str:
    messages = Probe([{"role": "user", "content": _QUESTION}])
    if reply is not None:
        messages.append({"role": "assistant", **reply})
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=reply is None, chat_template=template, **variables
        )
    except AccelError:
        return ""


def token_of(tokenizer: Tokenizer, spelling: str) -> int | None:
    """The one token that is spelled so, if there is one."""
    token = tokenizer.convert_tokens_to_ids(spelling)
    return token if token is not None and tokenizer.convert_ids_to_tokens(token) == spelling else None
