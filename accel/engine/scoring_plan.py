"""Plans a scoring run on the host. Nothing is sampled, so every step is known before the first one runs.

The sequences form a tree in which each distinct prefix is one node, computed once. A branch starts in the step after
its parent has passed the fork, on the parent's pages; a page that both would write is copied first.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from accel.engine.settings import ceil_div


class Span(NamedTuple):
    """A sequence whose tokens from index `first` on are scored. Its last token is never fed to the model."""

    tokens: np.ndarray  # int32
    first: int  # at least 1


@dataclass(eq=False)
class Branch:
    """The positions of `tokens` from `start` on. Those before them belong to its ancestors."""

    tokens: np.ndarray
    start: int
    origin: int  # plus a position, the number of its node; branches are numbered depth first
    forks: list[Branch] = field(default_factory=list)  # not yet started, the earliest last
    cached: int = 0  # falls back to 0 if its pages are taken
    reached: int = 0  # the most that `cached` has been
    tables: list[np.ndarray] = field(default_factory=list)  # for each pool, -1 where it has no page; empty if none

    def __lt__(self, other: Branch) -> bool:
        return self.origin + self.start < other.origin + other.start


class Tree(NamedTuple):
    roots: list[Branch]
    size: int  # in nodes
    nodes: np.ndarray  # each distinct question to the model is a node, in ascending order...
    targets: np.ndarray  # ...and a token that may follow it
    questions: np.ndarray  # for each scored token, span after span, its question


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differ = np.flatnonzero(a[:length] != b[:length])
    return int(differ[0]) if len(differ) else length


def build_tree(spans: Sequence[Span], forks: bool, shares: bool = True) -> Tree:
    """Without `forks`, an input shares work only with one that contains all of it; without `shares`, with none."""
    roots: list[Branch] = []
    path: list[Branch] = []  # the branches that hold the previous input
    size, nodes = 0, [np.empty(0, np.int64)] * len(spans)
    # In descending order an input has its longest match in the one before, and comes after all that extend it.
    for index in sorted(range(len(spans)), key=lambda i: spans[i].tokens[:-1].tobytes(), reverse=True):
        tokens, first = spans[index].tokens[:-1], spans[index].first - 1
        shared = common_prefix(tokens, path[-1].tokens) if path and shares else 0
        if shared < len(tokens) and not forks:
            shared = 0
        while path and path[-1].start >= shared:
            path.pop()
        if shared < len(tokens):
            branch = Branch(tokens, shared, size - shared, reached=shared)
            (path[-1].forks if path else roots).append(branch)
            path.append(branch)
            size += len(tokens) - shared
        ends = [*(branch.start for branch in path[1:]), len(tokens)]
        owned = (
            b.origin + np.arange(max(b.start, first), end) for b, end in zip(path, ends, strict=True) if end > first
        )
        nodes[index] = np.concatenate(list(owned))
    targets = np.concatenate([span.tokens[span.first :] for span in spans])
    keys, questions = np.unique(np.concatenate(nodes).astype(np.int64) << 32 | targets, return_inverse=True)
    return Tree(roots, size, keys >> 32, keys.astype(np.int32), questions)


class Pool:
    """Reference counts for the pages of one cache group that scoring may write."""

    def __init__(self, pages: np.ndarray, page_size: int, window: int | None) -> None:
        """`pages` are taken in their order, and a freed one before a new one, so that few are touched."""
        self.page_size, self.window = page_size, window
        self.free: list[int] = pages[::-1].tolist()
        self.references = np.zeros(pages.max(initial=0) + 1, np.int32)
        self.written: set[int] = set()

    def table(self, tokens: int) -> np.ndarray:
        return np.full(ceil_div(tokens, self.page_size), -1, np.int32)

    def columns_to_fill(self, table: np.ndarray, cached: int, count: int) -> range:
        """The columns that need a fresh page: those beyond the cached tokens, and a part-filled one that is shared."""
        column, offset = divmod(cached, self.page_size)
        is_own = offset > 0 and self.references[table[column]] == 1
        return range(column + int(is_own), ceil_div(cached + count, self.page_size))

    def fill(self, table: np.ndarray, columns: range) -> Iterator[tuple[int, int]]:
        """Yields the (source, destination) of a copy that must come before the step."""
        for column in columns:
            shared, table[column] = table[column], (page := self.free.pop())
            self.references[page] = 1
            self.written.add(page)
            if shared >= 0:
                self.references[shared] -= 1
                yield shared, page

    def fork(self, parent: np.ndarray, branch: Branch) -> np.ndarray:
        table = self.table(len(branch.tokens))
        columns = slice(self.first_visible(branch.start), ceil_div(branch.start, self.page_size))
        table[columns] = parent[columns]
        self.references[table[columns]] += 1
        return table

    def first_visible(self, cached: int) -> int:
        return 0 if self.window is None else max(cached + 1 - self.window, 0) // self.page_size

    def release(self, columns: np.ndarray) -> None:
        pages = columns[columns >= 0]
        self.references[pages] -= 1
        self.free += pages[self.references[pages] == 0].tolist()
        columns[:] = -1


class Chunk(NamedTuple):
    """One branch's part in a step. `tables` are valid only until the next step is drawn."""

    slot: int
    cached: int
    tokens: np.ndarray
    tables: list[np.ndarray]
    origin: int
    new: range  # its nodes, but for those that are computed only to refill the cache


