"""A draft model: it decodes a few tokens ahead, with each request's own draws, and those are the guesses.

Its pools have a page for each page of the target's widest cache group, and use that group's block table. So the
scheduler knows nothing of it. It runs only when a step is about to guess, and first catches up on what it has missed.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import accel_kernels as kernels
from accel.engine.loop.draw import commit, draw
from accel.engine.loop.packing import pack
from accel.engine.loop.state import Slots, State
from accel.engine.pages import first_visible
from accel.engine.sizes import Sizes
from accel.engine.step import run_model
from accel.model import Batch, Model
from accel.workflow.served import RowProgram
from accel_kernels.backend import on_cpu
from accel_kernels.ragged import owner, running_total


def catch_up(target: Model, sizes: Sizes, weights: Any, state: State) -> State:
    """Runs the draft model on tokens that only the target has seen, as many as the largest step holds."""
    assert target.draft is not None
    slots, rows = _as_drafted(target, sizes, state.slots), sizes.budgets[-1]
    wanted = jnp.where(slots.active, state.slots.cached - slots.cached, 0)
    counts = jnp.clip(rows - (running_total(wanted) - wanted), 0, wanted)
    output = run_model(
        target.draft, weights, state.draft, _pack(target, sizes, state._replace(slots=slots), counts, rows)
    )
    return state._replace(draft=output.cache, slots=state.slots._replace(drafted=slots.cached + counts))


def propose(
    target: Model,
    program: RowProgram,
    sizes: Sizes,
    weights: Any,
    processors: kernels.Processors,
    constraints: kernels.Constraints,
    state: State,
) -> tuple[State, jax.Array]:
    """Returns the state with the draft's new keys and values, and (slots, guesses) tokens; -1 past a request's end."""
    model, (rows,) = target.draft, sizes.guess_budgets
    assert model is not None

    def decode(before: State, _: None) -> tuple[State, jax.Array]:
        slots = before.slots
        sampled = slots.active & (slots.num_tokens <= slots.capacity)
        counts = jnp.where(sampled, slots.num_tokens - slots.cached, 0)
        place = running_total(sampled)
        picked = jnp.where(jnp.arange(rows) < place[-1], owner(place, jnp.arange(rows)), -1)
        last_rows = jnp.maximum(running_total(counts)[picked] - 1, 0)
        batch = _pack(target, sizes, before, counts, rows)._replace(logit_rows=last_rows, num_logits=place[-1])
        output = run_model(model, weights, before.draft, batch)

        slots = slots._replace(cached=slots.cached + counts)
        logits = _over_vocabulary(output.logits, target.vocab_size)
        drawn = draw(target, program, processors, constraints, slots, logits, picked)
        row = jnp.where(sampled, place - 1, -1)
        token = jnp.where(sampled & drawn.goes_on[row], drawn.fed[row], -1)
        return before._replace(draft=output.cache, slots=commit(slots, drawn, picked, row)), token

    start = state._replace(cache=(), slots=_as_drafted(target, sizes, state.slots))
    end, proposed = lax.scan(decode, start, length=sizes.guesses, unroll=not on_cpu())  # a GPU's loop would wait
    slots = state.slots._replace(tokens=end.slots.tokens, drafted=end.slots.cached)
    return state._replace(draft=end.draft, slots=slots), proposed.T


def _as_drafted(target: Model, sizes: Sizes, slots: Slots) -> Slots:
    """The slots as the draft model sees them. It skips what has left the window, since those pages are gone."""
    first = first_visible(sizes.windows[target.widest_group], slots.cached)
    return slots._replace(cached=jnp.maximum(slots.drafted, first))


def _pack(target: Model, sizes: Sizes, state: State, counts: jax.Array, rows: int) -> Batch:
    assert target.draft is not None
    batch, group = pack(sizes, state, counts, rows), state.groups[target.widest_group]
    table = group.table
    if target.groups[target.widest_group].window:  # the draft may look at a column whose entry means nothing
        table = jnp.clip(table, 0, len(group.free) - 1)
    tokens = jnp.minimum(batch.tokens, target.draft.vocab_size - 1)
    return batch._replace(tokens=tokens, tables=(table,) * len(target.draft.groups))


def _over_vocabulary(logits: jax.Array, size: int) -> jax.Array:
    """Models of one family pad their vocabularies differently. A token that the draft lacks is merely unlikely."""
    missing = max(size - logits.shape[1], 0)
    return jnp.pad(logits[:, :size], ((0, 0), (0, missing)), constant_values=-1e4)
