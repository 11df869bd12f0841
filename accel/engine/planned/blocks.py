"""Gathers the scored rows of many steps, so that a head reads its matrix once for each full block of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel.engine.compile import jit
from accel.engine.planned.planner import Step
from accel.engine.planned.tree import Tree

# From each model's rows, and equally many targets for each row, to arrays with an entry for each target.
Head = Callable[[Sequence[Any], np.ndarray], Any]


class HeadBlocks:
    """A query is one row of a block: a node of the tree, with up to `width` of the tokens that may follow it."""

    def __init__(self, head: Head, tree: Tree, size: int, width: int) -> None:
        self._head, self._tree, self._size, self._width = head, tree, size, width
        place_at_node = np.arange(len(tree.nodes)) - np.searchsorted(tree.nodes, tree.nodes)
        self._column = place_at_node % width  # of each of the tree's scores...
        self._query = np.cumsum(self._column == 0) - 1  # ...and its query
        self._nodes = tree.nodes[self._column == 0]  # of each query
        self._targets = np.zeros((len(self._nodes), width), np.int32)
        self._targets[self._query, self._column] = tree.targets
        self._block: Any = None
        self._order: list[int] = []  # the queries, as they were gathered
        self._results: list[Any] = []

    def add(self, step: Step, hidden: Sequence[Any]) -> None:
        """Takes the rows that are scored from each model's `hidden`, and runs the head on any block that they fill."""
        if self._block is None:
            self._block = jax.tree.map(lambda x: np.zeros((self._size, *x.shape[1:]), x.dtype), hidden)
        queries, rows = self._queries_of(step)
        while len(rows):
            filled = len(self._order) % self._size
            count = min(self._size - filled, len(rows))
            sources = np.full(self._size, -1, np.int32)
            sources[filled : filled + count] = rows[:count]
            self._block = _gather(self._block, hidden, sources)
            self._order += queries[:count].tolist()
            queries, rows = queries[count:], rows[count:]
            if filled + count == self._size or len(self._order) == len(self._nodes):
                targets = self._targets[self._order[-filled - count :]]
                self._results.append(self._head(self._block, np.resize(targets, self._size * self._width)))

    def finish(self) -> Any:
        """The head's results for each scored token, span after span."""
        places = np.argsort(self._order)[self._query] * self._width + self._column
        places = places[self._tree.scores]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[places], *jax.device_get(self._results))

    def _queries_of(self, step: Step) -> tuple[np.ndarray, np.ndarray]:
        """The queries whose nodes are new in a step, and the row of each."""
        queries, rows = [], []
        for chunk, new_rows in step.rows():
            own = np.arange(*np.searchsorted(self._nodes, [chunk.new.start, chunk.new.stop]))
            queries.append(own)
            rows.append(self._nodes[own] - chunk.new.start + new_rows.start)
        return np.concatenate(queries), np.concatenate(rows)


@jit
def _gather(block: Any, hidden: Any, sources: jax.Array) -> Any:
    """`block` with row `sources[i]` of `hidden` as its row i, wherever that is not -1."""
    return jax.tree.map(lambda old, new: jax.vmap(jnp.where)(sources >= 0, new[sources], old), block, hidden)
