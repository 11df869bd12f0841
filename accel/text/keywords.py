"""Reads the keywords of a JSON schema: which assert something, what they hold, and what cannot be enforced."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from difflib import get_close_matches
from fractions import Fraction
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from accel.errors import RequestError, UnsupportedError

MAX_DEPTH = 32
MAX_EXPRESSION_LENGTH = 2_000_000
MAX_LISTED = 50  # problems in one message
IGNORE_ADVICE = "Or leave them unchecked, with ignore_keywords="

Schema = dict[str, Any]

SCALAR_TYPES = "null", "boolean", "integer"
BY_TYPE = {
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    },
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
ENFORCED = frozenset({"type", "$ref", "allOf", "anyOf", "oneOf", "const", "enum"}.union(*BY_TYPE.values()))
WAYS_ROUND = {
    "not": "say what is allowed, with 'enum', 'pattern' or a range",
    "if": "write each case as a member of 'anyOf'",
    "contains": "put the item that must be there in 'prefixItems'",
    **dict.fromkeys(
        ["dependentRequired", "dependentSchemas", "dependencies"], "write each case as a member of 'anyOf'"
    ),
    "unevaluatedProperties": "use 'additionalProperties'",
    "unevaluatedItems": "use 'items'",
    **dict.fromkeys(["$dynamicRef", "$recursiveRef"], "use '$ref'"),
    "$id": "move the definitions that it holds to the top '$defs'",
    **dict.fromkeys(["formatMinimum", "formatMaximum"], "use a 'pattern'"),
    **dict.fromkeys(["ge", "gt", "le", "lt"], "only numbers have ranges; use a 'pattern'"),
}
TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}

# Pydantic writes its own names for a bound on a union.
_PYDANTIC_NAMES = {
    "ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum", "multiple_of": "multipleOf",
}  # fmt: skip
_NOT_MISSPELT = frozenset({"additionalItems", "minContains", "maxContains", "id", "propertyOrder", "propertyOrdering"})


class NoValueError(RequestError):
    """A schema allows no value, so a union, an optional property or an array that holds it does without."""


@dataclass
class Problems:
    """Collects all that a schema asks for and that cannot be enforced, so that one message can list it."""

    ignored: Set[str]
    found: dict[tuple[str, str], str] = field(default_factory=dict)

    def add(self, keyword: str, place: str, way_round: str) -> None:
        if keyword not in self.ignored:
            self.found.setdefault((place, keyword), way_round)

    def check(self) -> None:
        if not self.found:
            return
        lines = [f"'{keyword:.60}' at {place:.200}: {way}" for (place, keyword), way in self.found.items()]
        if len(lines) > MAX_LISTED:
            lines[MAX_LISTED:] = [f"and {len(lines) - MAX_LISTED:,} more"]
        names = sorted({keyword[:60] for _, keyword in self.found} | self.ignored)[:MAX_LISTED]
        raise UnsupportedError(
            "the JSON schema has keywords that cannot be enforced:\n"
            + "".join(f"  {line}\n" for line in lines)
            + f"{IGNORE_ADVICE}{json.dumps(names)}"
        )


def at(place: str) -> str:
    return f"the JSON schema at {place:.200}"


def inside(place: str, *steps: str | int) -> str:
    """The JSON pointer of what lies some steps below a place."""
    return "/".join([place, *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)])


def target(root: Any, pointer: str, place: str) -> Any:
    """What the `$ref` at a place points to."""
    first, *steps = unquote(pointer).split("/")
    if first != "#":
        raise UnsupportedError(f"{at(place)}: '$ref' must point into this schema, as '#/...', not {pointer!r:.60}")
    found = root
    try:
        for step in steps:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise RequestError(f"{at(place)}: '$ref' points to {pointer:.80}, which does not exist") from None
    return found


def assertions(schema: Any, place: str, problems: Problems) -> Schema:
    """The keywords that can make a value invalid and can be enforced, in today's spelling. `False` allows no type."""
    if isinstance(schema, bool):
        return {} if schema else {"type": ()}
    if not isinstance(schema, dict):
        raise RequestError(f"{at(place)} must be an object or true, not {json.dumps(schema):.60}")
    schema = _modern(schema)
    for name, value in schema.items():
        if name in WAYS_ROUND:
            if not _is_void(name, value, schema, place):
                problems.add(name, place, WAYS_ROUND[name])
        elif name not in ENFORCED and (meant := _misspelt(name)):
            problems.add(name, place, f"no such keyword exists; did you mean '{meant}'?")
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    return {name: value for name, value in schema.items() if name in ENFORCED}


