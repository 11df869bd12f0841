"""The page allocator and prefix cache of one cache group, as array operations.

There is no free list to keep right. A page's reference count is the number of block-table entries that name it, and a
page with none is free. A free page keeps its key, and can be shared again, until it is the least recently used.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from accel.engine.pages import Pages, eviction_rank, holds_prefix


def _columns(pages: Pages) -> jax.Array:
    return jnp.arange(pages.table.shape[1])


def _held(pages: Pages, where: jax.Array | bool = True) -> jax.Array:
    """The table as scatter indices: entries without a page, or not `where`, are out of range and so dropped."""
    return jnp.where((pages.table >= 0) & where, pages.table, len(pages.depth))


def references(pages: Pages) -> jax.Array:
    return pages.pinned.at[_held(pages)].add(1, mode="drop")


def publish(pages: Pages, keys: jax.Array, finished: jax.Array, clock: jax.Array) -> Pages:
    """Makes each slot's first `finished` pages findable by their keys, and marks all held pages as just used."""
    whole = _held(pages, _columns(pages) < finished[:, None])
    return pages._replace(
        key=pages.key.at[whole].set(keys, mode="drop"),  # slots that share a page write the same key
        depth=pages.depth.at[whole].set(_columns(pages), mode="drop"),
        used=pages.used.at[_held(pages)].set(clock, mode="drop"),
    )


def release(pages: Pages, leaving: jax.Array, first_needed: jax.Array | int = 0) -> Pages:
    """Takes all pages from the `leaving` slots, and from the others those before column `first_needed`."""
    dropped = leaving[:, None] | (_columns(pages) < jnp.reshape(first_needed, (-1, 1)))
    return pages._replace(table=jnp.where(dropped, -1, pages.table), end=jnp.where(leaving, 0, pages.end))


def find(pages: Pages, keys: jax.Array, count: jax.Array) -> jax.Array:
    """For each of a prompt's first `count` columns, a page that holds it, or -1."""
    column = jnp.where(holds_prefix(pages, keys, count), pages.depth, len(keys))
    return jnp.full(len(keys), -1).at[column].max(jnp.arange(len(pages.depth)), mode="drop")


def missing(pages: Pages, columns: jax.Array) -> jax.Array:
    """How many pages the slots lack to reach `columns` each."""
    return jnp.maximum(columns - pages.end, 0).sum()


def allocate(pages: Pages, free: jax.Array, columns: jax.Array, clock: jax.Array) -> Pages:
    """Extends each slot to `columns`, with `free` pages in the order of eviction."""
    rank = eviction_rank(pages, clock)
    _, order = lax.sort_key_val(jnp.where(free, -rank, 1), jnp.arange(len(rank)))

    added = jnp.maximum(columns - pages.end, 0)
    offset = _columns(pages) - pages.end[:, None]
    fresh = order[(jnp.cumsum(added) - added)[:, None] + offset]
    taken = jnp.where(jnp.arange(len(order)) < added.sum(), order, len(order))
    return pages._replace(
        table=jnp.where((offset >= 0) & (offset < added[:, None]), fresh, pages.table),
        end=pages.end + added,
        depth=pages.depth.at[taken].set(-1, mode="drop"),
    )
