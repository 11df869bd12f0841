"""`paged_attention` through native.cc."""

import jax
import jax.numpy as jnp

from accel_kernels import native
from accel_kernels.attention.options import Options
from accel_kernels.pool import KVPool
from accel_kernels.ragged import RaggedBatch


def attend(
    q: jax.Array, pool: KVPool, batch: RaggedBatch, layer: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array | None]:
    """The output, and its log-sum-exp if asked for."""
    bias = options.bias
    if bias is not None and bias.dtype == bool:
        bias = jnp.where(bias, 0, -jnp.inf)
    extras = (x if x is None else x.astype(jnp.float32) for x in (options.sinks, bias, options.query_scale))
    out, lse = native.call(
        "paged_attention",
        [
            jax.ShapeDtypeStruct((*q.shape[:2], pool.v.shape[4]), q.dtype),
            jax.ShapeDtypeStruct(q.shape[:2] if options.return_lse else (0,), jnp.float32),
        ],
        [
            q,
            pool.k,
            pool.v,
            *pool.channel_scales,
            batch.block_table,
            batch.query_start,
            batch.lengths,
            *extras,
            layer,
            *pool.token_scales,
            *(batch.shared or (None, None, None)),
        ],
        scale=options.scale,
        window=options.window,
        softcap=options.softcap or 0.0,
        causal=options.causal,
        latent=options.latent,
        deterministic=options.deterministic,
    )
    return out, lse if options.return_lse else None
