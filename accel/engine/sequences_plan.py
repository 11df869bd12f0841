"""Works out a call on sequences before any of it runs: its steps, and the pages that each step shares, copies or takes.

All of it is NumPy on copies, so a call that does not fit has changed nothing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from accel.engine.request import page_keys
from accel.engine.settings import KEY_WORDS, Sizes, ceil_div
from accel.engine.state import Pages
from accel.errors import RequestError


@dataclass(frozen=True, eq=False)
class History:
    """What a sequence holds. Its tokens are the truth: whatever is missing from the pools is computed from them again.

    No array is ever changed, so a fork is the same value under another handle.
    """

    tokens: np.ndarray  # int32; -1 - i stands for embeddings[i]
    embeddings: tuple[np.ndarray, ...]
    tables: tuple[np.ndarray, ...]  # for each group, the page of each column below `cached`; -1 behind a window
    cached: int = 0
    logits: np.ndarray | None = None  # after the last token
    from_file: bool = False  # then its pages are offered to no other request...
    floor: int = 0  # ...and they hold the windows of no shorter length than this

    @classmethod
    def empty(cls, sizes: Sizes) -> History:
        return cls(np.zeros(0, np.int32), (), (np.zeros(0, np.int32),) * len(sizes.pages))

    def uncached(self) -> History:
        return History(self.tokens, self.embeddings, tuple(table[:0] for table in self.tables), logits=self.logits)

    def extended(self, tokens: np.ndarray, embeddings: Sequence[np.ndarray]) -> History:
        """Negative `tokens` number `embeddings`, from -1 down."""
        if not len(tokens):
            return self
        tokens = np.concatenate([self.tokens, np.where(tokens < 0, tokens - len(self.embeddings), tokens)])
        return replace(self, tokens=tokens, embeddings=(*self.embeddings, *embeddings), logits=None)

    def cut(self, length: int, sizes: Sizes) -> History:
        """Its first `length` tokens. They are uncached if a window at that length needs pages that it gave up."""
        if length == len(self.tokens):
            return self
        tokens, cached = self.tokens[:length], min(length, self.cached)
        tables = tuple(table[: ceil_div(cached, sizes.page_size)] for table in self.tables)
        embeddings = self.embeddings[: np.count_nonzero(tokens < 0)]
        shorter = replace(self, tokens=tokens, embeddings=embeddings, tables=tables, cached=cached, logits=None)
        whole = cached >= max(self.floor, 1) and _has_windows(sizes, tables, cached)
        return shorter if whole else shorter.uncached()


def window_start(window: int | None, length: int) -> int:
    """The first position that the last of `length` tokens sees."""
    return 0 if window is None else max(length - window, 0)


def _has_windows(sizes: Sizes, tables: Sequence[np.ndarray], length: int) -> bool:
    end = ceil_div(length, sizes.page_size)
    return all(
        (table[window_start(window, length) // sizes.page_size : end] >= 0).all()
        for table, window in zip(tables, sizes.windows, strict=True)
    )


def references(sizes: Sizes, histories: Iterable[History]) -> list[np.ndarray]:
    """For each group, how many of `histories` hold each page."""
    tables = zip(*(history.tables for history in (History.empty(sizes), *histories)), strict=True)
    return [
        np.bincount(np.concatenate(group) + 1, minlength=count + 1)[1:].astype(np.int32)
        for group, count in zip(tables, sizes.pages, strict=True)
    ]


class Chunk(NamedTuple):
    row: int
    start: int
    end: int
    tables: tuple[np.ndarray, ...]


class Step(NamedTuple):
    chunks: list[Chunk]
    copies: list[np.ndarray]  # for each group, (source, target) pages to copy first


@dataclass
class Planner:
    """Updates `pages`, which are the host's own copies, and whose `pinned` counts the histories that it is given."""

    sizes: Sizes
    pages: Sequence[Pages]
    clock: int
    shares_prefixes: bool
    steps: list[Step] = field(default_factory=list)

    def plan(self, histories: Sequence[History], starts: Sequence[int]) -> list[History]:
        """The histories as they will be after `steps`, in which each runs at least its tokens from `starts` on."""
        rows = [self._with_prefix(history, start) for history, start in zip(histories, starts, strict=True)]
        rows = [replace(row, cached=min(row.cached, start)) for row, start in zip(rows, starts, strict=True)]
        pending = deque(index for index, row in enumerate(rows) if row.cached < len(row.tokens))
        while pending:
            spans: list[tuple[int, int]] = []
            room = self.sizes.budgets[-1]
            while pending and room and len(spans) < self.sizes.slots:
                row = rows[pending[0]]
                end = min(len(row.tokens), row.cached + room)
                spans.append((pending.popleft() if end == len(row.tokens) else pending[0], end))
                room -= end - row.cached
            self._step(rows, spans)
        return rows

    def take(self, group: int, count: int) -> np.ndarray:
        """Free pages in the order of the loop's allocator: those without a key, then the oldest, the deepest first."""
        pages = self.pages[group]
        if not count:
            return np.zeros(0, np.int32)
        free = np.flatnonzero(pages.pinned == 0)
        if len(free) < count:
            raise RequestError(
                f"the pool is full: open sequences and this call need more than its {len(pages.pinned)} pages of "
                f"{self.sizes.page_size} tokens; close some sequences, or raise num_pages"
            )
        taken = free[np.lexsort((-pages.depth[free], pages.used[free], pages.depth[free] >= 0))[:count]]
        pages.pinned[taken], pages.depth[taken] = 1, -1
        return taken.astype(np.int32)

    def discard(self, index: int, row: History) -> History:
        """Row `index` of the plan with no pages. Those that the plan wrote for it can no longer be found by others."""
        size = self.sizes.page_size
        for chunk in (chunk for step in self.steps for chunk in step.chunks if chunk.row == index):
            for pages, table in zip(self.pages, chunk.tables, strict=True):
                pages.depth[table[chunk.start // size :]] = -1
        return self._moved(row, row.uncached().tables, 0).uncached()

    def _step(self, rows: list[History], spans: list[tuple[int, int]]) -> None:
        groups = [self._make_writable(group, rows, spans) for group in range(len(self.pages))]
        chunks = [
            Chunk(index, rows[index].cached, end, tuple(tables[slot] for tables, _ in groups))
            for slot, (index, end) in enumerate(spans)
        ]
        self.steps.append(Step(chunks, [copies for _, copies in groups]))
        for index, _, end, tables in chunks:
            row = replace(rows[index], tables=tables, cached=end)
            if end == len(row.tokens):
                self._publish(row)
            rows[index] = self._slide(row)

    def _make_writable(
        self, group: int, rows: list[History], spans: list[tuple[int, int]]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Tables that reach the end of each span. A page that is partly filled is copied unless it has one holder."""
        pages, size, kept, sources = self.pages[group], self.sizes.page_size, [], []
        for index, _ in spans:
            table, source = rows[index].tables[group], -1
            if rows[index].cached < len(table) * size:
                if pages.pinned[table[-1]] > 1:
                    pages.pinned[table[-1]] -= 1
                    table, source = table[:-1], table[-1]
                else:
                    pages.depth[table[-1]] = -1
            kept.append(table)
            sources.append(source)
        ends = np.cumsum([ceil_div(end, size) - len(table) for (_, end), table in zip(spans, kept, strict=True)])
        added = np.split(self.take(group, ends[-1]), ends[:-1])
        copies = [(source, new[0]) for source, new in zip(sources, added, strict=True) if source >= 0]
        tables = [np.concatenate(pair) for pair in zip(kept, added, strict=True)]
        return tables, np.array(copies, np.int32).reshape(-1, 2)

    def _slide(self, row: History) -> History:
        """Gives up the pages behind each window, but for one, which keeps a short rewind free."""
        if not any(self.sizes.windows):
            return row
        tables = []
        for table, window in zip(row.tables, self.sizes.windows, strict=True):
            first = window_start(window, row.cached) // self.sizes.page_size - 1
            tables.append(np.where(np.arange(len(table)) < first, np.int32(-1), table))
        return self._moved(row, tables, row.cached)

    def _moved(self, row: History, tables: Sequence[np.ndarray], cached: int) -> History:
        for pages, old, new in zip(self.pages, row.tables, tables, strict=True):
            pages.pinned[old[old >= 0]] -= 1
            pages.pinned[new[new >= 0]] += 1
        return replace(row, tables=tuple(tables), cached=cached)

    def _shareable(self, row: History, length: int) -> int:
        """Whole pages below `length` that are known by their token ids alone."""
        if row.from_file or not self.shares_prefixes:
            return 0
        first_embedding = int(np.argmax(row.tokens < 0)) if row.embeddings else length
        return min(length, first_embedding) // self.sizes.page_size

    def _keys(self, row: History, columns: int) -> np.ndarray:
        size = self.sizes.page_size
        return page_keys(row.tokens[: columns * size], size, b"").reshape(-1, KEY_WORDS)

    def _publish(self, row: History) -> None:
        """Lets later prompts and sequences find the row's whole pages."""
        columns = self._shareable(row, row.cached)
        for pages, table in zip(self.pages, row.tables, strict=True):
            pages.used[table[table >= 0]] = self.clock
            new = np.flatnonzero((table[:columns] >= 0) & (pages.depth[table[:columns]] < 0))
            if len(new):
                pages.key[table[new]], pages.depth[table[new]] = self._keys(row, columns)[new], new

    def _with_prefix(self, row: History, start: int) -> History:
        """Moves the row on over the published pages that hold its tokens before `start`."""
        size = self.sizes.page_size
        own, wanted = row.cached // size, self._shareable(row, start)
        if wanted <= own:
            return row
        keys, tables = self._keys(row, wanted), []
        for pages, table in zip(self.pages, row.tables, strict=True):
            candidates = np.flatnonzero((pages.depth >= own) & (pages.depth < wanted))
            found = candidates[(pages.key[candidates] == keys[pages.depth[candidates]]).all(-1)]
            tables.append(np.concatenate([table[:own], np.full(wanted - own, -1, np.int32)]))
            tables[-1][pages.depth[found]] = found
        for columns in range(wanted, own, -1):
            if _has_windows(self.sizes, tables, columns * size):
                return self._slide(self._moved(row, [table[:columns] for table in tables], columns * size))
        return row
