"""Sequences that live in the engine's pools between calls, and that the host drives a step at a time."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from accel.engine.pages import check_memory_fit, first_visible, resumable_columns
from accel.engine.planned.histories import History, count_references
from accel.engine.planned.planner import Branch, Step, plan_steps, pool_is_full
from accel.engine.planned.pool import Pool
from accel.engine.planned.runner import Program, Runner, StepShape
from accel.engine.planned.transfer import Dense, read_pages, read_state, write_pages, write_state
from accel.engine.sizes import ceil_div
from accel.engine.step import not_finite_message
from accel.errors import RequestError, UnsupportedError

log = logging.getLogger(__name__)

Activations = dict[str, np.ndarray]


class Sequences:
    """The history of each open handle. As in the loop, the tables are the only record of who holds a page."""

    def __init__(self, runner: Runner, shares_prefixes: bool) -> None:
        engine = runner.engine
        if not engine.model.can_share:
            raise UnsupportedError(
                f"sequences need pages, and this model takes the {engine.model.path} path: {engine.model.reason}"
            )
        engine.claim_memory()
        self.engine, self.model, self.sizes = engine, engine.model, engine.sizes
        self._runner = runner
        self._shares_prefixes = shares_prefixes and not engine.model.recurrent
        self._histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()
        self._epoch = engine.epoch

    def __contains__(self, handle: Any) -> bool:
        return handle in self._histories

    def __getitem__(self, handle: Any) -> History:
        self._forget_lost_pages()
        return self._histories[handle]

    def __setitem__(self, handle: Any, history: History) -> None:
        """Sets a history that holds no page but those that some handle holds now."""
        self._histories[handle] = history

    def close(self, handle: Any) -> None:
        if self._histories.pop(handle, None) is not None:
            self.pin_pages()

    def pin_pages(self) -> None:
        """Keeps from the loop the pages that handles hold, and no others."""
        if any(self.engine.pinned) or any(history.tables for history in self._histories.values()):
            state = self.engine.borrow()
            self._forget_lost_pages()
            pages = tuple(
                records._replace(pinned=count_references(self._histories.values(), group, len(records.pinned)))
                for group, records in enumerate(state.pages)
            )
            self.engine.give_back(state.cache, pages)

    def advance(self, rows: Mapping[Any, History], starts: Sequence[int], names: tuple[str, ...]) -> list[Activations]:
        """Gives each handle its new history, all cached and with logits, or else raises and changes no tokens.

        Returns the values of the graph with these `names`, for each row's tokens from its start on.
        """
        program = self._runner.program(names)
        epoch = self._epoch
        pools = self._borrow_pools()
        histories = [history if epoch == self._epoch else history.uncached() for history in rows.values()]
        histories = [self._resumed(pools, history, start) for history, start in zip(histories, starts, strict=True)]
        others = [history for handle, history in self._histories.items() if handle not in rows]
        self._hold(pools, [*histories, *others])
        branches = _as_branches(pools, histories, starts)
        if self.model.cross_attends:
            self._encode(histories, branches)
        shape = StepShape(self.sizes.slots, self.sizes.budgets, self.sizes.max_chunk)
        steps = list(plan_steps(branches, pools, shape.slots, shape.budgets[-1], shape.max_chunk))

        # The steps may write over pages that the old histories hold.
        self._histories.update({handle: self._histories[handle].uncached() for handle in rows})
        try:
            with self._runner.writing(pools):
                logits, activations = self._run(program, steps, shape, names)
                pairs = zip(histories, branches, strict=True)
                histories = [self._finished(pools, history, branch, logits[branch]) for history, branch in pairs]
                self._pin(pools, [*histories, *others])
            self._histories.update(zip(rows, histories, strict=True))
        except BaseException:
            log.warning("A call failed or was interrupted, so its sequences will compute their pages again")
            self.pin_pages()
            raise
        return [{name: np.concatenate(parts) for name, parts in activations[branch].items()} for branch in branches]

    def _encode(self, histories: Sequence[History], branches: Sequence[Branch]) -> None:
        """Puts each history's memory into the pool, and tells its branch where."""
        items = [history.memory for history in histories if history.memory]
        check_memory_fit(self.sizes, items)
        places = self.engine.memory.reserve(items, in_use=set())
        assert places is not None
        self.engine.write_memory()
        for branch, item, pages in zip(branches, items, places, strict=True):
            branch.memory = pages, item.rows

    def _run(
        self, program: Program, steps: Sequence[Step], shape: StepShape, names: tuple[str, ...]
    ) -> tuple[dict[Branch, np.ndarray | None], dict[Branch, dict[str, list[np.ndarray]]]]:
        """Each branch's last logits, or None if its values were not finite, and the pieces of its activations."""
        logits: dict[Branch, np.ndarray | None] = {}
        activations = {chunk.branch: {name: list[np.ndarray]() for name in names} for x in steps for chunk in x.chunks}
        for step in steps:
            output = self._runner.run(program, step, shape, logits=True)
            found, named, failed = jax.device_get((output.logits, output.named, output.failed))
            for index, (chunk, rows) in enumerate(step.rows()):
                has_failed = failed[chunk.slot] or logits.get(chunk.branch, found) is None
                logits[chunk.branch] = None if has_failed else found[index].copy()
                for name, value in named.items():
                    activations[chunk.branch][name].append(value[rows])
        return logits, activations

    def _resumed(self, pools: Sequence[Pool], history: History, start: int) -> History:
        """`history` with as many of its tokens before `start` cached as its own pages and published ones allow."""
        size = self.sizes.page_size
        cached = min(history.cached, start)
        if self.model.recurrent and cached < history.cached:
            return history.uncached()
        own = cached // size
        if self._shares_prefixes and start // size > own and len(keys := history.keys(start, size)) > own:
            tables = [pool.find(keys) for pool in pools]
            for table, held in zip(tables, history.tables, strict=False):
                table[:own] = held[:own]
            column = np.arange(len(keys))
            columns = int(((column + 1) * resumable_columns(self.sizes, tables, column)).max())
            if columns > own:
                cached = columns * size
                for pool, table in zip(pools, tables, strict=True):
                    table[: pool.first_column(cached)] = -1
                history = replace(history, tables=tuple(tables))
        return replace(
            history, tables=tuple(table[: ceil_div(cached, size)] for table in history.tables), cached=cached
        )

    def _finished(self, pools: Sequence[Pool], history: History, branch: Branch, logits: np.ndarray | None) -> History:
        """The history of a branch that has run. Its pages are published, unless it failed: then it keeps none."""
        if logits is None or not (logits < np.inf).all():
            log.warning("A sequence of %d tokens: %s", len(history.tokens), not_finite_message(self.model))
        if logits is None:
            return replace(history.uncached(), logits=np.full(self.model.vocab_size, np.nan, np.float32))
        size = self.sizes.page_size
        has_new_page = self._shares_prefixes and branch.cached // size > history.cached // size
        keys = history.keys(branch.cached if has_new_page else 0, size)
        for pool, table in zip(pools, branch.tables, strict=True):
            pool.publish(table, keys)
        return replace(history, tables=tuple(branch.tables), cached=branch.cached, logits=logits)

    def read(self, handle: Any) -> Dense:
        """A sequence's keys and values, at the positions that its last token sees, and its recurrent states."""
        self.engine.borrow()  # which finds out whether the pools are lost
        length = len(self[handle].tokens)
        if self[handle].cached < length:
            self.advance({handle: self[handle]}, [length - 1], ())
        if self[handle].cached < length:
            raise RequestError(f"the sequence has no keys and values: {not_finite_message(self.model)}")
        cache, groups, recurrent = self.engine.state.cache, self.model.groups, self.model.recurrent
        tables = self[handle].tables or [np.zeros(0, np.int32)] * len(cache)
        with jax.enable_x64(False):
            dense = [
                read_pages(pool, table, first_visible(group.window, length - 1), length, group.dtype)
                for pool, table, group in zip(cache, tables, groups, strict=False)
            ]
            return dense + [[read_state(states, tables[-1])] for states in cache[len(groups) :][: len(recurrent)]]

    def write(self, handle: Any, history: History, dense: Dense) -> None:
        """Opens a handle on an uncached history and what `read` gave for it."""
        length = len(history.tokens)
        pools = self._borrow_pools()
        starts = [first_visible(pool.window, length - 1) for pool in pools]
        self._hold(pools, self._histories.values())
        tables = [pool.empty_table(length) for pool in pools]
        for pool, table, start in zip(pools, tables, starts, strict=True):
            columns = range(start // pool.page_size, len(table))
            if not pool.can_fill(columns):
                raise pool_is_full(pool)
            pool.fill(table, columns, start)
        with self._runner.writing(pools):
            cache = self._runner.cache
            for store, parts in enumerate(dense):
                if store < len(self.model.groups):
                    cache[store] = write_pages(cache[store], tables[store], starts[store], parts)
                else:
                    cache[store] = write_state(cache[store], tables[-1], *parts)
        floor = length if any(starts) else 0
        self[handle] = replace(history, tables=tuple(tables), cached=length, from_file=True, floor=floor)
        self.pin_pages()

    def _borrow_pools(self) -> list[Pool]:
        pools = self._runner.borrow_pools(margin=self.sizes.page_size + 1)  # so that a short rewind is free
        self._forget_lost_pages()
        return pools

    def _hold(self, pools: Sequence[Pool], histories: Iterable[History]) -> None:
        """Makes `histories` the holders of the pools' pages."""
        histories = list(histories)
        for group, pool in enumerate(pools):
            pool.references = count_references(histories, group, len(pool.references))

    def _pin(self, pools: Sequence[Pool], histories: Sequence[History]) -> None:
        """As `pin_pages`, in the records that the engine is about to get back."""
        for group, pool in enumerate(pools):
            pool.records.pinned[:] = count_references(histories, group, len(pool.references))

    def _forget_lost_pages(self) -> None:
        """Uncaches every history if the engine has made its pools afresh."""
        if self._epoch != self.engine.epoch:
            if any(history.cached for history in self._histories.values()):
                log.warning("A call failed or was interrupted, so open sequences will compute their pages again")
            self._histories.update({handle: history.uncached() for handle, history in self._histories.items()})
            self._epoch = self.engine.epoch


def _as_branches(pools: Sequence[Pool], histories: Sequence[History], starts: Sequence[int]) -> list[Branch]:
    """A branch for each history. They run in this order."""
    branches = []
    origin = 0
    for history, start in zip(histories, starts, strict=True):
        tables = [pool.empty_table(len(history.tokens)) for pool in pools]
        for table, held in zip(tables, history.tables, strict=False):
            table[: len(held)] = held
        branches.append(
            Branch(history.tokens, start, origin, history.embeddings, keep=True, cached=history.cached, tables=tables)
        )
        origin += len(history.tokens)
    return branches
