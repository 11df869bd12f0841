"""Bidirectional attention within each of several sequences that lie end to end, as an encoder needs. No cache."""

import functools

import jax
import jax.numpy as jnp

from accel_kernels import native
from accel_kernels.arguments import FLOATS, INTEGERS, check_array, check_positive
from accel_kernels.backend import TRITON, Backend, resolve
from accel_kernels.packed import reference, xla

MAX_HEAD_DIM = 256


def packed_attention(
    qkv: jax.Array,
    starts: jax.Array,
    *,
    scale: float | None = None,
    bias: jax.Array | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """Each token's attention over all the tokens of its own sequence. Sums and the softmax are float32.

    Args:
        qkv: (T, 3, N, H): each token's queries, keys and values, as one product leaves them.
        starts: (sequences + 1,) the first row of each sequence, and then the end of the last. It begins with 0 and
            never falls. A sequence may be empty.
        scale: 1 / sqrt(H) by default.
        bias: (N or 1, 2R + 1), added to the scaled scores. Entry `R + d` is for a query `d` tokens after its key, and
            the entries at the ends serve all greater distances. It must be finite; -1e30 hides a key.

    Returns:
        (T, N, H) in the type of `qkv`, with zeros after the last sequence. No sequence's values, NaN included, reach
        another's rows.
    """
    backend = resolve(backend)
    check_array("qkv", qkv, ("tokens", 3, "heads", "head size"), FLOATS)
    check_array("starts", starts, ("sequences + 1",), INTEGERS)
    heads, head_dim = qkv.shape[2:]
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"qkv must have heads of at most {MAX_HEAD_DIM}, got {head_dim}")
    if bias is not None:
        check_array("bias", bias, ((heads, 1), "distances"), FLOATS)
        if bias.shape[1] % 2 == 0:
            raise ValueError(f"bias must have an odd number of distances, got {bias.shape[1]}")
    scale = head_dim**-0.5 if scale is None else check_positive("scale", scale)
    return _run(qkv, starts, bias, scale, backend)


# Jitted, so that a model's layers share one trace and one lowering.
@functools.partial(jax.jit, static_argnames=("scale", "backend"))
def _run(qkv: jax.Array, starts: jax.Array, bias: jax.Array | None, scale: float, backend: Backend) -> jax.Array:
    starts = starts.astype(jnp.int32)
    bias = None if bias is None else bias.astype(jnp.float32)
    with jax.named_scope("packed_attention"):
        if backend == "native":
            out = jax.ShapeDtypeStruct((len(qkv), *qkv.shape[2:]), qkv.dtype)
            return native.call("packed_attention", out, [qkv, starts, bias], scale=scale)
        starts = jnp.clip(starts, 0, len(qkv))
        if backend in TRITON:
            from accel_kernels.packed import kernel

            return kernel.attend(qkv, starts, bias, scale, backend)
        return (xla if backend == "xla" else reference).attend(qkv, starts, bias, scale)
