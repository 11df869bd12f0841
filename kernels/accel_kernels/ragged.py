"""One step's batch: which sequence each packed token belongs to, and the lists of work that the kernels walk."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from accel_kernels.arguments import INTEGERS, check_array, check_count
from accel_kernels.pool import KVPool, check_pool

SPAN = 128  # tokens in an item of `RaggedBatch.spans`: a whole number of row tiles for any group size

# A work list is int32 (capacity, FIELDS). An item is COUNT consecutive rows from ROW on, all of SEQUENCE, the first at
# POSITION. The sequence has LENGTH keys after this step, or 0 if the rows are dead and get zeros. Unused items have a
# COUNT of 0 and come last. Every item repeats how many ITEMS are used and the sum of their lengths, KEYS, so that a
# program learns all that it needs in one trip to memory.
ROW, COUNT, SEQUENCE, POSITION, LENGTH, ITEMS, KEYS, FIELDS = range(8)


class SharedPrefixes(NamedTuple):
    """The groups of cascade attention, from `share_prefixes`."""

    keys: jax.Array  # (T,) how many of its first keys a row leaves to its group: whole pages, or 0 if it has none
    rows: jax.Array  # the members' rows, group after group
    groups: jax.Array  # a work list whose ROW is an index into `rows`, and whose LENGTH is the shared keys


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RaggedBatch:
    """Made by `ragged_batch` for S sequences and T packed tokens. Fields after `query_start` are the kernels' own."""

    sequence: jax.Array  # (T,) each token's sequence; S - 1 for padding
    positions: jax.Array  # (T,) each token's place in its sequence; 0 where not live
    live: jax.Array  # (T,) bool; false for padding and for a disabled sequence
    query_start: jax.Array  # (S + 1,) sequence s has rows query_start[s] to query_start[s + 1]

    block_table: jax.Array  # (S, columns)
    lengths: jax.Array  # (S,) keys after this step; 0 for an idle or disabled sequence
    pages: jax.Array  # (T,) the page that a token is appended to; -1 where not live
    tokens: jax.Array  # a work list with one item for each row
    singles: jax.Array  # a work list of the sequences that have one row, longest first; in pure decoding, of all rows
    spans: jax.Array  # a work list of all other rows, cut every SPAN tokens, last first
    page_size: int = dataclasses.field(metadata={"static": True})
    max_query_len: int = dataclasses.field(metadata={"static": True})
    shared: SharedPrefixes | None = None

    @property
    def num_tokens(self) -> int:
        return self.positions.shape[0]


def ragged_batch(
    block_table: ArrayLike,
    query_lens: ArrayLike,
    cached_lens: ArrayLike,
    *,
    num_tokens: int,
    page_size: int,
    enabled: ArrayLike | None = None,
    max_query_len: int | None = None,
) -> RaggedBatch:
    """Describes one step. Build it once and hand it to every layer.

    Args:
        block_table: (S, columns). Position p of sequence s is in page `block_table[s, p // page_size]`. Entries that
            a step does not need (past the end, or wholly behind the window) may hold anything.
        query_lens: (S,) new tokens of each sequence, 0 if idle. They are packed in sequence order.
        cached_lens: (S,) tokens already in the pool, which is the position of the first new one.
        num_tokens: T, the static number of rows. Rows past the sum of `query_lens` are padding and get zeros.
        enabled: (S,) flags. A disabled sequence keeps its rows, appends nothing and gets zeros.
        max_query_len: a static bound on `query_lens`. 1 promises pure decoding, which drops the prefill code.

    Lengths that break these limits raise an error where they are known. Traced ones cannot: then a sequence that
    does not fit is disabled, so that no kernel leaves its buffers.
    """
    table, query, cached, flags = (
        np.asarray(value) if isinstance(value, list | tuple) else value
        for value in (block_table, query_lens, cached_lens, enabled)
    )
    check_array("block_table", table, ("sequences", "columns"), INTEGERS)
    sequences, columns = np.shape(table)  # type: ignore[arg-type]
    check_array("query_lens", query, (sequences,), INTEGERS)
    check_array("cached_lens", cached, (sequences,), INTEGERS)
    if flags is not None:
        check_array("enabled", flags, (sequences,), ("bool", *INTEGERS))
    num_tokens, page_size = check_count("num_tokens", num_tokens), check_count("page_size", page_size)
    longest = num_tokens if max_query_len is None else min(num_tokens, check_count("max_query_len", max_query_len))
    if not any(isinstance(value, jax.core.Tracer) for value in (query, cached)):
        _check_lengths(
            np.asarray(query, np.int64), np.asarray(cached, np.int64), num_tokens, longest, columns * page_size
        )
    return _build(table, query, cached, flags, num_tokens, page_size, longest)


def cross_batch(
    block_table: jax.Array,
    query_lens: jax.Array,
    key_lens: jax.Array,
    *,
    num_tokens: int,
    page_size: int,
    max_query_len: int | None = None,
) -> RaggedBatch:
    """Describes a step whose queries attend, with `causal=False`, to `key_lens` keys that are in the pool already.

    A sequence may have more queries than keys. Nothing can be appended with it. The rest is as for `ragged_batch`.
    """
    check_array("block_table", block_table, ("sequences", "columns"), INTEGERS)
    check_array("query_lens", query_lens, block_table.shape[:1], INTEGERS)
    check_array("key_lens", key_lens, block_table.shape[:1], INTEGERS)
    longest = min(num_tokens, max_query_len or num_tokens)
    cached = jnp.zeros_like(query_lens)
    return _build(block_table, query_lens, cached, None, num_tokens, page_size, longest, key_lens)


