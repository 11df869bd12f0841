"""A JSON schema as a regular expression, every match of which is valid under it. What cannot be kept is refused.

outlines-core has such a function too, but it skips keywords that it does not know, concatenates `allOf`, and escapes
neither property names nor patterns, so its matches need not be valid, or even JSON.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from accel.errors import RequestError, UnsupportedError
from accel.text.patterns import MAX_REPEAT, either, in_json_string, literal, translate

MAX_DEPTH = 32
MAX_EXPRESSION_LENGTH = 2_000_000
FREE_DEPTH = 3  # arrays and objects inside one another, in a value that the schema leaves open

ANNOTATIONS = frozenset({
    "$comment", "$defs", "$schema", "default", "definitions", "deprecated", "description", "discriminator", "examples",
    "readOnly", "title", "writeOnly",
})  # fmt: skip
KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
}
ALONE = "$ref", "allOf", "anyOf", "oneOf", "const", "enum"  # each decides the value without the keywords above

_INTEGER = "-?(?:0|[1-9][0-9]*)"
_CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?:[0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})'
_SCALARS = {
    "null": "null",
    "boolean": "(?:true|false)",
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,2}})?",
}
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:[1-9][0-9]{{3}}-{_DAY}|(?:[1-9][0-9]{_BY_FOUR}|(?:[2468][048]|[13579][26])00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_CLOCK})"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "email": rf"[a-zA-Z0-9_+-]+(?:\.[a-zA-Z0-9_+-]+)*@{_HOST}",
    "uri": rf"https?://{_HOST}(?::[0-9]{{1,4}})?(?:[/?](?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-F]{{2}})*)?",
}
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def schema_expression(schema: Any, space: str, closed: bool) -> str:
    """`space` may stand between the parts of JSON. With `closed`, `additionalProperties` is false unless stated."""
    return _Writer(schema, space, closed).value(schema, "#", ())


@dataclass
class _Writer:
    root: Any
    space: str
    closed: bool
    targets: dict[str, str] = field(default_factory=dict)  # the expression of each `$ref` so far
    classes: set[str] = field(default_factory=set)  # of characters, in the patterns so far

    def value(self, schema: Any, place: str, above: tuple[str, ...]) -> str:
        """`place` is the schema's JSON pointer, and `above` those of the schemas that led to it."""
        if len(above) > MAX_DEPTH:
            raise RequestError(f"{_at(place)} is nested more than {MAX_DEPTH} deep")
        if schema is not True and not isinstance(schema, dict):
            raise RequestError(f"{_at(place)} must be an object or true, not {json.dumps(schema):.60}")
        schema, above = _assertions(schema, place), (*above, place)
        if not schema:
            return self._free(FREE_DEPTH)
        if unknown := sorted(schema.keys() - {"type", *ALONE}.union(*KEYWORDS.values())):
            raise UnsupportedError(f"{_at(place)}: the keyword '{unknown[0]}' cannot be enforced; remove it")
        if keyword := next((name for name in ALONE if name in schema), None):
            allowed = {keyword, "type", "enum"} if keyword in ("const", "enum") else {keyword}
            if beside := sorted(schema.keys() - allowed):
                raise UnsupportedError(f"{_at(place)}: '{beside[0]}' cannot be enforced beside '{keyword}'")
            if keyword == "$ref":
                return self._reference(schema, place, above)
            if keyword in ("const", "enum"):
                return _constants(schema, place)
            return self._union(schema, keyword, place, above)
        writers = {"object": self._object, "array": self._array, "string": self._string}
        options = (_SCALARS.get(name) or writers[name](schema, place, above) for name in _types(schema, place))
        return either(_bounded(options, place))

    def _reference(self, schema: dict[str, Any], place: str, above: tuple[str, ...]) -> str:
        pointer = _get(schema, "$ref", str, place)
        if pointer in above:
            raise UnsupportedError(f"{_at(place)}: '$ref' to {pointer} is recursive, which no finite table can follow")
        if pointer not in self.targets:
            self.targets[pointer] = self.value(self._target(pointer, place), pointer, above)
        return self.targets[pointer]

    def _target(self, pointer: str, place: str) -> Any:
        first, *steps = unquote(pointer).split("/")
        if first != "#":
            raise UnsupportedError(f"{_at(place)}: '$ref' must point into this schema, as '#/...', not {pointer!r:.60}")
        target = self.root
        try:
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise RequestError(f"{_at(place)}: '$ref' points to {pointer:.80}, which does not exist") from None
        return target

    def _union(self, schema: dict[str, Any], keyword: str, place: str, above: tuple[str, ...]) -> str:
        members = _get(schema, keyword, list, place)
        if not members:
            raise RequestError(f"{_at(place)}: '{keyword}' is empty")
        if keyword == "allOf" and len(members) > 1:
            raise UnsupportedError(f"{_at(place)}: 'allOf' of several schemas cannot be enforced; merge them")
        options = _bounded((self.value(x, f"{place}/{keyword}/{i}", above) for i, x in enumerate(members)), place)
        if keyword == "oneOf" and (len(members) > 256 or not all(self._apart(*x) for x in combinations(members, 2))):
            raise UnsupportedError(
                f"{_at(place)}: 'oneOf' needs at most 256 members that differ in type or in a required constant; "
                "use 'anyOf'"
            )
        return either(options)

    def _apart(self, left: Any, right: Any, look_inside: bool = True) -> bool:
        """Whether it is plain that no value is valid under both of two schemas, each of which has been checked."""
        left, right = self._followed(left), self._followed(right)
        if (ours := _values(left)) is not None and (theirs := _values(right)) is not None:
            plain = not any(isinstance(value, list | dict) for value in (*ours, *theirs))
            return plain and set(ours).isdisjoint(theirs)
        if "type" not in left or "type" not in right:
            return False
        one, other = ({name.replace("integer", "number") for name in _types(x, "")} for x in (left, right))
        if one & other != {"object"} or not look_inside:
            return not one & other
        names = set(left.get("required", ())) & set(right.get("required", ()))
        inner, other_inner = left.get("properties", {}), right.get("properties", {})
        return any(self._apart(inner.get(name), other_inner.get(name), look_inside=False) for name in names)

    def _followed(self, schema: Any) -> dict[str, Any]:
        while isinstance(schema, dict) and "$ref" in schema:
            schema = self._target(schema["$ref"], "")
        return schema if isinstance(schema, dict) else {}

    def _object(self, schema: dict[str, Any], place: str, above: tuple[str, ...]) -> str:
        """Properties come in the schema's order. Unnamed ones are written only if it names none."""
        properties, required = _get(schema, "properties", dict, place, {}), _get(schema, "required", list, place, [])
        if not all(isinstance(name, str) for name in required):
            raise RequestError(f"{_at(place)}: 'required' must list names")
        others = schema.get("additionalProperties", not self.closed)
        other_place = f"{place}/additionalProperties"
        if not properties and not required and others is not False:
            return self._list("{}", self._member(f'"{_CHARACTER}*"', self.value(others, other_place, above)), 0, None)

        def member(name: str) -> str:
            if name not in properties and others is False:
                raise RequestError(f"{_at(place)}: '{name}' is required, but is not among the properties")
            own_place = f"{place}/properties/{name.replace('~', '~0').replace('/', '~1')}"
            value, where = (properties[name], own_place) if name in properties else (others, other_place)
            return self._member(_constant(name), self.value(value, where, above))

        names, needed = list(dict.fromkeys([*properties, *required])), set(required)
        members = _bounded(map(member, names), place)

        def around(anchor: int, end: int) -> str:
            """The members before `end`, of which that at `anchor` is present: commas go on the side that faces it."""
            before = (f"(?:{member}{self._comma})?" for member in members[:anchor])
            after = (f"(?:{self._comma}{members[i]}){'?' * (names[i] not in needed)}" for i in range(anchor + 1, end))
            return "".join([*before, members[anchor], *after])

        if needed:
            body = around(next(index for index, name in enumerate(names) if name in needed), len(names))
        else:
            body = either(["", *_bounded((around(last, last + 1) for last in range(len(names))), place)])
        return rf"\{{{self.space}{body}{self.space}\}}"

    def _array(self, schema: dict[str, Any], place: str, above: tuple[str, ...]) -> str:
        least, most = _counts(schema, "minItems", "maxItems", place)
        prefix = _get(schema, "prefixItems", list, place, [])[:most]
        items = schema.get("items", not prefix or least > len(prefix))
        if items is False and least > len(prefix):
            raise RequestError(f"{_at(place)}: 'minItems' is {least}, but 'items' allows only {len(prefix)}")
        item = "" if items is False else self.value(items, f"{place}/items", above)
        if not prefix:
            return self._list("[]", item, least, most if item else 0)
        heads = _bounded((self.value(x, f"{place}/prefixItems/{i}", above) for i, x in enumerate(prefix)), place)
        rest = _repeated(self._comma + item, least - len(prefix), most and most - len(prefix)) if item else ""
        return rf"\[{self.space}{self._comma.join(heads)}{rest}{self.space}\]"

    def _string(self, schema: dict[str, Any], place: str, above: tuple[str, ...]) -> str:
        given = [name for name in ("pattern", "format", "minLength", "maxLength") if name in schema]
        if not given or given[0].endswith("Length"):
            return f'"{_repeated(_CHARACTER, *_counts(schema, "minLength", "maxLength", place))}"'
        if len(given) > 1:
            raise UnsupportedError(
                f"{_at(place)}: '{given[1]}' cannot be enforced beside '{given[0]}'; use one pattern"
            )
        text = _get(schema, given[0], str, place)
        if given[0] == "pattern":
            return '"' + translate(text, f"{_at(place)}: 'pattern'", in_json_string, self.classes) + '"'
        if text not in FORMATS:
            raise UnsupportedError(f"{_at(place)}: 'format' {text!r:.60} cannot be enforced; {', '.join(FORMATS)} can")
        return f'"{FORMATS[text]}"'

    def _free(self, depth: int) -> str:
        options = [_SCALARS["null"], _SCALARS["boolean"], _SCALARS["number"], f'"{_CHARACTER}*"']
        if depth:
            inner = self._free(depth - 1)
            options += [self._list("[]", inner, 0, None), self._list("{}", self._member(options[-1], inner), 0, None)]
        return either(options)

    @property
    def _comma(self) -> str:
        return f"{self.space},{self.space}"

    def _member(self, name: str, value: str) -> str:
        return f"{name}{self.space}:{self.space}{value}"

    def _list(self, brackets: str, item: str, least: int, most: int | None) -> str:
        rest = _repeated(self._comma + item, least - 1, most and most - 1)
        body = "" if most == 0 else f"(?:{item}{rest}{self.space}){'?' * (least == 0)}"
        return f"\\{brackets[0]}{self.space}{body}\\{brackets[1]}"