class Step(NamedTuple):
    chunks: list[Chunk]  # by slot
    copies: list[list[tuple[int, int]]]  # for each pool


def plan_steps(roots: Sequence[Branch], pools: Sequence[Pool], slots: int, rows: int, chunk: int) -> Iterator[Step]:
    """Each input must fit the pools by itself. A branch keeps its slot until it ends."""
    ready, running = list(roots), dict[int, Branch]()
    while ready or running:
        step, room = Step([], [[] for _ in pools]), rows
        for slot in [*running, *(slot for slot in range(slots) if slot not in running)]:
            if not room or not (slot in running or ready):
                break
            branch = running.get(slot) or ready[0]
            count = min(len(branch.tokens) - branch.cached, room, chunk)
            while not (fits := _take_pages(pools, branch, count, step)) and not step.chunks:
                holders = (other for other in (*ready, *running.values()) if other.cached and other is not branch)
                _drop_pages(pools, max(holders))
            if not fits:
                break
            if slot not in running:
                running[slot] = heapq.heappop(ready)
            end, room = branch.cached + count, room - count
            new = range(branch.origin + branch.reached, branch.origin + end)
            tokens = branch.tokens[branch.cached : end]
            step.chunks.append(Chunk(slot, branch.cached, tokens, branch.tables, branch.origin, new))
        step.chunks.sort(key=lambda part: part.slot)
        yield step

        for part in step.chunks:
            branch = running[part.slot]
            branch.cached += len(part.tokens)
            branch.reached = max(branch.reached, branch.cached)
            while branch.forks and branch.forks[-1].start <= branch.cached:
                child = branch.forks.pop()
                child.cached = child.start
                child.tables = [pool.fork(table, child) for pool, table in zip(pools, branch.tables, strict=True)]
                heapq.heappush(ready, child)
            if branch.cached == len(branch.tokens):
                _drop_pages(pools, running.pop(part.slot))
            else:
                for pool, table in zip(pools, branch.tables, strict=True):
                    pool.release(table[: pool.first_visible(branch.cached)])


def _take_pages(pools: Sequence[Pool], branch: Branch, count: int, step: Step) -> bool:
    branch.tables = branch.tables or [pool.table(len(branch.tokens)) for pool in pools]
    pairs = list(zip(pools, branch.tables, strict=True))
    wanted = [pool.columns_to_fill(table, branch.cached, count) for pool, table in pairs]
    if any(len(columns) > len(pool.free) for pool, columns in zip(pools, wanted, strict=True)):
        return False
    for (pool, table), columns, copies in zip(pairs, wanted, step.copies, strict=True):
        copies += pool.fill(table, columns)
    return True


def _drop_pages(pools: Sequence[Pool], branch: Branch) -> None:
    for pool, table in zip(pools, branch.tables, strict=True):
        pool.release(table)
    branch.cached, branch.tables = 0, []
