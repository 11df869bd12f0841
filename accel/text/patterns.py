"""Rewrites a caller's regular expression, in Python's syntax, in the syntax that outlines-core compiles.

The dialects disagree on character classes, so Python's `re` is asked what each one matches and it is written out.
"""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from accel.errors import RequestError, UnsupportedError

MAX_PATTERN_LENGTH = 20_000
MAX_CLASSES = 200  # different ones in a constraint: each is matched against all of Unicode
MAX_REPEAT = 10_000

# One character of a JSON string. It is never half of a surrogate pair.
JSON_CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?:[0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})'
JSON_STRING = f'"{JSON_CHARACTER}*"'

Ranges = tuple[tuple[int, int], ...]  # of code points, both ends included

_PART = re.compile(
    r"""(?P<open>\((?:\?:|\?P<\w+>|(?!\?)))
    | (?P<repeat>(?:[*+?]|\{(?:\d+|\d*,\d*)\})[?+]?)
    | (?P<start>\^|\\A) | (?P<end>\$|\\Z) | (?P<close>\)) | (?P<bar>\|)
    | (?P<refused>\(\?<?.|\\[bB1-9])
    | (?P<set>\[\^?\]?(?:\\.|[^\]\\])*\] | \. | \\(?:x..|u.{4}|U.{8}|N\{[^}]*\}|0[0-7]{0,2}|\w))
    | \\?(?P<character>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ESCAPED = (*range(0x20), ord('"'), ord("\\"))  # what a JSON string cannot hold as it is


def literal(text: str) -> str:
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise RequestError(f"{text!r:.60} is not valid Unicode: character {surrogate.start()} is a lone surrogate")
    return re.sub(r"[^\w]", lambda found: _code(ord(found[0])), text)


def either(options: list[str]) -> str:
    return f"(?:{'|'.join(options)})"


def repeated(expression: str, least: int, most: int | None) -> str:
    return f"(?:{expression}){{{max(least, 0)},{'' if most is None else most}}}"


def plain(ranges: Ranges) -> str:
    """The characters as themselves, but for NUL, which marks the start of a text in `byte_automaton`."""
    ranges = _within(ranges, 1, 0x10FFFF)
    spelled = "".join(_code(low) + (f"-{_code(high)}" if high > low else "") for low, high in ranges)
    return f"[{spelled}]" if ranges else ""


def in_json_string(ranges: Ranges) -> str:
    """The characters as they are written between JSON's quotes."""
    escapes = [literal(json.dumps(chr(code))[1:-1]) for code in _ESCAPED if _within(ranges, code, code)]
    unescaped = plain(_within(ranges, 0x20, 0x21) + _within(ranges, 0x23, 0x5B) + _within(ranges, 0x5D, 0x10FFFF))
    options = [*filter(None, [unescaped]), *escapes]
    return either(options) if options else ""


def json_whitespace(ranges: Ranges) -> str:
    return plain(tuple(found for code in b"\t\n\r " for found in _within(ranges, code, code)))


def translate(
    pattern: str, where: str, spell: Callable[[Ranges], str] = plain, seen: set[str] | None = None, rest: str = ""
) -> str:
    """An expression for the texts that all of `pattern` matches, with each set of characters as `spell` writes it.

    `seen` collects the classes of several patterns, which then share one limit. An alternative that is anchored at
    one end only gets the expression `rest` at its other end.
    """
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise RequestError(f"{where} has {len(pattern):,} characters, and the most is {MAX_PATTERN_LENGTH:,}")
    try:
        _compile(pattern)
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        if str(error).startswith((r"bad escape \p", r"bad escape \P")):  # valid in JSON Schema and in Pydantic
            raise UnsupportedError(f"{where}: Unicode properties, as in \\p{{L}}, are not supported") from None
        raise RequestError(f"{where} is not a regular expression: {error}") from None
    parts = list(_PART.finditer(pattern))
    seen = set() if seen is None else seen
    seen.update(part[0] for part in parts if part.lastgroup == "set")
    if len(seen) > MAX_CLASSES:
        raise RequestError(f"{where} makes {len(seen)} different character classes, and the most is {MAX_CLASSES}")

    kinds = ["bar", *(part.lastgroup for part in parts), "bar"]
    alternatives, depth = [_Alternative()], 0
    for part, before, kind, after in zip(parts, kinds, kinds[1:], kinds[2:], strict=False):
        text, place = part[0], f"{where}: '{part[0]:.40}' at character {part.start()}"
        depth += (kind == "open") - (kind == "close")
        pieces = alternatives[-1].pieces
        if kind == "bar" and not depth:
            alternatives.append(_Alternative())
        elif kind in ("set", "character"):
            pieces.append(spell(_members(text) if kind == "set" else _scalar_values(ord(text[-1]), ord(text[-1]))))
            if not pieces[-1]:
                raise RequestError(f"{place} matches no character that is allowed there")
        elif kind in ("open", "close", "bar"):
            pieces.append("(?:" if kind == "open" else text)
        elif kind == "repeat" and not text[1:].endswith("+"):
            if any(int(count) > MAX_REPEAT for count in re.findall(r"\d+", text)):
                raise RequestError(f"{place} repeats more than {MAX_REPEAT:,} times")
            pieces.append(text.replace("{,", "{0,"))
        elif depth or (kind, "bar") not in (("start", before), ("end", after)):
            raise UnsupportedError(
                f"{place} is not supported: there are no flags, lookarounds, backreferences, word boundaries, "
                "possessive repeats or inner anchors"
            )
        else:
            alternatives[-1].anchors.add(kind)
    return either([alternative.expression(rest) for alternative in alternatives])


@dataclass
class _Alternative:
    pieces: list[str] = field(default_factory=list)
    anchors: set[str | None] = field(default_factory=set)

    def expression(self, rest: str) -> str:
        before = rest if self.anchors == {"end"} else ""
        after = rest if self.anchors == {"start"} else ""
        return "".join([before, *self.pieces, after])


def _compile(pattern: str) -> re.Pattern[str]:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # that '[[' may one day nest
        return re.compile(pattern)


@lru_cache(1024)
def _members(characters: str) -> Ranges:
    r"""What a class matches both with and without `re.ASCII`, so that `\d` and `\W` hold in any dialect."""
    everything = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    wide, narrow = _compile(f"{characters}+"), _compile(f"(?a){characters}+")
    runs = (inner.span() for outer in narrow.finditer(everything) for inner in wide.finditer(everything, *outer.span()))
    return tuple(found for start, end in runs for found in _scalar_values(start, end - 1))


def _scalar_values(low: int, high: int) -> Ranges:
    """The range without surrogates, which UTF-8 cannot hold."""
    return _within(((low, high),), 0, 0xD7FF) + _within(((low, high),), 0xE000, 0x10FFFF)


def _within(ranges: Ranges, low: int, high: int) -> Ranges:
    return tuple((max(start, low), min(end, high)) for start, end in ranges if start <= high and end >= low)


def _code(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x80 else f"\\x{{{code:x}}}"