def _at(place: str) -> str:
    return f"the JSON schema at {place:.200}"


def _assertions(schema: Any, place: str) -> dict[str, Any]:
    """The keywords that can make a value invalid."""

    def asserts(name: str, value: Any) -> bool:
        is_void = (name == "uniqueItems" and value is False) or (name == "$id" and place == "#")
        return not (is_void or name in ANNOTATIONS or name.startswith("x-"))

    return {} if schema is True else {name: value for name, value in schema.items() if asserts(name, value)}


def _get(schema: dict[str, Any], keyword: str, kind: type, place: str, default: Any = None) -> Any:
    if keyword in schema and type(schema[keyword]) is not kind:
        found = json.dumps(schema[keyword])
        raise RequestError(f"{_at(place)}: '{keyword}' must be of type {_TYPE_OF.get(kind, 'object')}, not {found:.60}")
    return schema.get(keyword, default)


def _types(schema: dict[str, Any], place: str) -> list[str]:
    names = schema.get("type", [name for name, keywords in KEYWORDS.items() if keywords & schema.keys()])
    names = names if isinstance(names, list) else [names]
    if not names or not all(name in (*_SCALARS, *KEYWORDS) for name in names):
        raise RequestError(f"{_at(place)}: 'type' must name JSON types, not {json.dumps(schema['type']):.60}")
    return list(dict.fromkeys(names))


