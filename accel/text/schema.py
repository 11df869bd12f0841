"""A JSON schema as an expression, every match of which is valid under it. What cannot be kept is refused.

outlines-core has such a function too, but it skips keywords that it does not know, concatenates `allOf`, and escapes
neither property names nor patterns, so its matches need not be valid, or even JSON.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from accel.errors import RequestError
from accel.text.containers import Containers
from accel.text.keywords import (
    MAX_DEPTH,
    NoValueError,
    Problems,
    Schema,
    assertions,
    at,
    bounded,
    get,
    inside,
    target,
    types,
)
from accel.text.merging import merged
from accel.text.models import as_decimal
from accel.text.patterns import JSON_STRING, either
from accel.text.scalars import NUMBER, constant, constants, number_expression, string_expression
from accel.text.unions import MAX_MEMBERS, tags_to_require

FREE_DEPTH = 3  # arrays and objects inside one another, in a value that the schema leaves open
MAX_VISITS = 200_000  # of schemas, which references can multiply without making the expression longer

_WORDS = {"null": "null", "boolean": "(?:true|false)"}


def schema_expression(schema: Any, space: str, closed: bool, ignored: Set[str], max_recursion: int) -> str:
    """`space` may stand between the parts of JSON. With `closed`, `additionalProperties` is false unless stated.

    The keywords in `ignored` are skipped wherever they cannot be enforced.
    """
    problems = Problems(ignored)
    writer = _Writer(schema, Containers(schema, space, closed, problems), problems, max_recursion)
    try:
        expression = writer.value(schema, "#", _Path())
    except RequestError as error:
        if writer.has_recursed and not isinstance(error, NoValueError):
            raise RequestError(f"{error} (the schema is recursive, and max_recursion is {max_recursion})") from None
        raise
    problems.check()
    return expression


class _Path(NamedTuple):
    """How a schema was reached."""

    targets: frozenset[str] = frozenset({"#"})  # of the references on the way
    recursions: int = 0  # how many of them led to a schema from inside it
    depth: int = 0  # since the last of those


@dataclass
class _Writer:
    root: Any
    containers: Containers
    problems: Problems
    max_recursion: int
    written: dict[tuple[str, _Path], str] = field(default_factory=dict)  # the expression of each `$ref` so far
    classes: set[str] = field(default_factory=set)  # of characters, in the patterns so far
    visits: int = 0
    has_recursed: bool = False

    def value(self, schema: Any, place: str, path: _Path, beside: Schema | None = None) -> str:
        """`place` is the schema's JSON pointer, and `beside` a further schema that the value must be valid under."""
        self.visits += 1
        if self.visits > MAX_VISITS:
            raise RequestError(f"{at(place)} is too large: it expands to over {MAX_VISITS:,} schemas")
        if path.depth > MAX_DEPTH:
            raise RequestError(f"{at(place)} is nested more than {MAX_DEPTH} deep")
        path = path._replace(depth=path.depth + 1)
        schema = as_decimal(assertions(schema, place, self.problems))
        if beside:
            schema = merged(schema, beside, place, self.problems)
        if not schema:
            return self._free(FREE_DEPTH)
        if "$ref" in schema:
            return self._reference(schema, place, path)
        if "anyOf" in schema or "oneOf" in schema:
            return self._union(schema, "anyOf" if "anyOf" in schema else "oneOf", place, path)
        if "allOf" in schema:
            return self._all(schema, place, path)
        if "const" in schema or "enum" in schema:
            if not (values := constants(schema, place, self.problems)):
                raise NoValueError(f"{at(place)}: 'enum', 'const' and the keywords beside them leave no value")
            return either(bounded(map(constant, values), place))
        return _any_of((partial(self._typed, name, schema, place, path) for name in types(schema, place)), place)

    def _typed(self, name: str, schema: Schema, place: str, path: _Path) -> str:
        if name in _WORDS:
            return _WORDS[name]
        if name in ("integer", "number"):
            return number_expression(schema, name == "integer", place, self.problems)
        if name == "string":
            return string_expression(schema, place, self.problems, self.classes)
        write = partial(self.value, path=path)
        if name == "object":
            return self.containers.object(schema, place, write)
        return self.containers.array(schema, place, write)

    def _reference(self, schema: Schema, place: str, path: _Path) -> str:
        pointer = get(schema, "$ref", str, place)
        if pointer in path.targets:
            self.has_recursed = True
            if path.recursions == self.max_recursion:
                raise NoValueError(f"{at(place)}: every value needs more than {self.max_recursion} levels of recursion")
            path = _Path(path.targets, path.recursions + 1)
        path = path._replace(targets=path.targets | {pointer})
        if beside := _without(schema, "$ref"):
            return self.value(target(self.root, pointer, place), pointer, path, beside)
        if (pointer, path) not in self.written:
            self.written[pointer, path] = self.value(target(self.root, pointer, place), pointer, path)
        return self.written[pointer, path]

    def _union(self, schema: Schema, keyword: str, place: str, path: _Path) -> str:
        members, beside = _members(schema, keyword, place), _without(schema, keyword)
        if keyword == "oneOf":
            tags = tags_to_require(self.root, members, place)
            if tags is None:
                way_round = f"it needs at most {MAX_MEMBERS} members that differ in type or in a constant; use 'anyOf'"
                self.problems.add("oneOf", place, way_round)
            elif tags:
                beside = merged(beside, {"required": tags}, place, self.problems)
        places = (inside(place, keyword, index) for index in range(len(members)))
        options = (partial(self.value, x, where, path, beside) for x, where in zip(members, places, strict=True))
        return _any_of(options, place)

    def _all(self, schema: Schema, place: str, path: _Path) -> str:
        members, beside = _members(schema, "allOf", place), _without(schema, "allOf")
        if len(members) > 1:
            beside["allOf"] = members[:-1]  # each is merged in front of those after it
        return self.value(members[-1], inside(place, "allOf", len(members) - 1), path, beside)

    def _free(self, depth: int) -> str:
        options = [*_WORDS.values(), NUMBER, JSON_STRING]
        if depth:
            inner = self._free(depth - 1)
            options.append(self.containers.sequence("[]", inner, 0, None))
            options.append(self.containers.sequence("{}", self.containers.member(JSON_STRING, inner), 0, None))
        return either(options)


def _any_of(options: Iterable[Callable[[], str]], place: str) -> str:
    """The union of those options that have a value."""
    reasons = [NoValueError(f"{at(place)} allows no value")]

    def possible() -> Iterable[str]:
        for option in options:
            try:
                yield option()
            except NoValueError as reason:
                reasons.append(reason)

    if not (expressions := bounded(possible(), place)):
        raise reasons[-1]
    return either(expressions)


def _members(schema: Schema, keyword: str, place: str) -> list[Any]:
    if not (members := get(schema, keyword, list, place)):
        raise RequestError(f"{at(place)}: '{keyword}' is empty")
    return members


def _without(schema: Schema, keyword: str) -> Schema:
    return {name: value for name, value in schema.items() if name != keyword}
