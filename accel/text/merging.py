"""Merges two JSON schemas for one value, as `allOf` and the keywords beside a `$ref` or a union ask."""

from __future__ import annotations

import json
import math
from fractions import Fraction
from typing import Any

from accel.text.keywords import Problems, Schema, get, number, step, types

_LOWER = "minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"
_UPPER = "maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"


def merged(first: Schema, second: Schema, place: str, problems: Problems) -> Schema:
    """One schema for the values that are valid under two, each of which `assertions` gave."""
    result = first | second
    deferred = []  # what one schema cannot hold twice
    is_empty = False
    for name in (name for name in first if name in second and first[name] != second[name]):
        ours, theirs = first[name], second[name]
        if name in _LOWER or name in _UPPER:
            result[name] = (max if name in _LOWER else min)(number(first, name, place), number(second, name, place))
        elif name == "multipleOf":
            result[name] = common_multiple(step(first, place), step(second, place))
        elif name == "type":
            result[name] = _common_types(types(first, place), types(second, place))
        elif name in ("required", "allOf"):
            result[name] = get(first, name, list, place) + get(second, name, list, place)
        elif name == "enum":
            others = {json.dumps(value) for value in get(second, name, list, place)}
            common = [value for value in get(first, name, list, place) if json.dumps(value) in others]
            result[name] = common or ours
            is_empty |= not common
        elif name == "const":
            is_empty = True
        elif name in ("$ref", "anyOf", "oneOf"):
            deferred.append({name: ours})
        elif name in ("items", "additionalProperties", "propertyNames"):
            result[name] = _both(ours, theirs)
        elif name != "properties":
            problems.add(name, place, "it applies twice to one value; merge the two")
    for name, beside in (("prefixItems", "items"), ("patternProperties", "additionalProperties")):
        if any(name in one and beside in other for one, other in ((first, second), (second, first))):
            problems.add(name, place, f"another schema for the same value has '{beside}'; merge the two")
    if "properties" in result:
        names = [*get(first, "properties", dict, place, {}), *get(second, "properties", dict, place, {})]
        result["properties"] = {name: _both(_property(first, name), _property(second, name)) for name in names}
    if deferred:
        result["allOf"] = [*get(result, "allOf", list, place, []), *deferred]
    return result | {"type": ()} if is_empty else result


def _property(schema: Schema, name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _both(first: Any, second: Any) -> Any:
    if first is False or second is False:
        return False
    return second if first is True else first if second is True else {"allOf": [first, second]}


def _common_types(ours: list[str], theirs: list[str]) -> tuple[str, ...]:
    def allows(names: list[str], name: str) -> bool:
        return name in names or (name == "integer" and "number" in names)

    return tuple(name for name in dict.fromkeys(ours + theirs) if allows(ours, name) and allows(theirs, name))


def common_multiple(first: Fraction, second: Fraction) -> Fraction:
    return Fraction(math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator))
