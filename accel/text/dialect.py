"""The form in which one chat template wants its messages, found by rendering small conversations.

Templates disagree on whether content is a string or parts, whether arguments are an object or JSON text, and where an
instruction may stand. Given the other form, many write nothing and raise nothing.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from accel.errors import RequestError
from accel.text.messages import Message, called_function, joined_text, text_part

INSTRUCTIONS = ("system", "developer")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # in transformers' order of precedence
ROLES = ("user", "system", "assistant", "tool")

Render = Callable[[list[Message]], str]  # gives "" for a conversation that the template refuses


@dataclass(frozen=True)
class Dialect:
    needs_parts: frozenset[str] = frozenset()  # the roles whose content cannot be a string
    takes_parts: frozenset[str] = frozenset()  # the roles whose content may be several parts
    arguments: Literal["object", "text", "as given"] = "object"
    shows_text_arguments: bool = False  # as they are, though it takes an object too
    reads_function_call: bool = False  # the older form of one call, and not `tool_calls`
    result_role: str = "function"  # what a message with that older role becomes
    null_content: str | None = ""  # what None becomes in a turn of only tool calls
    empty_content: str | None = ""  # and what "" becomes there
    reasoning_fields: tuple[str, ...] = ()
    knows_developer: bool = False
    shows_second_instruction: bool = True
    shows_late_instruction: bool = True  # one that follows a turn


def mark(number: int) -> str:
    """Text to look for in a prompt. Digits survive trimming, escaping and changes of case."""
    return f"7301{number:08}1037"


def marks_in(prompt: str) -> set[str]:
    return set(re.findall("7301[0-9]{8}1037", prompt))


def adapt(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Normalised messages in the template's form."""
    if needs_merging(messages, dialect):
        messages = _merge_instructions(messages)
    return [_adapt_message(index, message, dialect) for index, message in enumerate(messages)]


def needs_merging(messages: list[Message], dialect: Dialect) -> bool:
    """Whether there is an instruction in a place where the template would drop or refuse it."""
    if dialect.shows_second_instruction and dialect.shows_late_instruction:
        return False
    places = [index for index, message in enumerate(messages) if message["role"] in INSTRUCTIONS]
    if places and places[-1] >= len(places):
        return not dialect.shows_late_instruction
    return len(places) > 1 and not dialect.shows_second_instruction


def _merge_instructions(messages: list[Message]) -> list[Message]:
    instructions = [message for message in messages if message["role"] in INSTRUCTIONS]
    turns = [message for message in messages if message["role"] not in INSTRUCTIONS]
    texts = [str(joined_text(message["content"])) for message in instructions]
    return [{**instructions[0], "content": "\n\n".join(filter(None, texts))}, *turns]


def _adapt_message(index: int, message: Message, dialect: Dialect) -> Message:
    role, content = message["role"], message["content"]
    adapted = dict(message)
    if role == "function":
        role = adapted["role"] = dialect.result_role
    if role == "developer":
        role = "system"
        if not dialect.knows_developer:
            adapted["role"] = role
    elif role not in ROLES:
        role = "user"

    if "tool_calls" in message and content in (None, ""):
        content = dialect.null_content if content is None else dialect.empty_content
    if role not in dialect.takes_parts:
        content = joined_text(content)
    if role in dialect.needs_parts and isinstance(content, str):
        content = [text_part(content)]
    adapted["content"] = content
    if len(message) == 2:
        return adapted

    if "tool_calls" in message:
        adapted["tool_calls"] = [_adapt_call(index, call, dialect) for call in message["tool_calls"]]
        if dialect.reads_function_call and len(adapted["tool_calls"]) == 1:
            adapted["function_call"] = called_function(adapted.pop("tool_calls")[0])
    reasoning = [message[name] for name in REASONING_FIELDS if name in message]
    if reasoning:
        adapted = dict.fromkeys(dialect.reasoning_fields, reasoning[0]) | adapted
    return adapted


