"""`rope_append` as XLA fuses it best: elementwise arithmetic, then one scatter for each half of the pool."""

import jax
import jax.numpy as jnp

from accel_kernels.append.options import Rotation
from accel_kernels.ragged import RaggedBatch, iota


def rotate(x: jax.Array, weight: jax.Array | None, rotation: Rotation) -> jax.Array:
    """(T, heads, H) after the norm and the rotation, in float32."""
    x = x.astype(jnp.float32)
    if weight is not None:
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + rotation.norm_eps) * weight.astype(jnp.float32)
    if rotation.cos is None or rotation.sin is None:
        return x
    cos, sin = (
        table.at[rotation.positions].get(mode="clip", wrap_negative_indices=False).astype(jnp.float32)[:, None]
        for table in (rotation.cos, rotation.sin)
    )
    pairs = cos.shape[-1]
    if rotation.interleaved:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        turned = [jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(*x.shape[:2], -1)]
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        turned = [a * cos - b * sin, a * sin + b * cos]
    return jnp.concatenate([*turned, x[..., 2 * pairs :]], -1)


def append(cache: jax.Array, stored: jax.Array, batch: RaggedBatch, layer: jax.Array) -> jax.Array:
    """One of a pool's arrays with the live rows of `stored`, (T, kv_heads, ...), written to it."""
    # Heads are indexed too: XLA scatters in place only if the indexed axes come first, and else transposes the pool.
    slots = layer, batch.pages[:, None], iota(cache.shape[2]), (batch.positions % batch.page_size)[:, None]
    return cache.at[slots].set(stored, mode="drop", wrap_negative_indices=False)
