"""Expressions for the objects and arrays that a JSON schema allows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from accel.errors import RequestError
from accel.text.keywords import NoValueError, Problems, Schema, at, bounded, counts, get, inside
from accel.text.parts import Distinct, written
from accel.text.patterns import JSON_STRING, MAX_REPEAT, either, repeated
from accel.text.scalars import compact, constant
from accel.text.unions import MAX_MEMBERS, listed_values

Write = Callable[[Any, str], str]  # the expression of an inner schema at its place; may raise `NoValueError`


@dataclass
class Containers:
    root: Any
    space: str  # what may stand between the parts of JSON
    closed: bool  # whether `additionalProperties` is false unless stated
    problems: Problems

    def object(self, schema: Schema, place: str, write: Write) -> str:
        """Properties come in the schema's order. Unnamed ones are written only if it names none."""
        properties, required = get(schema, "properties", dict, place, {}), get(schema, "required", list, place, [])
        if not all(isinstance(name, str) for name in required):
            raise RequestError(f"{at(place)}: 'required' must list names")
        others = schema.get("additionalProperties", not self.closed), inside(place, "additionalProperties")
        if not properties and not required:
            return self._mapping(schema, others, place, write)
        names = list(dict.fromkeys([*properties, *required]))
        self._check_names(schema, names, place)

        def member(name: str) -> str | None:
            if name not in properties and others[0] is False:
                raise RequestError(f"{at(place)}: '{name}' is required, but is not among the properties")
            inner = (properties[name], inside(place, "properties", name)) if name in properties else others
            value = write(*inner) if name in needed else _if_possible(write, *inner)
            return value and self.member(constant(name), value)

        needed = set(required)
        members = zip(names, bounded(map(member, names), place), strict=True)
        return self._record([(text, name in needed) for name, text in members if text], schema, place)

    def _check_names(self, schema: Schema, names: list[str], place: str) -> None:
        if get(schema, "patternProperties", dict, place):
            self.problems.add("patternProperties", place, "it stands beside named properties, which alone are written")
        if schema.get("propertyNames", True) not in (True, {}, {"type": "string"}):
            allowed = listed_values(self.root, schema["propertyNames"], inside(place, "propertyNames"))
            if not set(names) <= {name for name in allowed or () if isinstance(name, str)}:
                self.problems.add("propertyNames", place, "beside named properties, make it an 'enum' of them all")

    def _mapping(self, schema: Schema, others: tuple[Any, str], place: str, write: Write) -> str:
        """An object that names no property. Listed keys come in their order, and so never twice."""
        key_schema, key_place = schema.get("propertyNames", True), inside(place, "propertyNames")
        by_pattern = get(schema, "patternProperties", dict, place, {})
        if len(by_pattern) > 1:
            self.problems.add("patternProperties", place, "it has several patterns; join them with '|'")
        elif by_pattern:
            ((pattern, inner),) = by_pattern.items()
            key_schema = {"allOf": [key_schema, {"pattern": pattern}]}
            key_place = inside(place, "patternProperties")
            others = inner, inside(key_place, pattern)
        value = _if_possible(write, *others)
        if value is None:
            return self._record([], schema, place)
        key = JSON_STRING if key_schema is True else write({"allOf": [key_schema], "type": "string"}, key_place)
        if (keys := listed_values(self.root, key_schema, key_place)) is not None:
            names = dict.fromkeys(name for name in keys if isinstance(name, str))
            members = bounded((self.member(constant(name), value) for name in names), place)
            return self._record([(member, False) for member in members], schema, place)
        least, most = counts(schema, "Properties", place, MAX_REPEAT)
        if least > 1:
            self.problems.add("minProperties", place, "a free key could come twice; name the keys, or use an array")
        return self.sequence("{}", self.member(key, value), min(least, 1), most)

    def _record(self, members: list[tuple[str, bool]], schema: Schema, place: str) -> str:
        """An object of these members in their order, each with whether it must be there."""
        least, most = counts(schema, "Properties", place)
        if least > len(members):
            raise NoValueError(f"{at(place)}: 'minProperties' is {least}, but only {len(members)} can be written")
        texts = [text for text, _ in members]
        needed = [index for index, (_, is_needed) in enumerate(members) if is_needed or least == len(members)]
        if least > max(len(needed), 1):
            self.problems.add("minProperties", place, "list that many properties in 'required'")
        if most is not None and most < len(members):
            self.problems.add("maxProperties", place, "write each allowed group of properties as a member of 'anyOf'")

        def around(anchor: int, end: int) -> str:
            """The members before `end`, of which that at `anchor` is present: commas go on the side that faces it."""
            before = (f"(?:{text}{self._comma})?" for text in texts[:anchor])
            after = (f"(?:{self._comma}{texts[i]}){'?' * (i not in needed)}" for i in range(anchor + 1, end))
            return "".join([*before, texts[anchor], *after])

        if needed:
            body = around(needed[0], len(texts))
        else:
            empty = [] if least else [""]
            body = either([*empty, *bounded((around(last, last + 1) for last in range(len(texts))), place)])
        return rf"\{{{self.space}{body}{self.space}\}}"

    def array(self, schema: Schema, place: str, write: Write) -> str:
        least, most = counts(schema, "Items", place, MAX_REPEAT)
        prefix = get(schema, "prefixItems", list, place, [])[:most]
        items, item_place = schema.get("items", not prefix or least > len(prefix)), inside(place, "items")
        if items is False and least > len(prefix):
            raise RequestError(f"{at(place)}: 'minItems' is {least}, but 'items' allows only {len(prefix)}")
        item = write(items, item_place) if least > len(prefix) else _if_possible(write, items, item_place)
        most = most if item else len(prefix)
        if get(schema, "uniqueItems", bool, place) and (most is None or most > 1):
            if not prefix and (values := self._set_members(items, item_place)):
                return self._set(values, least, most, place)
            way_round = f"the items must be an 'enum' of at most {MAX_MEMBERS} scalars; or drop repeats afterwards"
            self.problems.add("uniqueItems", place, way_round)
        if not prefix:
            return self.sequence("[]", item or "", least, most)
        heads = bounded((write(x, inside(place, "prefixItems", i)) for i, x in enumerate(prefix)), place)
        rest = repeated(self._comma + item, least - len(prefix), most and most - len(prefix)) if item else ""
        return rf"\[{self.space}{self._comma.join(heads)}{rest}{self.space}\]"

    def _set_members(self, items: Any, place: str) -> list[Any] | None:
        values = listed_values(self.root, items, place)
        if values is None or len(values) > MAX_MEMBERS or any(isinstance(value, list | dict) for value in values):
            return None
        return list({(isinstance(value, bool), value): value for value in values}.values())  # 1 is 1.0, but not true

    def _set(self, values: list[Any], least: int, most: int | None, place: str) -> str:
        if least > len(values):
            raise RequestError(f"{at(place)}: 'minItems' is {least}, but only {len(values)} different items exist")
        most = None if most is None or most >= len(values) else most
        array = self.sequence("[]", either(list(map(constant, values))), least, most)
        return written(Distinct(array, tuple(map(compact, values))))

    def member(self, name: str, value: str) -> str:
        return f"{name}{self.space}:{self.space}{value}"

    def sequence(self, brackets: str, item: str, least: int, most: int | None) -> str:
        rest = repeated(self._comma + item, least - 1, most and most - 1)
        body = "" if most == 0 else f"(?:{item}{rest}{self.space}){'?' * (least == 0)}"
        return f"\\{brackets[0]}{self.space}{body}\\{brackets[1]}"

    @property
    def _comma(self) -> str:
        return f"{self.space},{self.space}"


def _if_possible(write: Write, schema: Any, place: str) -> str | None:
    try:
        return write(schema, place)
    except NoValueError:
        return None
