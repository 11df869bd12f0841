"""The definition of `packed_attention`: every row against every row, under a mask."""

import jax
import jax.numpy as jnp
from jax import lax


def owners(starts: jax.Array, rows: jax.Array) -> jax.Array:
    """The sequence of each of `rows`. Past the last, it is the number of sequences."""
    return jnp.sum(rows[:, None] >= starts[1:], axis=1, dtype=jnp.int32)


def bias_at(bias: jax.Array, queries: jax.Array, keys: jax.Array) -> jax.Array:
    """(N or 1, queries, keys) for the rows with these numbers."""
    reach = bias.shape[1] // 2
    return bias[:, jnp.clip(queries[:, None] - keys, -reach, reach) + reach]


def attend(qkv: jax.Array, starts: jax.Array, bias: jax.Array | None, scale: float) -> jax.Array:
    q, k, v = jnp.unstack(qkv.astype(jnp.float32), axis=1)
    rows = jnp.arange(len(qkv))
    scores = jnp.einsum("qnh,knh->nqk", q, k, precision=lax.Precision.HIGHEST) * scale
    if bias is not None:
        scores += bias_at(bias, rows, rows)

    def add_sequence(index: jax.Array, out: jax.Array) -> jax.Array:
        inside = (starts[index] <= rows) & (rows < starts[index + 1])
        weights = jax.nn.softmax(jnp.where(inside, scores, -jnp.inf))
        values = jnp.where(inside[:, None, None], v, 0)
        mixed = jnp.einsum("nqk,knh->qnh", weights, values, precision=lax.Precision.HIGHEST)
        return jnp.where(inside[:, None, None], mixed, out)

    return lax.fori_loop(0, len(starts) - 1, add_sequence, jnp.zeros_like(v)).astype(qkv.dtype)