def _check_lengths(query: np.ndarray, cached: np.ndarray, num_tokens: int, longest: int, capacity: int) -> None:
    if query.sum() > num_tokens:
        raise ValueError(f"query_lens add up to {query.sum()}, more than num_tokens = {num_tokens}")
    for wrong, message in (
        (query < 0, "query_lens must not be negative"),
        (query > longest, f"query_lens must be at most max_query_len = {longest}"),
        ((query > 0) & (cached < 0), "cached_lens must not be negative"),
        ((query > 0) & (cached + query > capacity), f"block_table has room for {capacity} tokens a sequence"),
    ):
        if wrong.any():
            s = wrong.argmax()
            raise ValueError(f"{message}; sequence {s} has {cached[s]} cached and {query[s]} new")


def check_batch(batch: RaggedBatch, pool: KVPool) -> None:
    """Refuses a batch and a pool that do not go together."""
    check_pool(pool)
    if not isinstance(batch, RaggedBatch):
        raise TypeError(f"batch must come from ragged_batch, got {type(batch).__name__}")
    if batch.page_size != pool.page_size:
        raise ValueError(f"batch has page_size {batch.page_size}, and the pool has {pool.page_size}")


def iota(size: int) -> jax.Array:
    """int32 indices, whatever `jax_enable_x64` says."""
    return jnp.arange(size, dtype=jnp.int32)


def running_total(counts: jax.Array) -> jax.Array:
    """An inclusive prefix sum as one fused reduction; `cumsum` is several launches on a GPU."""
    index = iota(len(counts))
    return jnp.where(index <= index[:, None], counts, 0).sum(1, dtype=jnp.int32)


def owner(ends: jax.Array, index: jax.Array) -> jax.Array:
    """Which of the consecutive runs that stop at `ends` holds each index. The last one, for an index past them all."""
    return (index[..., None] >= ends[:-1]).sum(-1, dtype=jnp.int32)


def _falling(key: jax.Array, count: int) -> jax.Array:
    """The indices of the `count` largest keys, in order, without a sort."""
    index = iota(len(key))
    rank = ((key > key[:, None]) | ((key == key[:, None]) & (index < index[:, None]))).sum(1, dtype=jnp.int32)
    return jnp.where(rank == iota(count)[:, None], index, 0).sum(1, dtype=jnp.int32)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _build(
    table: Any, query: Any, cached: Any, enabled: Any, num_tokens: int, page_size: int, longest: int, keys: Any = None
) -> RaggedBatch:
    table, query, cached = (jnp.asarray(array, jnp.int32) for array in (table, query, cached))
    sequences, columns = table.shape
    ends = jnp.minimum(running_total(jnp.clip(query, 0, num_tokens)), num_tokens)
    starts = jnp.pad(ends, (1, 0))
    active = (query > 0) & (query == ends - starts[:-1]) & (query <= longest)
    if keys is None:
        active &= (cached >= 0) & (cached <= columns * page_size - query)
        keys = cached + query
    else:
        active &= keys <= columns * page_size
    if enabled is not None:
        active &= enabled.astype(bool)

    # From here on the padding is one more sequence, a dead one, so that every row belongs to exactly one.
    ends = jnp.pad(ends, (0, 1), constant_values=np.int32(num_tokens))
    counts = ends - starts
    first, lengths = (jnp.pad(jnp.where(active, value, 0), (0, 1)) for value in (cached, keys))

    def work_list(who: jax.Array, offset: Any, count: Any, items: Any) -> jax.Array:
        used = iota(len(who)) < items
        length = jnp.where(used, lengths[who], 0)
        position = jnp.where(length > 0, first[who] + offset, 0)
        total = jnp.minimum(length.sum(dtype=jnp.float32), 2**30)  # only steers the splitting, so it may be rounded
        fields = starts[who] + offset, jnp.where(used, count, 0), jnp.minimum(who, sequences - 1), position, length
        return jnp.stack([jnp.broadcast_to(field, who.shape).astype(jnp.int32) for field in (*fields, items, total)], 1)

    who = owner(ends, iota(num_tokens))
    tokens = work_list(who, iota(num_tokens) - starts[who], 1, num_tokens)
    sequence, positions, live = tokens[:, SEQUENCE], tokens[:, POSITION], tokens[:, LENGTH] > 0

    # A GPU starts programs in order, so the longest go first and the short ones fill the tail.
    if longest == 1:
        singles = tokens[_falling(tokens[:, LENGTH], num_tokens)]
    else:
        who = _falling(jnp.where(counts == 1, lengths, -1), min(sequences + 1, num_tokens))
        singles = work_list(who, 0, 1, (counts == 1).sum(dtype=jnp.int32))

    pieces = jnp.where(counts > 1, (counts + SPAN - 1) // SPAN, 0)
    piece_ends = running_total(pieces)
    piece = piece_ends[-1] - 1 - iota(max(1, num_tokens // SPAN + min(sequences + 1, num_tokens // 2)))
    who = owner(piece_ends, piece)
    offset = (piece - (piece_ends - pieces)[who]) * SPAN
    spans = work_list(who, offset, jnp.minimum(counts[who] - offset, SPAN), piece_ends[-1])

    pages = jnp.where(live, table[sequence, positions // page_size], -1)
    return RaggedBatch(
        sequence, positions, live, starts, table, lengths[:-1], pages, tokens, singles, spans, page_size, longest
    )
