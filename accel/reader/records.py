"""One row of an input file, the names of its fields, and the limits that every format shares."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec

from accel.errors import RequestError

MAX_ROW_CHARS = 1 << 24
MAX_DEPTH = 64
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
NOT_TEXT = "bytes that are not text in the file's encoding; save it as UTF-8, or pass --encoding cp1252"
HAS_NUL = "a NUL character, so this may not be text; if it is, name its encoding, as in --encoding utf-16-le"
UNDECODABLE = "\udcff"  # what the reader puts for bytes that are not text


@dataclass(slots=True)
class Record:
    line: int | None  # where it starts; Parquet has no lines
    fields: dict[str, Any] = field(default_factory=dict)  # as the file has them, to be kept in results
    error: str | None = None  # why it cannot be read
    number: int = 0  # from 1, over the whole input; blank lines and headers have none
    size: int = 0  # the length of its text
    stated: dict[str, Any] | None = None  # the fields before Arrow stored them, where that changed them
    is_delimited: bool = False  # from CSV or TSV, so its fields are text as it was typed
    file: str | None = None  # in an input of several
    number_in_file: int = 0
    table_cells: dict[str, Any] | None = None  # from Parquet, what JSON lacks: infinities and pandas' range index

    @property
    def place(self) -> str:
        place = f"row {self.number_in_file or self.number}" if self.line is None else f"line {self.line}"
        return place if self.file is None else f"{self.file}, {place}"

    @property
    def content(self) -> dict[str, Any]:
        """The fields to act on, which are the same from every format."""
        return self.fields if self.stated is None else self.stated


@dataclass(frozen=True)
class Wanted:
    """What a command looks for in its input. A table is known by a header that names these fields."""

    choices: tuple[tuple[str, ...], ...]  # any one of these sets will do
    description: str
    advice: str = ""  # for a file that lacks them
    by_user: bool = False  # whether flags named them
    as_a_whole: bool = False  # plain text is one document, and JSON is not read by lines to save the rest from a fault
    seeks_tables: bool = True  # in a .txt file, and below a title in a file without a telling name

    @classmethod
    def named(cls, columns: Sequence[str]) -> Wanted:
        return cls((tuple(columns),), " and ".join(columns), by_user=True)

    def among(self, names: Iterable[str]) -> tuple[str, ...]:
        """The first of the choices that `names` has in full, or nothing."""
        present = set(map(plain_name, names))
        return next((choice for choice in self.choices if present.issuperset(map(plain_name, choice))), ())

    def missing(self, found: str) -> RequestError:
        advice = f". {self.advice}" if self.advice else ""
        return RequestError(f"no header names {self.description}; {found}{advice}")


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


def kept_name(name: str, fields: Container[str], taken: Container[str]) -> str:
    """The name of a row's field in a result: `input_<name>`, if the result has `taken` it for a field of its own."""
    if name not in taken:
        return name
    name = f"input_{name}"
    while name in fields:
        name = f"input_{name}"
    return name


def is_null(value: Any) -> bool:
    """Whether a value is an empty cell as JSON, Parquet or pandas has it."""
    return value is None or value != value


def text_problem(text: str) -> str | None:
    if len(text) > MAX_ROW_CHARS:
        return TOO_LONG
    if UNDECODABLE in text:
        return f"the row has {NOT_TEXT}"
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


def json_record(line: int, text: str) -> Record:
    """An object of fields, or a string that is the prompt."""
    if problem := text_problem(text):
        return Record(line, error=problem)
    try:
        value = parse_json(text)
    except RequestError as error:
        return Record(line, error=str(error))
    if not isinstance(value, dict | str):
        return Record(line, error=f"a row is a JSON object or a string, not {text.strip():.60}")
    return Record(line, {"prompt": value} if isinstance(value, str) else value, size=len(text))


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
