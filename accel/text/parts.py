"""The parts of a schema that a regular expression cannot say briefly: counts, ranges and intersections.

A part stands in an expression as its own JSON between two control characters, so an expression remains plain text that
can be joined, repeated and used as a key. Its automaton is built here, and put in its place by `building`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import msgspec

from accel.errors import RequestError
from accel.text.automata import Automaton, TooLargeError, explore, intersection, trimmed
from accel.text.patterns import JSON_STRING
from accel.text.ranges import number_automaton

WRITTEN_PART = re.compile("\x01([^\x02]*)\x02")
STRIDE = 16  # of a rough count
SHORT_FORMAT = 256  # characters of a string with a format, where counts are rough
ANY_ORDER = 6  # the most values in a set that may come in any order, which takes states for each subset

_BETWEEN_VALUES = b"[], \t\n\r"
_Picking = tuple[tuple[bytes, ...], tuple[bytes, ...], int]


class Number(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """A number in a closed range, and a multiple of `step`. All three are decimal text."""

    low: str | None
    high: str | None
    step: str | None
    whole: bool


class Text(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """A JSON string of a length in characters, that all of `forms` match with its quotes."""

    forms: tuple[str, ...]
    least: int
    most: int | None
    has_format: bool
    where: str  # for the message that no string does


class Distinct(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """A match of `array` in which none of `values`, which are the JSON of scalars, comes twice."""

    array: str
    values: tuple[str, ...]


Part = Number | Text | Distinct


def written(part: Part) -> str:
    return f"(?:\x01{msgspec.json.encode(part).decode()}\x02)"


def parsed(text: str) -> Part:
    """The part whose JSON `WRITTEN_PART` has found."""
    return msgspec.json.decode(text, type=Part)


def expressions_in(part: Part) -> tuple[str, ...]:
    """The plain expressions that `part_automaton` needs compiled."""
    if isinstance(part, Text):
        return (JSON_STRING, *part.forms)
    return (part.array,) if isinstance(part, Distinct) else ()


def part_automaton(part: Part, compiled: Mapping[str, Automaton], exact: int | None) -> Automaton:
    """Only the first `exact` characters of a string are counted exactly, if it is given."""
    if isinstance(part, Number):
        return number_automaton(part.low, part.high, part.step, part.whole)
    if isinstance(part, Distinct):
        return intersection([compiled[part.array], _distinct([value.encode() for value in part.values])])
    string = compiled[JSON_STRING]
    form = intersection([string, *(compiled[form] for form in part.forms)])
    if exact is None or part.most is None:
        automaton = _counted(form, string, part.least, part.most, part.most)
    else:
        longest = SHORT_FORMAT if part.has_format else STRIDE * exact
        automaton = _counted(form, string, part.least, min(part.most, max(longest, part.least)), max(exact, part.least))
    if automaton.accepts.any():
        return automaton
    if exact is not None and form.accepts.any():
        raise TooLargeError(f"{part.where} needs too long a string")
    raise RequestError(f"{part.where} allows no string: its 'pattern', 'format' and lengths exclude one another")


def _counted(form: Automaton, string: Automaton, least: int, most: int | None, exact: int | None) -> Automaton:
    """The strings of `form` from `least` to `most` characters long. `string` tells where a character begins.

    Each count takes 14 states, of which 13 lie inside an escape or a character of several bytes. Past `exact`, such a
    character raises the count to the next stride, so that most counts take one state.
    """
    boundary = string.walk(b'"')
    closed = string.walk(b'""')
    form_edges, string_edges = form.edges(), string.edges()
    shared: dict[tuple[int, int], list[tuple[bytes, int, int]]] = {}

    def steps(outer: int, inner: int) -> list[tuple[bytes, int, int]]:
        if (outer, inner) not in shared:
            pairs = ((ours, theirs) for ours in form_edges[outer] for theirs in string_edges[inner])
            found = ((bytes(set(ours[0]) & set(theirs[0])), ours[1], theirs[1]) for ours, theirs in pairs)
            shared[outer, inner] = [step for step in found if step[0]]
        return shared[outer, inner]

    def after_character(count: int, is_one_byte: bool) -> int:
        if most is None:
            return min(count + 1, least)
        if is_one_byte or exact is None or count < exact:
            return count + 1
        return count + 1 + (most - count - 1) % STRIDE

    def edges(state: tuple[int, int, int]) -> Iterator[tuple[bytes, tuple[int, int, int]]]:
        outer, inner, count = state
        for label, next_outer, next_inner in steps(outer, inner):
            if inner != boundary:
                yield label, (next_outer, next_inner, count)
            elif next_inner == closed:
                if count >= least:
                    yield label, (next_outer, closed, 0)
            elif count != most:
                yield label, (next_outer, next_inner, after_character(count, next_inner == boundary))

    return trimmed(explore((0, 0, 0), edges, lambda state: bool(form.accepts[state[0]])))


def _distinct(values: list[bytes]) -> Automaton:
    """Values between brackets, commas and spaces, each at most once. More than `ANY_ORDER` come in their order.

    A state is the values still free, those that the current one may be, and how many of its bytes have been read.
    """
    any_order = len(values) <= ANY_ORDER

    def free_after(value: bytes, free: tuple[bytes, ...]) -> tuple[bytes, ...]:
        return tuple(other for other in free if other != value) if any_order else (*values[values.index(value) + 1 :],)

    def edges(state: _Picking) -> Iterator[tuple[bytes, _Picking]]:
        free, candidates, read = state
        if not read:
            yield _BETWEEN_VALUES, state
            candidates = free
        by_byte: dict[bytes, list[bytes]] = {}
        for value in candidates:
            if len(value) == read:
                yield _BETWEEN_VALUES, (free_after(value, free), (), 0)
            else:
                by_byte.setdefault(value[read : read + 1], []).append(value)
        for byte, matching in by_byte.items():
            yield byte, (free if any_order else (), tuple(matching), read + 1)

    start: _Picking = tuple(values), (), 0
    return explore(start, edges, lambda state: not state[2])
