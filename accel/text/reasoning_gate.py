"""Puts a thinking model's reasoning before a constraint, as further states of its automaton.

The states are, in order: one for each byte of the end marker that has been matched; one for each of its tokens, which
they force; the gap after it; the answer's own; and those in which the start marker may yet come. A budget needs no
states: when it is spent, the engine moves a request from any of the first to the first that forces.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from accel.text.constraint import FORCED_STATES, Constraint
from accel.text.reasoning import GAP_TOKENS, Markers, is_gap
from accel.text.token_filters import check_size, class_pairs
from accel.text.tokenizer import Tokenizer

_ENDED, _OVERRUN = -1, -2  # a token completes the end marker, and has at most line breaks after it, or has more


class Gated(NamedTuple):
    constraint: Constraint  # state 0 is inside the reasoning
    opening_state: int  # where to start if the prompt has not opened it
    thinking_states: int  # how many there are, and so the first state that forces the end marker


class _Kind(NamedTuple):
    """All that the gate knows of a token."""

    matched: tuple[int, ...]  # bytes of the end marker after it, for each number before it
    opens: bytes | None = None  # its spelling, if that can be part of an opening
    closes: tuple[int, ...] = ()  # its places in the forced end marker
    is_gap: bool = False
    is_eos: bool = False


class ReasoningGate:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int], markers: Markers) -> None:
        self._openings, self._end = markers.openings, markers.end.encode()
        self._closing = tokenizer.encode(markers.end, add_special_tokens=False)
        self._eos_ids = eos_ids
        self.start_length = len(tokenizer.encode(markers.start, add_special_tokens=False))

        both = *self._openings, self._end
        tails = tuple(text[at:] for text in both for at in range(len(text)))
        kinds = {_Kind((0,) * len(self._end)): 0}
        self._token_kind = np.zeros(vocab_size, np.int32)
        for token, spelling in enumerate(tokenizer.vocabulary_bytes(vocab_size)):
            spelling = spelling or tokenizer.token_bytes(token)  # a special token may be a marker
            touches = spelling.startswith(tails) or self._end[0] in spelling or any(spelling in text for text in both)
            if touches or is_gap(spelling) or token in self._closing or token in eos_ids:
                self._token_kind[token] = kinds.setdefault(self._kind(token, spelling), len(kinds))
        self._kinds = list(kinds)

    def _kind(self, token: int, spelling: bytes) -> _Kind:
        beginnings = {opening[:count] for opening in self._openings for count in range(len(opening))}
        opens = any(self._opened(seen + spelling) is not None for seen in beginnings)
        return _Kind(
            tuple(_matched(self._end, self._end[:count] + spelling) for count in range(len(self._end))),
            spelling if opens else None,
            tuple(place for place, forced in enumerate(self._closing) if forced == token),
            bool(spelling) and is_gap(spelling),
            token in self._eos_ids,
        )

    def _opened(self, text: bytes) -> bool | None:
        """Whether `text` has a whole opening at its start; None if it cannot come to have one."""
        if text.startswith(self._openings):
            return True
        return False if any(opening.startswith(text) for opening in self._openings) else None

    def before(self, answer: Constraint | None) -> Gated:
        """The automaton of any reasoning and then `answer`. With one, the output cannot end before it."""
        binds = answer is not None
        answer = answer or Constraint(np.zeros(len(self._token_kind), np.uint8), np.zeros((1, 1), np.int32))
        token_class, kind_of, answer_class = class_pairs(self._token_kind, answer.token_class)
        kinds = [self._kinds[kind] for kind in kind_of]
        closing = len(self._end)
        gap = closing + len(self._closing)
        first = gap + GAP_TOKENS
        check_size("the constraint after the reasoning", first + len(answer.next_state), len(kinds))

        own = answer.next_state[:, answer_class]
        own = np.where(own < 0, -1, own + first)
        thinking = np.array([kind.matched for kind in kinds]).T
        thinking = np.select([thinking == _ENDED, thinking == _OVERRUN], [gap, -1 if binds else first], thinking)
        if binds:
            thinking[:, [kind.is_eos for kind in kinds]] = -1
        forcing = [
            [closing + place + 1 if place in kind.closes else -1 for kind in kinds]
            for place in range(len(self._closing))
        ]
        gaps = [np.where([kind.is_gap for kind in kinds], state + 1, own[0]) for state in range(gap, first)]
        opening = self._opening_rows(kinds, own, first)
        table = np.concatenate([thinking, forcing, gaps, own, opening], dtype=np.int32)
        check_size("the constraint after the reasoning", *table.shape)
        forced = np.concatenate([[-1] * closing, self._closing, [-1] * GAP_TOKENS, answer.forced], dtype=np.int32)
        return Gated(Constraint(token_class, table, forced[:FORCED_STATES]), first + len(own), closing)

    def _opening_rows(self, kinds: list[_Kind], own: np.ndarray, first: int) -> list[np.ndarray]:
        """The states before the start marker is whole. Each is a text, and the answer's state after it or -1."""
        pending = [(b"", first)]
        numbers = {pending[0]: first + len(own)}
        rows = []
        for seen, state in pending:
            row = own[state - first].copy() if state >= 0 else np.full(len(kinds), -1)
            for column, kind in enumerate(kinds):
                if kind.opens is None or (opened := self._opened(seen + kind.opens)) is None:
                    continue
                leads_there = kind.opens == b"\n" or (kind.opens and self.start_length > 1)  # no token is spelled out
                if opened:
                    row[column] = 0
                elif leads_there or row[column] >= 0:
                    after = seen + kind.opens, int(row[column])
                    if after not in numbers:
                        numbers[after] = first + len(own) + len(pending)
                        pending.append(after)
                    row[column] = numbers[after]
            rows.append(row)
        return rows


def _matched(marker: bytes, text: bytes) -> int:
    """How many bytes of `marker` the text ends in, if it does not hold all."""
    _, found, rest = text.partition(marker)
    if found:
        return _ENDED if is_gap(rest) else _OVERRUN
    return next(count for count in reversed(range(len(marker))) if text.endswith(marker[:count]))
