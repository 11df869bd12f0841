"""The prefix cache of recurrent state: copies of a slot's state, each made at a page's end and known by its key.

The host names the pages after which a request should save (`engine/branching.py`). The request's chunk is cut there,
and the kernels write its state to a saved row as well as its own. A later request reads that row in its first step.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from accel.engine.loop.columns import Columns
from accel.engine.loop.state import Slots
from accel.engine.pages import Pages, eviction_rank
from accel.engine.sizes import Sizes
from accel_kernels.ragged import running_total


def next_point(sizes: Sizes, slots: Slots) -> jax.Array:
    """(slots,) the pages after which each should save next; more than any request has, if it should not."""
    points = slots.header["save_after"]
    return jnp.where(points * sizes.page_size > slots.cached[:, None], points, sizes.columns + 1).min(1)


def publish(sizes: Sizes, slots: Slots, saved: Pages, clock: jax.Array) -> tuple[Slots, Pages]:
    """Makes the states that have been saved since the last round findable."""
    saves = slots.saves
    is_over = slots.cached >= saves.at
    row = jnp.where(slots.running & ~slots.failed & (saves.row >= 0) & is_over, saves.row, len(saved.depth))
    column = saves.at // sizes.page_size - 1
    saved = saved._replace(
        key=saved.key.at[row].set(slots.keys[jnp.arange(sizes.slots), column], mode="drop"),
        depth=saved.depth.at[row].set(column, mode="drop"),
        used=saved.used.at[row].set(clock, mode="drop"),
    )
    return slots._replace(saves=saves._replace(row=jnp.where(slots.active & ~is_over, saves.row, -1))), saved


def find(saved: Pages, columns: Columns, keys: jax.Array) -> jax.Array:
    """For each of `columns`, a row that holds the state after it, or -1."""
    matches = (saved.key == keys[:, None]).all(-1) & (saved.depth == columns.column[:, None]) & columns.used[:, None]
    return jnp.where(matches, jnp.arange(len(saved.depth)), -1).max(1)


def claim(sizes: Sizes, slots: Slots, saved: Pages, clock: jax.Array) -> tuple[Slots, Pages]:
    """Gives a row to each slot that has a point ahead, while there are rows, and ends its chunk there."""
    saves, rows = slots.saves, jnp.arange(len(saved.depth))
    is_read = jnp.any((slots.running & _resumes(sizes, slots))[:, None] & (saves.source[:, None] == rows), 0)
    is_written = jnp.any(slots.running[:, None] & (saves.row[:, None] == rows), 0)
    is_free = ~is_read & ~is_written & (saved.pinned == 0)
    rank = jnp.where(is_free, eviction_rank(saved, clock), -1)
    place = ((rank > rank[:, None]) | ((rank == rank[:, None]) & (rows < rows[:, None]))).sum(1)

    point = next_point(sizes, slots)
    wants = slots.running & (saves.row < 0) & (point <= sizes.columns)
    takes = wants[:, None] & is_free & (place == running_total(wants)[:, None] - 1)
    gets = jnp.any(takes, 1)
    row, at = jnp.where(gets, takes.argmax(1), saves.row), jnp.where(gets, point * sizes.page_size, saves.at)
    capacity = jnp.where(row >= 0, jnp.minimum(slots.capacity, at), slots.capacity)
    saved = saved._replace(depth=jnp.where(takes.any(0), -1, saved.depth), used=jnp.where(is_read, clock, saved.used))
    return slots._replace(saves=saves._replace(row=row, at=at), capacity=capacity), saved


def _resumes(sizes: Sizes, slots: Slots) -> jax.Array:
    """(slots,) whether the next chunk is the first after a prefix that it found."""
    return (slots.shared > 0) & (slots.cached == slots.shared * sizes.page_size)


def state_rows(sizes: Sizes, slots: Slots, counts: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`Batch.state_rows` for a step of `counts` tokens."""
    saves, own = slots.saves, sizes.saved_states + jnp.arange(sizes.slots)
    source = jnp.where(_resumes(sizes, slots), saves.source, jnp.where(slots.cached > 0, own, -1))
    return source, own, jnp.where(slots.cached + counts == saves.at, saves.row, -1)
