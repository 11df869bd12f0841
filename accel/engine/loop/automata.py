"""Keeps the automata of constrained requests in tables of fixed size, so that a new schema compiles no program.

An automaton is copied to the device once, and stays there until its place is needed.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Set
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel.engine.compile import jit
from accel.text.constraint import FORCED_STATES, MAX_TABLE_ENTRIES, Constraint
from accel_kernels import Constraints

MAX_AUTOMATA = 64
UPLOAD_ENTRIES = 1 << 15  # `next_state` is written in pieces of this one size, so one program writes them all


class _Place(NamedTuple):
    row: int  # in `token_class`
    start: int  # in `next_state`


class Automata:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._places: OrderedDict[Constraint, _Place] = OrderedDict()  # the least recently used first
        self._end = 0  # of the part of `next_state` that has been given out
        self._tables: Constraints | None = None
        self._uploaded: dict[Constraint, _Place] = {}  # what `_tables` holds
        self._forced: tuple[dict[Constraint, _Place], jax.Array] | None = None  # and the automata that it is of

    def load(self, constraint: Constraint, in_use: Set[Constraint | None]) -> int | None:
        """The automaton's row, or None if there is no room beside those `in_use`, which keep their rows."""
        if constraint not in self._places and not self._add(constraint, in_use):
            return None
        self._places.move_to_end(constraint)
        return self._places[constraint].row

    def tables(self, place: Callable[[Constraints], Constraints]) -> Constraints:
        """The tables with every loaded automaton in them. `place` puts arrays on the device.

        They are updated in place, which ends the use of those that an earlier call gave.
        """
        tables, self._tables = self._tables, None  # if this call is interrupted, the next starts afresh
        if tables is None:
            tables, self._uploaded = place(self._empty_tables()), {}
        new = {constraint: at for constraint, at in self._places.items() if self._uploaded.get(constraint) != at}
        for constraint, at in new.items():
            tables = _upload(tables, constraint, at)
        self._tables, self._uploaded = tables, dict(self._places)
        return tables

    def forced(self, place: Callable[[np.ndarray], jax.Array]) -> jax.Array:
        """(automata, states) each loaded automaton's forced tokens, on the device."""
        if self._forced is None or self._forced[0] != dict(self._places):
            tokens = np.full((MAX_AUTOMATA, FORCED_STATES), -1, np.int32)
            for constraint, at in self._places.items():
                tokens[at.row, : len(constraint.forced)] = constraint.forced
            self._forced = dict(self._places), place(tokens)
        return self._forced[1]

    def _add(self, constraint: Constraint, in_use: Set[Constraint | None]) -> bool:
        """Gives a constraint a place, if need be that of others which are not in use."""
        size = constraint.next_state.size
        busy = [other for other in self._places if other in in_use]
        if len(busy) == MAX_AUTOMATA or size + sum(other.next_state.size for other in busy) > MAX_TABLE_ENTRIES:
            return False
        if self._end + size > MAX_TABLE_ENTRIES:
            self._keep_only(busy)
        elif len(self._places) == MAX_AUTOMATA:
            oldest = next(other for other in self._places if other not in in_use)
            del self._places[oldest]
        free_rows = set(range(MAX_AUTOMATA)) - {at.row for at in self._places.values()}
        self._append(constraint, min(free_rows))
        return True

    def _keep_only(self, constraints: list[Constraint]) -> None:
        """Moves these to the start of `next_state`, and forgets the rest."""
        rows = {constraint: self._places[constraint].row for constraint in constraints}
        self._places.clear()
        self._end = 0
        for constraint, row in rows.items():
            self._append(constraint, row)

    def _append(self, constraint: Constraint, row: int) -> None:
        start = self._end
        self._end += constraint.next_state.size
        self._places[constraint] = _Place(row, start)

    def _empty_tables(self) -> Constraints:
        return Constraints(
            token_class=np.zeros((MAX_AUTOMATA, self._vocab_size), np.uint16),
            classes=np.zeros(MAX_AUTOMATA, np.int32),
            start=np.zeros(MAX_AUTOMATA, np.int32),
            next_state=np.zeros(MAX_TABLE_ENTRIES, np.int32),
        )


def _upload(tables: Constraints, constraint: Constraint, at: _Place) -> Constraints:
    entries = constraint.next_state.reshape(-1)
    token_class = constraint.token_class.astype(np.uint16)
    with jax.enable_x64(False):
        tables = _write_row(tables, at.row, token_class, constraint.next_state.shape[1], at.start)
        for offset in range(0, len(entries), UPLOAD_ENTRIES):
            piece = entries[offset : offset + UPLOAD_ENTRIES]
            padded = np.pad(piece, (0, UPLOAD_ENTRIES - len(piece)))
            tables = _write_entries(tables, at.start + offset, padded, len(piece))
    return tables


@partial(jit, donate_argnums=0)
def _write_row(tables: Constraints, row: int, token_class: jax.Array, classes: int, start: int) -> Constraints:
    return tables._replace(
        token_class=jnp.asarray(tables.token_class).at[row].set(token_class),
        classes=jnp.asarray(tables.classes).at[row].set(classes),
        start=jnp.asarray(tables.start).at[row].set(start),
    )


@partial(jit, donate_argnums=0)
def _write_entries(tables: Constraints, start: int, entries: jax.Array, count: int) -> Constraints:
    """Writes the first `count` of `entries`. The others get an index past the end, and are dropped."""
    offsets = jnp.arange(len(entries))
    indices = jnp.where(offsets < count, start + offsets, len(tables.next_state))
    return tables._replace(next_state=jnp.asarray(tables.next_state).at[indices].set(entries, mode="drop"))