def _adapt_call(index: int, call: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    function = called_function(call)
    arguments = function["arguments"]
    if dialect.arguments == "text" and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    elif dialect.arguments == "object" and isinstance(arguments, str):
        try:
            arguments = json.loads(arguments) or {}
        except (ValueError, RecursionError) as error:
            if not dialect.shows_text_arguments:
                problem = f"the arguments of {function['name']} are not JSON: {error}"
                raise RequestError(f"message {index}: {problem}") from None
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else function


_FIRST, _SECOND = mark(1), mark(2)
_CALL_ID = "a1b2c3d4e"  # some templates insist on nine characters
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": "Because."}
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "look_up", "arguments": {"word": mark(3)}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Found.", "name": "look_up", "tool_call_id": _CALL_ID}
_DUMPED_PART = re.compile(r"""["']text["']:""")


def find_dialect(render: Render, words: Collection[str]) -> Dialect:
    """The dialect of the template behind `render`. `words` are the strings and attribute names in its code."""
    dialect = Dialect(
        reasoning_fields=tuple(name for name in REASONING_FIELDS if name in words),
        reads_function_call="function_call" in words and "tool_calls" not in words,
    )
    dialect = _with_content_form(render, dialect, [], _QUESTION, [])
    dialect = _with_content_form(render, dialect, [], {"role": "system"}, [_QUESTION])
    dialect = _with_content_form(render, dialect, [_QUESTION], _ANSWER, [_QUESTION])
    dialect = _with_call_form(render, dialect, "arguments" in words)
    dialect = _with_text_arguments(render, dialect)
    dialect = _with_content_form(render, dialect, [_QUESTION, _CALLING], _RESULT, [])
    dialect = _with_result_role(render, dialect)
    return _with_instruction_rules(render, dialect, "developer" in words)


def _with_content_form(
    render: Render, dialect: Dialect, before: list[Message], message: Message, after: list[Message]
) -> Dialect:
    def prompt(content: Any, candidate: Dialect) -> str:
        return render(adapt([*before, {**message, "content": content}, *after], candidate))

    needing = replace(dialect, needs_parts=dialect.needs_parts | {message["role"]})
    if _FIRST not in prompt(_FIRST, dialect) and _FIRST in prompt(_FIRST, needing):
        dialect = needing
    taking = replace(dialect, takes_parts=dialect.takes_parts | {message["role"]})
    shown = prompt([text_part(_FIRST), text_part(_SECOND)], taking)
    return taking if _FIRST in shown and _SECOND in shown and not _DUMPED_PART.search(shown) else dialect


def _with_call_form(render: Render, dialect: Dialect, names_arguments: bool) -> Dialect:
    forms: tuple[Literal["object", "text"], ...] = ("object", "text")
    for arguments in forms:
        literal = replace(dialect, arguments=arguments, null_content=None)
        prompts = {text: render(adapt([_QUESTION, {**_CALLING, "content": text}], literal)) for text in ("", None)}
        working = [text for text, prompt in prompts.items() if mark(3) in prompt]
        if not working:
            continue
        prints_object = "{'word':" in prompts[working[0]]  # as Python does, so JSON text must stay text
        return replace(
            dialect,
            arguments="as given" if prints_object else arguments,
            empty_content=working[0],
            null_content=min(working, key=lambda text: len(prompts[text])),  # neither "None" nor an empty block
        )
    return replace(dialect, arguments="object" if names_arguments else "as given")


def _with_text_arguments(render: Render, dialect: Dialect) -> Dialect:
    text = f'{{"word": "{_FIRST}'  # cut short, as a model may leave it
    call = {**_CALL, "function": {"name": "look_up", "arguments": text}}
    showing = replace(dialect, shows_text_arguments=True)
    prompt = render(adapt([_QUESTION, {**_CALLING, "tool_calls": [call]}], showing))
    return showing if text in prompt else dialect


def _with_result_role(render: Render, dialect: Dialect) -> Dialect:
    def shows(candidate: Dialect) -> bool:
        result = {**_RESULT, "role": "function", "content": _FIRST}
        return _FIRST in render(adapt([_QUESTION, _CALLING, result], candidate))

    renamed = replace(dialect, result_role="tool")
    return renamed if not shows(dialect) and shows(renamed) else dialect


def _with_instruction_rules(render: Render, dialect: Dialect, names_developer: bool) -> Dialect:
    def shows(*messages: Message) -> bool:
        shown = render(adapt([*messages, _QUESTION], replace(dialect, knows_developer=True)))
        return all(message["content"] in shown for message in messages if message["role"] in INSTRUCTIONS)

    knows_developer = names_developer and shows({"role": "developer", "content": _FIRST})
    first, second = ({"role": "system", "content": text} for text in (_FIRST, _SECOND))
    if not shows(first):  # then merging cannot help
        return replace(dialect, knows_developer=knows_developer)
    return replace(
        dialect,
        knows_developer=knows_developer,
        shows_second_instruction=shows(first, second),
        shows_late_instruction=shows(first, _QUESTION, _ANSWER, second),
    )