def _counts(schema: dict[str, Any], lower: str, upper: str, place: str) -> tuple[int, int | None]:
    least, most = _get(schema, lower, int, place, 0), _get(schema, upper, int, place)
    if not 0 <= least <= (least if most is None else most) <= MAX_REPEAT:
        raise RequestError(
            f"{_at(place)}: '{lower}' ({least}) and '{upper}' ({most}) must be in order, from 0 to {MAX_REPEAT:,}"
        )
    return least, most


def _repeated(expression: str, least: int, most: int | None) -> str:
    return f"(?:{expression}){{{max(least, 0)},{'' if most is None else most}}}"


def _values(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _constants(schema: dict[str, Any], place: str) -> str:
    listed = _get(schema, "enum", list, place)
    options = [_constant(value) for value in _values(schema) or () if _has_type(value, schema, place)]
    if "const" in schema and listed is not None:
        options = [option for option in options if option in map(_constant, listed)]
    if not options:
        raise RequestError(f"{_at(place)}: 'enum', 'const' and 'type' leave no value")
    return either(_bounded(options, place))


def _has_type(value: Any, schema: dict[str, Any], place: str) -> bool:
    name = _TYPE_OF.get(type(value), "object")
    return "type" not in schema or not {name, name.replace("integer", "number")}.isdisjoint(_types(schema, place))


def _constant(value: Any) -> str:
    return literal(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def _bounded(expressions: Iterable[str], place: str) -> list[str]:
    """Stops as soon as the parts are too long, since references and arrays can double the length at every level."""
    parts, length = [], 0
    for expression in expressions:
        parts.append(expression)
        if (length := length + len(expression)) > MAX_EXPRESSION_LENGTH:
            raise RequestError(
                f"{_at(place)} is too large: it expands to {length:,} characters or more, and the most is "
                f"{MAX_EXPRESSION_LENGTH:,}"
            )
    return parts
