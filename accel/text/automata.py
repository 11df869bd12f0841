"""Deterministic automata over bytes, and the few operations that constraints need of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from accel.errors import RequestError

MAX_STATES = (1 << 16) - 2  # with the dead state, they fit 16 bits
REFINEMENTS = 48  # or, of a small automaton, as many as visit `REFINED_STATES` states
REFINED_STATES = 200_000

State = TypeVar("State", bound=Hashable)


class TooLargeError(RequestError):
    """An automaton or a table is past a limit that shorter strings may keep."""


class Automaton(NamedTuple):
    """State 0 is the start."""

    table: np.ndarray  # (states, 256) int32 next states, or -1
    accepts: np.ndarray  # (states,) bool

    def walk(self, data: bytes, state: int = 0) -> int:
        """The state after `data`, or -1."""
        for byte in data:
            if state >= 0:
                state = int(self.table[state, byte])
        return state

    def edges(self) -> list[list[tuple[bytes, int]]]:
        """For each state, its next states with the bytes that lead to each."""
        return [[(_bytes(row == target), target) for target in np.unique(row[row >= 0]).tolist()] for row in self.table]


def explore(
    start: State, edges: Callable[[State], Iterable[tuple[bytes, State]]], accepts: Callable[[State], bool]
) -> Automaton:
    """The automaton of the states that `edges` leads to. An edge is a set of bytes, and the state after any of them."""
    states, numbers = [start], {start: 0}
    by_label: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
    for source, state in enumerate(states):  # the list grows
        for label, target in edges(state):
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
            by_label[label].append((source, numbers[target]))
        check_states(len(states))
    table = np.full((len(states), 256), -1, np.int32)
    for label, pairs in by_label.items():
        sources, targets = np.array(pairs).T
        table[np.ix_(sources, list(label))] = targets[:, None]
    return Automaton(table, np.array([accepts(state) for state in states]))


def check_states(count: int) -> None:
    if count > MAX_STATES:
        raise TooLargeError(f"its automaton has over {MAX_STATES:,} states, which is the most")


def intersection(automata: Sequence[Automaton]) -> Automaton:
    """Accepts what all of them accept."""

    def edges(states: tuple[int, ...]) -> list[tuple[bytes, tuple[int, ...]]]:
        rows = np.stack([automaton.table[state] for automaton, state in zip(automata, states, strict=True)], 1)
        live = np.flatnonzero((rows >= 0).all(1))
        labels: dict[tuple[int, ...], bytearray] = defaultdict(bytearray)
        for byte, targets in zip(live.tolist(), rows[live].tolist(), strict=True):
            labels[tuple(targets)].append(byte)
        return [(bytes(label), targets) for targets, label in labels.items()]

    def accepts(states: tuple[int, ...]) -> bool:
        return all(automaton.accepts[state] for automaton, state in zip(automata, states, strict=True))

    return minimal(trimmed(explore((0,) * len(automata), edges, accepts)))


def trimmed(automaton: Automaton, start: int = 0) -> Automaton:
    """The states on some path from `start` to an accepting one. With no such path, one state that accepts nothing."""
    useful = on_paths(automaton.table, start, np.flatnonzero(automaton.accepts).tolist())
    if not useful:
        return Automaton(np.full((1, 256), -1, np.int32), np.zeros(1, bool))
    kept = [start, *sorted(useful - {start})]
    return Automaton(renumbered(automaton.table, kept), automaton.accepts[kept])


def on_paths(table: np.ndarray, start: int, ends: list[int]) -> set[int]:
    """The states of a table that lie on some path from `start` to one of `ends`."""
    is_new = table >= 0
    is_new[:, 1:] &= table[:, 1:] != table[:, :-1]  # neighbouring columns mostly agree
    pairs = np.unique(np.nonzero(is_new)[0] * len(table) + table[is_new])
    after: list[list[int]] = [[] for _ in range(len(table))]
    before: list[list[int]] = [[] for _ in range(len(table))]
    for source, target in zip((pairs // len(table)).tolist(), (pairs % len(table)).tolist(), strict=True):
        after[source].append(target)
        before[target].append(source)
    return _reachable(after, [start]) & _reachable(before, ends)


def renumbered(table: np.ndarray, kept: list[int]) -> np.ndarray:
    """The table of these states alone, in this order."""
    numbers = np.full(len(table) + 1, -1, np.int32)
    numbers[kept] = range(len(kept))
    return numbers[table[kept]]


def minimal(automaton: Automaton) -> Automaton:
    """Merges states with the same future, by Moore's refinement: an expression spells an array's item twice.

    An automaton that does not settle soon is a long count, which merging would not shorten much, and is left as it is.
    """
    first_bytes, byte_class = distinct(automaton.table.T)
    table = automaton.table[:, first_bytes]
    first, kinds = distinct(automaton.accepts[:, None])
    for _ in range(max(REFINEMENTS, REFINED_STATES // len(table))):
        targets, count = np.append(kinds, np.int32(-1))[table], len(first)
        first, kinds = distinct(np.column_stack([kinds, targets]))
        if len(first) == count:
            return Automaton(targets[first][:, byte_class], automaton.accepts[first])
    return automaton


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind, and each row's kind. Kinds are numbered as they appear."""
    numbers: dict[bytes, int] = {}
    kinds = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows], np.int32)
    return np.unique(kinds, return_index=True)[1], kinds


