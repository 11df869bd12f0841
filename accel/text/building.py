"""Builds the automaton over bytes of an expression: outlines-core compiles it, and its parts are put in their gaps."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import outlines_core

from accel.errors import RequestError
from accel.text import byte_automaton, parts
from accel.text.automata import MAX_STATES, Automaton, check_states, minimal, spliced, trimmed
from accel.text.patterns import either, literal

COMPILE_SECONDS, COMPILE_BYTES = 20, 1 << 30  # of processor time and memory, for one automaton
MAX_PARTS = 1000
EXACT_LENGTHS = (2048, 1024, 512, 256, 128, 64, 32)  # tried in turn, where exact counts make too large a table

_GAP = 1  # the byte that begins the name of a gap, which JSON never holds


class Builder:
    """A `trusted` expression has an automaton no larger than itself. Any other is compiled in a process of its own."""

    def __init__(self, expression: str, trusted: bool = False) -> None:
        written = list(dict.fromkeys(parts.WRITTEN_PART.findall(expression)))
        if len(written) > MAX_PARTS:
            raise RequestError(f"it has {len(written):,} different ranges and lengths, and the most is {MAX_PARTS:,}")
        self._parts = [parts.parsed(text) for text in written]
        names = {text: literal(_name(number).decode()) for number, text in enumerate(written)}
        outer = parts.WRITTEN_PART.sub(lambda found: names[found[1]], expression)
        inner = dict.fromkeys(needed for part in self._parts for needed in parts.expressions_in(part))
        self._outer, *compiled = _compile_all([outer, *inner], trusted)
        self._inner = dict(zip(inner, compiled, strict=True))

    def exact_lengths(self) -> list[int]:
        """The values of `exact` that make the automaton smaller, the most faithful first."""
        longest = max((part.most or 0 for part in self._parts if isinstance(part, parts.Text)), default=0)
        return [length for length in EXACT_LENGTHS if length < longest]

    def automaton(self, exact: int | None = None) -> Automaton:
        """With `exact`, strings are counted roughly past that many characters, and never too low."""
        if not self._parts:
            return self._outer
        table = self._outer.table.copy()
        table[:, _GAP] = -1
        return spliced(Automaton(table, self._outer.accepts), self._gaps(exact))

    def _gaps(self, exact: int | None) -> Iterator[tuple[int, Automaton, int]]:
        built: dict[int, Automaton] = {}
        for source in np.flatnonzero(self._outer.table[:, _GAP] >= 0).tolist():
            for number, target in self._gaps_after(self._outer.walk(bytes([_GAP]), source), ""):
                if number not in built:
                    built[number] = parts.part_automaton(self._parts[number], self._inner, exact)
                    check_states(sum(len(automaton.table) for automaton in built.values()))
                yield source, built[number], target

    def _gaps_after(self, state: int, digits: str) -> Iterator[tuple[int, int]]:
        """The numbers of the gaps whose names go on from a state, each with the state after it."""
        for byte in np.flatnonzero(self._outer.table[state] >= 0).tolist():
            target = int(self._outer.table[state, byte])
            if chr(byte).isdigit():
                yield from self._gaps_after(target, digits + chr(byte))
            else:
                yield int(digits), target


def _name(number: int) -> bytes:
    return b"%c%d;" % (_GAP, number)


def _compile_all(expressions: list[str], trusted: bool) -> list[Automaton]:
    """Several expressions are compiled as one, each after its name, so that they share a process and its limits."""
    if len(expressions) == 1:
        return [minimal(_compile(expressions[0], trusted))]
    named = [f"{literal(_name(number).decode())}(?:{expression})" for number, expression in enumerate(expressions)]
    whole = _compile(either(named), trusted)
    return [minimal(trimmed(whole, whole.walk(_name(number)))) for number in range(len(expressions))]


def _compile(expression: str, trusted: bool) -> Automaton:
    try:
        data = byte_automaton.transitions(expression, MAX_STATES) if trusted else _in_subprocess(expression)
    except ValueError as error:
        raise RequestError(f"{error!s:.200}") from None
    table = np.frombuffer(data, np.int32).reshape(-1, byte_automaton.END + 1)
    return Automaton(table[:, :-1], table[:, -1] >= 0)


def _in_subprocess(expression: str) -> bytes:
    limits = map(str, (MAX_STATES, COMPILE_SECONDS, COMPILE_BYTES))
    too_large = f"its automaton takes over {COMPILE_SECONDS} s or {COMPILE_BYTES >> 20:,} MiB to build"
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-S", byte_automaton.__file__, *limits],
            input=expression.encode(),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": str(Path(outlines_core.__file__).parents[1])},
            timeout=10 * COMPILE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(too_large) from None
    if result.returncode < 0 or result.returncode == byte_automaton.REFUSED:  # a limit ends it with a signal
        raise ValueError((result.returncode > 0 and result.stdout.decode()) or too_large)
    if result.returncode:
        raise RuntimeError(f"compiling a constraint failed: {result.stderr.decode(errors='replace')[-2000:]}")
    return result.stdout
