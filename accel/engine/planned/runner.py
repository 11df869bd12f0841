"""Runs planned steps on an engine's weights and pools, which it borrows from the loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from accel.engine.compile import compiler_options, is_donated, jit
from accel.engine.engine import Engine
from accel.engine.planned.heads import choice_rows, rank_rows, score_rows
from accel.engine.planned.planner import Chunk, Step
from accel.engine.planned.pool import EVERY_TOKEN, Pool
from accel.engine.sizes import Sizes, ceil_div
from accel.engine.step import StepOutput, run_model
from accel.model import Batch, PagedKV, RecurrentState

KEPT_PROGRAMS = 8  # sets of named outputs whose compiled steps are kept

copy_pages = jit(PagedKV.copy, donate_argnums=0)
copy_states = jit(RecurrentState.copy, donate_argnums=0)


class StepShape(NamedTuple):
    slots: int
    budgets: tuple[int, ...]  # a step has the fewest of these rows that hold its tokens
    max_chunk: int

    def rows_for(self, tokens: int) -> int:
        return next(budget for budget in self.budgets if budget >= tokens)


class Program(NamedTuple):
    """A compiled `run_model`, and its weights."""

    step: Any
    weights: Any


class Runner:
    """Keeps the programs of the host planner. Each is compiled for a shape at its first use."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.program = lru_cache(KEPT_PROGRAMS)(partial(_build_program, engine))
        self.head = jit(partial(score_rows, engine.model), compiler_options(engine.model))
        self.choices_head = jit(partial(choice_rows, engine.model), compiler_options(engine.model))
        self.ranks_head = jit(partial(rank_rows, engine.model), compiler_options(engine.model))
        self.cache: list[Any] = []  # the stores' arrays, while `writing`

    def borrow_pools(self, margin: int = 0) -> list[Pool]:
        """An allocator for each cache group and any saved states, which leaves open sequences what they hold."""
        state = self.engine.borrow()
        sizes = self.engine.sizes
        forms = [*((sizes.page_size, window) for window in sizes.windows), (EVERY_TOKEN, None)]
        pairs = zip(jax.device_get(state.pages), forms, strict=False)
        return [Pool(records, int(state.clock) + 1, *form, margin) for records, form in pairs]

    @contextmanager
    def writing(self, pools: Sequence[Pool]) -> Iterator[None]:
        """A context for `run`. However it is left, the engine gets its cache back, with the records of `pools`."""
        self.cache = list(self.engine.state.cache)
        try:
            with jax.enable_x64(False):
                yield
        finally:
            cache, self.cache = tuple(self.cache), []
            lost = jax.tree.leaves(cache)
            try:
                if not is_donated(cache):  # as it is if a call was left half-way
                    self.engine.give_back(jax.block_until_ready(cache), [pool.records for pool in pools])
                    lost = []
            finally:
                for array in lost:  # before new pools are made beside them
                    array.delete()

    def run(
        self, program: Program, step: Step, shape: StepShape, first_pool: int = 0, logits: bool = False
    ) -> StepOutput:
        """Launches a step. The engine's groups are the plan's pools from `first_pool` on.

        With `logits`, the output has those of each slot's last token, in the order of the chunks.
        """
        model = self.engine.model
        pools = range(first_pool, first_pool + len(model.groups))
        copiers = [*((pool, copy_pages) for pool in pools), *[(pools.stop, copy_states)] * len(model.recurrent)]
        for store, (pool, copy) in enumerate(copiers):
            if step.copies[pool]:
                pairs = np.full((shape.slots, 2), -1, np.int32)
                pairs[: len(step.copies[pool])] = step.copies[pool]
                self.cache[store] = copy(self.cache[store], pairs)
        if model.slot_stores:  # they have a row for each of the engine's slots
            shape = shape._replace(slots=self.engine.sizes.slots)
        batch = pack(step.chunks, shape, pools, self.engine.sizes.columns)
        if model.recurrent:
            own = np.zeros(shape.slots, np.int32)
            own[[chunk.slot for chunk in step.chunks]] = [chunk.tables[pools.stop][0] for chunk in step.chunks]
            batch = batch._replace(state_rows=(np.where(batch.cached > 0, own, -1), own, np.full_like(own, -1)))
        if model.cross_attends:
            batch = batch._replace(memory=_memory_of(step.chunks, shape.slots, self.engine.sizes))
        if logits:
            last_rows = np.zeros(min(shape.slots, len(batch.tokens)), np.int32)
            last_rows[: len(step.chunks)] = [rows.stop - 1 for _, rows in step.rows()]
            batch = batch._replace(logit_rows=last_rows, num_logits=np.int32(len(step.chunks)))
        output = program.step(program.weights, tuple(self.cache), batch)
        self.cache = list(output.cache)
        return output._replace(cache=None)


def pack(chunks: Sequence[Chunk], shape: StepShape, pools: range, columns: int) -> Batch:
    """The batch of a step, with the block tables of these `pools`."""
    rows = shape.rows_for(sum(len(chunk.tokens) for chunk in chunks))
    tokens, positions = np.zeros((2, rows), np.int32)
    counts, cached = np.zeros((2, shape.slots), np.int32)
    tables = np.full((len(pools), shape.slots, columns), -1, np.int32)
    embeddings = None
    start = 0
    for chunk in chunks:
        count = len(chunk.tokens)
        tokens[start : start + count] = chunk.tokens
        positions[start : start + count] = np.arange(chunk.cached, chunk.cached + count)
        counts[chunk.slot] = count
        cached[chunk.slot] = chunk.cached
        for table, pool in zip(tables, pools, strict=True):
            table[chunk.slot, : len(chunk.tables[pool])] = chunk.tables[pool]
        for offset in np.flatnonzero(chunk.tokens < 0):
            vector = chunk.branch.embeddings[-1 - chunk.tokens[offset]]
            if embeddings is None:
                embeddings = np.zeros((rows, len(vector)), np.float32)
            embeddings[start + offset] = vector
        start += count
    inputs = None if embeddings is None else {"embeddings": embeddings}
    return Batch(tokens.clip(-1), positions, counts, cached, tuple(tables), inputs)


def _memory_of(chunks: Sequence[Chunk], slots: int, sizes: Sizes) -> tuple[np.ndarray, np.ndarray]:
    table, rows = np.zeros((slots, ceil_div(sizes.memory_rows, sizes.page_size)), np.int32), np.zeros(slots, np.int32)
    for chunk in chunks:
        pages, rows[chunk.slot] = chunk.branch.memory
        table[chunk.slot, : len(pages)] = pages
    return table, rows


def _build_program(engine: Engine, names: tuple[str, ...]) -> Program:
    """The step that gives these values of the graph as named outputs."""
    model, weights = engine.model, engine.weights
    if names:
        with jax.enable_x64(False):
            model, weights = model.with_outputs(names, weights)
    shardings = None
    if model.mesh is not None:
        shardings = StepOutput(jax.tree.map(lambda x: x.sharding, engine.state.cache), None, None, None, None)
    step = jit(partial(run_model, model), compiler_options(model), donate_argnums=1, out_shardings=shardings)
    return Program(step, weights)
