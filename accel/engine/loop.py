"""The jitted loop: schedule, pack, run the model, advance each row's workflow. Nothing here returns to the host."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import accel_kernels as kernels
from accel.decoder import Model
from accel.decoder.forward import on_every_device
from accel.engine.finite import failed_chunks, failed_draws
from accel.engine.logits import adjust, log_probabilities, needs_extras, next_state
from accel.engine.packing import choose_budget, pack, share_budget
from accel.engine.scheduler import schedule, wants_admission
from accel.engine.settings import Sizes
from accel.engine.state import HEADER, NOT_FINITE, Constraints, Counters, Log, Queue, Slots, State, empty_log
from accel.workflow.served import RowProgram
from accel_kernels.backend import on_cpu
from accel_kernels.ragged import owner

CPU_SAMPLED_ROWS = 4


class _Carry(NamedTuple):
    state: State
    counters: jax.Array  # `Counters` as one array, so that a step updates them with one launch
    log: Log
    blocked: jax.Array  # admission waits for pages
    budget: jax.Array  # the rows of the next step; 0 if the scheduler must run first
    logits: jax.Array | None  # scratch space, where budgets share a loop


class _Variant(NamedTuple):
    """One compiled form of the step."""

    choices: tuple[int, ...]  # the budgets to choose among
    budgets: tuple[int, ...]  # those that this form runs
    extras: bool | None  # whether it serves batches that need `engine.logits`; None for all batches


@dataclass(frozen=True, eq=False)
class Loop:
    """On a GPU every turn of every loop waits for the host, so each budget has a loop with no other inside it.

    Only batches with penalties, constraints or log-probabilities take a step that has inner loops. On a CPU turns are
    free and compiling is dear, so there is one step: only its forward pass is compiled for each budget, and one copy
    of the sampler takes a few rows at a time. Neither uses a switch over the budgets, which would copy the pools.
    """

    model: Model
    program: RowProgram
    sizes: Sizes

    def _variants(self) -> list[_Variant]:
        budgets = self.sizes.budgets
        if on_cpu():
            return [_Variant(budgets, budgets, None)]
        few = tuple(rows for rows in budgets if rows in (self.sizes.slots, budgets[-1]))
        return [_Variant(some, (rows,), extras) for some, extras in ((budgets, False), (few, True)) for rows in some]

    def __call__(self, weights: Any, state: State, queue: Queue) -> tuple[State, Counters, Log]:
        """Runs until all is done, the queue needs refilling, or `queue.max_steps` steps have been made."""
        sizes, slots, variants = self.sizes, state.slots, self._variants()
        dropped = (slots.ticket[:, None] == queue.cancelled).any(-1) & (slots.ticket >= 0)
        state = state._replace(slots=slots._replace(done=slots.done | dropped))

        def round_(pair: tuple[jax.Array, _Carry]) -> tuple[jax.Array, _Carry]:
            with jax.named_scope("schedule"):
                state, counters, blocked = schedule(sizes, pair[1].state, queue, Counters(*pair[1].counters))
                extras = needs_extras(state.slots)
                plain, few = (choose_budget(sizes, state.slots, variants[index].choices) for index in (0, -1))
            carry = pair[1]._replace(
                state=state, counters=jnp.stack(counters), blocked=blocked, budget=jnp.where(extras, few, plain)
            )
            starved = queue.more & (counters.admitted == queue.count) & jnp.any(state.slots.ticket < 0)
            last_step = jnp.where(starved & (counters.steps > 0), 0, queue.max_steps)

            def goes_on(variant: _Variant, carry: _Carry) -> jax.Array:
                fits = jnp.any(carry.budget == jnp.array(variant.budgets)) & (_steps(carry) < last_step)
                return fits if variant.extras is None else fits & (extras == variant.extras)

            for variant in variants:
                carry = lax.while_loop(partial(goes_on, variant), partial(self._step, variant, weights, queue), carry)
            return _steps(carry) > counters.steps, carry  # a round with no step ends the call, so it cannot spin

        scratch = jnp.zeros((sizes.slots, self.model.vocab_size)) if on_cpu() else None
        counters = jnp.zeros(len(Counters._fields), jnp.int32)
        start = _Carry(state, counters, empty_log(sizes), jnp.bool_(False), jnp.int32(0), scratch)
        _, end = lax.while_loop(lambda pair: pair[0], round_, (jnp.bool_(True), start))
        return end.state, Counters(*end.counters), end.log

    def _step(self, variant: _Variant, weights: Any, queue: Queue, carry: _Carry) -> _Carry:
        sizes, state, budgets = self.sizes, carry.state, variant.budgets
        constraints = None if variant.extras is False else queue.constraints
        with jax.named_scope("pack"):
            counts = share_budget(sizes, state.slots, carry.budget)
            slots = state.slots._replace(cached=state.slots.cached + counts)
            sampled = (counts > 0) & (slots.cached == slots.known)
            place = jnp.cumsum(sampled)
            picked = owner(place, jnp.arange(sizes.slots))  # the sampled slots, at the front: only they get logits
            last_rows = jnp.maximum(jnp.cumsum(counts)[picked] - 1, 0)

        def forward(rows: int, cache: Any) -> tuple[Any, jax.Array, jax.Array]:
            """The new cache, the logits of the sampled slots, and the slots that have failed."""
            decoding = rows in sizes.decode_budgets
            with jax.named_scope("model"):
                hidden, cache = self.model.trunk(weights, cache, pack(state, counts, rows), decoding)
                failed = slots.failed
                if self.model.groups and not decoding:  # otherwise the logits tell all
                    failed |= failed_chunks(hidden, counts)
                # On a GPU, XLA may turn a product of one row into an elementwise copy of the whole weight.
                wanted = last_rows[:rows] if on_cpu() or sizes.slots > 1 else jnp.pad(last_rows, (0, 7))
                logits = self.model.head(weights, jax.tree.map(lambda x: x[wanted], hidden), place[-1])
                return cache, logits[: sizes.slots], failed

        def advance(start: Any, logits: jax.Array, slots: Slots, log: Log) -> tuple[Slots, Log]:
            with jax.named_scope("sample"):
                rows, row = start + jnp.arange(len(logits)), place - 1 - start
                row = jnp.where(sampled & (row >= 0) & (row < len(logits)), row, -1)
                slots, entry = self._advance(constraints, slots, logits, picked[rows], rows < place[-1], row)
                return slots, Log(*map(partial(_record, _steps(carry), start), log, entry))

        if carry.logits is None:
            cache, logits, failed = forward(budgets[0], state.cache)
            (slots, log), scratch = advance(0, logits, slots._replace(failed=failed), carry.log), None
        else:
            results = state.cache, carry.logits, slots.failed
            for rows in budgets:

                def run(_: Any, before: Any, rows: int = rows) -> Any:
                    cache, logits, failed = forward(rows, before[0])
                    return cache, lax.dynamic_update_slice(before[1], logits, (0, 0)), failed

                results = lax.fori_loop(0, (carry.budget == rows).astype(jnp.int32), run, results)
            cache, scratch, failed = results
            block = math.gcd(sizes.slots, CPU_SAMPLED_ROWS) if self.program.uses_our_sampler else 1
            slots, log = lax.fori_loop(
                0,
                (place[-1] + block - 1) // block,
                lambda i, pair: advance(i * block, lax.dynamic_slice_in_dim(scratch, i * block, block), *pair),
                (slots._replace(failed=failed), carry.log),
            )

        added = Counters(1, carry.budget, counts.sum(), place[-1], slots.running.sum())
        counters = carry.counters + jnp.stack(added)
        due = jnp.any(slots.done | (slots.running & (slots.cached >= slots.room)))
        due |= ~carry.blocked & wants_admission(sizes, slots, queue, Counters(*counters))
        if any(sizes.windows):  # give back the pages of a prompt that the window has passed
            due |= jnp.any(counts > 1)
        budget = jnp.where(due, 0, choose_budget(sizes, slots, variant.choices))
        return _Carry(state._replace(cache=cache, slots=slots), counters, log, carry.blocked, budget, scratch)

    def _advance(
        self,
        constraints: Constraints | None,
        slots: Slots,
        logits: jax.Array,
        picked: jax.Array,
        live: jax.Array,
        row_of: jax.Array,
    ) -> tuple[Slots, Log]:
        """Hands row r's logits to slot `picked[r]`, if `live[r]`. `row_of` is the inverse, with -1 for other slots.

        With no `constraints`, nothing of `engine.logits` is compiled in.
        """
        request, known = slots.request[picked], slots.known[picked]
        header = HEADER.unpack(request)
        prompts = jnp.where(jnp.arange(self.sizes.width) < header["prompt_len"][:, None], slots.tokens[picked], 0)
        sampler = on_every_device(self._sample, self.model.mesh)
        row = jax.tree.map(lambda x: x[picked], slots.row)
        adjusted = logits if constraints is None else adjust(logits, slots, picked, live, constraints)
        row, outcome = self.program.advance(sampler, live, request[:, HEADER.size :], prompts, row, adjusted)
        failed = slots.failed[picked] | failed_draws(logits, outcome)
        goes_on = outcome.goes_on & (known < header["limit"]) & ~failed

        def update(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where((row_of >= 0).reshape(-1, *[1] * (old.ndim - 1)), new[row_of], old)

        token, trips = jnp.where(outcome.emits, outcome.token, -1), jnp.where(goes_on, -1, row.trips)
        events = [jnp.where(live, slots.ticket[picked], -1), jnp.where(failed, NOT_FINITE, token), trips]
        entry = Log(jnp.stack(events, -1), None, None, None)
        if constraints is not None:
            scores = log_probabilities(logits, outcome.token, jnp.where(live, header["logprobs"], -1).max())
            entry, before = Log(entry.events, *scores), slots.constraint_state[picked]
            after = jnp.where(outcome.emits, next_state(constraints, header["constraint"], before, token), before)
            slots = slots._replace(constraint_state=update(after, slots.constraint_state))
        fed_slot = jnp.where(live & goes_on, picked, self.sizes.slots)
        return slots._replace(
            tokens=slots.tokens.at[fed_slot, known].set(outcome.fed, mode="drop"),
            known=update(known + goes_on, slots.known),
            done=update(~goes_on, slots.done),
            failed=update(failed, slots.failed),
            row=jax.tree.map(update, row, slots.row),
        ), entry

    def _sample(self, logits: jax.Array, *settings: jax.Array) -> jax.Array:
        names = "temperature", "top_k", "top_p", "min_p", "seed", "counter"
        return kernels.sample(logits, **dict(zip(names, settings, strict=True)), backend=self.model.backend)


def _steps(carry: _Carry) -> jax.Array:
    return carry.counters[Counters._fields.index("steps")]


def _record(step: jax.Array, start: Any, column: jax.Array, rows: jax.Array | None) -> jax.Array:
    if rows is None:
        return column
    return lax.dynamic_update_slice(column, rows[None], (step, start, *[0] * (rows.ndim - 1)))
