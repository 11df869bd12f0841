"""Paged attention over one ragged batch of prefill chunks and decode tokens."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from accel_kernels.arguments import FLOATS, check_array, check_count, check_layer, check_positive
from accel_kernels.attention import native, reference, xla
from accel_kernels.attention.options import Options
from accel_kernels.backend import TRITON, Backend, resolve
from accel_kernels.pool import KVPool
from accel_kernels.ragged import RaggedBatch, check_batch


def paged_attention(
    q: jax.Array,
    pool: KVPool,
    batch: RaggedBatch,
    *,
    layer: int | jax.Array,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: jax.Array | None = None,
    bias: jax.Array | None = None,
    query_scale: jax.Array | None = None,
    causal: bool = True,
    return_lse: bool = False,
    deterministic: bool = False,
    allow_tf32: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Each token's attention over its sequence's keys in the pool, which must already hold this step's.

    Scores are `softcap(scale * query_scale * q.k) + bias`, masked. Sums and the softmax are float32.

    Args:
        q: (T, N, H). Head n reads key/value head `n // (N / Nkv)`.
        layer: which layer of the pool; an int or a traced scalar.
        scale: 1 / sqrt(H) by default.
        window: how many keys a query sees, its own included.
        softcap: c, to turn a score x into `c * tanh(x / c)`.
        sinks: (N,) logits that join the softmax and carry no value.
        bias: (T or 1, N or 1, K), by the key's position in its sequence. Floats are added; booleans keep what is
            true. Keys from K on are hidden.
        query_scale: (T,) a further factor for each token, such as logN scaling's `table[batch.positions]`.
        causal: false lets a token also see the later tokens of its own chunk.
        return_lse: also return the logarithm of the softmax's denominator, float32 (T, N).
        deterministic: make a token's bits depend only on its query and its keys and values: not on the rest of the
            batch, its row, its pages' numbers, or how its sequence was cut into chunks. Slower.
        allow_tf32: let a GPU round float32 operands to tf32 for its tensor cores.

    Returns:
        (T, N, Hv) in the type of `q`. A row that is not live or sees no key is zeros.
    """
    check_batch(batch, pool)
    tokens, (layers, _, kv_heads, _, head_dim) = batch.num_tokens, pool.k.shape
    check_array("q", q, (tokens, "heads", head_dim), FLOATS)
    heads = q.shape[1]
    if heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the pool's {kv_heads}")
    if sinks is not None:
        check_array("sinks", sinks, (heads,), FLOATS)
    if bias is not None:
        check_array("bias", bias, ((tokens, 1), (heads, 1), "keys"), (*FLOATS, "bool"))
    if query_scale is not None:
        check_array("query_scale", query_scale, (tokens,), FLOATS)
    if window is not None and check_count("window", window) >= batch.block_table.shape[1] * batch.page_size:
        window = None  # no sequence can outgrow it

    if window is not None or bias is not None or deterministic:
        batch = dataclasses.replace(batch, shared=None)

    options = Options(
        sinks,
        bias,
        query_scale,
        scale=head_dim**-0.5 if scale is None else check_positive("scale", scale),
        window=None if window is None else int(window),
        softcap=None if softcap is None else check_positive("softcap", softcap),
        causal=bool(causal),
        deterministic=bool(deterministic),
        allow_tf32=bool(allow_tf32),
        return_lse=bool(return_lse),
    )
    return _run(q, pool, batch, check_layer(layer, layers), options, resolve(backend))


def latent_attention(
    q: jax.Array,
    pool: KVPool,
    batch: RaggedBatch,
    *,
    layer: int | jax.Array,
    scale: float,
    window: int | None = None,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> jax.Array:
    """Multi-head latent attention, with the expansion of the latent folded into the queries and the output.

    The pool has one head, and is not of an 8-bit type: `pool.k` holds a token's rotary key and `pool.v` its latent.
    `q` is (T, N, rotary + latent) and meets both, and the result (T, N, latent) is a mean of latents. The other
    arguments are those of `paged_attention`.
    """
    check_batch(batch, pool)
    if pool.k.shape[2] != 1 or pool.dtype.itemsize == 1:
        raise ValueError(f"pool must have one head of 16 or 32 bits, got {pool.k.shape[2]} of {pool.dtype.name}")
    check_array("q", q, (batch.num_tokens, "heads", pool.k.shape[4] + pool.v.shape[4]), FLOATS)
    window = None if window is None else check_count("window", window)
    if window is not None or deterministic:
        batch = dataclasses.replace(batch, shared=None)
    scale = check_positive("scale", scale)
    options = Options(None, None, None, scale, window, None, True, bool(deterministic), False, False, latent=True)
    return _run(q, pool, batch, check_layer(layer, len(pool.k)), options, resolve(backend))


# Jitted, with the layer traced, so that a model's layers share one trace and one lowering.
@functools.partial(jax.jit, static_argnames="backend")
def _run(q: jax.Array, pool: KVPool, batch: RaggedBatch, layer: jax.Array, options: Options, backend: Backend) -> Any:
    with jax.named_scope("paged_attention"):
        if backend in TRITON:
            from accel_kernels.attention import latent, plan

            out, lse = (latent if options.latent else plan).attend(q, pool, batch, layer, options, backend)
        else:
            implementation = {"native": native, "xla": xla, "reference": reference}[backend]
            out, lse = implementation.attend(q, pool, batch, jnp.clip(layer, 0, len(pool.k) - 1), options)
        return (out, lse) if options.return_lse else out
