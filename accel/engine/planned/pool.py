"""The host's allocator for one cache group: reference counts, copy-on-write and the prefix cache."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from accel.engine.pages import Pages, eviction_rank, first_visible
from accel.engine.sizes import ceil_div

EVERY_TOKEN = 1 << 30  # the page size of a pool of recurrent states: one row stands for all the tokens so far


class Pool:
    """Works on a copy of the group's records, so a plan that is never run has changed nothing.

    A table is an array with the page of each column, and -1 where it has none.
    """

    def __init__(self, records: Pages, clock: int, page_size: int, window: int | None, margin: int = 0) -> None:
        """A sliding group keeps the pages of `margin` more tokens than its window."""
        self.records = Pages(*map(np.array, records))
        self.references = self.records.pinned.copy()
        self.clock, self.page_size, self.window, self.margin = clock, page_size, window, margin

    @property
    def holds_states(self) -> bool:
        """Then a table has one column, and serves only for the very tokens that have been run."""
        return self.page_size == EVERY_TOKEN

    @cached_property
    def free(self) -> list[int]:
        """The pages that nothing holds, the next to be taken last. Most steps of a sequence never ask."""
        pages = np.flatnonzero(self.references == 0)[::-1]
        rank = eviction_rank(self.records, self.clock)
        return pages[np.argsort(rank[pages], kind="stable")].tolist()

    def empty_table(self, tokens: int) -> np.ndarray:
        return np.full(ceil_div(tokens, self.page_size), -1, np.int32)

    def first_column(self, cached: int) -> int:
        """The first page that a table must keep after `cached` tokens."""
        return first_visible(self.window, max(cached - self.margin, 0)) // self.page_size

    def columns_to_fill(self, table: np.ndarray, cached: int, count: int) -> range:
        """The columns that need a fresh page: those beyond the cached tokens, and a part-filled one that is shared."""
        column, offset = divmod(cached, self.page_size)
        is_own = offset > 0 and self.references[table[column]] == 1
        return range(column + int(is_own), ceil_div(cached + count, self.page_size))

    def can_fill(self, columns: range) -> bool:
        return not columns or len(columns) <= len(self.free)

    def fill(self, table: np.ndarray, columns: range, cached: int) -> list[tuple[int, int]]:
        """Makes a table writable from `cached` on. Returns the (source, destination) pages to copy first."""
        copies = []
        for column in columns:
            page = self.free.pop()
            self.references[page] = 1
            if table[column] >= 0:
                self.references[table[column]] -= 1
                copies.append((int(table[column]), page))
            table[column] = page
        self.records.depth[table[cached // self.page_size : columns.stop]] = -1
        return copies

    def fork(self, parent: np.ndarray, cached: int, tokens: int) -> np.ndarray:
        """A table for `tokens`, which shares the pages of the parent's first `cached`."""
        table = self.empty_table(tokens)
        columns = slice(self.first_column(cached), ceil_div(cached, self.page_size))
        table[columns] = parent[columns]
        self.references[table[columns]] += 1
        return table

    def adopt(self, found: np.ndarray, cached: int, tokens: int) -> np.ndarray:
        """As `fork`, from a table that `find` gave, whose pages may have been free."""
        vars(self).pop("free", None)
        return self.fork(found, cached, tokens)

    def release(self, table: np.ndarray) -> None:
        """Empties a table, or a slice of one. A freed page is the next to be taken, unless it has a key."""
        for page in table[table >= 0].tolist():
            free = self.free  # made, if need be, before this page counts as free
            self.references[page] -= 1
            if not self.references[page]:
                free.insert(len(free) if self.records.depth[page] < 0 else 0, page)
        table[:] = -1

    def find(self, keys: np.ndarray) -> np.ndarray:
        """A table of the published pages that hold the prompt with these `keys`."""
        table = np.full(len(keys), -1, np.int32)
        depth = self.records.depth
        found = np.flatnonzero((depth >= 0) & (depth < len(keys)))
        found = found[(self.records.key[found] == keys[depth[found]]).all(-1)]
        table[depth[found]] = found
        return table

    def publish(self, table: np.ndarray, keys: np.ndarray) -> None:
        """Makes a table's first pages findable by `keys`, and marks all its pages as just used."""
        self.records.used[table[table >= 0]] = self.clock
        columns = np.flatnonzero(table[: len(keys)] >= 0)
        self.records.key[table[columns]] = keys[columns]
        self.records.depth[table[columns]] = columns

    def withdraw(self) -> None:
        """Makes all the pages that were published through this pool unfindable."""
        self.records.depth[self.records.used == self.clock] = -1
