"""What a request may demand of its output, and the automaton that the engine steps through for it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from accel.errors import RequestError, UnsupportedError

MAX_TABLE_ENTRIES = 1 << 23  # of all automata that the engine holds at one time
MAX_CLASSES = 1 << 16  # of tokens in one automaton, so that the device keeps a token's class in 16 bits
FORCED_STATES = 1 << 12  # the first states of an automaton, for which a forced token is looked for
MAX_RECURSION = 16


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form of an output, under vLLM's names. Set one of the first four; docs/structured-output.md has the rules."""

    json: str | dict[str, Any] | type | None = None  # a JSON schema, its text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None  # between the parts of JSON; by default, one optional space
    ignore_keywords: list[str] | None = None  # of a JSON schema, skipped wherever they cannot be enforced
    max_recursion: int = 3  # how many times a definition of a JSON schema may stand inside itself

    def __new__(cls, **options: Any) -> Self:
        if unknown := sorted(options.keys() - {option.name for option in fields(cls)}):
            raise UnsupportedError(
                f"structured_outputs has no option {', '.join(unknown)}; use json, regex, choice or json_object"
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        """Also run when a request is made, since the fields may be assigned to."""
        is_model = isinstance(self.json, type) and hasattr(self.json, "model_json_schema")
        is_depth = type(self.max_recursion) is int and 0 <= self.max_recursion <= MAX_RECURSION
        if not is_depth:
            found = f"{self.max_recursion!r:.60}"
            raise RequestError(f"structured_outputs.max_recursion must be from 0 to {MAX_RECURSION}, not {found}")
        for name, valid, expected in (
            ("json", is_model or isinstance(self.json, str | dict), "a schema as a dict, text or a pydantic class"),
            ("regex", isinstance(self.regex, str), "a string"),
            ("choice", _are_texts(self.choice) and self.choice, "a list of one or more strings"),
            ("ignore_keywords", _are_texts(self.ignore_keywords), "a list of keywords"),
            ("whitespace_pattern", isinstance(self.whitespace_pattern, str), "a string"),
            ("json_object", isinstance(self.json_object, bool), "true or false"),
            ("disable_any_whitespace", isinstance(self.disable_any_whitespace, bool), "true or false"),
            ("disable_additional_properties", isinstance(self.disable_additional_properties, bool), "true or false"),
        ):
            if not valid and (value := getattr(self, name)) is not None:
                raise RequestError(f"structured_outputs.{name} must be {expected}, not {value!r:.60}")
        given = [name for name in ("json", "regex", "choice") if getattr(self, name) is not None]
        if len(given := given + ["json_object"] * bool(self.json_object)) != 1:
            raise RequestError(
                "structured_outputs needs exactly one of json, regex, choice and json_object, "
                f"and has {' and '.join(given) or 'none'}"
            )
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise RequestError("structured_outputs has both disable_any_whitespace and whitespace_pattern; set one")


def _are_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(text, str) for text in value)


@dataclass(frozen=True, eq=False)
class Constraint:
    """Starts in state 0. Every state allows some token, and end-of-sequence tokens just where the output may end."""

    token_class: np.ndarray  # (vocabulary,) uint8 or uint16; tokens that act alike in every state share a class
    next_state: np.ndarray  # (states, classes) int32; -1 forbids the class
    # For each of the first states, the longest allowed token if all the others are beginnings of it; else -1.
    forced: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
