"""Paged attention in plain JAX: two loops whose trip counts follow the live tokens, not the pool or the table.

Sequences with one new token become a flat list of (sequence, block of keys) items, several to a turn. The others are
cut into tiles of queries, and each tile walks its keys. Both keep an online softmax.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from accel_kernels import ragged
from accel_kernels.attention.options import FLOOR, Options, product_dtype
from accel_kernels.backend import on_cpu
from accel_kernels.pool import KVPool, from_stored
from accel_kernels.ragged import RaggedBatch, iota, owner, running_total


class _Sizes(NamedTuple):
    items: int  # of decode in a turn
    item_keys: int
    tile_tokens: int
    tile_keys: int
    deterministic_tokens: int  # here a decode token pays for a whole tile


# A CPU wants each turn to stay in its cache. A GPU pays launches for every turn, and wants few.
_CPU, _ACCELERATOR = _Sizes(32, 64, 64, 128, 8), _Sizes(256, 256, 512, 1024, 64)


class _Softmax(NamedTuple):
    """Attention over the keys so far is `weighted / total`, with both relative to exp(peak). Float32."""

    peak: jax.Array  # (..., 1)
    total: jax.Array  # (..., 1)
    weighted: jax.Array  # (..., Hv)


@dataclasses.dataclass(frozen=True)
class _Call:
    """One call's inputs, and the steps that both loops share.

    These work on W items at once. An item is Q query rows of one sequence against a block of K keys.
    """

    q: jax.Array  # (T, Nkv, G, H)
    pool: KVPool
    batch: RaggedBatch
    layer: jax.Array
    options: Options

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.float32) if on_cpu() else product_dtype(self.q, self.pool)

    def start(self, *shape: int) -> _Softmax:
        zeros = jnp.zeros((*shape, 1), jnp.float32)
        return _Softmax(zeros + FLOOR, zeros, jnp.zeros((*shape, self.pool.v.shape[4]), jnp.float32))

    def block(self, keys: int) -> int:
        """The fewest whole pages that hold `keys`, in keys."""
        return -(-keys // self.pool.page_size) * self.pool.page_size

    def visible(self, position: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first key that a query sees, and one past the last."""
        window = self.options.window
        low = jnp.zeros_like(position) if window is None else jnp.maximum(position + 1 - window, 0)
        return low, jnp.minimum(position + 1, length) if self.options.causal else jnp.broadcast_to(length, low.shape)

    def queries(self, rows: jax.Array) -> jax.Array:
        """Rows (W, Q) of the queries as (W, Nkv, Q*G, H), with an 8-bit pool's key scales folded in."""
        q = _take(self.q, rows).swapaxes(1, 2).reshape(len(rows), self.q.shape[1], -1, self.q.shape[3])
        if (scales := self.pool.channel_scales[0]) is not None:
            scale = scales[self.layer]
            q = q * (scale / scale.max())[:, None]  # by at most 1, and exactly 1 for a scale per tensor
        return q.astype(self.dtype)

    def read(self, half: int, sequence: jax.Array, keys: jax.Array) -> jax.Array:
        """(W, Nkv, K, head size) of the keys, half 0, or of the values.

        An entry of the table that is not a page reads some other page, to be masked.
        """
        page_size, heads = self.pool.page_size, self.pool.k.shape[2]
        pages = _take(self.batch.block_table, sequence[:, None], keys[:, ::page_size] // page_size)
        place = self.layer, pages[:, None], iota(heads)[:, None]
        values = from_stored(_take(self.pool.paged[half], *place), self.dtype)
        if (scales := self.pool.token_scales[half]) is not None:
            values = (values * _take(scales, *place)[..., None]).astype(self.dtype)
        return values.reshape(len(keys), heads, keys.shape[1], -1)

    def product(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        precision = "default" if self.options.allow_tf32 or self.dtype != jnp.float32 else "highest"
        return jnp.einsum(subscripts, a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32)

    def scores(
        self, q: jax.Array, rows: jax.Array, sequence: jax.Array, keys: jax.Array, low: jax.Array, high: jax.Array
    ) -> jax.Array:
        """(W, Nkv, Q*G, K), and -inf outside the keys from `low` to `high` of each row."""
        options, (kv_heads, group) = self.options, self.q.shape[1:3]
        parts = [self.read(half, sequence, keys) for half in range(1 + options.latent)]
        flat = self.product("whqd,whkd->whqk", q, jnp.concatenate(parts, -1)) * options.scale
        scores = flat.reshape(len(rows), kv_heads, rows.shape[1], group, -1)
        rows, low, high = (array[:, None, :, None, None] for array in (rows, low, high))
        keys = keys[:, None, None, None, :]
        if (scales := self.pool.channel_scales[0]) is not None:
            scores *= scales[self.layer].max()
        if options.query_scale is not None:
            scores *= _take(options.query_scale, rows).astype(jnp.float32)
        if options.softcap is not None:
            scores = options.softcap * jnp.tanh(scores / options.softcap)
        if options.bias is not None:
            # Clamped indices broadcast an axis of size 1.
            bias = _take(options.bias, rows, iota(kv_heads * group).reshape(kv_heads, 1, group, 1), keys)
            scores = jnp.where(bias, scores, -jnp.inf) if bias.dtype == bool else scores + bias.astype(jnp.float32)
            high = jnp.minimum(high, options.bias.shape[2])
        return jnp.where((low <= keys) & (keys < high), scores, -jnp.inf).reshape(flat.shape)

    def mix(
        self, weights: jax.Array, sequence: jax.Array, keys: jax.Array, low: jax.Array, high: jax.Array
    ) -> jax.Array:
        """(W, Nkv, Q*G, Hv). Values that no row sees are cleared: they may be NaN, and 0 * NaN is NaN."""
        seen = (low.min(1, keepdims=True) <= keys) & (keys < high.max(1, keepdims=True))
        values = jnp.where(seen[:, None, :, None], self.read(1, sequence, keys), 0)
        return self.product("whqk,whkd->whqd", weights, values)

    def store(self, results: tuple[jax.Array, ...], rows: jax.Array, state: _Softmax) -> tuple[jax.Array, ...]:
        """Finishes the softmax of (rows, Nkv, G) and writes it to those rows of the results that exist."""
        peak, total, weighted = state
        if self.options.sinks is not None:
            sinks = self.options.sinks.astype(jnp.float32).reshape(*self.q.shape[1:3], 1)
            peak = jnp.maximum(state.peak, sinks)
            decay = jnp.exp(state.peak - peak)
            total, weighted = total * decay + jnp.exp(sinks - peak), weighted * decay
        if (scales := self.pool.channel_scales[1]) is not None:
            weighted *= scales[self.layer][:, None]
        new = weighted / jnp.where(total == 0, 1, total), peak + jnp.log(total)
        return tuple(old.at[rows].set(value, mode="drop") for old, value in zip(results, new, strict=False))


def attend(
    q: jax.Array, pool: KVPool, batch: RaggedBatch, layer: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array | None]:
    """The output, and its log-sum-exp if asked for."""
    (tokens, heads, head_dim), kv_heads = q.shape, pool.k.shape[2]
    call = _Call(q.reshape(tokens, kv_heads, -1, head_dim), pool, batch, layer, options)
    sizes = _CPU if on_cpu() else _ACCELERATOR
    results: tuple[jax.Array, ...] = (jnp.zeros((*call.q.shape[:3], pool.v.shape[4]), jnp.float32),)
    if options.return_lse:
        results += (jnp.full((*call.q.shape[:3], 1), -jnp.inf, jnp.float32),)

    if options.deterministic:
        results = _tiles(call, results, sizes.deterministic_tokens, call.block(sizes.item_keys))
    else:
        results = _decode(call, results, sizes.items, call.block(sizes.item_keys))
        if batch.max_query_len > 1:
            results = _tiles(call, results, min(sizes.tile_tokens, batch.max_query_len), call.block(sizes.tile_keys))
    lse = results[1].reshape(tokens, heads) if options.return_lse else None
    return results[0].reshape(tokens, heads, -1).astype(q.dtype), lse


def _take(array: jax.Array, *indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def _decode(call: _Call, results: tuple[jax.Array, ...], width: int, block: int) -> tuple[jax.Array, ...]:
    singles = call.batch.singles[: len(call.batch.lengths)]  # live ones come first, and padding is not live
    rows, sequences, lengths = (singles[:, field] for field in (ragged.ROW, ragged.SEQUENCE, ragged.LENGTH))
    lows, highs = call.visible(singles[:, ragged.POSITION], lengths)
    counts = jnp.where(lengths > 0, (highs - 1) // block - lows // block + 1, 0)
    ends = running_total(counts)
    first_block = lows // block - (ends - counts)  # plus an item's index, the block that it reads
    width = min(width, max(width // 8, len(singles)))
    reach = min(width, len(singles))

    def turn(index: jax.Array, state: _Softmax) -> _Softmax:
        item = index * width + iota(width)
        who = owner(ends, item)
        row, sequence, low = _take(rows, who)[:, None], _take(sequences, who), _take(lows, who)[:, None]
        high = jnp.where(item < ends[-1], _take(highs, who), 0)[:, None]
        keys = ((_take(first_block, who) + item) * block)[:, None] + iota(block)
        scores = call.scores(call.queries(row), row, sequence, keys, low, high)

        # A turn's items belong to a few neighbouring sequences. Only their state is touched.
        base = jnp.minimum(who[0], len(singles) - reach)
        old = _Softmax(*(lax.dynamic_slice_in_dim(part, base, reach) for part in state))
        near = jnp.minimum(who - base, reach - 1)
        peak = old.peak.at[near].max(scores.max(-1, keepdims=True), mode="promise_in_bounds")
        weights, decay = jnp.exp(scores - _take(peak, near)), jnp.exp(old.peak - peak)
        total = (old.total * decay).at[near].add(weights.sum(-1, keepdims=True), mode="promise_in_bounds")
        mixed = call.mix(weights, sequence, keys, low, high)
        new = peak, total, (old.weighted * decay).at[near].add(mixed, mode="promise_in_bounds")
        return _Softmax(*(lax.dynamic_update_slice_in_dim(a, b, base, 0) for a, b in zip(state, new, strict=True)))

    state = lax.fori_loop(0, (ends[-1] + width - 1) // width, turn, call.start(len(singles), *call.q.shape[1:3]))
    return call.store(results, jnp.where(lengths > 0, rows, len(call.q)), state)


def _tiles(call: _Call, results: tuple[jax.Array, ...], size: int, block: int) -> tuple[jax.Array, ...]:
    batch, deterministic, (tokens, kv_heads, group, _) = call.batch, call.options.deterministic, call.q.shape
    starts, query_lens = batch.query_start[:-1], jnp.diff(batch.query_start)
    cached = batch.lengths - query_lens
    # Tiles that start at multiples of their size put a token in the same row of the same sums, whatever its chunk.
    origins = cached // size * size if deterministic else cached
    wanted = (batch.lengths > 0) & (deterministic | (query_lens > 1))
    counts = jnp.where(wanted, (batch.lengths - origins + size - 1) // size, 0)
    ends = running_total(counts)

    def tile(index: jax.Array, results: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        who = owner(ends, index[None])
        first, length = _take(cached, who), _take(batch.lengths, who)
        place = _take(origins - (ends - counts) * size, who) + index * size + iota(size)
        position = jnp.clip(place, first, length - 1)  # spare rows repeat a real one
        rows = (_take(starts, who) + position - first)[None]
        low, high = call.visible(position[None], length)
        q = call.queries(rows)

        def step(number: jax.Array, old: _Softmax) -> _Softmax:
            keys = (number * block + iota(block))[None]
            scores = call.scores(q, rows, who, keys, low, high)
            peak = jnp.maximum(old.peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - peak), jnp.exp(old.peak - peak)
            mixed = call.mix(weights, who, keys, low, high)
            return _Softmax(peak, old.total * decay + weights.sum(-1, keepdims=True), old.weighted * decay + mixed)

        state = lax.fori_loop(low[0, 0] // block, (high[0, -1] - 1) // block + 1, step, call.start(*q.shape[:3]))
        state = _Softmax(*(part.reshape(kv_heads, size, group, -1).swapaxes(0, 1) for part in state))
        return call.store(results, jnp.where(place == position, rows[0], tokens), state)

    return lax.fori_loop(0, ends[-1], tile, results)