def _modern(schema: Schema) -> Schema:
    """The schema without the spellings of older drafts and of Pydantic."""
    schema = dict(schema)
    for own, name in _PYDANTIC_NAMES.items():
        if is_number(schema.get(own)) and name not in schema:
            schema[name] = schema.pop(own)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    return schema


def _is_void(name: str, value: Any, schema: Schema, place: str) -> bool:
    """Whether a keyword that is not enforced rules out nothing that would be written."""
    if name == "$id":
        return place == "#" or str(value).startswith("#") or '"$ref"' not in json.dumps(schema, default=str)
    if name == "if":
        return "then" not in schema and "else" not in schema
    if name == "unevaluatedProperties":  # beside named properties, no others are written
        return value is True or (bool(schema.get("properties")) and _requires_only_its_own(schema))
    return name == "unevaluatedItems" and (value is True or "items" in schema)


def _requires_only_its_own(schema: Schema) -> bool:
    properties, required = schema["properties"], schema.get("required", [])
    return isinstance(properties, dict) and isinstance(required, list) and all(str(x) in properties for x in required)


@lru_cache(1024)
def _misspelt(name: str) -> str | None:
    """The keyword that an unknown one is nearly. Any other unknown one is an annotation, as the standard says."""
    if name in _NOT_MISSPELT or name.startswith("x-") or len(name) > 30:
        return None
    keywords = {keyword.lower(): keyword for keyword in sorted(ENFORCED)}
    close = get_close_matches(name.lower().replace("_", ""), keywords, 1, cutoff=0.87)
    return keywords[close[0]] if close else None


def get(schema: Schema, keyword: str, kind: type, place: str, default: Any = None) -> Any:
    if keyword in schema and type(schema[keyword]) is not kind:
        found = json.dumps(schema[keyword])
        raise RequestError(f"{at(place)}: '{keyword}' must be of type {TYPE_OF.get(kind, 'object')}, not {found:.60}")
    return schema.get(keyword, default)


def is_number(value: Any) -> bool:
    return type(value) in (int, float, Fraction)


def number(schema: Schema, keyword: str, place: str) -> Any:
    if not is_number(schema[keyword]):
        raise RequestError(f"{at(place)}: '{keyword}' must be a number, not {json.dumps(schema[keyword]):.60}")
    if abs(schema[keyword]) > sys.float_info.max:
        raise RequestError(f"{at(place)}: '{keyword}' is past the range of a float")
    return schema[keyword]


def step(schema: Schema, place: str) -> Fraction:
    """`multipleOf`, as it was written: 0.1 is a tenth."""
    if (value := number(schema, "multipleOf", place)) <= 0:
        raise RequestError(f"{at(place)}: 'multipleOf' must be above 0, not {value}")
    return Fraction(str(value))


def types(schema: Schema, place: str) -> list[str]:
    """The types that a schema names, or else those that its keywords are for. A tuple is one that we made."""
    names = schema.get("type", [name for name, keywords in BY_TYPE.items() if keywords & schema.keys()])
    if isinstance(names, tuple):
        return list(names)
    names = names if isinstance(names, list) else [names]
    if not names or not all(name in (*SCALAR_TYPES, *BY_TYPE) for name in names):
        raise RequestError(f"{at(place)}: 'type' must name JSON types, not {json.dumps(schema['type']):.60}")
    return list(dict.fromkeys(names))


def counts(schema: Schema, noun: str, place: str, limit: float = math.inf) -> tuple[int, int | None]:
    """The values of the keywords `min` and `max` with this noun."""
    least, most = get(schema, f"min{noun}", int, place, 0), get(schema, f"max{noun}", int, place)
    if not 0 <= least <= (least if most is None else most) <= limit:
        reach = "from 0" if math.isinf(limit) else f"from 0 to {limit:,}"
        raise RequestError(f"{at(place)}: 'min{noun}' ({least}) and 'max{noun}' ({most}) must be in order, {reach}")
    return least, most


def bounded(expressions: Iterable[Any], place: str) -> list[Any]:
    """Stops as soon as the parts are too long, since references and arrays can double the length at every level."""
    found, length = [], 0
    for expression in expressions:
        found.append(expression)
        if (length := length + len(expression or "")) > MAX_EXPRESSION_LENGTH:
            raise RequestError(
                f"{at(place)} is too large: it expands to {length:,} characters or more, and the most is "
                f"{MAX_EXPRESSION_LENGTH:,}"
            )
    return found
