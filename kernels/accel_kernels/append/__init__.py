"""Q/K norm, rotary embedding and the write to the pool, in one launch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from accel_kernels.append import native, reference, xla
from accel_kernels.append.options import Rotation
from accel_kernels.arguments import FLOATS, INTEGERS, check_array, check_count, check_layer, check_positive
from accel_kernels.backend import TRITON, Backend, resolve
from accel_kernels.pool import KVPool, scale_of, to_stored
from accel_kernels.ragged import RaggedBatch, check_batch


def rope_append(
    pool: KVPool,
    batch: RaggedBatch,
    q: jax.Array,
    k: jax.Array | None = None,
    v: jax.Array | None = None,
    *,
    layer: int | jax.Array,
    num_heads: int | None = None,
    cos: jax.Array | None = None,
    sin: jax.Array | None = None,
    positions: jax.Array | None = None,
    interleaved: bool = False,
    q_norm: jax.Array | None = None,
    k_norm: jax.Array | None = None,
    norm_eps: float = 1e-6,
    backend: Backend = "auto",
) -> tuple[jax.Array, KVPool]:
    """Norms and rotates queries and keys, and writes the live tokens' keys and values to their pages.

    The arithmetic is float32, rounded once to the type of `q` or of the pool.

    Args:
        q, k, v: (T, N, H), (T, Nkv, H) and (T, Nkv, Hv). Or `q` alone, packed as (T, N*H + Nkv*H + Nkv*Hv), with
            `num_heads` = N. Or `q` alone as (T, N, H), which appends nothing: for a layer that shares another's cache.
        layer: which layer of the pool; an int or a traced scalar.
        cos, sin: (positions, R/2) tables that rotate the first R channels of each head. None for no rotation.
        positions: (T,) rows of the tables, if not `batch.positions`. They do not move a token in the pool.
        interleaved: pair channel 2i with 2i + 1, rather than i with i + R/2.
        q_norm, k_norm: (H,) weights of an RMS norm over each head, before the rotation.

    Returns:
        The queries as (T, N, H), and the pool, which is updated in place if the caller donated it.
    """
    check_batch(batch, pool)
    tokens, (layers, _, kv_heads, _, head_dim), v_head_dim = batch.num_tokens, pool.k.shape, pool.v.shape[4]
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    packed = k is None and getattr(q, "ndim", None) == 2
    if packed:
        if num_heads is None:
            raise ValueError(f"num_heads is required with a packed q, of shape {q.shape}")
        num_heads = check_count("num_heads", num_heads)
        check_array("q", q, (tokens, (num_heads + kv_heads) * head_dim + kv_heads * v_head_dim), FLOATS)
    else:
        check_array("q", q, (tokens, "heads" if num_heads is None else num_heads, head_dim), FLOATS)
        num_heads = q.shape[1]
    if k is not None:
        check_array("k", k, (tokens, kv_heads, head_dim), FLOATS)
        check_array("v", v, (tokens, kv_heads, v_head_dim), FLOATS)

    if (cos is None) != (sin is None):
        raise ValueError("cos and sin must be given together")
    if cos is not None:
        check_array("cos", cos, ("positions", "pairs"), (*FLOATS, "float64"))
        check_array("sin", sin, cos.shape, (*FLOATS, "float64"))
        if 2 * cos.shape[1] > head_dim:
            raise ValueError(
                f"cos rotates {2 * cos.shape[1]} channels and a head has {head_dim}; pass (positions, R/2)"
            )
    if positions is not None:
        check_array("positions", positions, (tokens,), INTEGERS)
    for name, weight in (("q_norm", q_norm), ("k_norm", k_norm)):
        if weight is not None:
            check_array(name, weight, (head_dim,), FLOATS)

    positions = batch.positions if positions is None else jnp.asarray(positions, jnp.int32)
    norm_eps = check_positive("norm_eps", norm_eps, or_zero=True)
    rotation = Rotation(cos, sin, positions, q_norm, k_norm, norm_eps, bool(interleaved))
    layer, backend = check_layer(layer, layers), resolve(backend)
    if k is None and not packed:
        # The pool stays out of the result, so that an eager call does not copy it.
        return _run(pool, batch, q, None, None, layer, rotation, num_heads, backend)[0], pool
    q, written = _run(pool, batch, q, k, v, layer, rotation, num_heads, backend)
    return q, pool.with_paged(written)


# Jitted, with the layer traced, so that a model's layers share one trace and one lowering.
@functools.partial(jax.jit, static_argnames=("num_heads", "backend"))
def _run(
    pool: KVPool,
    batch: RaggedBatch,
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    layer: jax.Array,
    rotation: Rotation,
    num_heads: int,
    backend: Backend,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    with jax.named_scope("rope_append"):
        if backend in TRITON:
            from accel_kernels.append import kernel

            return kernel.run(pool, batch, (q, k, v), layer, rotation, num_heads, backend)
        if backend == "native":
            return native.run(pool, batch, (q, k, v), layer, rotation, num_heads)

        implementation = xla if backend == "xla" else reference
        if q.ndim == 2:
            kv_heads, head_dim = pool.k.shape[2::2]
            parts = jnp.split(q, [num_heads * head_dim, (num_heads + kv_heads) * head_dim], axis=1)
            q, k, v = (
                part.reshape(len(q), n, -1) for part, n in zip(parts, (num_heads, kv_heads, kv_heads), strict=True)
            )
        q = implementation.rotate(q, rotation.q_norm, rotation).astype(q.dtype)
        if k is None or v is None:
            return q, ()
        k, layer = implementation.rotate(k, rotation.k_norm, rotation), jnp.clip(layer, 0, len(pool.k) - 1)
        pairs = zip(pool.paged, _as_stored(pool, k, v, layer), strict=True)
        return q, tuple(implementation.append(array, new, batch, layer) for array, new in pairs)


def _as_stored(pool: KVPool, k: jax.Array, v: jax.Array, layer: jax.Array) -> list[jax.Array]:
    """The tokens' entries for each of `pool.paged`."""
    own = [scale_of(k), scale_of(v)] if pool.scales_each_token else []
    scales: list[Any] = [scale[..., None] for scale in own] or [
        x if x is None else x[layer] for x in pool.channel_scales
    ]
    return [to_stored(new, scale, pool.k.dtype) for new, scale in zip((k, v), scales, strict=True)] + own
