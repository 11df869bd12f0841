"""What a row asks a model to generate. A request field that is not implemented is an error, never ignored."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.errors import RequestError, UnsupportedError
from accel.jobs.envelope import open_request, take_field
from accel.jobs.images import IMAGE_FIELDS, Vision, place_images, read_images
from accel.jobs.prompts import Prompt, Template, check_messages, conversation
from accel.jobs.protocol import CHAT_URL, COMPLETION_URL, what_is_asked
from accel.jobs.recipe import Recipe, filled_field, from_cell
from accel.jobs.rows import PROMPT_FIELDS, Row
from accel.jobs.sampling import SAMPLING_FIELDS, read_sampling
from accel.reader import find_field, is_null, plain_name

CHAT_SETTINGS = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message")
_PROMPT = (*CHAT_SETTINGS, "add_special_tokens", "mm_processor_kwargs")
_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
_SETTINGS = {*SAMPLING_FIELDS, *_PROMPT, *_TOOLS}
# Request fields that are not implemented, and that are so unlikely to be data that a plain row is refused for them.
_NEVER_DATA = {
    *("best_of", "use_beam_search", "length_penalty", "function_call"),
    *("detokenize", "reasoning_effort", "guided_grammar"),
}
ROW_SETTINGS = frozenset({*_SETTINGS, *_NEVER_DATA, "system", "sampling_params"})
_RESERVED_VARIABLES = {"messages", "tokenize", "tools", "chat_template", "return_dict", "self"}


@dataclass(frozen=True)
class Ask:
    prompt: Prompt | list[Any]  # or token ids
    sampling: dict[str, Any]  # fields of SamplingParams
    url: str | None = None  # of an OpenAI request
    images: Sequence[bytes | Path] = ()
    processor_options: Any = None  # for the images
    tools: Mapping[str, Any] | None = None  # `tools`, `tool_choice` and `parallel_tool_calls`, if it has any
    hides_reasoning: bool = False


def read_request(row: Row, recipe: Recipe, vision: Vision | None = None) -> Ask:
    """`vision` is None for a model that takes no images."""
    if row.error is not None:
        raise RequestError(row.error)
    if not row.openai:
        return _plain(row.content, recipe, vision)
    url, body = open_request(row, recipe, (CHAT_URL, COMPLETION_URL), "one that generates text")
    if not isinstance(includes_reasoning := body.pop("include_reasoning", True), bool):
        raise RequestError(f"include_reasoning must be true or false, not {includes_reasoning!r:.60}")
    return dataclasses.replace(_openai(url, body, recipe, vision), url=url, hides_reasoning=not includes_reasoning)


def model_field(row: Row, recipe: Recipe) -> Any:
    """The `model` of a row that `read_request` has taken, or None."""
    if row.openai:
        value = from_cell("body", row.content["body"]).get("model")
    else:
        key, data = find_field(row.content, "model"), map(plain_name, [*recipe.columns, *recipe.data_columns])
        value = None if key is None or "model" in data else row.content[key]
    return None if is_null(value) or value == "" else value


def _plain(fields: Mapping[str, Any], recipe: Recipe, vision: Vision | None) -> Ask:
    given = recipe.settings(fields, ROW_SETTINGS)
    nested = given.pop("sampling_params", {})
    if not isinstance(nested, dict):
        raise RequestError(f"sampling_params must be an object, not {nested!r:.60}")
    given = {name: value for name, value in nested.items() if value is not None} | given
    system = given.pop("system", recipe.system)
    if not isinstance(system, str | None):
        raise RequestError(f"system must be text, not {system!r:.60}")
    chat = recipe.chat or system is not None
    images = read_images(recipe.media(fields, IMAGE_FIELDS), vision) if vision else []

    template = recipe.template
    if template is None:
        name, content = filled_field(fields, recipe.prompt_columns or PROMPT_FIELDS)
        if name == "messages" or (isinstance(content, list) and isinstance(content[0], dict)):
            return _chat(from_cell(name, content), system, given, images, vision)
        if name == "prompt_token_ids" or isinstance(content, list):
            if chat:
                raise RequestError("a prompt of token ids cannot be combined with --chat or a system message")
            return _ask(_token_ids(from_cell(name, content)), given, images, chat=False)
        if not isinstance(content, str):
            raise RequestError(f"{name} must be text, messages or token ids, not {content!r:.60}")
        template = Template.of_field(name)
    values, fill = template.values(fields), template.fill
    if images and vision and vision.has_chat_template:
        chat = True
    if not chat:
        return _ask(lambda cap: fill(values, cap), given, images, chat=False)

    def messages(cap: int | None) -> list[Any]:
        placed, _ = place_images([{"role": "user", "content": fill(values, cap)}], images, vision)
        return conversation(placed, system)(None)

    return _ask(messages, given, images, chat=True)


def _chat(
    messages: Any, system: str | None, given: dict[str, Any], images: Sequence[bytes | Path], vision: Vision | None
) -> Ask:
    check_messages(messages)
    messages, images = place_images(messages, images, vision)
    return _ask(conversation(messages, system), given, images, chat=True)


def _openai(url: str, body: dict[str, Any], recipe: Recipe, vision: Vision | None) -> Ask:
    given = _with_special_values(body)
    content = take_field(given, url, "messages" if url == CHAT_URL else "prompt")
    if url == CHAT_URL:
        return _chat(content, recipe.system, given, (), vision)
    if recipe.chat or recipe.system is not None:
        raise RequestError(f"--chat and --system do not apply to {COMPLETION_URL}")
    if isinstance(content, list) and content and isinstance(content[0], str | list):
        if len(content) > 1:
            raise UnsupportedError("prompt holds several prompts; give each a line of its own")
        content = content[0]
    if content == "":
        raise RequestError("the prompt is empty")
    make = (lambda cap: content[:cap]) if isinstance(content, str) else _token_ids(content)
    return _ask(make, given, (), chat=False)


def _with_special_values(body: dict[str, Any]) -> dict[str, Any]:
    """Restates the values that OpenAI takes and `SamplingParams` does not."""
    body = dict(body)
    if body.get("top_p") == 0:  # the likeliest token alone
        body |= {"top_p": 1.0, "top_k": 1}
    stop = body.get("stop")
    if isinstance(stop, str | list):
        strings = [stop] if isinstance(stop, str) else stop
        body["stop"] = [string for string in strings if string != ""]
    return body


def _token_ids(ids: Any) -> list[int]:
    if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        raise RequestError(f"the prompt must be text or a list of token ids, not {ids!r:.60}")
    return ids


def _ask(make: Any, given: dict[str, Any], images: Sequence[bytes | Path], chat: bool) -> Ask:
    tools = {"tool_choice": "auto"} | {name: given[name] for name in _TOOLS if name in given}
    given = what_is_asked(given, _SETTINGS)
    processor_options = given.get("mm_processor_kwargs")
    for name in ("add_generation_prompt", "continue_final_message", "add_special_tokens"):
        if not isinstance(given.get(name, False), bool):
            raise RequestError(f"{name} must be true or false, not {given[name]!r:.60}")
    if not chat and (misplaced := [name for name in (*CHAT_SETTINGS, *_TOOLS) if name in given]):
        raise RequestError(f"{misplaced[0]} is for messages, and this row has a prompt")
    if isinstance(make, list):
        if given.get("add_special_tokens"):
            raise RequestError("add_special_tokens is for text, and this row has token ids")
        return Ask(make, read_sampling(given), None, images, processor_options)
    variables = given.get("chat_template_kwargs", {})
    if not isinstance(variables, dict) or variables.keys() & _RESERVED_VARIABLES:
        raise RequestError(f"chat_template_kwargs must be an object of the template's variables: {variables!r:.60}")
    continues = given.get("continue_final_message", False)
    options = {"add_generation_prompt": given.get("add_generation_prompt", not continues), **variables}
    if "tools" in given:
        options["tools"] = given["tools"]
    prompt = Prompt(make, {"continue_final_message": continues, **options}, given.get("add_special_tokens"))
    has_tools = bool(given.keys() & _TOOLS)
    return Ask(prompt, read_sampling(given), None, images, processor_options, tools if has_tools else None)
