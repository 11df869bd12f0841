"""The page allocator and prefix cache of one cache group, as array operations.

Pages are garbage collected. A slot that ends gives nothing back, and new pages come from a list, so the usual round
touches only the pages that it hands out, publishes or finds. When the list runs short, a collection reads the block
tables to see which pages are still held, and makes a new one. There is no count to keep right, and no page can leak.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.engine.loop.columns import Columns, list_columns
from accel.engine.pages import Pages, eviction_rank
from accel.model import Array

# A page is entered in the index under each word of its key, over whatever was there. With this many entries for each
# page, about one page in 25,000 of a full pool loses all four, and is computed again.
INDEX_ENTRIES = 32
LISTED_SHARE = 8  # a collection lists the pages that are needed now, and one in this many of the other free ones


class Group(NamedTuple):
    """The pages of a cache group."""

    records: Pages
    table: Array  # (slots, columns); only the entries of a running slot, from its window to its `end`, mean anything
    end: Array  # (slots,) one past the last column that has been given a page
    free: Array  # (pages,) of which `taken` to `listed` are held by nobody and have no key
    taken: Array
    listed: Array  # -1 if the list and the index are out of date
    index: Array  # (a power of two,) a hash table from a key to a page that may have it

    @classmethod
    def empty(cls, count: int, slots: int, columns: int) -> Group:
        entries = 1 << max(INDEX_ENTRIES * count - 1, 4095).bit_length()
        table, end, free, index = (np.zeros(shape, np.int32) for shape in ((slots, columns), slots, count, entries))
        return cls(Pages.empty(count), table, end, free, np.int32(0), np.int32(-1), index)

    def with_records(self, records: Pages) -> Group:
        """The group after someone else has used its pages. The next round will collect."""
        return self._replace(records=records, listed=np.int32(-1))

    @property
    def available(self) -> Array:
        return self.listed - self.taken


def publish(group: Group, columns: Columns, keys: jax.Array, clock: jax.Array) -> Group:
    """Makes the pages at `columns` findable by their `keys`."""
    records = group.records
    page = jnp.where(columns.used, group.table[columns.slot, columns.column], len(records.depth))
    records = records._replace(
        key=records.key.at[page].set(keys, mode="drop"),
        depth=records.depth.at[page].set(columns.column, mode="drop"),
        used=records.used.at[page].set(clock, mode="drop"),
    )
    places = _places(group, keys, columns.used)
    index = group.index.at[places].set(0, mode="drop")
    return group._replace(records=records, index=_enter(index, places, page))


def _places(group: Group, keys: jax.Array, wanted: jax.Array) -> jax.Array:
    """The index's entries for each key; out of range for one that is not `wanted`."""
    return jnp.where(wanted[:, None], keys & (len(group.index) - 1), len(group.index))


def _enter(index: jax.Array, places: jax.Array, pages: jax.Array) -> jax.Array:
    """Where pages collide the highest wins, so that every device of a mesh keeps the same one."""
    return index.at[places].max(pages[:, None], mode="drop")


def find(group: Group, columns: Columns, keys: jax.Array) -> jax.Array:
    """For each of `columns`, a published page with its key, or -1."""
    pages = group.index[_places(group, keys, columns.used)]
    matches = (group.records.depth[pages] == columns.column[:, None]) & columns.used[:, None]
    matches &= (group.records.key[pages] == keys[:, None]).all(-1)
    return jnp.where(matches, pages, -1).max(-1)


def share(group: Group, columns: Columns, pages: jax.Array, end: jax.Array, clock: jax.Array) -> Group:
    """Puts the `pages` that `find` gave into the tables, and gives the slots their new `end`."""
    is_hit = (pages >= 0) & (columns.column < end[columns.slot])
    used = group.records.used.at[jnp.where(is_hit, pages, len(group.free))].set(clock, mode="drop")
    table = group.table.at[columns.slot, columns.column].set(pages, mode="drop")
    return group._replace(records=group.records._replace(used=used), table=table, end=end)


def extend(group: Group, added: jax.Array, most: int) -> Group:
    """Gives each slot `added` more pages from the list, which has that many. They add up to `most` at most."""
    columns = list_columns(group.end, added, most)
    pages = group.free[group.taken + jnp.arange(most)]
    table = group.table.at[columns.slot, columns.column].set(pages, mode="drop")
    return group._replace(table=table, end=group.end + added, taken=group.taken + added.sum())


def first_holders(group: Group, first_column: jax.Array, place: jax.Array) -> jax.Array:
    """(pages,) the lowest `place` of a slot that holds each page.

    Running slots have places from 1, and the others, like a page that nobody holds, one past the number of slots.
    A pinned page gets 0.
    """
    column = jnp.arange(group.table.shape[1])
    nobody = len(place) + 1
    holds = (column >= first_column[:, None]) & (column < group.end[:, None]) & (place < nobody)[:, None]
    holders = jnp.where(group.records.pinned > 0, 0, nobody)
    return holders.at[jnp.where(holds, group.table, len(holders))].min(place[:, None], mode="drop")


def collect(group: Group, is_free: jax.Array, needed: jax.Array, clock: jax.Array) -> Group:
    """Lists `needed` free pages and some to spare, in the order of eviction. They lose their keys."""
    records, page = group.records, jnp.arange(len(is_free))
    rank = eviction_rank(records, clock)
    _, order = lax.sort_key_val(jnp.where(is_free, -rank, 1), page)
    listed = needed + (is_free.sum() - needed) // LISTED_SHARE
    depth = records.depth.at[jnp.where(page < listed, order, len(page))].set(-1, mode="drop")
    records = records._replace(depth=depth, used=jnp.where(is_free, records.used, clock))
    index = _enter(jnp.zeros_like(group.index), _places(group, records.key, depth >= 0), page)
    return group._replace(records=records, free=order, taken=jnp.int32(0), listed=listed, index=index)
