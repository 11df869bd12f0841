"""`packed_attention` in XLA's own operations, a tile at a time, so that its memory is linear in the tokens."""

import jax
import jax.numpy as jnp
from jax import lax

from accel_kernels.packed.reference import bias_at, owners

TILE = 128  # queries, and keys
HIGHEST = lax.Precision.HIGHEST


def attend(qkv: jax.Array, starts: jax.Array, bias: jax.Array | None, scale: float) -> jax.Array:
    tokens, _, heads, head_dim = qkv.shape
    tile = min(TILE, tokens)
    padded = jnp.pad(qkv.astype(jnp.float32), ((0, tile), (0, 0), (0, 0), (0, 0)))
    q, k, v = jnp.unstack(padded.transpose(1, 2, 0, 3))  # (N, T, H)

    def one_sequence(first: jax.Array, start: jax.Array, end: jax.Array) -> jax.Array:
        """The tile of queries from `first`, as if all were in the sequence from `start` to `end`."""
        queries = lax.dynamic_slice_in_dim(q, first, tile, 1) * scale

        def add_keys(index: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, weighted = sums
            keys, values = (lax.dynamic_slice_in_dim(x, start + index * tile, tile, 1) for x in (k, v))
            columns = start + index * tile + jnp.arange(tile)
            scores = jnp.einsum("nqh,nkh->nqk", queries, keys, precision=HIGHEST)
            if bias is not None:
                scores += bias_at(bias, first + jnp.arange(tile), columns)
            scores = jnp.where(columns < end, scores, -jnp.inf)
            higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - higher), jnp.exp(peak - higher)
            mixed = jnp.matmul(weights, jnp.where(columns[:, None] < end, values, 0), precision=HIGHEST)
            return higher, total * decay + weights.sum(-1, keepdims=True), weighted * decay + mixed

        column = jnp.zeros((heads, tile, 1), jnp.float32)
        nothing = column - jnp.inf, column, jnp.zeros_like(queries)
        _, total, weighted = lax.fori_loop(0, -((start - end) // tile), add_keys, nothing)
        return weighted / total

    def one_tile(first: jax.Array) -> jax.Array:
        rows = first + jnp.arange(tile)
        own = owners(starts, rows)

        def add_sequence(index: jax.Array, out: jax.Array) -> jax.Array:
            return jnp.where(own[:, None] == index, one_sequence(first, starts[index], starts[index + 1]), out)

        last = jnp.max(jnp.where(rows < starts[-1], own, -1))
        return lax.fori_loop(own[0], last + 1, add_sequence, jnp.zeros((heads, tile, head_dim), jnp.float32))

    tiles = lax.map(one_tile, jnp.arange(0, tokens, tile))
    return tiles.swapaxes(1, 2).reshape(-1, heads, head_dim)[:tokens].astype(qkv.dtype)
