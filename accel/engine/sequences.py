"""Sequences that live in the engine's pools between calls, and that the host drives a step at a time."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from accel.decoder.paged import PagedModel, build_paged
from accel.decoder.tape import read_tape
from accel.engine.engine import Engine
from accel.engine.finite import not_finite_message
from accel.engine.sequences_device import Forward, copy_pages, read_pages, write_pages
from accel.engine.sequences_plan import History, Planner, references, window_start
from accel.engine.settings import ceil_div
from accel.engine.state import State
from accel.errors import RequestError, UnsupportedError
from accel.package import Decoder

log = logging.getLogger(__name__)

KEPT_PROGRAMS = 8  # sets of activations whose compiled steps are kept

Activations = dict[str, np.ndarray]


class Sequences:
    """The history of each open handle. As in the loop, the tables are the only record of who holds a page."""

    def __init__(self, engine: Engine, decoder: Decoder, shares_prefixes: bool) -> None:
        if not isinstance(engine.model, PagedModel):
            raise UnsupportedError(f"sequences need pages, and this model takes the dense path: {engine.model.reason}")
        engine.claim_memory()
        self.engine, self.model, self.sizes = engine, engine.model, engine.sizes
        self._decoder, self._shares_prefixes = decoder, shares_prefixes
        self._histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()
        self._epoch = engine.epoch
        self._returned: State | None = None  # if the engine still has this state, nothing has run since
        self._forward = lru_cache(KEPT_PROGRAMS)(self._build_forward)

    def __contains__(self, handle: Any) -> bool:
        return handle in self._histories

    def __getitem__(self, handle: Any) -> History:
        if self._epoch != self.engine.epoch:
            self._forget_pages()
        return self._histories[handle]

    def __setitem__(self, handle: Any, history: History) -> None:
        """For a history that holds no page but those that some handle holds now."""
        self._histories[handle] = history

    def close(self, handle: Any) -> None:
        if self._histories.pop(handle, None) is not None:
            self.release()

    def release(self) -> None:
        """Unpins the pages that no handle holds any longer."""
        if any(self.engine.pinned):
            state = self._borrow()
            counts = references(self.sizes, self._histories.values())
            pages = tuple(group._replace(pinned=count) for group, count in zip(state.pages, counts, strict=True))
            self._give_back(state._replace(pages=pages))

    def advance(self, rows: Mapping[Any, History], starts: Sequence[int], names: tuple[str, ...]) -> list[Activations]:
        """Gives each handle its new history, all cached and with logits, or else raises and changes none.

        A row's activations are those from its start on. It may be `len(tokens)`, if nothing but the cache is wanted.
        """
        forward = self._forward(names)
        state, planner, histories = self._prepare(rows)
        histories = planner.plan(histories, starts)
        pieces: list[dict[str, list[np.ndarray]]] = [{name: [] for name in names} for _ in histories]
        failures = []
        with self._writing(state, planner) as cache:
            for chunks, copies in planner.steps:
                cache[:] = (copy_pages(*pair, self.sizes.slots) for pair in zip(cache, copies, strict=True))
                cache[:], logits, values, failed = forward(tuple(cache), histories, chunks)
                failures.append(failed)
                ends = any(chunk.end == len(histories[chunk.row].tokens) for chunk in chunks)
                logits, values = jax.device_get((logits if ends else None, values))
                first = 0
                for slot, (row, start, end, _) in enumerate(chunks):
                    for name, value in values.items():
                        pieces[row][name].append(value[first : first + end - start][max(starts[row] - start, 0) :])
                    if end == len(histories[row].tokens):
                        histories[row] = replace(histories[row], logits=logits[slot].copy())
                    first += end - start
            self._discard_failed(planner, histories, jax.device_get(failures))
            self._histories.update(zip(rows, histories, strict=True))  # here, lest Ctrl-C keep stale tables
        return [{name: np.concatenate(parts) for name, parts in row.items() if parts} for row in pieces]

    def _discard_failed(self, planner: Planner, histories: list[History], failures: Sequence[np.ndarray]) -> None:
        """Takes the pages from each row whose values were not finite, and makes its logits NaN."""
        failed = {
            chunk.row
            for step, flags in zip(planner.steps, failures, strict=True)
            for chunk, flag in zip(step.chunks, flags, strict=False)
            if flag
        }
        for row, history in enumerate(histories):
            if row in failed:
                logits = np.full(self.model.vocab_size, np.nan, np.float32)
                histories[row] = replace(planner.discard(row, history), logits=logits)
            if row in failed or (history.logits is not None and not (history.logits < np.inf).all()):
                log.warning("A sequence of %d tokens: %s", len(history.tokens), not_finite_message(self.model))

    def read(self, handle: Any) -> list[list[np.ndarray]]:
        """For each group, dense keys and values: (layers, kv_heads, positions that the last token sees, head size)."""
        cache, length = self.engine.state.cache, len(self[handle].tokens)
        if self[handle].cached < length:
            self.advance({handle: self[handle]}, [length], ())
            cache = self.engine.state.cache
        if self[handle].cached < length:
            raise RequestError(f"the sequence has no keys and values: {not_finite_message(self.model)}")
        dense = []
        for pool, table, window in zip(cache, self[handle].tables, self.sizes.windows, strict=True):
            start = window_start(window, length)
            column, offset = divmod(start, self.sizes.page_size)
            with jax.enable_x64(False):
                dense.append(read_pages(pool, table[column:], offset, offset + length - start))
        return dense

    def write(self, handle: Any, history: History, dense: Sequence[Sequence[np.ndarray]]) -> None:
        """Opens a handle on an uncached history and what `read` gave for it."""
        state, planner, _ = self._prepare({})
        length, size, tables = len(history.tokens), self.sizes.page_size, []
        starts = [window_start(window, length) for window in self.sizes.windows]
        for group, start in enumerate(starts):
            taken = planner.take(group, ceil_div(length, size) - start // size)
            tables.append(np.pad(taken, (start // size, 0), constant_values=-1))
        with self._writing(state, planner) as cache:
            for group, (table, start) in enumerate(zip(tables, starts, strict=True)):
                cache[group] = write_pages(cache[group], table[start // size :], start % size, dense[group])
        floor = length if any(starts) else 0
        self[handle] = replace(history, tables=tuple(tables), cached=length, from_file=True, floor=floor)

    def _build_forward(self, names: tuple[str, ...]) -> Forward:
        model, weights = self.model, self.engine.weights
        if names:
            with jax.enable_x64(False):
                tape = read_tape(self._decoder, model.max_len, model.max_len_reason, names)
                model = build_paged(self._decoder, tape, model.backend, model.dtype, model.mesh, model.deterministic)
                weights = model.load_weights(weights)
            assert model.groups == self.model.groups, "keeping a value must not change the pools"
        return Forward(model, weights, self.sizes, self.engine.state.cache)

    def _prepare(self, rows: Mapping[Any, History]) -> tuple[State, Planner, list[History]]:
        """A planner over copies of the page records, as they would be if `rows` replaced those handles' histories."""
        epoch, state = self._epoch, self._borrow()
        histories = [history if epoch == self._epoch else history.uncached() for history in rows.values()]
        others = [history for handle, history in self._histories.items() if handle not in rows]
        pages = [
            group._replace(key=np.array(group.key), depth=np.array(group.depth), used=np.array(group.used), pinned=held)
            for group, held in zip(state.pages, references(self.sizes, others + histories), strict=True)
        ]
        return state, Planner(self.sizes, pages, int(state.clock) + 1, self._shares_prefixes), histories

    @contextmanager
    def _writing(self, state: State, planner: Planner) -> Iterator[list[Any]]:
        """Lends the pools, to be replaced in the list. A call that is cut short leaves no page that can be trusted."""
        cache = list(state.cache)
        try:
            with jax.enable_x64(False):
                yield cache
            jax.block_until_ready(cache)
            self._give_back(State(tuple(cache), tuple(planner.pages), state.slots, np.int32(planner.clock)))
        except BaseException:
            for array in jax.tree.leaves(cache):  # before new pools are made beside them
                array.delete()
            self._give_back(None)
            raise

    def _borrow(self) -> State:
        state = self.engine.state
        if state is not self._returned:
            state = self.engine.borrow()
        if self._epoch != self.engine.epoch:
            self._forget_pages()
        return state

    def _give_back(self, state: State | None) -> None:
        self.engine.give_back(state)
        self._returned = self.engine.state

    def _forget_pages(self) -> None:
        if any(history.cached for history in self._histories.values()):
            log.warning("A call failed or was interrupted, so open sequences will compute their pages again")
        self._histories.update({handle: history.uncached() for handle, history in self._histories.items()})
        self._epoch = self.engine.epoch
