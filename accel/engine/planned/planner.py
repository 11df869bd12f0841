"""Packs branches of tokens into steps, and gives each step its pages.

A branch starts in the step after its parent has passed the fork, on the parent's pages. A page that both would write is
copied first.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from accel.engine.pages import resumable_columns
from accel.engine.planned.pool import Pool
from accel.engine.sizes import Sizes
from accel.errors import RequestError


@dataclass(eq=False)
class Branch:
    """A sequence whose outputs are wanted from position `start` on. Each such position is a numbered node."""

    tokens: np.ndarray  # int32; -1 - i stands for embeddings[i]
    start: int
    origin: int  # plus a position, the number of its node; lower numbers run first
    embeddings: Sequence[np.ndarray] = ()
    memory: tuple[Sequence[int], int] = (), 0  # the pages and rows of the encoding that it attends to
    keep: bool = False  # whether its pages outlive the plan
    keys: np.ndarray | None = None  # of its first pages, to publish as they are filled; no fork may start inside one
    forks: list[Branch] = field(default_factory=list)  # not yet started, the earliest last
    cached: int = 0  # falls back to 0 if its pages are taken
    reached: int = 0  # the most that `cached` has been
    tables: list[np.ndarray] = field(default_factory=list)  # for each pool; empty while it holds no page

    def __lt__(self, other: Branch) -> bool:
        return self.origin + self.start < other.origin + other.start


class Chunk(NamedTuple):
    """One branch's part in a step."""

    slot: int
    branch: Branch
    cached: int
    tokens: np.ndarray
    tables: list[np.ndarray]
    new: range  # its nodes, less those that are computed only to fill the cache

    @property
    def origin(self) -> int:
        return self.branch.origin


class Step(NamedTuple):
    chunks: list[Chunk]  # by slot
    copies: list[list[tuple[int, int]]]  # for each pool, the (source, destination) pages to copy first

    def rows(self) -> Iterator[tuple[Chunk, slice]]:
        """Each chunk, with the rows of the batch that hold its `new` nodes."""
        end = 0
        for chunk in self.chunks:
            end += len(chunk.tokens)
            yield chunk, slice(end - len(chunk.new), end)


def plan_steps(roots: Sequence[Branch], pools: Sequence[Pool], slots: int, rows: int, max_chunk: int) -> Iterator[Step]:
    """Yields steps of up to `rows` tokens until `roots` and all their forks have run. A branch keeps its slot."""
    ready = sorted(roots)  # a heap
    running: dict[int, Branch] = {}
    has_states = any(pool.holds_states for pool in pools)
    while ready or running:
        step = Step([], [[] for _ in pools])
        rows_left = rows
        for slot in [*running, *(slot for slot in range(slots) if slot not in running)]:
            if not rows_left or not (slot in running or ready):
                break
            branch = running.get(slot) or ready[0]
            count = min(len(branch.tokens) - branch.cached, rows_left, max_chunk)
            if branch.forks and has_states:  # a fork needs the state at the very token where it starts
                count = min(count, branch.forks[-1].start - branch.cached)
            while (full := _take_pages(pools, branch, count, step)) and not step.chunks:
                holders = [other for other in (*ready, *running.values()) if other.cached and other is not branch]
                if branch.keep or not holders:
                    raise pool_is_full(full)
                _drop_pages(pools, max(holders))
            if full:
                break
            if slot not in running:
                running[slot] = heapq.heappop(ready)
            rows_left -= count
            step.chunks.append(_next_chunk(slot, branch, count))
        step.chunks.sort(key=lambda chunk: chunk.slot)
        yield step

        for chunk in step.chunks:
            for fork in _advance(pools, chunk.branch, len(chunk.tokens)):
                heapq.heappush(ready, fork)
            if chunk.cached + len(chunk.tokens) == len(chunk.branch.tokens):
                del running[chunk.slot]


def resume(branch: Branch, keys: np.ndarray, pools: Sequence[Pool], sizes: Sizes) -> None:
    """Starts a branch that holds no page after as many of the pages with these `keys` as are published."""
    if not len(keys):
        return
    found = [pool.find(keys) for pool in pools]
    column = np.arange(len(keys))
    columns = int(((column + 1) * resumable_columns(sizes, found, column)).max())
    if columns:
        branch.cached = branch.reached = columns * sizes.page_size
        pairs = zip(pools, found, strict=True)
        branch.tables = [pool.adopt(table, branch.cached, len(branch.tokens)) for pool, table in pairs]


def pool_is_full(pool: Pool) -> RequestError:
    if pool.holds_states:
        return RequestError(
            f"open sequences and this call need more than the {len(pool.references)} saved states; "
            "close some sequences, or raise num_saved_states"
        )
    return RequestError(
        f"the pool is full: open sequences and this call need more than its {len(pool.references)} pages of "
        f"{pool.page_size} tokens; close some sequences, or raise num_pages"
    )


def _next_chunk(slot: int, branch: Branch, count: int) -> Chunk:
    end = branch.cached + count
    new = range(branch.origin + max(branch.start, branch.reached), branch.origin + end)
    tables = [table.copy() for table in branch.tables]
    return Chunk(slot, branch, branch.cached, branch.tokens[branch.cached : end], tables, new)


def _take_pages(pools: Sequence[Pool], branch: Branch, count: int, step: Step) -> Pool | None:
    """Gives a branch pages for `count` more tokens. If a pool has too few, it takes none, and returns that pool."""
    branch.tables = branch.tables or [pool.empty_table(len(branch.tokens)) for pool in pools]
    wanted = [
        pool.columns_to_fill(table, branch.cached, count) for pool, table in zip(pools, branch.tables, strict=True)
    ]
    for pool, columns in zip(pools, wanted, strict=True):
        if not pool.can_fill(columns):
            return pool
    for pool, table, columns, copies in zip(pools, branch.tables, wanted, step.copies, strict=True):
        copies += pool.fill(table, columns, branch.cached)
    return None


def _advance(pools: Sequence[Pool], branch: Branch, count: int) -> list[Branch]:
    """Moves a branch past `count` tokens, and returns the forks that can now start."""
    branch.cached += count
    branch.reached = max(branch.reached, branch.cached)
    pairs = list(zip(pools, branch.tables, strict=True))
    if branch.keys is not None:
        for pool, table in pairs:
            pool.publish(table, branch.keys[: branch.cached // pool.page_size])
    forks = []
    while branch.forks and branch.forks[-1].start <= branch.cached:
        fork = branch.forks.pop()
        fork.cached = fork.start
        fork.tables = [pool.fork(table, fork.start, len(fork.tokens)) for pool, table in pairs]
        forks.append(fork)
    if branch.cached == len(branch.tokens) and not branch.keep:
        _drop_pages(pools, branch)
    else:
        for pool, table in pairs:
            pool.release(table[: pool.first_column(branch.cached)])
    return forks


def _drop_pages(pools: Sequence[Pool], branch: Branch) -> None:
    for pool, table in zip(pools, branch.tables, strict=True):
        pool.release(table)
    branch.cached = 0
    branch.tables = []
