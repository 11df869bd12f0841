"""The definition of `paged_attention`: every token against its whole row of the block table, in float32."""

import jax
import jax.numpy as jnp

from accel_kernels.attention.options import FLOOR, Options
from accel_kernels.pool import KVPool, from_stored
from accel_kernels.ragged import RaggedBatch, iota

_ELEMENTS = 2**25  # keys gathered at once, to bound the memory


def attend(
    q: jax.Array, pool: KVPool, batch: RaggedBatch, layer: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array | None]:
    """The output and its log-sum-exp."""
    (tokens, heads, head_dim), kv_heads = q.shape, pool.k.shape[2]
    key = iota(batch.block_table.shape[1] * batch.page_size)

    def one(token: jax.Array) -> tuple[jax.Array, jax.Array]:
        sequence, position = batch.sequence[token], batch.positions[token]
        visible = batch.live[token] & (key <= position if options.causal else key < batch.lengths[sequence])
        if options.window is not None:
            visible &= key > position - options.window

        def read(cache: jax.Array, scale: jax.Array | None) -> jax.Array:  # (keys, kv_heads, head size)
            place = layer, batch.block_table[sequence, key // batch.page_size], slice(None), key % batch.page_size
            values = from_stored(cache[place], jnp.float32)
            if scale is not None:
                values *= scale[place][..., None] if pool.scales_each_token else scale[layer]
            return jnp.where(visible[:, None, None], values, 0)

        query = q[token].astype(jnp.float32).reshape(kv_heads, -1, head_dim)
        keys, values = read(pool.k, pool.k_scale), read(pool.v, pool.v_scale)
        keys = jnp.concatenate([keys, values], -1) if options.latent else keys
        scores = jnp.einsum("hgd,khd->hgk", query, keys, precision="highest")
        scores = scores.reshape(heads, -1) * options.scale
        if options.query_scale is not None:
            scores *= options.query_scale[token].astype(jnp.float32)
        if options.softcap is not None:
            scores = options.softcap * jnp.tanh(scores / options.softcap)
        if options.bias is not None:
            bias = options.bias[token % len(options.bias)].at[:, key].get(mode="clip")
            scores = jnp.where(bias, scores, -jnp.inf) if bias.dtype == bool else scores + bias.astype(jnp.float32)
            visible &= key < options.bias.shape[2]
        scores = jnp.where(visible & ~(scores < FLOOR), scores, -jnp.inf)

        lse = jax.nn.logsumexp(scores, axis=-1)
        if options.sinks is not None:
            lse = jnp.logaddexp(lse, jnp.where(batch.live[token], options.sinks.astype(jnp.float32), -jnp.inf))
        peak = jnp.maximum(scores.max(-1), FLOOR)
        weights = jnp.exp(scores - peak[:, None])
        total = weights.sum(-1) + (0 if options.sinks is None else jnp.exp(options.sinks.astype(jnp.float32) - peak))
        weights = (weights / jnp.where(total == 0, 1, total)[:, None]).reshape(kv_heads, -1, len(key))
        out = jnp.einsum("hgk,khd->hgd", weights, values, precision="highest")
        return out.reshape(heads, -1).astype(q.dtype), lse

    together = min(tokens, max(1, _ELEMENTS // (len(key) * kv_heads * head_dim)))
    return jax.lax.map(one, iota(tokens), batch_size=together)
