"""A row's sampling settings and constraint, from OpenAI's and vLLM's spellings to the fields of `SamplingParams`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from accel.api.params import SamplingParams
from accel.errors import RequestError, UnsupportedError
from accel.text.constraint import StructuredOutputsParams
from accel.text.structured import json_schema

MAX_SAMPLES = 1024

_SAMPLING = {field.name for field in dataclasses.fields(SamplingParams)} - {"detokenize"}
_SWITCHES = {field.name for field in dataclasses.fields(SamplingParams) if isinstance(field.default, bool)}
_CONSTRAINTS = ("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice")
SAMPLING_FIELDS = frozenset({*_SAMPLING, *_CONSTRAINTS, "max_completion_tokens", "top_logprobs"})


def read_sampling(given: Mapping[str, Any]) -> dict[str, Any]:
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


def with_plain_schema(sampling: dict[str, Any]) -> dict[str, Any]:
    """Replaces a Pydantic class by its schema, which can be stored and sent to a worker."""
    constraint = sampling.get("structured_outputs")
    if not isinstance(constraint, StructuredOutputsParams) or not isinstance(constraint.json, type):
        return sampling
    return sampling | {"structured_outputs": dataclasses.replace(constraint, json=json_schema(constraint.json))}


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
