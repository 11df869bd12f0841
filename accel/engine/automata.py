"""Keeps the automata of constrained requests in tables of fixed size, so that a new schema compiles no program."""

from __future__ import annotations

from collections.abc import Callable, Set

import numpy as np

from accel.engine.state import Constraints
from accel.text.constraint import MAX_TABLE_ENTRIES, Constraint

MAX_AUTOMATA = 16


class Automata:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._rows: dict[Constraint, int] = {}
        self._tables: Constraints | None = None

    def load(self, constraint: Constraint, in_use: Set[Constraint | None]) -> int | None:
        """The automaton's row, or None if there is no room beside those `in_use`, which keep their rows."""
        if constraint not in self._rows:
            kept = {other: row for other, row in self._rows.items() if other in in_use}
            entries = sum(other.next_state.size for other in (*kept, constraint))
            if len(kept) == MAX_AUTOMATA or entries > MAX_TABLE_ENTRIES:
                return None
            self._rows = kept | {constraint: min(set(range(MAX_AUTOMATA)) - set(kept.values()))}
            self._tables = None
        return self._rows[constraint]

    def tables(self, place: Callable[[Constraints], Constraints]) -> Constraints:
        """Built, and put on the device by `place`, only after a change."""
        if self._tables is None:
            shapes = (MAX_AUTOMATA, self._vocab_size), MAX_AUTOMATA, MAX_AUTOMATA, MAX_TABLE_ENTRIES
            tables, end = Constraints(*(np.zeros(shape, np.int32) for shape in shapes)), 0
            for constraint, row in self._rows.items():
                tables.token_class[row], tables.start[row] = constraint.token_class, end
                tables.classes[row] = constraint.next_state.shape[1]
                tables.next_state[end : (end := end + constraint.next_state.size)] = constraint.next_state.reshape(-1)
            self._tables = place(tables)
        return self._tables
