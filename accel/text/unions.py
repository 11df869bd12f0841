"""Looks through references and unions: to list a schema's few values, and to tell the members of `oneOf` apart."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, islice, product
from typing import Any, NamedTuple

from accel.text.keywords import MAX_DEPTH, Problems, Schema, assertions, get, target, types
from accel.text.merging import merged
from accel.text.scalars import constants, number_part

MAX_MEMBERS = 256  # of a `oneOf`, and values in a set


def alternatives(root: Any, schema: Any, place: str) -> list[Schema]:
    """Schemas with no reference or union at their top, under one of which every valid value is valid."""
    unheard = Problems(frozenset())  # the writer reports them

    def expand(schema: Any, beside: Schema, depth: int) -> Iterator[Schema]:
        rest = merged(assertions(schema, place, unheard), beside, place, unheard)
        keyword = next((name for name in ("$ref", "anyOf", "oneOf", "allOf") if name in rest), None)
        if keyword is None or depth > 2 * MAX_DEPTH:
            yield {} if keyword else rest
            return
        held = get(rest, keyword, str if keyword == "$ref" else list, place)
        del rest[keyword]
        if keyword == "$ref":
            yield from expand(target(root, held, place), rest, depth + 1)
        elif keyword == "allOf":
            yield from expand(held[0] if held else True, rest | ({"allOf": held[1:]} if held[1:] else {}), depth + 1)
        else:
            for member in held or [False]:
                yield from expand(member, rest, depth + 1)

    found = list(islice(expand(schema, {}, 0), MAX_MEMBERS + 1))
    return found if len(found) <= MAX_MEMBERS else [{}]


def listed_values(root: Any, schema: Any, place: str) -> list[Any] | None:
    """All that a schema allows, if that is constants, booleans, null, or at most `MAX_MEMBERS` integers."""
    unheard, values = Problems(frozenset()), []
    for option in alternatives(root, schema, place):
        if "enum" in option or "const" in option:
            values += constants(option, place, unheard)
            continue
        for name in types(option, place) if "type" in option else ["any"]:
            if name in ("null", "boolean"):
                values += [None] if name == "null" else [True, False]
            elif name == "integer" and (integers := _integers(option, place, unheard)):
                values += integers
            else:
                return None
    return values


def _integers(schema: Schema, place: str, problems: Problems) -> range | None:
    part = number_part(schema, True, place, problems)
    if part.low is None or part.high is None:
        return None
    integers = range(int(part.low), int(part.high) + 1, int(part.step or 1))
    return None if integers[MAX_MEMBERS:] else integers


class _Outline(NamedTuple):
    """What tells one alternative from another. None stands for any."""

    values: frozenset[Any] | None
    types: frozenset[str] | None
    required: frozenset[str]
    properties: dict[str, list[_Outline]]


def tags_to_require(root: Any, members: list[Any], place: str) -> list[str] | None:
    """The properties, one or none, whose presence makes a value valid under only one member. None if there are none."""
    if len(members) > MAX_MEMBERS:
        return None
    outlines = [_outlines(root, member, place, look_inside=True) for member in members]
    if sum(map(len, outlines)) > 4 * MAX_MEMBERS:  # every pair is compared
        return None
    objects = [outline for member in outlines for outline in member if outline.properties]
    shared = [name for name in objects[0].properties if all(name in x.properties for x in objects)] if objects else []
    for tags in ([], *([name] for name in shared)):
        pairs = (pair for two in combinations(outlines, 2) for pair in product(*two))
        if all(_apart(left, right, tags) for left, right in pairs):
            return tags
    return None


def _outlines(root: Any, schema: Any, place: str, look_inside: bool) -> list[_Outline]:
    outlines = []
    for option in alternatives(root, schema, place):
        values = [option["const"]] if "const" in option else get(option, "enum", list, place)
        is_plain = values is not None and not any(isinstance(value, list | dict) for value in values)
        families = (name.replace("integer", "number") for name in types(option, place)) if "type" in option else None
        properties = get(option, "properties", dict, place, {}) if look_inside else {}
        outline = _Outline(
            values=frozenset(values) if is_plain else None,
            types=None if families is None else frozenset(families),
            required=frozenset(map(str, get(option, "required", list, place, []))),
            properties={name: _outlines(root, inner, place, False) for name, inner in properties.items()},
        )
        outlines.append(outline)
    return outlines


def _apart(left: _Outline, right: _Outline, tags: list[str]) -> bool:
    """Whether it is plain that no value with these properties is valid under both."""
    if left.values is not None and right.values is not None:
        return left.values.isdisjoint(right.values)
    if left.types is None or right.types is None:
        return False
    if left.types & right.types != {"object"}:
        return left.types.isdisjoint(right.types)
    names = {*(left.required & right.required), *tags} & left.properties.keys() & right.properties.keys()
    return any(all(_apart(*x, []) for x in product(left.properties[name], right.properties[name])) for name in names)
