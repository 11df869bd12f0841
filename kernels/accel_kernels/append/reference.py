"""The definition of `rope_append`: pairs as complex numbers, and one token written at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from accel_kernels.append.options import Rotation
from accel_kernels.ragged import RaggedBatch


def rotate(x: jax.Array, weight: jax.Array | None, rotation: Rotation) -> jax.Array:
    """(T, heads, H) after the norm and the rotation, in float32."""
    x = x.astype(jnp.float32)
    if weight is not None:
        x = x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + rotation.norm_eps) * weight.astype(jnp.float32)
    if rotation.cos is None or rotation.sin is None:
        return x
    rows, pairs = rotation.cos.shape
    turns = jax.lax.complex(rotation.cos.astype(jnp.float32), rotation.sin.astype(jnp.float32))
    first = np.arange(pairs) * (2 if rotation.interleaved else 1)
    second = first + (1 if rotation.interleaved else pairs)
    turned = jax.lax.complex(x[..., first], x[..., second]) * turns[jnp.clip(rotation.positions, 0, rows - 1), None]
    return x.at[..., first].set(turned.real).at[..., second].set(turned.imag)


def append(cache: jax.Array, stored: jax.Array, batch: RaggedBatch, layer: jax.Array) -> jax.Array:
    """One of a pool's arrays with the live rows of `stored`, (T, kv_heads, ...), written to it."""

    def write(token: jax.Array, cache: jax.Array) -> jax.Array:
        column, slot = jnp.divmod(batch.positions[token], batch.page_size)
        page = batch.block_table[batch.sequence[token], column]
        page = jnp.where(batch.live[token] & (page >= 0), page, cache.shape[1])
        return cache.at[layer, page, :, slot].set(stored[token], mode="drop")

    return jax.lax.fori_loop(0, batch.num_tokens, write, cache)
