"""`rope_append` through native.cc."""

import jax
import jax.numpy as jnp

from accel_kernels import native
from accel_kernels.append.options import Rotation
from accel_kernels.pool import KVPool
from accel_kernels.ragged import RaggedBatch


def run(
    pool: KVPool,
    batch: RaggedBatch,
    qkv: tuple[jax.Array, jax.Array | None, jax.Array | None],
    layer: jax.Array,
    rotation: Rotation,
    heads: int,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """The queries, and `pool.paged` unless nothing is appended."""
    (q, k, v), (kv_heads, head_dim), offsets = qkv, pool.k.shape[2::2], {}
    if q.ndim == 2:
        k, v, offsets = q, q, {"k_offset": heads * head_dim, "v_offset": (heads + kv_heads) * head_dim}
    cos, sin = (x if x is None or x.itemsize < 8 else x.astype(jnp.float32) for x in (rotation.cos, rotation.sin))
    inputs = (
        q,
        k,
        v,
        layer,
        batch.pages,
        batch.positions,
        cos,
        sin,
        rotation.positions,
        rotation.q_norm,
        rotation.k_norm,
    )
    paged = () if k is None else pool.paged
    q, *written = native.call(
        "rope_append",
        [jax.ShapeDtypeStruct((len(q), heads, head_dim), q.dtype), *paged],
        [*inputs, *pool.channel_scales, *paged],
        {len(inputs) + 2 + index: 1 + index for index in range(len(paged))},
        norm_eps=rotation.norm_eps,
        interleaved=rotation.interleaved,
        scales_each_token=pool.scales_each_token,
        **offsets,
    )
    return q, tuple(written)
