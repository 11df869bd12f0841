"""Scores sequences on an engine's weights and pools. The host plans the next call while the device runs this one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

import jax
import numpy as np

from accel.decoder import Packed
from accel.engine.compile import jit
from accel.engine.engine import Engine
from accel.engine.run import Stats
from accel.engine.scoring_plan import Pool, Span, Step, Tree, build_tree, plan_steps
from accel.engine.scoring_programs import Compared, Scored, Steps, compare_rows, run_steps, score_rows
from accel_kernels.backend import on_cpu

CALL_ROWS, CALL_STEPS = 8192, 16  # the most in one device call, whose trunk outputs are all kept for the head

Progress = Callable[[int, int], None]  # tokens computed, and their total


class Shapes(NamedTuple):
    steps: int
    rows: int
    slots: int
    chunk: int
    questions: int  # of one call of the head


def choose_shapes(engines: Sequence[Engine]) -> Shapes:
    """What suits all of `engines`. Choices are a few tokens long, so a step needs more slots than generation has."""
    rows, chunk = min(x.sizes.budgets[-1] for x in engines), min(x.sizes.max_chunk for x in engines)
    slots = min(max(x.sizes.slots, min(rows // 4, 512)) if x.model.groups else x.sizes.slots for x in engines)
    rows = min(rows, slots * chunk)
    steps = min(max(CALL_ROWS // rows, 1), CALL_STEPS)
    return Shapes(steps, rows, slots, chunk, min(steps * rows, 128 if on_cpu() else 1024))


def empty_steps(engine: Engine, shapes: Shapes) -> Steps:
    def filled(value: int, *shape: int) -> np.ndarray:
        return np.full((shapes.steps, *shape), value, np.int32)

    groups = engine.model.groups
    slots = shapes.slots if groups else engine.sizes.slots  # a dense cache has a row for each of the engine's
    tables = tuple(filled(-1, slots, engine.sizes.columns) for _ in groups)
    packed: Any = (filled(0, shapes.rows), filled(0, shapes.rows), filled(0, slots), filled(0, slots), tables)
    return Steps(np.zeros((), np.int32), Packed(*packed), tuple(filled(-1, slots, 2) for _ in groups))


class Programs(NamedTuple):
    trunk: Any
    head: Any


def programs(engine: Engine) -> Programs:
    """Kept on the engine, so that they live just as long."""
    if engine.scoring is None:
        model = engine.model
        shardings = model.mesh and (None, jax.tree.map(lambda x: x.sharding, engine.state.cache))
        trunk = jit(model, partial(run_steps, model), donate_argnums=1, out_shardings=shardings)
        engine.scoring = Programs(trunk, jit(model, partial(score_rows, model)))
    return engine.scoring


def score_spans(engine: Engine, spans: Sequence[Span], progress: Progress) -> Scored:
    """An entry for each scored token, span after span. The caller has checked ids and lengths."""
    with engine.turn:
        engine.claim_memory()
        head = programs(engine).head
        return _run([engine], spans, lambda hidden, *asked: head(engine.weights, hidden[0], *asked), progress)


def compare_spans(engine: Engine, other: Engine, spans: Sequence[Span], progress: Progress) -> Compared:
    """Two models in lockstep on one plan, so that neither's logits are ever stored."""
    head = jit(engine.model, partial(compare_rows, (engine.model, other.model)))
    first, second = sorted((engine, other), key=id)  # in one order, or two threads could wait for each other
    with first.turn, second.turn:
        engine.claim_memory()
        other.claim_memory()
        return _run([engine, other], spans, partial(head, (engine.weights, other.weights)), progress)


@dataclass
class _Loan:
    engine: Engine
    cache: Any
    pools: list[Pool]

    def run(self, steps: Steps) -> Any:
        hidden, self.cache = programs(self.engine).trunk(self.engine.weights, self.cache, steps)
        return hidden


@contextmanager
def _borrowed(engine: Engine) -> Iterator[_Loan]:
    """Open sequences keep their pages. Cached prefixes are overwritten last, the oldest first."""
    state, pools = engine.borrow(), []
    records = jax.device_get(state.pages)
    for group, window in zip(records, engine.sizes.windows, strict=True):
        order = np.lexsort((-group.depth, group.used, group.depth >= 0))
        pools.append(Pool(order[group.pinned[order] == 0], engine.sizes.page_size, window))
    loan = _Loan(engine, state.cache, pools)
    try:
        yield loan
    finally:
        pages = tuple(
            group._replace(depth=np.where(np.isin(np.arange(len(group.depth)), list(pool.written)), -1, group.depth))
            for group, pool in zip(records, pools, strict=True)
        )
        try:
            cache = jax.block_until_ready(loan.cache)
        except (RuntimeError, KeyboardInterrupt):  # a call failed, or was left, after the cache had been donated
            engine.give_back(None)
            raise
        engine.give_back(state._replace(cache=cache, pages=pages))


