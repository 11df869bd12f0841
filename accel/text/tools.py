"""The tools of a request, its choice among them, and the expression that enforces a call."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from accel.errors import RequestError, UnsupportedError, naming
from accel.text import patterns
from accel.text.constraint import StructuredOutputsParams
from accel.text.keywords import IGNORE_ADVICE
from accel.text.messages import called_function
from accel.text.probes import TAG, token_of
from accel.text.tokenizer import Tokenizer
from accel.text.tools_format import ARGUMENTS, CALL_ID, NAME, Call, CallFormat, parse_calls

Mode = Literal["none", "auto", "required", "named"]
_STAND_IN = "\x1f"  # no JSON text has it, and the compiler has no use of its own for it


@dataclass(frozen=True, eq=False)
class ToolUse:
    """What a request's output may call, or must."""

    form: CallFormat
    schemas: Mapping[str, Any]  # of each tool's arguments, by its name
    is_forced: bool
    is_parallel: bool
    keeps_text: bool  # the calls stay in the output's text too

    def parse(self, text: str, tokenizer: Tokenizer, skip_special_tokens: bool) -> tuple[list[Call], str]:
        """The calls in a text that spells its special tokens, and the rest."""
        specials = {spelling for _, spelling in tokenizer.skipped_tokens_in(text)}
        if skip_special_tokens or not self.form.opening:  # some models put one before a bare call
            text = _without({spelling for spelling in specials if spelling not in self.form.texts}, text)
        calls, rest = parse_calls(text, self.form, self.schemas, self.is_parallel)
        return calls, _without(specials, rest) if skip_special_tokens else rest


def _without(spellings: set[str], text: str) -> str:
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, "")
    return text


def read_choice(tools: list[dict[str, Any]], tool_choice: Any) -> tuple[Mode, dict[str, Any]]:
    """The mode of `tool_choice`, and the schemas of the tools that it leaves."""
    schemas = {}
    for index, tool in enumerate(tools):
        function = called_function(tool)
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name):
            raise RequestError(f"tool {index} needs a function with a name, and is {tool!r:.80}")
        if name in schemas:
            raise RequestError(f"two tools are named {name!r:.60}")
        schemas[name] = function.get("parameters")
    match tool_choice:
        case "none" | "auto":
            return tool_choice, schemas
        case "required" if schemas:
            return "required", schemas
        case "required":
            raise RequestError("tool_choice is 'required', and there are no tools")
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            if name not in schemas:
                raise RequestError(f"tool_choice names {name!r:.60}; the tools are {', '.join(schemas) or 'none':.200}")
            return "named", {name: schemas[name]}
    raise RequestError(
        'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
        f"not {tool_choice!r:.80}"
    )


class CallVocabulary:
    """The vocabulary for the calls of one format. A tag that is a token can be written only with that token.

    Each such token gets a spelling that nothing else has, since a special token has none.
    """

    def __init__(self, tokenizer: Tokenizer, form: CallFormat) -> None:
        self._tokenizer, self._form = tokenizer, form
        tags = {spelling: token for token, spelling in tokenizer.skipped_tokens_in(form.texts)}
        tags |= {tag: token for tag in TAG.findall(form.texts) if (token := token_of(tokenizer, tag)) is not None}
        self._tokens = tags
        self._stand_ins = {tag: _STAND_IN + chr(ord("A") + index) for index, tag in enumerate(tags)}

    def vocabulary_bytes(self, vocab_size: int) -> list[bytes]:
        own = {token: self._stand_ins[tag].encode() for tag, token in self._tokens.items()}
        spellings = self._tokenizer.vocabulary_bytes(vocab_size)
        return [own.get(token, b"" if ord(_STAND_IN) in text else text) for token, text in enumerate(spellings)]

    def expression(self, use: ToolUse) -> str:
        """The expression for one call or more, with arguments that their schemas allow."""
        form, options = self._form, []
        for name, schema in use.schemas.items():
            with naming(f"the parameters of tool {name!r:.60}"):
                if not re.fullmatch(r"[\w.:/-]+", name):
                    raise RequestError("its name must be made of letters, digits and _ . : / -")
                arguments = _arguments(schema)
            options.append(self._spelled(form.call, {NAME: patterns.literal(name), ARGUMENTS: f"(?:{arguments})"}))
        call = patterns.either(options)
        more = f"(?:{self._spelled(form.between)}{call})*" if use.is_parallel and form.between is not None else ""
        return self._spelled(form.opening) + call + more + self._spelled(form.closing)

    def _spelled(self, piece: str, parts: Mapping[str, str] | None = None) -> str:
        places = {tag: patterns.literal(text) for tag, text in self._stand_ins.items()}
        places |= {CALL_ID: "[a-zA-Z0-9]{9}", **(parts or {})}
        longest_first = sorted(places, key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, longest_first))})", piece)
        return "".join(places.get(text) or patterns.literal(text) for text in pieces)


def _arguments(parameters: Any) -> str:
    """The expression for a call's arguments. A tool has no `ignore_keywords`, so a refusal gives other advice."""
    from accel.text.structured import expression  # slow to import

    try:
        return expression(StructuredOutputsParams(json=_object_schema(parameters)))
    except UnsupportedError as error:
        problems, advice, _ = str(error).partition(IGNORE_ADVICE)
        raise UnsupportedError(problems + ("Or take them out of the parameters" if advice else "")) from None


def _object_schema(parameters: Any) -> dict[str, Any]:
    """A tool that states no parameters takes none."""
    if not isinstance(parameters, dict | None) or (parameters or {}).get("type", "object") != "object":
        raise RequestError(f"they must be the JSON schema of an object, not {parameters!r:.80}")
    schema = {"type": "object", **(parameters or {})}
    is_empty = not schema.get("properties") and schema.keys() <= {"type", "properties", "required", "title"}
    return {"const": {}} if is_empty and not schema.get("required") else schema
