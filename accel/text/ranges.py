"""Automata for the numbers in a range, or the multiples of a step, as JSON writes them without an exponent."""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from accel.text.automata import Automaton, explore, intersection

_DIGITS = [(str(digit).encode(), digit) for digit in range(10)]
_Remainder = tuple[int, int | None]


def number_automaton(low: str | None, high: str | None, step: str | None, whole: bool) -> Automaton:
    """The bounds are included. With `whole`, there is no decimal point."""
    automata = [_syntax(whole)]
    if low is not None:
        automata.append(_beside(Decimal(low), side=1))
    if high is not None:
        automata.append(_beside(Decimal(high), side=-1))
    if step is not None:
        automata.append(_multiples(Decimal(step)))
    return intersection(automata)


def in_units(step: Fraction) -> tuple[int, int]:
    """A decimal fraction as a count of its last decimal place, and the number of its places: 0.25 gives (25, 2)."""
    places = 0
    while (step * 10**places).denominator > 1:
        places += 1
    return int(step * 10**places), places


def _syntax(whole: bool) -> Automaton:
    """No zero leads, and zero has no minus sign. The other automata of this file rely on this one for the syntax."""
    digits, nonzero = b"0123456789", b"123456789"
    edges = {
        "start": [(b"-", "-"), (b"0", "0"), (nonzero, "whole")],
        "0": [] if whole else [(b".", "point")],
        "whole": [(digits, "whole")] if whole else [(digits, "whole"), (b".", "point")],
        "point": [(digits, "fraction")],
        "fraction": [(digits, "fraction")],
        "-": [(b"0", "-0"), (nonzero, "whole")],
        "-0": [] if whole else [(b".", "-0.")],
        "-0.": [(b"0", "-0."), (nonzero, "fraction")],
    }
    return explore("start", edges.__getitem__, lambda state: state in ("0", "whole", "fraction"))


class _Comparison(NamedTuple):
    negative: bool = False
    in_fraction: bool = False
    digits: int = 0  # read so far, before or after the point, for as long as they matter
    order: int = 0  # of those digits against the bound's: -1, 0 or 1


def _beside(bound: Decimal, side: int) -> Automaton:
    """The numbers at least (`side` 1) or at most (-1) the bound."""
    whole, _, fraction = format(bound.copy_abs(), "f").partition(".")
    fraction = fraction.rstrip("0")

    def order_after(state: _Comparison, digit: int, text: str) -> int:
        return state.order or _sign(digit - int(text[state.digits : state.digits + 1] or 0))

    def at_point(state: _Comparison) -> _Comparison:
        return _Comparison(state.negative, True, 0, _sign(state.digits - len(whole)) or state.order)

    def edges(state: _Comparison) -> Iterator[tuple[bytes, _Comparison]]:
        if state == _Comparison():
            yield b"-", _Comparison(negative=True)
        if not state.in_fraction:
            yield b".", at_point(state)
        for label, digit in _DIGITS:
            order = order_after(state, digit, fraction if state.in_fraction else whole)
            if state.in_fraction:
                digits = 0 if order else min(state.digits + 1, len(fraction))
            else:
                digits = min(state.digits + 1, len(whole) + 1)
            yield label, state._replace(digits=digits, order=order)

    def accepts(state: _Comparison) -> bool:
        if state.negative != (bound < 0):
            return side == (-1 if state.negative else 1)
        state = state if state.in_fraction else at_point(state)
        order = state.order or -(state.digits < len(fraction))
        return order * (-side if state.negative else side) >= 0

    return explore(_Comparison(), edges, accepts)


def _multiples(step: Decimal) -> Automaton:
    """A state is the remainder of the digits so far, and how many follow the point, or None before it."""
    units, places = in_units(Fraction(step))
    if units % 10 == 0:
        return _round_multiples(units)

    def edges(state: _Remainder) -> Iterator[tuple[bytes, _Remainder]]:
        remainder, read = state
        if read == places:
            yield b"0", state
            return
        if read is None:
            yield from ((b"-", state), (b".", (remainder, 0)))
        for label, digit in _DIGITS:
            yield label, ((remainder * 10 + digit) % units, None if read is None else read + 1)

    def accepts(state: _Remainder) -> bool:
        remainder, read = state
        return remainder * 10 ** (places - (read or 0)) % units == 0

    start: _Remainder = 0, None
    return explore(start, edges, accepts)


def _round_multiples(step: int) -> Automaton:
    """The multiples of an integer that ends in zeros: those of its other digits, followed by as many zeros.

    A state is the remainder of the digits before the last few zeros, and how many those are, or None after the point.
    """
    core = int(str(step).rstrip("0"))
    zeros = len(str(step)) - len(str(core))

    def accepts(state: _Remainder) -> bool:
        return state in ((0, None), (0, zeros))

    def edges(state: _Remainder) -> Iterator[tuple[bytes, _Remainder]]:
        remainder, held = state
        if held is None:
            yield b"0", state
            return
        if accepts(state):
            yield from ((b"-", state), (b".", (0, None)))
        yield b"0", (remainder, held + 1) if held < zeros else (remainder * 10 % core, held)
        for label, digit in _DIGITS[1:]:
            yield label, ((remainder * 10 ** (held + 1) + digit) % core, 0)

    start: _Remainder = 0, zeros
    return explore(start, edges, accepts)


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