def spliced(outer: Automaton, gaps: Iterable[tuple[int, Automaton, int]]) -> Automaton:
    """`outer`, in which each gap leads from a state, through a text of another automaton, to a state.

    The same automaton before the same state is copied once.
    """
    tables, size = [outer.table], len(outer.table)
    starts: dict[tuple[int, int], int] = {}
    jumps: dict[int, set[int]] = defaultdict(set)  # they read no byte
    for source, inner, target in gaps:
        if (id(inner), target) not in starts:
            starts[id(inner), target] = size
            check_states(size + len(inner.table))
            tables.append(np.where(inner.table < 0, -1, inner.table + size))
            for state in np.flatnonzero(inner.accepts).tolist():
                jumps[size + state].add(target)
            size += len(inner.table)
        jumps[source].add(starts[id(inner), target])
    accepts = np.pad(outer.accepts, (0, size - len(outer.table)))
    whole = trimmed(_without_jumps(Automaton(np.concatenate(tables), accepts), jumps))
    check_states(len(whole.table))
    return whole


def _without_jumps(automaton: Automaton, jumps: dict[int, set[int]]) -> Automaton:
    """The subset construction, only where it is needed: a state with no jump keeps its row, and all their numbers."""
    size = len(automaton.table)
    jumps_from = [jumps.get(state, ()) for state in range(size)]
    subsets = [frozenset([state]) for state in jumps]
    numbers = dict(zip(subsets, jumps, strict=True))
    rows, accepts = [], []
    for subset in subsets:  # the list grows
        members = sorted(_reachable(jumps_from, subset))
        choices = automaton.table[members]
        row = choices.max(0)
        is_disputed = ((choices >= 0) & (choices != row)).any(0)
        for byte, column in zip(np.flatnonzero(is_disputed), choices.T[is_disputed].tolist(), strict=True):
            targets = frozenset(column) - {-1}
            if targets not in numbers:
                numbers[targets] = size + len(subsets) - len(jumps)
                subsets.append(targets)
                check_states(len(subsets))
            row[byte] = numbers[targets]
        rows.append(row)
        accepts.append(automaton.accepts[members].any())
    added = len(subsets) - len(jumps)
    result = Automaton(np.pad(automaton.table, ((0, added), (0, 0))), np.pad(automaton.accepts, (0, added)))
    changed = [numbers[subset] for subset in subsets]
    result.table[changed] = np.array(rows, np.int32).reshape(-1, 256)
    result.accepts[changed] = accepts
    return result


def _reachable(edges: Sequence[Iterable[int]], starts: Iterable[int]) -> set[int]:
    seen = set(starts)
    pending = list(seen)
    while pending:
        for state in edges[pending.pop()]:
            if state not in seen:
                seen.add(state)
                pending.append(state)
    return seen


def _bytes(is_member: np.ndarray) -> bytes:
    return bytes(np.flatnonzero(is_member).tolist())
