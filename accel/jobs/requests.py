"""What a row asks a model to generate. A request field that is not implemented is an error, never ignored."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from accel.api.params import SamplingParams
from accel.errors import RequestError, UnsupportedError
from accel.jobs.envelope import open_request, take_field
from accel.jobs.prompts import Prompt, Template, conversation
from accel.jobs.protocol import CHAT_URL, COMPLETION_URL, what_is_asked
from accel.jobs.recipe import Recipe, filled_field, from_cell
from accel.jobs.rows import PROMPT_FIELDS, Row
from accel.reader import find_field, is_null, plain_name
from accel.text.constraint import StructuredOutputsParams

MAX_SAMPLES = 1024
MODEL_KIND = "a model that generates text"

_SAMPLING = {field.name for field in dataclasses.fields(SamplingParams)} - {"detokenize"}
_SWITCHES = {field.name for field in dataclasses.fields(SamplingParams) if isinstance(field.default, bool)}
_CONSTRAINTS = ("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice")
_CHAT = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message")
_SETTINGS = {*_SAMPLING, *_CONSTRAINTS, *_CHAT, "max_completion_tokens", "top_logprobs", "add_special_tokens"}
# Request fields that are not implemented, and that are so unlikely to be data that a plain row is refused for them.
_NEVER_DATA = {
    *("best_of", "use_beam_search", "length_penalty", "tools", "tool_choice", "function_call", "bad_words"),
    *("detokenize", "reasoning_effort", "guided_grammar", "prompt_logprobs", "allowed_token_ids"),
    "truncate_prompt_tokens",
}
ROW_SETTINGS = frozenset({*_SETTINGS, *_NEVER_DATA, "system", "sampling_params"})
_RESERVED_VARIABLES = {"messages", "tokenize", "tools", "chat_template", "return_dict", "self"}


@dataclass(frozen=True)
class Ask:
    prompt: Prompt | list[Any]  # or token ids
    sampling: dict[str, Any]  # fields of SamplingParams
    url: str | None = None  # of an OpenAI request


def read_request(row: Row, recipe: Recipe) -> Ask:
    if row.error is not None:
        raise RequestError(row.error)
    if not row.openai:
        return _plain(row.content, recipe)
    url, body = open_request(row, recipe, (CHAT_URL, COMPLETION_URL), MODEL_KIND)
    return dataclasses.replace(_openai(url, body, recipe), url=url)


def model_field(row: Row, recipe: Recipe) -> Any:
    """The `model` of a row that `read_request` has taken, or None."""
    if row.openai:
        value = from_cell("body", row.content["body"]).get("model")
    else:
        key, data = find_field(row.content, "model"), map(plain_name, [*recipe.columns, *recipe.data_columns])
        value = None if key is None or "model" in data else row.content[key]
    return None if is_null(value) or value == "" else value


def _plain(fields: Mapping[str, Any], recipe: Recipe) -> Ask:
    given = recipe.settings(fields, ROW_SETTINGS)
    nested = given.pop("sampling_params", {})
    if not isinstance(nested, dict):
        raise RequestError(f"sampling_params must be an object, not {nested!r:.60}")
    given = {name: value for name, value in nested.items() if value is not None} | given
    system = given.pop("system", recipe.system)
    if not isinstance(system, str | None):
        raise RequestError(f"system must be text, not {system!r:.60}")
    chat = recipe.chat or system is not None

    template = recipe.template
    if template is None:
        name, content = filled_field(fields, recipe.prompt_columns or PROMPT_FIELDS)
        if name == "messages" or (isinstance(content, list) and isinstance(content[0], dict)):
            return _ask(conversation(from_cell(name, content), system), given, chat=True)
        if name == "prompt_token_ids" or isinstance(content, list):
            if chat:
                raise RequestError("a prompt of token ids cannot be combined with --chat or a system message")
            return _ask(_token_ids(from_cell(name, content)), given, chat=False)
        if not isinstance(content, str):
            raise RequestError(f"{name} must be text, messages or token ids, not {content!r:.60}")
        template = Template.of_field(name)
    values, fill = template.values(fields), template.fill
    if not chat:
        return _ask(lambda cap: fill(values, cap), given, chat=False)
    return _ask(lambda cap: conversation([{"role": "user", "content": fill(values, cap)}], system)(None), given, True)


def _openai(url: str, body: dict[str, Any], recipe: Recipe) -> Ask:
    given = _with_special_values(body)
    content = take_field(given, url, "messages" if url == CHAT_URL else "prompt")
    if url == CHAT_URL:
        return _ask(conversation(content, recipe.system), given, chat=True)
    if recipe.chat or recipe.system is not None:
        raise RequestError(f"--chat and --system do not apply to {COMPLETION_URL}")
    if isinstance(content, list) and content and isinstance(content[0], str | list):
        if len(content) > 1:
            raise UnsupportedError("prompt holds several prompts; give each a line of its own")
        content = content[0]
    if content == "":
        raise RequestError("the prompt is empty")
    return _ask((lambda cap: content[:cap]) if isinstance(content, str) else _token_ids(content), given, chat=False)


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


def _ask(make: Any, given: dict[str, Any], chat: bool) -> Ask:
    given = what_is_asked(given, _SETTINGS)
    for name in ("add_generation_prompt", "continue_final_message", "add_special_tokens"):
        if not isinstance(given.get(name, False), bool):
            raise RequestError(f"{name} must be true or false, not {given[name]!r:.60}")
    if not chat and (misplaced := [name for name in _CHAT if name in given]):
        raise RequestError(f"{misplaced[0]} is for messages, and this row has a prompt")
    if isinstance(make, list):
        if given.get("add_special_tokens"):
            raise RequestError("add_special_tokens is for text, and this row has token ids")
        return Ask(make, _sampling(given))
    variables = given.get("chat_template_kwargs", {})
    if not isinstance(variables, dict) or variables.keys() & _RESERVED_VARIABLES:
        raise RequestError(f"chat_template_kwargs must be an object of the template's variables: {variables!r:.60}")
    continues = given.get("continue_final_message", False)
    options = {"add_generation_prompt": given.get("add_generation_prompt", not continues), **variables}
    prompt = Prompt(make, {"continue_final_message": continues, **options}, given.get("add_special_tokens"))
    return Ask(prompt, _sampling(given))


def _sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    sampling = {name: value for name, value in given.items() if name in _SAMPLING}
    if (limit := given.get("max_completion_tokens")) is not None and sampling.setdefault("max_tokens", limit) != limit:
        raise RequestError("max_tokens and max_completion_tokens differ; give one")
    if isinstance(wanted := given.get("logprobs"), bool):  # the chat API's form
        sampling["logprobs"] = given.get("top_logprobs", 0) if wanted else None
    if given.get("top_logprobs") and wanted is not True:
        raise RequestError("top_logprobs needs logprobs to be true")
    constraints = {name: _constraint(name, given[name]) for name in _CONSTRAINTS if name in given}
    named = [name for name, constraint in constraints.items() if constraint is not None]
    if len(named) > 1:
        raise RequestError(f"{named[0]} and {named[1]} both constrain the output; give one")
    if constraints:  # plain text, too, overrides a constraint of the flags
        sampling["structured_outputs"] = constraints[named[0]] if named else None
    for name, value in sampling.items():
        if name in _SWITCHES and value in (0, 1):  # as tables have them; the tokenizer takes only true and false
            sampling[name] = bool(value)
        most = MAX_SAMPLES if name == "n" else 2**31 - 1
        if name != "seed" and isinstance(value, int | float) and value > most:
            raise RequestError(f"{name} must be at most {most:,}, not {value!r:.60}")
    return sampling


def _constraint(name: str, value: Any) -> StructuredOutputsParams | None:
    if name.startswith("guided_"):
        return StructuredOutputsParams(**{name.removeprefix("guided_"): value})
    if not isinstance(value, dict):
        raise RequestError(f"{name} must be an object, not {value!r:.60}")
    value = {key: item for key, item in value.items() if item is not None}
    if name == "structured_outputs":
        if unknown := value.keys() - {field.name for field in dataclasses.fields(StructuredOutputsParams)}:
            raise UnsupportedError(f"structured_outputs.{min(unknown):.60} is not implemented")
        return StructuredOutputsParams(**value)
    match value:
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}, **rest} if not rest:
            return StructuredOutputsParams(json=schema)
        case {"type": "json_schema", "json_schema": {"name": str(), **options}, **rest} if not rest:
            if options.keys() <= {"description", "strict"}:  # the schema is optional
                return StructuredOutputsParams(json_object=True)
    raise RequestError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": {{...}}}}}}, not {value!r:.80}'
    )
