"""A list of block-table entries, gathered from many slots, whose length does not follow the size of the tables."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from accel_kernels.ragged import owner, running_total


class Columns(NamedTuple):
    """(entries,) arrays. An unused entry has a slot past the last, so a scatter drops it."""

    slot: jax.Array
    column: jax.Array
    used: jax.Array


def list_columns(first: jax.Array | int, counts: jax.Array, entries: int) -> Columns:
    """Lists `counts` columns of each slot from `first` on, slot after slot. They must fit the `entries`."""
    ends = running_total(counts)
    entry = jnp.arange(entries)
    slot = owner(ends, entry)
    used = entry < ends[-1]
    column = entry + (first + counts - ends)[slot]
    return Columns(jnp.where(used, slot, len(counts)), jnp.where(used, column, 0), used)
