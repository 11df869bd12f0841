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
from accel.engine.loop import draft, ngram
from accel.engine.loop.draw import commit, draw
from accel.engine.loop.guesses import guess, settle
from accel.engine.loop.logits import processors_of
from accel.engine.loop.packing import CATCH_UP, choose_step, pack, share_budget
from accel.engine.loop.scheduler import is_due, schedule
from accel.engine.loop.state import Counters, Log, Queue, Slots, State, empty_log
from accel.engine.sizes import Sizes
from accel.engine.step import run_model
from accel.model import Model
from accel.workflow.served import RowProgram
from accel_kernels.backend import on_cpu
from accel_kernels.ragged import owner, running_total

CPU_SAMPLED_ROWS = 4


class _Carry(NamedTuple):
    state: State
    counters: jax.Array  # `Counters` as one array, so that a step updates them with one launch
    log: Log
    blocked: jax.Array  # admission waits for pages
    budget: jax.Array  # from `choose_step`; 0 if the scheduler must run first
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

        Returns `Counters` as one array, which the host reads with one copy. With a draft model, `weights` is a pair.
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
            budget = jnp.where(again, 0, choose_step(sizes, state.slots))
            processors = processors_of(state.slots)
        carry = carry._replace(state=state, counters=jnp.stack(counters), blocked=blocked, budget=budget)
        starved = queue.more & (counters.admitted == queue.count) & jnp.any(state.slots.request_id < 0)
        last_step = jnp.where(starved & (counters.steps > 0), 0, queue.max_steps)

        def goes_on(budgets: tuple[int, ...], carry: _Carry) -> jax.Array:
            return jnp.any(carry.budget == jnp.array(budgets)) & (_steps(carry) < last_step)

        weights, draft_weights = weights if sizes.drafts else (weights, None)
        plain = sizes.plain_budgets
        for budgets in [plain] if plain and on_cpu() else [(rows,) for rows in reversed(plain)]:
            step = partial(self._step, budgets, weights, queue, processors)
            carry = lax.while_loop(partial(goes_on, budgets), step, carry)
        if sizes.drafts:
            carry = lax.while_loop(partial(goes_on, (CATCH_UP,)), partial(self._catch_up, draft_weights), carry)
        for rows in reversed(sizes.guess_budgets):
            step = partial(self._guessing_step, rows, (weights, draft_weights), queue, processors)
            carry = lax.while_loop(partial(goes_on, (-rows,)), step, carry)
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

        def forward(rows: int, cache: Any, counts: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
            """The new cache, the logits of the sampled slots, and the slots that have failed."""
            # On a GPU, XLA may turn a product of one row into an elementwise copy of the whole weight.
            wanted = last_rows[:rows] if on_cpu() or sizes.slots > 1 else jnp.pad(last_rows, (0, 7))
            with jax.named_scope("model"):
                batch = pack(sizes, state, counts, rows)._replace(logit_rows=wanted, num_logits=place[-1])
                output = run_model(self.model, weights, cache, batch, decoding=rows in sizes.decode_budgets)
            return output.cache, output.logits[: sizes.slots], slots.failed | output.failed

        def advance(start: Any, logits: jax.Array, slots: Slots, log: Log) -> tuple[Slots, Log]:
            with jax.named_scope("sample"):
                rows = start + jnp.arange(len(logits))
                row = place - 1 - start
                row = jnp.where(sampled & (row >= 0) & (row < len(logits)), row, -1)
                requests = jnp.where(rows < place[-1], picked[rows], -1)
                drawn = draw(self.model, self.program, processors, queue.constraints, slots, logits, requests)
                return commit(slots, drawn, requests, row), _record(carry, start, log, drawn.log)

        if carry.logits is None:
            cache, logits, failed = forward(budgets[0], state.cache, counts)
            slots, log = advance(0, logits, slots._replace(failed=failed), carry.log)
            scratch = None
        else:
            results = state.cache, carry.logits, slots.failed
            for rows in budgets:

                def run(zero: jax.Array, before: Any, rows: int = rows) -> Any:
                    # XLA hoists what does not depend on the turn, and every step would then begin every budget.
                    cache, logits, failed = forward(rows, before[0], counts + zero)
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
        return self._after_step(queue, carry._replace(log=log, logits=scratch), cache, slots, added)

    def _catch_up(self, draft_weights: Any, carry: _Carry) -> _Carry:
        """Counts as no step, since it makes no token."""
        with jax.named_scope("draft"):
            state = draft.catch_up(self.model, self.sizes, draft_weights, carry.state)
        return carry._replace(state=state, budget=choose_step(self.sizes, state.slots))

    def _guessing_step(
        self, rows: int, weights: tuple[Any, Any], queue: Queue, processors: kernels.Processors, carry: _Carry
    ) -> _Carry:
        """A step whose spare rows check guessed tokens. `weights` are the model's and the draft model's."""
        sizes, state, config = self.sizes, carry.state, self.sizes.speculation
        assert config is not None
        if sizes.drafts:
            with jax.named_scope("draft"):
                arguments = weights[1], processors, queue.constraints, state
                state, drafts = draft.propose(self.model, self.program, sizes, *arguments)

        def propose(own: Slots, picked: jax.Array) -> jax.Array:
            return drafts[picked] if sizes.drafts else ngram.propose(config, own.tokens, own.num_tokens)

        with jax.named_scope("guess"):
            counts = share_budget(sizes, state.slots, -carry.budget)
            slots = state.slots._replace(cached=state.slots.cached + counts)
            sampled, spare = (counts > 0) & (slots.cached == slots.num_tokens), rows - counts.sum()
            slots, guesses = guess(propose, self.program, queue, slots, sampled, spare, rows)
            first_rows = running_total(counts + guesses.counts) - 1 - guesses.counts
            live = guesses.slot >= 0
        with jax.named_scope("model"):
            guessing = state._replace(slots=state.slots._replace(tokens=slots.tokens))
            batch = pack(sizes, guessing, counts + guesses.counts, rows)
            wanted = jnp.where(live, first_rows[guesses.slot] + guesses.depth, 0)
            batch = batch._replace(logit_rows=wanted, num_logits=live.sum())
            output = run_model(self.model, weights[0], state.cache, batch)
        with jax.named_scope("sample"):
            slots = slots._replace(failed=slots.failed | output.failed)
            assumed = guesses.assumed._replace(failed=slots.failed[guesses.slot])
            own = jnp.where(live, jnp.arange(rows), -1)
            drawn = draw(
                self.model, self.program, processors_of(assumed), queue.constraints, assumed, output.logits, own
            )
            slots, entry, kept = settle(slots, guesses, drawn, state.slots.cached)
            if sizes.drafts:
                slots = slots._replace(drafted=jnp.minimum(slots.drafted, slots.cached))

        added = Counters(1, rows, batch.counts.sum(), kept.sum(), state.slots.active.sum())
        added = added._replace(guessed_tokens=guesses.counts.sum(), accepted_tokens=(kept & (guesses.depth > 0)).sum())
        carry = carry._replace(state=state, log=_record(carry, 0, carry.log, entry))
        return self._after_step(queue, carry, output.cache, slots, added)

    def _after_step(self, queue: Queue, carry: _Carry, cache: Any, slots: Slots, added: Counters) -> _Carry:
        counters = carry.counters + jnp.stack(added)
        due = is_due(self.sizes, slots, queue, Counters(*counters), carry.blocked)
        budget = jnp.where(due, 0, choose_step(self.sizes, slots))
        return carry._replace(state=carry.state._replace(cache=cache, slots=slots), counters=counters, budget=budget)


def _steps(carry: _Carry) -> jax.Array:
    return carry.counters[Counters._fields.index("steps")]


def _record(carry: _Carry, start: Any, log: Log, entry: Log) -> Log:
    """Writes the step's rows from `start` on."""
    place = _steps(carry), start, 0
    return Log(*(lax.dynamic_update_slice(old, new[None], place) for old, new in zip(log, entry, strict=True)))
