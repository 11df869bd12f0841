"""Compiles what a request demands of its output: to an expression, to an automaton over bytes, to a table of tokens."""

from __future__ import annotations

import json
import logging
import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from accel.errors import RequestError
from accel.text import patterns
from accel.text.automata import MAX_STATES, TooLargeError
from accel.text.building import Builder
from accel.text.constraint import Constraint, StructuredOutputsParams
from accel.text.keywords import MAX_DEPTH
from accel.text.models import model_schema
from accel.text.parts import SHORT_FORMAT, STRIDE
from accel.text.schema import schema_expression
from accel.text.token_table import TokenTables
from accel.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_SCHEMA_LENGTH = 1_000_000
MAX_WHITESPACE_LENGTH = 100
CACHE_BYTES = 1 << 28
DEFAULT_WHITESPACE = "[ ]?"  # given more, a model can spend its whole output on it
ANY_OBJECT = '{"type": "object", "additionalProperties": true}'


class ConstraintCompiler:
    """Equal requests get the same `Constraint`, by which the engine knows that it holds their table already."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._tables = TokenTables(tokenizer.vocabulary_bytes(vocab_size), eos_ids)
        self._compiled: OrderedDict[str, Constraint | str] = OrderedDict()  # or why it was refused, which took as long
        self._compiled_bytes = 0

    def compile(self, params: StructuredOutputsParams) -> Constraint:
        whole = expression(params)
        kind = "regex" if params.regex is not None else "choice" if params.choice is not None else "json"
        trusted = kind == "choice" and "\\x00" not in whole
        return self.compile_expression(whole, f"structured_outputs.{kind}", trusted)

    def compile_expression(self, expression: str, name: str, trusted: bool = False) -> Constraint:
        """The constraint that the whole output matches an expression. Messages call it `name`."""
        if expression not in self._compiled:
            try:
                self._keep(expression, self._build(Builder(expression, trusted), name))
            except RequestError as error:
                self._keep(expression, str(error))
        self._compiled.move_to_end(expression)
        if isinstance(result := self._compiled[expression], str):
            raise RequestError(f"{name} cannot be compiled: {result}")
        return result

    def _build(self, builder: Builder, name: str) -> Constraint:
        """Counts the characters of strings exactly if the table has room for that, and else as nearly as it has."""
        exact, shorter = None, iter(builder.exact_lengths())
        while True:
            try:
                constraint = self._tables.build(*builder.automaton(exact))
                break
            except TooLargeError:
                if (exact := next(shorter, None)) is None:
                    raise
        if exact is not None:
            log.warning(
                f"{name} is too large to count every 'maxLength' exactly. A string ends by {STRIDE * exact:,} "
                f"characters, or {SHORT_FORMAT} with a 'format'; past {exact:,}, an escape or a character outside "
                f"ASCII counts as up to {STRIDE}"
            )
        return constraint

    def _keep(self, expression: str, result: Constraint | str) -> None:
        self._compiled[expression] = result
        self._compiled_bytes += _size(expression, result)
        while self._compiled_bytes > CACHE_BYTES and len(self._compiled) > 1:
            self._compiled_bytes -= _size(*self._compiled.popitem(last=False))


def _size(expression: str, result: Constraint | str) -> int:
    held = len(result) if isinstance(result, str) else result.token_class.nbytes + result.next_state.nbytes
    return len(expression) + held + 1024


def expression(params: StructuredOutputsParams) -> str:
    """The expression for what `params` allows, which only `ConstraintCompiler.compile_expression` can read.

    It may be joined to others, and to `patterns.literal` text, with the operators of a regular expression.
    """
    params.__post_init__()
    if params.regex is not None:
        return _regex_expression(params.regex)
    if params.choice is not None:
        return _choice_expression(tuple(params.choice))
    space = DEFAULT_WHITESPACE if params.whitespace_pattern is None else params.whitespace_pattern
    return _json_expression(
        ANY_OBJECT if params.json_object else _schema_text(params.json),
        "" if params.disable_any_whitespace else space,
        bool(params.disable_additional_properties),
        frozenset(params.ignore_keywords or ()),
        params.max_recursion,
    )


def json_schema(value: str | dict[str, Any] | type) -> dict[str, Any]:
    """The plain schema of a dict, its JSON text or a Pydantic class."""
    schema = _parsed(_schema_text(value))
    if schema is not True and not isinstance(schema, dict):
        raise RequestError(f"the JSON schema must be an object, not {json.dumps(schema):.60}")
    return {} if schema is True else schema


def _schema_text(value: Any) -> str:
    """A schema as a key. Properties are written in order, so their order counts."""
    if isinstance(value, type):
        return _class_schema_text(value)
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except RecursionError:
        raise RequestError(f"the JSON schema is nested more than {MAX_DEPTH} deep") from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"the JSON schema is not JSON: {error}") from None


@lru_cache(128)
def _class_schema_text(model: Any) -> str:
    return _schema_text(model_schema(model))


@lru_cache(128)
def _regex_expression(regex: str) -> str:
    return patterns.translate(regex, "structured_outputs.regex")


@lru_cache(128)
def _choice_expression(choices: tuple[str, ...]) -> str:
    if (size := sum(len(text.encode(errors="replace")) + 1 for text in choices)) > MAX_STATES:
        raise RequestError(f"structured_outputs.choice has {size:,} bytes, and the most is {MAX_STATES:,}")
    return patterns.either(list(map(patterns.literal, choices)))


@lru_cache(128)
def _json_expression(text: str, space: str, closed: bool, ignored: frozenset[str], max_recursion: int) -> str:
    if len(space) > MAX_WHITESPACE_LENGTH:
        raise RequestError(f"whitespace_pattern has {len(space):,} characters, and the most is {MAX_WHITESPACE_LENGTH}")
    space = patterns.translate(space, "whitespace_pattern", patterns.json_whitespace)
    try:
        return schema_expression(json_schema(text), space, closed, ignored, max_recursion)
    except RecursionError:
        raise RequestError(f"the JSON schema is nested more than {MAX_DEPTH} deep") from None


def _parsed(text: str) -> Any:
    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number:.40} is not a finite number")
        return value

    if len(text) > MAX_SCHEMA_LENGTH:
        raise RequestError(f"the JSON schema has {len(text):,} characters, and the most is {MAX_SCHEMA_LENGTH:,}")
    try:
        return json.loads(text.removeprefix("\ufeff"), parse_float=finite, parse_constant=finite)
    except RecursionError:
        raise RequestError(f"the JSON schema is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise RequestError(f"the JSON schema is not JSON: {error}") from None
