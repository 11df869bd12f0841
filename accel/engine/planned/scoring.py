"""Scores sequences on an engine's weights and pools. The host plans the next step while the device runs this one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, compress
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from accel.engine.caller import Stats
from accel.engine.compile import compiler_options, jit
from accel.engine.engine import Engine
from accel.engine.loop.state import Counters
from accel.engine.pages import page_keys
from accel.engine.planned.blocks import Head, HeadBlocks
from accel.engine.planned.heads import Compared, Scored, compare_rows
from accel.engine.planned.planner import plan_steps, resume
from accel.engine.planned.pool import Pool
from accel.engine.planned.runner import Runner, StepShape
from accel.engine.planned.tree import Span, Tree, build_tree
from accel.engine.sizes import Sizes
from accel_kernels import TopLogprobs
from accel_kernels.backend import on_cpu

CHOICES_PER_ROW = 16  # tokens that one row of the head scores, where many may follow one context

Progress = Callable[[int, int], None]  # tokens computed, and their total


class _Task(NamedTuple):
    head: Head
    targets_per_row: int = 1
    # What the prefix cache gets: nothing; the start that spans share, which is also sought there; or every whole page.
    publishes: Literal["nothing", "start", "all"] = "nothing"


def score_spans(runner: Runner, spans: Sequence[Span], progress: Progress) -> Scored:
    """An entry for each scored token, span after span. The caller has checked ids and lengths."""
    with runner.engine.turn:
        return _score([runner], spans, _Task(_bound(runner.head, runner)), progress)


def score_choices(runner: Runner, spans: Sequence[Span], shares_prefixes: bool) -> np.ndarray:
    """The log-probabilities of `score_spans`, where many spans have one context and many contexts one start."""
    with runner.engine.turn:
        task = _Task(_bound(runner.choices_head, runner), CHOICES_PER_ROW, "start" if shares_prefixes else "nothing")
        return _score([runner], spans, task, lambda done, total: None)


def rank_spans(runner: Runner, spans: Sequence[Span], shares_prefixes: bool) -> TopLogprobs:
    """As `score_spans`, with ranks and alternatives. The pages are left for requests that have these prompts."""
    with runner.engine.turn:
        task = _Task(_bound(runner.ranks_head, runner), publishes="all" if shares_prefixes else "nothing")
        return _score([runner], spans, task, lambda done, total: None)


def compare_spans(runner: Runner, other: Runner, spans: Sequence[Span], progress: Progress) -> Compared:
    """Runs two models in lockstep on one plan, so that neither's logits are ever stored."""
    engines = runner.engine, other.engine
    head = jit(partial(compare_rows, (engines[0].model, engines[1].model)), compiler_options(engines[0].model))
    first, second = sorted(engines, key=id)  # in one order, or two threads could wait for each other
    with first.turn, second.turn:
        return _score([runner, other], spans, _Task(partial(head, [engine.weights for engine in engines])), progress)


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


def _bound(head: Any, runner: Runner) -> Head:
    return lambda hidden, targets: head(runner.engine.weights, hidden[0], targets)


def _score(runners: Sequence[Runner], spans: Sequence[Span], task: _Task, progress: Progress) -> Any:
    """Scores `spans` with their common prefixes shared. Those that come out NaN run again, each on its own.

    A token whose values are not finite may have spoiled a prefix that it shared with others.
    """
    if runners[0].engine.model.recurrent:  # pages are of no use without the state after them
        task = task._replace(publishes="nothing")
    results = _score_tree(runners, spans, task, progress, shares=True)
    columns = jax.tree.leaves(results)
    lengths = np.array([len(span.tokens) - span.first for span in spans])
    is_nan = np.any([np.isnan(column).reshape(len(column), -1).any(1) for column in columns], axis=0)
    failed = np.logical_or.reduceat(is_nan, np.cumsum(lengths) - lengths)
    if failed.any() and len(spans) > 1:
        alone = task._replace(publishes="nothing")
        again = _score_tree(runners, list(compress(spans, failed)), alone, progress, shares=False)
        for column, values in zip(columns, jax.tree.leaves(again), strict=True):
            column[np.repeat(failed, lengths)] = values
    return results


def _score_tree(runners: Sequence[Runner], spans: Sequence[Span], task: _Task, progress: Progress, shares: bool) -> Any:
    engines = [runner.engine for runner in runners]
    own_pools = [runner.borrow_pools() for runner in runners]
    pools = [pool for own in own_pools for pool in own]
    first_pools = [0, *accumulate(map(len, own_pools))]
    programs = [runner.program(()) for runner in runners]
    shape = choose_shape(engines)
    (rows,) = shape.budgets
    sizes = engines[0].sizes
    unit = sizes.page_size if task.publishes == "all" else 1
    tree = build_tree(spans, all(engine.model.can_share for engine in engines), shares, unit)
    if task.publishes == "all":
        _publish_all(tree, sizes)
    elif task.publishes == "start":
        _share_starts(tree, pools, sizes)
    total = tree.size - sum(root.cached for root in tree.roots)
    stats = Stats(admitted=len(spans), sampled_rows=len(tree.nodes))
    stats.prefix_hit_tokens = sum(len(span.tokens) - 1 for span in spans) - total
    blocks = HeadBlocks(task.head, tree, 128 if on_cpu() else 1024, task.targets_per_row)

    with ExitStack() as stack:
        for runner, own in zip(runners, own_pools, strict=True):
            stack.enter_context(runner.writing(own))
        failures = stack.enter_context(_withdrawn_on_failure(pools))
        hidden: list[Any] = []
        for step in plan_steps(tree.roots, pools, shape.slots, rows, shape.max_chunk):
            progress(min(stats.live_rows, total), total)
            previous, hidden = hidden, []
            for runner, program, first_pool in zip(runners, programs, first_pools, strict=False):
                output = runner.run(program, step, shape, first_pool)
                hidden.append(output.hidden)
                if task.publishes != "nothing":
                    failures.append(output.failed)
            blocks.add(step, hidden)
            jax.block_until_ready(previous)  # one step ahead is enough, and bounds the memory
            live_rows = sum(len(chunk.tokens) for chunk in step.chunks)
            stats.add(Counters(steps=1, computed_rows=rows, live_rows=live_rows, busy_slots=len(step.chunks)))
        results = blocks.finish()
    for engine in engines:
        engine.stats = stats
    return results


def _publish_all(tree: Tree, sizes: Sizes) -> None:
    branches = list(tree.roots)
    while branches:
        branch = branches.pop()
        branch.keys = page_keys(branch.tokens, sizes.page_size)
        branches += branch.forks


def _share_starts(tree: Tree, pools: Sequence[Pool], sizes: Sizes) -> None:
    """Has each root take from the prefix cache, or else give to it, the pages before its first fork or score."""
    for root in tree.roots:
        length = tree.nodes[np.searchsorted(tree.nodes, root.origin)] - root.origin
        if root.forks:
            length = min(length, root.forks[-1].start)
        root.keys = page_keys(root.tokens[:length], sizes.page_size)
        resume(root, root.keys, pools, sizes)


@contextmanager
def _withdrawn_on_failure(pools: Sequence[Pool]) -> Iterator[list[jax.Array]]:
    """Gives a list for each step's `failed`. What the plan publishes stands only if it ends, and none is set."""
    failures: list[jax.Array] = []
    is_sound = False
    try:
        yield failures
        is_sound = not np.any(jax.device_get(failures))
    finally:
        if not is_sound:
            for pool in pools:
                pool.withdraw()
