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
from accel.engine.loop.logits import adjust, log_probabilities, needs_processors, next_state
from accel.engine.loop.packing import choose_budget, pack, share_budget
from accel.engine.loop.scheduler import schedule, wants_admission
from accel.engine.loop.state import HEADER, NOT_FINITE, Constraints, Counters, Log, Queue, Slots, State, empty_log
from accel.engine.sizes import Sizes
from accel.engine.step import run_model
from accel.model import Model
from accel.model.ops.base import on_every_device
from accel.workflow.served import RowProgram
from accel.workflow.served.rows import Outcome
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
    processors: bool | None  # whether it serves batches that need logit processors; None for all batches


@dataclass(frozen=True, eq=False)
class Loop:
    """The program of one device call: rounds of the scheduler, each followed by steps.

    On a GPU every turn of every loop waits for the host, so each budget has a loop with no other inside it. Only
    batches with logit processors take a step that has inner loops. On a CPU turns are free and compiling is dear, so
    there is one step: only its forward pass is compiled for each budget, and one copy of the sampler takes a few rows
    at a time. Neither uses a switch over the budgets, which would copy the pools.
    """

    model: Model
    program: RowProgram
    sizes: Sizes

    def _variants(self) -> list[_Variant]:
        budgets = self.sizes.budgets
        if on_cpu():
            return [_Variant(budgets, budgets, None)]
        few = tuple(rows for rows in budgets if rows in (self.sizes.slots, budgets[-1]))
        plain = [_Variant(budgets, (rows,), False) for rows in budgets]
        return plain + [_Variant(few, (rows,), True) for rows in few]

    def __call__(self, weights: Any, state: State, queue: Queue) -> tuple[State, Counters, Log]:
        """Runs until all is done, the queue needs refilling, or `queue.max_steps` steps have been made."""
        sizes, slots = self.sizes, state.slots
        variants = self._variants()
        dropped = (slots.request_id[:, None] == queue.aborted).any(-1) & (slots.request_id >= 0)
        state = state._replace(slots=slots._replace(done=slots.done | dropped))

        def round_(pair: tuple[jax.Array, _Carry]) -> tuple[jax.Array, _Carry]:
            with jax.named_scope("schedule"):
                state, counters, blocked = schedule(sizes, pair[1].state, queue, Counters(*pair[1].counters))
                processors = needs_processors(state.slots)
                plain, few = (choose_budget(sizes, state.slots, variants[index].choices) for index in (0, -1))
            carry = pair[1]._replace(
                state=state, counters=jnp.stack(counters), blocked=blocked, budget=jnp.where(processors, few, plain)
            )
            starved = queue.more & (counters.admitted == queue.count) & jnp.any(state.slots.request_id < 0)
            last_step = jnp.where(starved & (counters.steps > 0), 0, queue.max_steps)

            def goes_on(variant: _Variant, carry: _Carry) -> jax.Array:
                fits = jnp.any(carry.budget == jnp.array(variant.budgets)) & (_steps(carry) < last_step)
                return fits if variant.processors is None else fits & (processors == variant.processors)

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
        constraints = None if variant.processors is False else queue.constraints
        with jax.named_scope("pack"):
            counts = share_budget(sizes, state.slots, carry.budget)
            slots = state.slots._replace(cached=state.slots.cached + counts)
            sampled = (counts > 0) & (slots.cached == slots.num_tokens)
            place = jnp.cumsum(sampled)
            picked = owner(place, jnp.arange(sizes.slots))  # the sampled slots, at the front: only they get logits
            last_rows = jnp.maximum(jnp.cumsum(counts)[picked] - 1, 0)

        def forward(rows: int, cache: Any) -> tuple[Any, jax.Array, jax.Array]:
            """The new cache, the logits of the sampled slots, and the slots that have failed."""
            # On a GPU, XLA may turn a product of one row into an elementwise copy of the whole weight.
            wanted = last_rows[:rows] if on_cpu() or sizes.slots > 1 else jnp.pad(last_rows, (0, 7))
            with jax.named_scope("model"):
                batch = pack(state, counts, rows)._replace(logit_rows=wanted, num_logits=place[-1])
                output = run_model(self.model, weights, cache, batch, decoding=rows in sizes.decode_budgets)
            return output.cache, output.logits[: sizes.slots], slots.failed | output.failed

        def advance(start: Any, logits: jax.Array, slots: Slots, log: Log) -> tuple[Slots, Log]:
            with jax.named_scope("sample"):
                rows = start + jnp.arange(len(logits))
                row = place - 1 - start
                row = jnp.where(sampled & (row >= 0) & (row < len(logits)), row, -1)
                slots, entry = self._advance(constraints, slots, logits, picked[rows], rows < place[-1], row)
                return slots, Log(*map(partial(_record, _steps(carry), start), log, entry))

        if carry.logits is None:
            cache, logits, failed = forward(budgets[0], state.cache)
            slots, log = advance(0, logits, slots._replace(failed=failed), carry.log)
            scratch = None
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
        due = jnp.any(slots.done | (slots.running & (slots.cached >= slots.capacity)))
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

        With no `constraints`, no logit processor is compiled in.
        """
        request = slots.request[picked]
        num_tokens = slots.num_tokens[picked]
        header = HEADER.unpack(request)
        prompts = jnp.where(jnp.arange(self.sizes.width) < header["prompt_len"][:, None], slots.tokens[picked], 0)
        sampler = on_every_device(self._sample, self.model.mesh)
        row = jax.tree.map(lambda x: x[picked], slots.row)
        adjusted = logits if constraints is None else adjust(logits, slots, picked, live, constraints)
        row, outcome = self.program.advance(sampler, live, request[:, HEADER.size :], prompts, row, adjusted)
        failed = slots.failed[picked] | _failed_draws(logits, outcome)
        goes_on = outcome.goes_on & (num_tokens < header["limit"]) & ~failed

        def update(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where((row_of >= 0).reshape(-1, *[1] * (old.ndim - 1)), new[row_of], old)

        token = jnp.where(outcome.emits, outcome.token, -1)
        trips = jnp.where(goes_on, -1, row.trips)
        events = [jnp.where(live, slots.request_id[picked], -1), jnp.where(failed, NOT_FINITE, token), trips]
        entry = Log(jnp.stack(events, -1), None, None, None)
        if constraints is not None:
            scores = log_probabilities(logits, outcome.token, jnp.where(live, header["logprobs"], -1).max())
            entry = Log(entry.events, *scores)
            before = slots.constraint_state[picked]
            after = jnp.where(outcome.emits, next_state(constraints, header["constraint"], before, token), before)
            slots = slots._replace(constraint_state=update(after, slots.constraint_state))
        fed_slot = jnp.where(live & goes_on, picked, self.sizes.slots)
        return slots._replace(
            tokens=slots.tokens.at[fed_slot, num_tokens].set(outcome.fed, mode="drop"),
            num_tokens=update(num_tokens + goes_on, slots.num_tokens),
            done=update(~goes_on, slots.done),
            failed=update(failed, slots.failed),
            row=jax.tree.map(update, row, slots.row),
        ), entry

    def _sample(self, logits: jax.Array, *settings: jax.Array) -> jax.Array:
        names = "temperature", "top_k", "top_p", "min_p", "seed", "counter"
        return kernels.sample(logits, **dict(zip(names, settings, strict=True)), backend=self.model.backend)


def _failed_draws(logits: jax.Array, outcome: Outcome) -> jax.Array:
    """(rows,) whether the logit of the token that was drawn is not finite.

    That needs no pass over the logits. A NaN before the head makes all of them NaN, and a sampler always draws a +inf.
    """
    token = jnp.where(outcome.emits, outcome.token, outcome.fed)
    logit = jnp.take_along_axis(logits, token[:, None], 1, mode="clip")[:, 0]
    return ~jnp.isfinite(logit) & (outcome.emits | outcome.goes_on)


def _steps(carry: _Carry) -> jax.Array:
    return carry.counters[Counters._fields.index("steps")]


def _record(step: jax.Array, start: Any, column: jax.Array, rows: jax.Array | None) -> jax.Array:
    if rows is None:
        return column
    return lax.dynamic_update_slice(column, rows[None], (step, start, *[0] * (rows.ndim - 1)))
