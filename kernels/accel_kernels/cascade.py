"""Finds the decoding sequences that begin with the same pages, for cascade attention."""

import dataclasses

import jax
import jax.numpy as jnp

from accel_kernels.ragged import SPAN, RaggedBatch, SharedPrefixes, iota, running_total

MIN_KEYS, MIN_SEQUENCES = 256, 8  # of a group; below these a second pass costs more than it saves


def share_prefixes(batch: RaggedBatch) -> RaggedBatch:
    """The batch, such that `paged_attention` reads a long shared prefix once for a whole group of sequences.

    A group is 8 or more sequences with one new token each, whose first 256 keys or more lie in the same pages. It
    shares the pages that all its members have in common. Results change only by rounding.

    The groups are used by `triton`, `interpret` and `native`, in calls without `window`, `bias` or `deterministic`.
    """
    if not isinstance(batch, RaggedBatch):
        raise TypeError(f"batch must come from ragged_batch, got {type(batch).__name__}")
    sequences, columns = batch.block_table.shape
    if min(sequences, batch.num_tokens) < MIN_SEQUENCES or (columns - 1) * batch.page_size < MIN_KEYS:
        return batch
    return dataclasses.replace(batch, shared=_find(batch))


@jax.jit
def _find(batch: RaggedBatch) -> SharedPrefixes:
    table, starts = batch.block_table, batch.query_start
    index, column, least = iota(table.shape[0]), iota(table.shape[1]), -(-MIN_KEYS // batch.page_size)
    whole = jnp.where(
        starts[1:] - starts[:-1] == 1, (batch.lengths - 1) // batch.page_size, 0
    )  # pages before the token

    # A sequence is compared with its leader: the first one that has the same page at the least length.
    mark = table[:, least - 1]
    leader = jnp.where((mark == mark[:, None]) & (whole >= least), index, index[:, None]).min(1)
    common = jnp.where(table == table[leader], whole[:, None], jnp.minimum(column, whole[:, None])).min(1)
    joins = common >= least
    together = (leader == leader[:, None]) & joins & joins[:, None]
    size = together.sum(1, dtype=jnp.int32)
    member = size >= MIN_SEQUENCES
    keys = jnp.where(member, jnp.where(together, common, len(column)).min(1) * batch.page_size, 0)

    rank = (together & (index < index[:, None])).sum(1, dtype=jnp.int32)
    place = (member & (leader < leader[:, None])).sum(1, dtype=jnp.int32) + rank
    capacity = min(len(index), batch.num_tokens)
    rows = _placed(starts[:-1], member, place, capacity)

    opens = member & (rank % SPAN == 0)
    ends = running_total(opens.astype(jnp.int32))
    fields = jnp.stack([place, jnp.minimum(size - rank, SPAN), index, keys - 1, keys])
    items = _placed(fields[:, None], opens, ends - 1, capacity // MIN_SEQUENCES)
    totals = jnp.broadcast_to(jnp.stack([ends[-1], jnp.int32(0)])[:, None], (2, items.shape[1]))
    return SharedPrefixes(jnp.where(batch.live, keys[batch.sequence], 0), rows, jnp.concatenate([items, totals]).T)


def _placed(values: jax.Array, chosen: jax.Array, place: jax.Array, size: int) -> jax.Array:
    """`size` entries with each chosen value at its place and zeros elsewhere. Unlike a scatter, it can be fused."""
    return jnp.where(chosen & (place == iota(size)[:, None]), values, 0).sum(-1, dtype=jnp.int32)
