"""One row of a job's input, and the limits that every format shares."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec

from accel.errors import RequestError

MAX_ROW_CHARS = 1 << 24
MAX_DEPTH = 64
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
UNDECODABLE = "\udcff"  # what the reader puts for bytes that are not text


@dataclass(slots=True)
class Row:
    line: int | None  # where it starts; Parquet has no lines
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # why it cannot be run
    number: int = 0  # from 1, over the whole input; blank lines and headers have none
    openai: bool = False  # whether it is in the OpenAI batch format, and so is its result
    identity: str | None = None  # what its seed is drawn from, if not its number

    @property
    def place(self) -> str:
        return f"row {self.number}" if self.line is None else f"line {self.line}"


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """'Max Tokens ' and 'max_tokens' name the same field."""
    return "_".join(name.casefold().replace("-", " ").split())


def find_field(names: Iterable[str], wanted: str) -> str | None:
    """The name that is `wanted`, as spelled or else in another case."""
    found = [name for name in names if plain_name(name) == plain_name(wanted)]
    if len(found) > 1 and wanted not in found:
        raise RequestError(f"{found[0]!r} and {found[1]!r} could both be the field {wanted!r}")
    return wanted if wanted in found else next(iter(found), None)


def names_prompt(names: Iterable[str], columns: Sequence[str]) -> bool:
    """Whether `names` has all the chosen columns or, if none were chosen, one of the usual ones."""
    present = set(map(plain_name, names))
    return present.issuperset(map(plain_name, columns)) if columns else not present.isdisjoint(PROMPT_FIELDS)


def text_problem(text: str) -> str | None:
    if len(text) > MAX_ROW_CHARS:
        return TOO_LONG
    if UNDECODABLE in text:
        return "the row has bytes that are not text in the file's encoding; save it as UTF-8, or pass --encoding cp1252"
    return None


def parse_json(text: str) -> Any:
    """Like `json.loads`, within the limits, and without a guess at which of two equal keys was meant."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise RequestError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise RequestError(f"not valid JSON: {cause} at character {error.pos + 1}: {text!r:.80}") from None
    except ValueError as error:  # a repeated key, or an integer of thousands of digits
        raise RequestError(f"not valid JSON: {error}") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
        raise RequestError(TOO_DEEP)
    if "\\ud" in text or "\\uD" in text:
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            raise RequestError("a string has half of a surrogate pair, which is not valid Unicode") from None
    return value


def json_row(line: int, text: str) -> Row:
    """An object of fields, or a string that is the prompt."""
    if problem := text_problem(text):
        return Row(line, error=problem)
    try:
        value = parse_json(text)
    except RequestError as error:
        return Row(line, error=str(error))
    if not isinstance(value, dict | str):
        return Row(line, error=f"a row is a JSON object or a string, not {text.strip():.60}")
    return Row(line, {"prompt": value} if isinstance(value, str) else value)


def is_openai(fields: Mapping[str, Any]) -> bool:
    """Two of the format's marks, since plain data may well have a `url`, a `body` or a `custom_id`."""
    marks = (
        "custom_id" in fields,
        isinstance(fields.get("body"), dict),
        str(fields.get("url")).startswith("/v1/"),
    )
    return sum(marks) >= 2


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.60} is given twice")
    return fields


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
