"""Scores sequences on an engine's weights and pools. The host plans the next step while the device runs this one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel.engine.caller import Stats
from accel.engine.compile import compiler_options, jit
from accel.engine.engine import Engine
from accel.engine.loop.state import Counters
from accel.engine.planned.heads import Compared, Scored, compare_rows
from accel.engine.planned.planner import Step, plan_steps
from accel.engine.planned.runner import Runner, StepShape
from accel.engine.planned.tree import Span, Tree, build_tree
from accel_kernels.backend import on_cpu

Progress = Callable[[int, int], None]  # tokens computed, and their total
Head = Callable[[Sequence[Any], np.ndarray], Any]  # from each model's rows, and a target for each row


def score_spans(runner: Runner, spans: Sequence[Span], progress: Progress) -> Scored:
    """An entry for each scored token, span after span. The caller has checked ids and lengths."""
    engine = runner.engine
    with engine.turn:
        return _score([runner], spans, lambda hidden, ids: runner.head(engine.weights, hidden[0], ids), progress)


def compare_spans(runner: Runner, other: Runner, spans: Sequence[Span], progress: Progress) -> Compared:
    """Runs two models in lockstep on one plan, so that neither's logits are ever stored."""
    engines = runner.engine, other.engine
    head = jit(partial(compare_rows, (engines[0].model, engines[1].model)), compiler_options(engines[0].model))
    first, second = sorted(engines, key=id)  # in one order, or two threads could wait for each other
    with first.turn, second.turn:
        return _score([runner, other], spans, partial(head, [engine.weights for engine in engines]), progress)


def choose_shape(engines: Sequence[Engine]) -> StepShape:
    """The step that suits all of `engines`. Choices are a few tokens long, so it has more slots than generation."""
    rows = min(engine.sizes.budgets[-1] for engine in engines)
    max_chunk = min(engine.sizes.max_chunk for engine in engines)
    slots = min(engine.sizes.slots for engine in engines)
    if not any(engine.model.slot_stores for engine in engines):
        slots = max(slots, min(rows // 4, 512))
    for engine in engines:  # half the saved states are left for the points where branches wait to fork
        slots = min(slots, max(engine.sizes.saved_states // 2, 1)) if engine.model.recurrent else slots
    return StepShape(slots, (min(rows, slots * max_chunk),), max_chunk)


def _score(runners: Sequence[Runner], spans: Sequence[Span], head: Head, progress: Progress) -> Any:
    """Scores `spans` with their common prefixes shared. Those that come out NaN run again, each on its own.

    A token whose values are not finite may have spoiled a prefix that it shared with others.
    """
    results = _score_tree(runners, spans, head, progress, shares=True)
    lengths = np.array([len(span.tokens) - span.first for span in spans])
    is_nan = np.any([np.isnan(column) for column in results], axis=0)
    failed = np.logical_or.reduceat(is_nan, np.cumsum(lengths) - lengths)
    if failed.any() and len(spans) > 1:
        again = _score_tree(runners, list(compress(spans, failed)), head, progress, shares=False)
        for column, values in zip(results, again, strict=True):
            column[np.repeat(failed, lengths)] = values
    return results


def _score_tree(runners: Sequence[Runner], spans: Sequence[Span], head: Head, progress: Progress, shares: bool) -> Any:
    engines = [runner.engine for runner in runners]
    own_pools = [runner.borrow_pools() for runner in runners]
    pools = [pool for own in own_pools for pool in own]
    first_pools = [0, *accumulate(map(len, own_pools))]
    programs = [runner.program(()) for runner in runners]
    shape = choose_shape(engines)
    (rows,) = shape.budgets
    tree = build_tree(spans, forks=all(engine.model.can_share for engine in engines), shares=shares)
    stats = Stats(admitted=len(spans), sampled_rows=len(tree.nodes))
    stats.prefix_hit_tokens = sum(len(span.tokens) - 1 for span in spans) - tree.size
    blocks = _HeadBlocks(head, tree, size=128 if on_cpu() else 1024)

    with ExitStack() as stack:
        for runner, own in zip(runners, own_pools, strict=True):
            stack.enter_context(runner.writing(own))
        hidden: list[Any] = []
        for step in plan_steps(tree.roots, pools, shape.slots, rows, shape.max_chunk):
            progress(min(stats.live_rows, tree.size), tree.size)
            previous, hidden = hidden, []
            for runner, program, first_pool in zip(runners, programs, first_pools, strict=False):
                hidden.append(runner.run(program, step, shape, first_pool).hidden)
            blocks.add(step, hidden)
            jax.block_until_ready(previous)  # one step ahead is enough, and bounds the memory
            live_rows = sum(len(chunk.tokens) for chunk in step.chunks)
            stats.add(Counters(steps=1, computed_rows=rows, live_rows=live_rows, busy_slots=len(step.chunks)))
        results = blocks.finish()
    for engine in engines:
        engine.stats = stats
    return results


class _HeadBlocks:
    """Gathers the scored rows of many steps, so that the head reads its matrix once for each full block of them."""

    def __init__(self, head: Head, tree: Tree, size: int) -> None:
        self._head, self._tree, self._size = head, tree, size
        self._block: Any = None
        self._order: list[int] = []  # the tree's scores, as they were gathered
        self._results: list[Any] = []

    def add(self, step: Step, hidden: Sequence[Any]) -> None:
        """Takes the rows that are scored from each model's `hidden`, and runs the head on any block that they fill."""
        if self._block is None:
            self._block = jax.tree.map(lambda x: np.zeros((self._size, *x.shape[1:]), x.dtype), hidden)
        scores, rows = _scored_rows(self._tree, step)
        while len(rows):
            filled = len(self._order) % self._size
            count = min(self._size - filled, len(rows))
            sources = np.full(self._size, -1, np.int32)
            sources[filled : filled + count] = rows[:count]
            self._block = _gather(self._block, hidden, sources)
            self._order += scores[:count].tolist()
            scores, rows = scores[count:], rows[count:]
            if filled + count == self._size or len(self._order) == len(self._tree.nodes):
                targets = self._tree.targets[self._order[-filled - count :]]
                self._results.append(self._head(self._block, np.resize(targets, self._size)))

    def finish(self) -> Any:
        """The head's results for each scored token, span after span."""
        places = np.argsort(self._order)[self._tree.scores]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[places], *jax.device_get(self._results))


def _scored_rows(tree: Tree, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """The tree's scores whose nodes are new in a step, and the row of each."""
    scores, rows = [], []
    for chunk, new_rows in step.rows():
        own = np.arange(*np.searchsorted(tree.nodes, [chunk.new.start, chunk.new.stop]))
        scores.append(own)
        rows.append(tree.nodes[own] - chunk.new.start + new_rows.start)
    return np.concatenate(scores), np.concatenate(rows)


@jit
def _gather(block: Any, hidden: Any, sources: jax.Array) -> Any:
    """`block` with row `sources[i]` of `hidden` as its row i, wherever that is not -1."""
    return jax.tree.map(lambda old, new: jax.vmap(jnp.where)(sources >= 0, new[sources], old), block, hidden)
