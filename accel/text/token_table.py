"""From an automaton over bytes to the engine's table over classes of tokens.

A token acts as a function from states to states, and a vocabulary has few different ones. They are found by composing
functions a byte at a time, so nothing of the size of states x vocabulary is ever formed.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from accel.errors import RequestError
from accel.text.automata import TooLargeError, distinct, on_paths, renumbered
from accel.text.constraint import FORCED_STATES, MAX_CLASSES, MAX_TABLE_ENTRIES, Constraint

MAX_WORKING_ENTRIES = 4 * MAX_TABLE_ENTRIES  # the beginnings of tokens have functions too
MOST_BEGINNINGS = 32  # tokens that begin one forced text


class TokenTables:
    def __init__(self, tokens: Sequence[bytes], eos_ids: Sequence[int]) -> None:
        self._eos_ids = [token for token in eos_ids if token < len(tokens)]
        self._tokens = tokens
        self._data = np.frombuffer(b"".join(tokens), np.uint8)
        self._lengths = np.array([len(token) for token in tokens])
        self._starts = np.cumsum(self._lengths) - self._lengths

    def build(self, by_byte: np.ndarray, accepts: np.ndarray) -> Constraint:
        """`by_byte` is (states, 256), with -1 for no next state. State 0 is the start."""
        first_bytes, byte_class = distinct(by_byte.T)
        table = by_byte[:, first_bytes]
        functions, token_class = self._functions(table, byte_class)
        token_class[self._eos_ids] = len(functions)
        used, token_class = np.unique(token_class, return_inverse=True)

        # The end token leads to one more state, which allows nothing else. Until here the dead state had its number.
        end = len(table)
        table = np.full((end + 1, len(used)), -1, np.int32)
        for column, function in enumerate(used):
            if function == len(functions):
                table[np.append(accepts, True), column] = end
            else:
                targets = functions[function].astype(np.int32)
                table[:, column] = np.where(targets == end, -1, targets)
        table = _without_dead_ends(table)
        columns, merged = distinct(table.T)
        if (entries := len(table) * len(columns)) > MAX_TABLE_ENTRIES:
            raise TooLargeError(
                f"its table has {len(table):,} states x {len(columns):,} classes of tokens = {entries:,} entries, "
                f"and the most is {MAX_TABLE_ENTRIES:,}"
            )
        if len(columns) > MAX_CLASSES:
            raise TooLargeError(f"its table has {len(columns):,} classes of tokens, and the most is {MAX_CLASSES:,}")
        narrow = merged.astype(np.min_scalar_type(len(columns) - 1))  # mostly a byte, so the cache holds more tables
        token_class, table = narrow[token_class], np.ascontiguousarray(table[:, columns])
        return Constraint(token_class, table, self._forced(token_class, table))

    def _forced(self, token_class: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Where only one text can follow, a model nearly always writes it with the longest token."""
        allowed = table[:FORCED_STATES] >= 0
        sizes = np.bincount(token_class, minlength=allowed.shape[1])
        members = np.split(np.argsort(token_class, kind="stable"), np.cumsum(sizes)[:-1])
        forced = np.full(len(allowed), -1, np.int32)
        for state in np.flatnonzero(allowed @ sizes <= MOST_BEGINNINGS):
            ids = [token for kind in np.flatnonzero(allowed[state]) for token in members[kind].tolist()]
            texts = [self._tokens[token] for token in ids]
            longest = max(texts, key=len)
            if set(ids).isdisjoint(self._eos_ids) and all(map(longest.startswith, texts)):
                forced[state] = ids[texts.index(longest)]
        return forced

    def _functions(self, table: np.ndarray, byte_class: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The different functions, over the states and a last, dead one; and each token's. Function 0 only kills."""
        dead, width = table.shape
        by_class = np.pad(np.where(table < 0, dead, table), ((0, 1), (0, 0)), constant_values=dead)
        by_class = np.ascontiguousarray(by_class.T, np.uint16)
        functions = [np.full(dead + 1, dead, np.uint16), np.arange(dead + 1, dtype=np.uint16)]
        numbers, composed = {function.tobytes(): n for n, function in enumerate(functions)}, dict[int, int]()

        def compose(pair: int) -> int:
            if pair not in composed:
                data = by_class[pair % width].take(functions[pair // width]).tobytes()
                composed[pair] = numbers.setdefault(data, len(functions))
                if composed[pair] == len(functions):
                    functions.append(np.frombuffer(data, np.uint16))
                if len(functions) * dead > MAX_WORKING_ENTRIES:
                    raise TooLargeError(
                        f"its table has {dead:,} states x over {len(functions):,} classes of tokens, and the most is "
                        f"{MAX_TABLE_ENTRIES:,} entries"
                    )
            return composed[pair]

        current, offset = (self._lengths > 0).astype(np.int64), 0
        live = np.flatnonzero(current)
        while len(live):
            pairs = current[live] * width + byte_class[self._data[self._starts[live] + offset]]
            pairs, inverse = np.unique(pairs, return_inverse=True)
            current[live], offset = np.array(list(map(compose, pairs.tolist())))[inverse], offset + 1
            live = live[(current[live] > 0) & (self._lengths[live] > offset)]
        return functions, current


def _without_dead_ends(table: np.ndarray) -> np.ndarray:
    """Keeps the states on some path of tokens from the first state to the last."""
    kept = sorted(on_paths(table, 0, [len(table) - 1]))
    if not kept:
        raise RequestError("no text that it allows can be written with this model's tokens")
    return renumbered(table, kept)
