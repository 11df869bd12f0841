"""Runs beam searches on forked pages. A round extends every live beam by a token, in packed steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from accel.engine.caller import Stats
from accel.engine.compile import jit
from accel.engine.engine import Engine
from accel.engine.pages import page_keys, pages_needed
from accel.engine.planned.planner import Branch, plan_steps, resume
from accel.engine.planned.runner import Runner, StepShape
from accel.engine.planned.scoring import Progress
from accel.engine.planned.search import Search
from accel.engine.sizes import Sizes, ceil_div
from accel.errors import RequestError

Likeliest = tuple[np.ndarray, np.ndarray]  # ids and log-probabilities


def check_search_fit(engine: Engine, search: Search) -> None:
    """Refuses a search that the pools could not hold even if it ran alone."""
    sizes = engine.sizes
    for pool, (needed, free) in enumerate(zip(_most_held(sizes, search), _unpinned(engine), strict=True)):
        if needed > free and pool == len(sizes.pages):
            raise RequestError(f"{needed} beams need a saved state each, and {free} are free; raise num_saved_states")
        if needed > free:
            raise RequestError(
                f"{search.width} beams after {len(search.prompt)} prompt tokens need up to {needed} pages of "
                f"{sizes.page_size} tokens, and {free} are free; raise num_pages, or lower beam_width or max_tokens"
            )


def run_searches(
    runner: Runner, searches: Sequence[Search], temperature: float, most: int, shares_prefixes: bool, progress: Progress
) -> None:
    """Takes each search to its end, up to `most` at a time. They have one width, and each fits the pools."""
    with runner.engine.turn:
        rounds = _Rounds(runner, temperature, shares_prefixes)
        waiting = deque(searches)
        with runner.writing(rounds.pools):
            while waiting or rounds.running:
                progress(len(searches) - len(waiting) - len(rounds.running), len(searches))
                while waiting and len(rounds.running) < most and rounds.admit(waiting[0]):
                    waiting.popleft()
                rounds.run_one()
        runner.engine.stats = rounds.stats


class _Rounds:
    """A search is admitted only if the pools have all that it may come to hold, so none is ever preempted."""

    def __init__(self, runner: Runner, temperature: float, shares_prefixes: bool) -> None:
        self.pools = runner.borrow_pools()
        self.running: dict[Search, list[Branch]] = {}  # a branch for each live beam
        self.stats = Stats()
        self._runner, self._engine, self._sizes = runner, runner.engine, runner.engine.sizes
        self._temperature = np.float32(temperature)
        self._shares_prefixes = shares_prefixes and not self._engine.model.recurrent
        self._spare = _unpinned(self._engine)

    def admit(self, search: Search) -> bool:
        needed = _most_held(self._sizes, search)
        if self.running and (needed > self._spare).any():
            return False
        branch = Branch(search.prompt, 0, 0, keep=True)
        if search.memory is not None:
            in_use = {other.memory.digest for other in self.running if other.memory}
            places = self._engine.memory.reserve([search.memory], in_use)
            if places is None:
                return False
            branch.memory = places[0], search.memory.rows
        resume(branch, self._keys(search), self.pools, self._sizes)
        self.stats.add(Stats(admitted=1, prefix_hit_tokens=branch.cached))
        self._spare -= needed
        self.running[search] = [branch]
        return True

    def run_one(self) -> None:
        if self._engine.model.cross_attends:
            self.stats.encoded_items += self._engine.memory.write(self._runner.cache)
        count = min(next(iter(self.running)).candidates, self._engine.model.vocab_size)
        found = self._extend([branch for branches in self.running.values() for branch in branches], count)
        for search, branches in list(self.running.items()):
            self.running[search] = self._choose(search, branches, [found[branch] for branch in branches])
            for branch in branches:
                for pool, table in zip(self.pools, branch.tables, strict=True):
                    pool.release(table)
            if not search.live:
                del self.running[search]
                self._spare += _most_held(self._sizes, search)

    def _extend(self, branches: Sequence[Branch], count: int) -> dict[Branch, Likeliest | None]:
        """Runs each branch to its end. Gives the likeliest tokens after it, or None if its values were not finite."""
        shape = StepShape(self._sizes.slots, self._sizes.budgets, self._sizes.max_chunk)
        program = self._runner.program(())
        steps, results = [], []
        for step in plan_steps(branches, self.pools, shape.slots, shape.budgets[-1], shape.max_chunk):
            output = self._runner.run(program, step, shape, logits=True)
            steps.append(step)
            results.append((*_likeliest(output.logits, self._temperature, count), output.failed))
            jax.block_until_ready(results[-2:-1])  # one step ahead is enough, and bounds the memory
            live_rows = sum(len(chunk.tokens) for chunk in step.chunks)
            rows = shape.rows_for(live_rows)
            self.stats.add(Stats(1, 1, computed_rows=rows, live_rows=live_rows, busy_slots=len(step.chunks)))
        self.stats.sampled_rows += len(branches)
        found: dict[Branch, Likeliest | None] = {}
        for step, (ids, logprobs, failed) in zip(steps, jax.device_get(results), strict=True):
            for row, chunk in enumerate(step.chunks):
                had_failed = chunk.branch in found and found[chunk.branch] is None
                has_failed = had_failed or failed[chunk.slot] or np.isnan(logprobs[row]).any()
                found[chunk.branch] = None if has_failed else (ids[row], logprobs[row])
        return found

    def _choose(self, search: Search, branches: Sequence[Branch], found: Sequence[Likeliest | None]) -> list[Branch]:
        """Advances a search, and returns a fork of its parent's branch for each beam that goes on."""
        sound = [likeliest for likeliest in found if likeliest is not None]
        if len(sound) < len(found):
            search.fail()
            return []
        if not search.live[0].choices:
            keys = self._keys(search)
            for pool, table in zip(self.pools, branches[0].tables, strict=True):
                pool.publish(table, keys)
        ids, logprobs = map(np.stack, zip(*sound, strict=True))
        parents = search.advance(ids, logprobs)
        pairs = zip(parents, search.live, strict=True)
        return [self._fork(branches[parent], beam.choices[-1].token) for parent, beam in pairs]

    def _fork(self, parent: Branch, token: int) -> Branch:
        tokens = np.append(parent.tokens, np.int32(token))
        pairs = zip(self.pools, parent.tables, strict=True)
        tables = [pool.fork(table, parent.cached, len(tokens)) for pool, table in pairs]
        return Branch(tokens, parent.cached, 0, memory=parent.memory, keep=True, cached=parent.cached, tables=tables)

    def _keys(self, search: Search) -> np.ndarray:
        """Of the prompt's pages that go through the prefix cache. Its last token is always computed."""
        shared = search.prompt[: -1 if self._shares_prefixes else 0]
        return page_keys(shared, self._sizes.page_size, media=[(0, search.memory)] if search.memory else [])


def _unpinned(engine: Engine) -> np.ndarray:
    """The pages of each group that no open sequence holds, and then any saved states."""
    sizes = engine.sizes
    totals = np.array([*sizes.pages, *([sizes.saved_states] if sizes.saved_states else [])], np.int64)
    totals[: len(engine.pinned)] -= np.array(engine.pinned, np.int64)
    return totals


def _most_held(sizes: Sizes, search: Search) -> np.ndarray:
    """The most that a search holds of each of those: the prompt's whole pages once, and the rest for every beam."""
    length = len(search.prompt) + search.max_tokens - 1
    shared = len(search.prompt) // sizes.page_size
    own = ceil_div(length, sizes.page_size) - shared
    pages = []
    for window in sizes.windows:
        alone = pages_needed(sizes, window, length)
        pages.append(alone + (search.width - 1) * min(own, alone))
    return np.array([*pages, *([search.width] if sizes.saved_states else [])])


@partial(jit, static_argnums=2)
def _likeliest(logits: jax.Array, temperature: Any, count: int) -> tuple[jax.Array, jax.Array]:
    logprobs, ids = lax.top_k(jax.nn.log_softmax(logits / temperature), count)
    return ids, logprobs
