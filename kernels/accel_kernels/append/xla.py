"""`rope_append` as XLA fuses it best: elementwise arithmetic, then one scatter for each half of the pool."""

import jax
import jax.numpy as jnp

from accel_kernels.append.options import Rotation
from accel_kernels.pool import to_stored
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


def append(
    cache: jax.Array, scale: jax.Array | None, new: jax.Array, batch: RaggedBatch, layer: jax.Array
) -> jax.Array:
    """Half a pool with the live rows of `new`, (T, kv_heads, head size), written to it."""
    layers, pages, heads, page_size, size = cache.shape
    stored = to_stored(new, None if scale is None else scale[layer], cache.dtype)
    # With the indexed axes first XLA scatters in place; otherwise it transposes the pool to put them there.
    slots = iota(heads) * page_size + (batch.positions % page_size)[:, None]
    rows = cache.reshape(layers, pages, heads * page_size, size)
    rows = rows.at[layer, batch.pages[:, None], slots].set(stored, mode="drop", wrap_negative_indices=False)
    return rows.reshape(cache.shape)
