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
from accel.engine.loop.logits import as_of_now, processors_of
from accel.engine.loop.packing import choose_budget, pack, share_budget
from accel.engine.loop.scheduler import is_due, schedule
from accel.engine.loop.state import HEADER, NOT_FINITE, Counters, Log, Queue, Slots, State, empty_log
from accel.engine.sizes import MAX_LOGPROBS, Sizes
from accel.engine.step import run_model
from accel.model import Model
from accel.model.ops.base import on_every_device
from accel.workflow.served import RowProgram
from accel.workflow.served.rows import Outcome
from accel_kernels.backend import on_cpu
from accel_kernels.ragged import owner, running_total

CPU_SAMPLED_ROWS = 4


class _Carry(NamedTuple):
    state: State
    counters: jax.Array  # `Counters` as one array, so that a step updates them with one launch
    log: Log
    blocked: jax.Array  # admission waits for pages
    budget: jax.Array  # the rows of the next step; 0 if the scheduler must run first
    logits: jax.Array | None  # scratch space, where budgets share a loop


@dataclass(frozen=True, eq=False)
class Loop:
    """The program of one device call: rounds of the scheduler, each followed by steps.

    On a GPU every turn of every loop waits for the host, so each budget has a loop with no other inside it. The largest
    comes first, since steps shrink after an admission. On a CPU turns are free and compiling is dear, so there is one
    step: only its forward pass is compiled for each budget, and one copy of the sampler takes a few rows at a time.
    Neither uses a switch over the budgets, which would copy the pools.
    """

    model: Model
    program: RowProgram
    sizes: Sizes

    def __call__(self, weights: Any, state: State, queue: Queue) -> tuple[State, jax.Array, Log]:
        """Runs until all is done, the queue needs refilling, or `queue.max_steps` steps have been made.

        Returns `Counters` as one array, which the host reads with one copy.
        """
        sizes, slots = self.sizes, state.slots
        dropped = (slots.request_id[:, None] == queue.aborted).any(-1) & (slots.request_id >= 0)
        state = state._replace(slots=slots._replace(done=slots.done | dropped))
        scratch = jnp.zeros((sizes.slots, self.model.vocab_size)) if on_cpu() else None
        totals = jnp.zeros(len(Counters._fields), jnp.int32)
        start = jnp.bool_(True), _Carry(state, totals, empty_log(sizes), jnp.bool_(False), jnp.int32(0), scratch)
        _, end = lax.while_loop(lambda pair: pair[0], lambda pair: self._round(weights, queue, pair[1]), start)
        slots = end.state.slots
        counters = Counters(*end.counters)._replace(unfinished=(slots.active | slots.waiting).sum())
        return end.state, jnp.stack(counters), end.log

    def _round(self, weights: Any, queue: Queue, carry: _Carry) -> tuple[jax.Array, _Carry]:
        """Schedules, and then steps until the scheduler is due. Also returns whether the call goes on."""
        sizes = self.sizes
        with jax.named_scope("schedule"):
            state, counters, blocked, again = schedule(sizes, carry.state, queue, Counters(*carry.counters))
            budget = jnp.where(again, 0, choose_budget(sizes, state.slots))
            processors = processors_of(state.slots)
        carry = carry._replace(state=state, counters=jnp.stack(counters), blocked=blocked, budget=budget)
        starved = queue.more & (counters.admitted == queue.count) & jnp.any(state.slots.request_id < 0)
        last_step = jnp.where(starved & (counters.steps > 0), 0, queue.max_steps)

        def goes_on(budgets: tuple[int, ...], carry: _Carry) -> jax.Array:
            return jnp.any(carry.budget == jnp.array(budgets)) & (_steps(carry) < last_step)

        for budgets in [sizes.budgets] if on_cpu() else [(rows,) for rows in reversed(sizes.budgets)]:
            step = partial(self._step, budgets, weights, queue, processors)
            carry = lax.while_loop(partial(goes_on, budgets), step, carry)
        # The next call begins with a round. Where none may follow, one more here publishes the last requests' pages.
        is_over = (_steps(carry) >= queue.max_steps) & jnp.any(carry.state.slots.active)
        return again | ((_steps(carry) > counters.steps) & ~is_over), carry

    def _step(
        self, budgets: tuple[int, ...], weights: Any, queue: Queue, processors: kernels.Processors, carry: _Carry
    ) -> _Carry:
        sizes, state = self.sizes, carry.state
        with jax.named_scope("pack"):
            counts = share_budget(sizes, state.slots, carry.budget)
            slots = state.slots._replace(cached=state.slots.cached + counts)
            sampled = (counts > 0) & (slots.cached == slots.num_tokens)
            place = running_total(sampled)
            picked = owner(place, jnp.arange(sizes.slots))  # the sampled slots, at the front: only they get logits
            last_rows = jnp.maximum(running_total(counts)[picked] - 1, 0)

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
                requests = jnp.where(rows < place[-1], picked[rows], -1)
                slots, entry = self._advance(processors, queue.constraints, slots, logits, requests, row)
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

        added = Counters(1, carry.budget, counts.sum(), place[-1], state.slots.active.sum())
        counters = carry.counters + jnp.stack(added)
        due = is_due(sizes, slots, queue, Counters(*counters), carry.blocked)
        budget = jnp.where(due, 0, choose_budget(sizes, slots))
        return _Carry(state._replace(cache=cache, slots=slots), counters, log, carry.blocked, budget, scratch)

    def _advance(
        self,
        processors: kernels.Processors,
        constraints: kernels.Constraints,
        slots: Slots,
        logits: jax.Array,
        picked: jax.Array,
        row_of: jax.Array,
    ) -> tuple[Slots, Log]:
        """Hands row r's logits to slot `picked[r]`, unless that is -1. `row_of` is the inverse, with -1 likewise."""
        live = picked >= 0
        request = slots.request[picked]
        num_tokens = slots.num_tokens[picked]
        header = HEADER.unpack(request)
        prompts = jnp.where(jnp.arange(self.sizes.width) < header["prompt_len"][:, None], slots.tokens[picked], 0)
        row = jax.tree.map(lambda x: x[picked], slots.row)

        process = self._kernel(kernels.process_logits)
        logits, raw = process(logits, picked, as_of_now(processors, slots), constraints)
        sampler = self._kernel(_sample)
        row, outcome = self.program.advance(sampler, live, request[:, HEADER.size :], prompts, row, logits)
        scores = self._kernel(partial(kernels.top_logprobs, most=MAX_LOGPROBS))(raw, outcome.token)
        failed = slots.failed[picked] | _failed_draws(logits, outcome)
        goes_on = outcome.goes_on & (num_tokens < header["limit"]) & ~failed

        def update(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where((row_of >= 0).reshape(-1, *[1] * (old.ndim - 1)), new[row_of], old)

        token = jnp.where(outcome.emits, outcome.token, -1)
        trips = jnp.where(goes_on, -1, row.trips)
        events = [jnp.where(live, slots.request_id[picked], -1), jnp.where(failed, NOT_FINITE, token), trips]
        words = scores.rank[:, None], scores.ids, lax.bitcast_convert_type(scores.logprobs, jnp.int32)
        before = slots.constraint_state[picked]
        after = jnp.where(outcome.emits, constraints.after(header["constraint"], before, token), before)
        fed_slot = jnp.where(live & goes_on, picked, self.sizes.slots)
        return slots._replace(
            tokens=slots.tokens.at[fed_slot, num_tokens].set(outcome.fed, mode="drop"),
            num_tokens=update(num_tokens + goes_on, slots.num_tokens),
            done=update(~goes_on, slots.done),
            failed=update(failed, slots.failed),
            constraint_state=update(after, slots.constraint_state),
            row=jax.tree.map(update, row, slots.row),
        ), Log(jnp.stack(events, -1), jnp.concatenate(words, -1))

    def _kernel(self, function: Any) -> Any:
        return on_every_device(partial(function, backend=self.model.backend), self.model.mesh)


def _sample(logits: jax.Array, *settings: jax.Array, backend: kernels.Backend) -> jax.Array:
    names = "temperature", "top_k", "top_p", "min_p", "seed", "counter"
    return kernels.sample(logits, **dict(zip(names, settings, strict=True)), backend=backend)


def _failed_draws(logits: jax.Array, outcome: Outcome) -> jax.Array:
    """(rows,) whether the logit of the token that was drawn is not finite.

    That needs no pass over the logits. A NaN before the head makes all of them NaN, and a sampler always draws a +inf.
    """
    token = jnp.where(outcome.emits, outcome.token, outcome.fed)
    logit = jnp.take_along_axis(logits, token[:, None], 1, mode="clip")[:, 0]
    return ~jnp.isfinite(logit) & (outcome.emits | outcome.goes_on)


def _steps(carry: _Carry) -> jax.Array:
    return carry.counters[Counters._fields.index("steps")]


def _record(step: jax.Array, start: Any, column: jax.Array, rows: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(column, rows[None], (step, start, 0))
