"""What goes into a step: how many rows it has, and whose tokens fill them."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from accel.engine.loop.media import cross_memory, image_inputs
from accel.engine.loop.saved_states import state_rows
from accel.engine.loop.state import Slots, State
from accel.engine.sizes import Sizes
from accel.model import Batch
from accel_kernels.ragged import owner, running_total

FULL_ENOUGH = 0.85
CATCH_UP = -1  # in place of a budget: the draft model runs alone
DRAFT_LAG = 2  # tokens that it has yet to see after a step whose guesses were all right


def _wanted(sizes: Sizes, slots: Slots) -> jax.Array:
    """(slots,) tokens that each could run now."""
    ready = jnp.minimum(jnp.minimum(slots.num_tokens, slots.capacity) - slots.cached, sizes.max_chunk)
    return jnp.where(slots.active, ready, 0)


def choose_step(sizes: Sizes, slots: Slots) -> jax.Array:
    """The budget of the next step, negated if it is one that guesses; or `CATCH_UP`; or 0 if idle."""
    rows = _choose_budget(sizes, slots)
    if not sizes.guess_budgets:
        return rows
    guessing = sizes.guess_budgets[-1]
    if not sizes.drafts:
        return jnp.where(rows <= guessing, -rows, rows)
    decodes = (slots.cached + 1 == slots.num_tokens) & (slots.num_tokens <= slots.capacity)
    fits = jnp.all(decodes | ~slots.active) & (rows > 0) & (slots.active.sum() <= sizes.guessing_requests)
    behind = jnp.where(slots.active, slots.num_tokens - slots.drafted, 0)
    left = jnp.where(slots.active, slots.header["limit"] - slots.num_tokens, 0)
    pays = behind.sum() // guessing < left.sum()  # catching up on a long text would cost more than a short end
    return jnp.where(fits & pays, jnp.where(behind.max() > DRAFT_LAG, CATCH_UP, -guessing), rows)


def _choose_budget(sizes: Sizes, slots: Slots) -> jax.Array:
    """The smallest budget that holds every pending token, or the one below if that would be mostly empty; 0 if idle."""
    wanted = _wanted(sizes, slots)
    total = wanted.sum()
    decoding = (wanted == 1).sum()

    with_guesses = total
    if sizes.guess_budgets and not sizes.drafts:
        with_guesses = jnp.maximum(total, jnp.minimum(total + sizes.guesses * decoding, sizes.guess_budgets[-1]))

    def among(budgets: jax.Array) -> jax.Array:
        index = jnp.minimum((budgets < with_guesses).sum(), len(budgets) - 1)
        below = budgets[index - 1]
        # Stepping down must leave prompts a fair share, and not cut one into many small steps.
        down = (index > 0) & (total < FULL_ENOUGH * budgets[index]) & (below >= 2 * decoding) & (4 * below >= total)
        return budgets[index - (down & (with_guesses == total))]

    rows = among(jnp.array(sizes.budgets))
    for_prompts = [size for size in sizes.budgets if size not in sizes.decode_budgets]
    if 0 < len(for_prompts) < len(sizes.budgets):
        rows = jnp.where(total > decoding, among(jnp.array(for_prompts)), rows)
    return jnp.where(total > 0, rows, 0)


def share_budget(sizes: Sizes, slots: Slots, rows: jax.Array) -> jax.Array:
    """(slots,) tokens to run: every decode token, then prompt chunks, oldest request first."""
    wanted = _wanted(sizes, slots)
    older = jnp.where(slots.older & (wanted > 1), wanted, 0).sum(-1)
    return jnp.where(wanted == 1, 1, jnp.clip(rows - (wanted == 1).sum() - older, 0, wanted))


def pack(sizes: Sizes, state: State, counts: jax.Array, rows: int) -> Batch:
    """A batch of `rows`, with the next `counts` tokens of each slot."""
    slots = state.slots
    ends = running_total(counts)
    row = jnp.arange(rows)
    slot = owner(ends, row)
    live = row < ends[-1]
    positions = jnp.where(live, row + (slots.cached + counts - ends)[slot], 0)
    tokens = jnp.where(live, slots.tokens[slot, positions], 0)
    tables, inputs = tuple(group.table for group in state.groups), {"adapters": slots.header["adapter"][slot]}
    batch = Batch(tokens, positions, counts, slots.cached, tables, inputs)
    if sizes.memory and sizes.memory.is_attended:
        batch = batch._replace(memory=cross_memory(slots.media, sizes.memory))
    elif sizes.memory:
        inputs |= image_inputs(slots.media, slots.header["items"], sizes.memory, sizes.page_size, slot, positions)
    return batch._replace(state_rows=state_rows(sizes, slots, counts)) if sizes.saved_states else batch
