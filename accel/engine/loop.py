"""The jitted loop: schedule, pack, run the model, advance each row's workflow. Nothing here returns to the host."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import accel_kernels as kernels
from accel.decoder import Model, Packed
from accel.decoder.forward import on_every_device
from accel.engine.logits import adjust, log_probabilities
from accel.engine.scheduler import schedule, wants_admission
from accel.engine.settings import Sizes
from accel.engine.state import HEADER, Counters, Log, Queue, Slots, State, empty_log
from accel.workflow.served import RowProgram

FULL_ENOUGH = 0.85


class _Carry(NamedTuple):
    state: State
    counters: Counters
    log: Log
    blocked: jax.Array  # admission waits for pages
    budget: jax.Array  # the index of the budget for the next step; -1 if the scheduler must run first


@dataclass(frozen=True)
class Loop:
    model: Model
    program: RowProgram
    sizes: Sizes

    def __call__(self, weights: Any, state: State, queue: Queue) -> tuple[State, Counters, Log]:
        """Runs until all is done, the queue needs refilling, or `queue.max_steps` steps have been made."""
        dropped = (state.slots.ticket[:, None] == queue.cancelled).any(-1) & (state.slots.ticket >= 0)
        state = state._replace(slots=state.slots._replace(done=state.slots.done | dropped))

        def round_(_: jax.Array, carry: _Carry) -> tuple[jax.Array, _Carry]:
            with jax.named_scope("schedule"):
                state, counters, blocked = schedule(self.sizes, carry.state, queue, carry.counters)
            carry = _Carry(state, counters, carry.log, blocked, self._choose_budget(state.slots))
            starved = queue.more & (counters.admitted == queue.count) & jnp.any(state.slots.ticket < 0)
            last_step = jnp.where(starved & (counters.steps > 0), 0, queue.max_steps)
            # A loop for each budget rather than a switch over them, which would copy the pools on a CPU.
            for index, rows in enumerate(self.sizes.budgets):
                carry = lax.while_loop(
                    lambda carry, index=index: (carry.budget == index) & (carry.counters.steps < last_step),
                    partial(self._step, rows, weights, queue),
                    carry,
                )
            return carry.counters.steps > counters.steps, carry  # a round with no step ends the call, so it cannot spin

        zero = jnp.int32(0)
        start = _Carry(state, Counters(*[zero] * len(Counters._fields)), empty_log(self.sizes), jnp.bool_(False), zero)
        _, end = lax.while_loop(lambda pair: pair[0], lambda pair: round_(*pair), (jnp.bool_(True), start))
        return end.state, end.counters, end.log

    def _wanted(self, slots: Slots) -> jax.Array:
        """(slots,) tokens that each could run now."""
        ready = jnp.minimum(jnp.minimum(slots.known, slots.room) - slots.cached, self.sizes.max_chunk)
        return jnp.where(slots.running & ~slots.done, ready, 0)

    def _choose_budget(self, slots: Slots) -> jax.Array:
        """The smallest that holds every pending token, or the one below if that would be mostly empty."""
        budgets, wanted = jnp.array(self.sizes.budgets), self._wanted(slots)
        total, decoding = wanted.sum(), (wanted == 1).sum()
        index = jnp.minimum((budgets < total).sum(), len(budgets) - 1)
        below = budgets[index - 1]
        down = (index > 0) & (total < FULL_ENOUGH * budgets[index]) & (below >= 2 * decoding) & (4 * below >= total)
        return jnp.where(total > 0, index - down, -1)

    def _pack(self, rows: int, state: State) -> Packed:
        """Every decode token, then prompt chunks, oldest request first, up to `rows` tokens."""
        slots, wanted = state.slots, self._wanted(state.slots)
        chunk = jnp.where(wanted > 1, wanted, 0)
        older = jnp.where(slots.ticket < slots.ticket[:, None], chunk, 0).sum(-1)
        counts = jnp.where(wanted == 1, 1, jnp.clip(rows - (wanted == 1).sum() - older, 0, wanted))
        ends, row = jnp.cumsum(counts), jnp.arange(rows)
        slot = jnp.minimum((row[:, None] >= ends).sum(-1), len(ends) - 1)
        live = row < ends[-1]
        positions = jnp.where(live, row + (slots.cached + counts - ends)[slot], 0)
        tokens = jnp.where(live, slots.tokens[slot, positions], 0)
        return Packed(tokens, positions, counts, slots.cached, tuple(group.table for group in state.pages))

    def _step(self, rows: int, weights: Any, queue: Queue, carry: _Carry) -> _Carry:
        sizes, state = self.sizes, carry.state
        with jax.named_scope("pack"):
            packed = self._pack(rows, state)
            slots = state.slots._replace(cached=state.slots.cached + packed.counts)
            sampled = (packed.counts > 0) & (slots.cached == slots.known)
            # The sampled slots, moved to the front: logits are computed for these rows only.
            order, place = jnp.arange(min(rows, sizes.slots)), jnp.cumsum(sampled)
            picked = jnp.minimum((order[:, None] >= place).sum(-1), sizes.slots - 1)
            live, last_row = order < place[-1], jnp.maximum(jnp.cumsum(packed.counts)[picked] - 1, 0)
        with jax.named_scope("model"):
            hidden, cache = self.model.trunk(weights, state.cache, packed)
            logits = self.model.head(weights, jax.tree.map(lambda x: x[last_row], hidden))
        with jax.named_scope("sample"):
            slots, entry = self._advance(slots, logits, picked, live, sampled, place - 1)

        log = jax.tree.map(lambda log, new: log.at[carry.counters.steps, : len(new)].set(new), carry.log, entry)
        added = Counters(1, rows, packed.counts.sum(), place[-1], slots.running.sum())
        counters = jax.tree.map(jnp.add, carry.counters, added)
        due = jnp.any(slots.done | (slots.running & (slots.cached >= slots.room)))
        due |= ~carry.blocked & wants_admission(sizes, slots, queue, counters)
        if any(sizes.windows):  # give back the pages of a prompt that the window has passed
            due |= jnp.any(packed.counts > 1)
        budget = jnp.where(due, -1, self._choose_budget(slots))
        return _Carry(state._replace(cache=cache, slots=slots), counters, log, carry.blocked, budget)

    def _advance(
        self, slots: Slots, logits: jax.Array, picked: jax.Array, live: jax.Array, sampled: jax.Array, place: jax.Array
    ) -> tuple[Slots, Log]:
        """Hands row r's logits to slot `picked[r]`, if `live[r]`. Slot s is `sampled` as row `place[s]`."""
        request, known = slots.request[picked], slots.known[picked]
        header = HEADER.unpack(request)
        prompts = jnp.where(jnp.arange(self.sizes.width) < header["prompt_len"][:, None], slots.tokens[picked], 0)
        sampler = on_every_device(partial(self._sample, live), self.model.mesh)
        row = jax.tree.map(lambda x: x[picked], slots.row)
        adjusted = adjust(logits, slots, picked, live)
        row, outcome = self.program.advance(sampler, request[:, HEADER.size :], prompts, row, adjusted)
        goes_on = outcome.goes_on & (known < header["limit"])
        scores = log_probabilities(logits, outcome.token, jnp.where(live, header["logprobs"], -1).max())

        def update(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(sampled.reshape(-1, *[1] * (old.ndim - 1)), new[place], old)

        fed_slot = jnp.where(live & goes_on, picked, self.sizes.slots)
        entry = Log(
            jnp.where(live, slots.ticket[picked], -1),
            jnp.where(outcome.emits, outcome.token, -1),
            jnp.where(goes_on, -1, row.trips),
            *scores,
        )
        return slots._replace(
            tokens=slots.tokens.at[fed_slot, known].set(outcome.fed, mode="drop"),
            known=update(known + goes_on, slots.known),
            done=update(~goes_on, slots.done),
            row=jax.tree.map(update, row, slots.row),
        ), entry

    def _sample(self, live: jax.Array, logits: jax.Array, *settings: jax.Array) -> jax.Array:
        """Idle rows are made greedy, so that they never cost a search."""
        names = "temperature", "top_k", "top_p", "min_p", "seed", "counter"
        given = dict(zip(names, settings, strict=True))
        for name, greedy in zip(names, (0.0, 1, 1.0, 0.0), strict=False):
            given[name] = jnp.where(live, given[name], greedy)
        return kernels.sample(logits, **given, backend=self.model.backend)
