"""Expressions for the strings, numbers and constants that a JSON schema allows."""

from __future__ import annotations

import json
import math
import operator
import sys
from decimal import Decimal
from fractions import Fraction
from typing import Any

from accel.errors import RequestError, UnsupportedError
from accel.text.formats import FORMATS, FREE_FORMATS, SHORT_HOST, URL_FORMATS
from accel.text.keywords import BY_TYPE, TYPE_OF, NoValueError, Problems, Schema, at, counts, get, number, step, types
from accel.text.merging import common_multiple
from accel.text.parts import Number, Text, written
from accel.text.patterns import JSON_CHARACTER, JSON_STRING, MAX_REPEAT, in_json_string, literal, translate
from accel.text.ranges import in_units

MAX_STEP_UNITS = 1000  # `multipleOf` takes a state for each remainder
FLOAT_DIGITS = 15  # that survive being read as a float

INTEGER = "-?(?:0|[1-9][0-9]*)"
NUMBER = rf"{INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,2}})?"

_BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def string_expression(schema: Schema, place: str, problems: Problems, classes: set[str]) -> str:
    """`classes` collects those of all patterns, which share one limit."""
    least, most = counts(schema, "Length", place)
    if least > MAX_REPEAT:
        raise RequestError(f"{at(place)}: 'minLength' is {least:,}, and the most is {MAX_REPEAT:,}")
    forms = []
    name = get(schema, "format", str, place)
    if name in FORMATS:
        forms.append(f'"{FORMATS[name]}"')
        if most is not None and name in URL_FORMATS:
            forms.append(f'"{SHORT_HOST}"')
    elif name is not None and name not in FREE_FORMATS:
        problems.add("format", place, f"{name!r:.60} is not a known format; use a 'pattern'")
    if (pattern := get(schema, "pattern", str, place)) is not None:
        where = f"{at(place)}: 'pattern'"
        try:
            forms.append('"' + translate(pattern, where, in_json_string, classes, f"{JSON_CHARACTER}*") + '"')
        except UnsupportedError as error:
            problems.add("pattern", place, f"{str(error).removeprefix(f'{where}: ')}; write it without")
    if not least and most is None and len(forms) < 2:
        return forms[0] if forms else JSON_STRING
    where = at(place).encode(errors="replace").decode() if forms else "a string"
    return written(Text(tuple(forms), least, most, name in FORMATS, where))


def number_expression(schema: Schema, whole: bool, place: str, problems: Problems) -> str:
    part = number_part(schema, whole, place, problems)
    if part == Number(None, None, None, whole):
        return INTEGER if whole else NUMBER
    return written(part)


def number_part(schema: Schema, whole: bool, place: str, problems: Problems) -> Number:
    """The range of an integer or a number, with both ends included."""
    unit = step(schema, place) if "multipleOf" in schema else None
    if whole:
        unit = common_multiple(unit or Fraction(1), Fraction(1))
    if unit is not None and int(str(in_units(unit)[0]).rstrip("0")) > MAX_STEP_UNITS:
        problems.add("multipleOf", place, f"its digits make over {MAX_STEP_UNITS:,}; count in that unit, or use 'enum'")
        unit = Fraction(1) if whole else None
    lows = _limits(schema, "minimum", 1, unit, whole, place)
    highs = _limits(schema, "maximum", -1, unit, whole, place)
    if unit is not None and not whole:  # a validator can tell a multiple only among the digits that a float keeps
        digits = max(FLOAT_DIGITS - in_units(unit)[1], 1)
        largest = max(map(abs, [*lows, *highs, (10**digits - 1) // unit * unit]))
        lows, highs = lows or [-largest], highs or [largest]
    low, high = max(lows, default=None), min(highs, default=None)
    if low is not None and high is not None and low > high:
        given = ", ".join(f"'{name}' {schema[name]}" for name in schema if name in BY_TYPE["number"])
        is_reversed = schema.get("minimum", -math.inf) > schema.get("maximum", math.inf)  # a slip, even in a union
        error = RequestError if is_reversed else NoValueError
        raise error(f"{at(place)}: no {'integer' if whole else 'number'} has {given:.200}")
    return Number(_decimal(low), _decimal(high), _decimal(None if whole and unit == 1 else unit), whole)


def _limits(schema: Schema, name: str, inward: int, unit: Fraction | None, whole: bool, place: str) -> list[Fraction]:
    """The last allowed value under a bound, and under its exclusive form, of those that the schema has."""
    limits = []
    if name in schema:
        limits.append(Fraction(str(number(schema, name, place))))
    if (exclusive := f"exclusive{name.title()}") in schema:
        bound = number(schema, exclusive, place)
        if whole:
            limits.append(Fraction(inward * (math.floor(inward * Fraction(str(bound))) + 1)))
        else:  # with enough digits, a number that is nearer would be read as the bound itself
            limits.append(Fraction(str(math.nextafter(bound, inward * sys.float_info.max))))
    return [inward * math.ceil(inward * limit / unit) * unit for limit in limits] if unit else limits


def _decimal(value: Fraction | None) -> str | None:
    if value is None:
        return None
    units, places = in_units(value)
    return str(Decimal(f"{units}e-{places}"))


def constant(value: Any) -> str:
    return literal(compact(value))


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def constants(schema: Schema, place: str, problems: Problems) -> list[Any]:
    """The values of `enum` or `const` that the keywords beside them allow."""
    listed = get(schema, "enum", list, place)
    if listed == []:
        raise RequestError(f"{at(place)}: 'enum', 'const' and 'type' leave no value")
    values = [schema["const"]] if "const" in schema else listed
    if "const" in schema and listed is not None and compact(schema["const"]) not in map(compact, listed):
        return []
    return [value for value in values if _allows(schema, value, place, problems)]


def _allows(schema: Schema, value: Any, place: str, problems: Problems) -> bool:
    name = TYPE_OF.get(type(value), "object")
    family = name.replace("integer", "number")
    if "type" in schema and {name, family}.isdisjoint(types(schema, place)):
        return False
    if family == "number":
        if "multipleOf" in schema and Fraction(str(value)) % step(schema, place):
            return False
        return all(holds(value, number(schema, bound, place)) for bound, holds in _BOUNDS.items() if bound in schema)
    for keyword in sorted((BY_TYPE.get(name, set()) & schema.keys()) - {"minLength", "maxLength"}):
        problems.add(keyword, place, "it stands beside 'enum' or 'const', which should list only valid values")
    least, most = counts(schema, "Length", place)
    return name != "string" or least <= len(value) <= (len(value) if most is None else most)