def _run(engines: Sequence[Engine], spans: Sequence[Span], head: Callable[..., Any], progress: Progress) -> Any:
    """Scores `spans` with their common prefixes shared. Those that come out NaN run again, each on its own.

    A token whose values are not finite may have spoiled a prefix that it shared with others; see `finite`.
    """
    results = _run_tree(engines, spans, head, progress, shares=True)
    lengths = np.array([len(span.tokens) - span.first for span in spans])
    is_nan = np.any([np.isnan(column) for column in results], axis=0)
    failed = np.logical_or.reduceat(is_nan, np.cumsum(lengths) - lengths)
    if failed.any() and len(spans) > 1:
        again = _run_tree(engines, list(compress(spans, failed)), head, progress, shares=False)
        for column, values in zip(results, again, strict=True):
            column[np.repeat(failed, lengths)] = values
    return results


def _run_tree(
    engines: Sequence[Engine], spans: Sequence[Span], head: Callable[..., Any], progress: Progress, shares: bool
) -> Any:
    shapes = choose_shapes(engines)
    tree = build_tree(spans, forks=all(x.model.groups for x in engines), shares=shares)
    stats = Stats(admitted=len(spans), prefix_hit_tokens=sum(len(span.tokens) - 1 for span in spans) - tree.size)
    asked: list[np.ndarray] = []
    answers: list[Any] = []
    with ExitStack() as stack, jax.enable_x64(False):
        loans = [stack.enter_context(_borrowed(engine)) for engine in engines]
        pools = [pool for loan in loans for pool in loan.pools]
        plan, previous = plan_steps(tree.roots, pools, shapes.slots, shapes.rows, shapes.chunk), None
        while True:
            calls, found, done = (
                [empty_steps(engine, shapes) for engine in engines],
                list[np.ndarray](),
                stats.live_rows,
            )
            for step in islice(plan, shapes.steps):
                found.append(_questions(tree, step, len(found) * shapes.rows))
                _write(calls, step)
            if not found:
                break
            _count(stats, calls[0])
            jax.block_until_ready(previous)  # one call ahead is enough, and bounds the memory
            progress(min(done, tree.size), tree.size)
            hidden = previous = [loan.run(steps) for loan, steps in zip(loans, calls, strict=True)]
            questions, rows = np.concatenate(found, axis=1)
            for start in range(0, len(rows), shapes.questions):
                # A short block repeats itself, so its spare answers are right too.
                block, own = (
                    np.resize(x[start : start + shapes.questions], shapes.questions) for x in (questions, rows)
                )
                asked.append(block)
                answers.append(head(hidden, own.astype(np.int32), tree.targets[block]))
        answers = jax.device_get(answers)
    stats.sampled_rows = len(tree.nodes)
    for engine in engines:
        engine.stats = stats
    place = np.unique(np.concatenate(asked), return_index=True)[1][tree.questions]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[place], *answers)


def _questions(tree: Tree, step: Step, row: int) -> np.ndarray:
    """(2, n): the questions that a step answers, and their rows, given that of its first token."""
    lengths = np.array([len(part.tokens) for part in step.chunks])
    offsets = row + np.cumsum(lengths) - lengths - [part.origin + part.cached for part in step.chunks]
    low, high = np.searchsorted(tree.nodes, [(part.new.start, part.new.stop) for part in step.chunks]).T
    questions = np.concatenate(list(map(np.arange, low, high)))
    return np.stack([questions, tree.nodes[questions] + np.repeat(offsets, np.maximum(high - low, 0))])


def _write(calls: Sequence[Steps], step: Step) -> None:
    """Appends a step to each model's call. The pools of all the models are numbered together."""
    index = int(calls[0].count)
    slots, cached, tokens = zip(*(part[:3] for part in step.chunks), strict=True)
    positions = np.concatenate([part.cached + np.arange(len(part.tokens)) for part in step.chunks])
    for call in calls:
        packed: Any = call.packed
        call.count[...] += 1
        packed.tokens[index, : len(positions)] = np.concatenate(tokens)
        packed.positions[index, : len(positions)] = positions
        packed.counts[index, slots], packed.cached[index, slots] = list(map(len, tokens)), cached
    arrays: list[Any] = [pair for call in calls for pair in zip(call.packed.tables, call.copies, strict=True)]
    for pool, (table, copies) in enumerate(arrays):
        copies[index, : len(step.copies[pool])] = np.reshape(step.copies[pool], (-1, 2))
        for part in step.chunks:
            table[index, part.slot, : len(part.tables[pool])] = part.tables[pool]


def _count(stats: Stats, call: Steps) -> None:
    stats.calls += 1
    stats.steps += int(call.count)
    stats.computed_rows += int(call.count) * call.packed.tokens.shape[1]
    stats.live_rows += int(call.packed.counts.sum())
    stats.busy_slots += int(np.count_nonzero(call.packed.counts))
