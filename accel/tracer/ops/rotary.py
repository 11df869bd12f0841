"""Rotary position embeddings."""

from typing import Literal

import jax.numpy as jnp
import numpy as np

from accel.tracer.ops.indexing import Gather
from accel.tracer.registry import MICROSOFT, operator
from accel.tracer.values import Array, convert, widen


def rotate(x: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """Turns the first 2 * cos.shape[-1] channels of `x` in pairs, in float32. `cos` and `sin` broadcast against `x`."""
    half = cos.shape[-1]
    if 2 * half > x.shape[-1]:
        raise ValueError(f"the rotary tables cover {2 * half} channels, but a head has {x.shape[-1]}")
    turned, cos, sin = jnp.asarray(widen(x[..., : 2 * half])), widen(cos), widen(sin)
    a, b = jnp.unstack(turned.reshape(*x.shape[:-1], half, 2), axis=-1) if interleaved else jnp.split(turned, 2, -1)
    pair = (a * cos - b * sin, a * sin + b * cos)
    turned = jnp.stack(pair, -1).reshape(turned.shape) if interleaved else jnp.concatenate(pair, -1)
    turned = convert(turned, x.dtype)
    return turned if 2 * half == x.shape[-1] else jnp.concatenate([turned, x[..., 2 * half :]], -1)


@operator()
def RotaryEmbedding(
    x: Array,
    cos_cache: Array,
    sin_cache: Array,
    position_ids: Array = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    """`x` is (batch, heads, sequence, head) or (batch, sequence, heads * head)."""
    if x.ndim == 3 and not num_heads:
        raise ValueError("an input of rank 3 needs num_heads")
    heads = x if x.ndim == 4 else x.reshape(*x.shape[:2], num_heads, x.shape[2] // num_heads)
    half = (rotary_embedding_dim or heads.shape[-1]) // 2
    if cos_cache.shape[-1] < half:
        raise ValueError(f"the rotary tables have {cos_cache.shape[-1]} columns where {half} are needed")
    rows = (table if position_ids is None else Gather(table, position_ids) for table in (cos_cache, sin_cache))
    cos, sin = (jnp.expand_dims(row[..., :half], -3 if x.ndim == 4 else -2) for row in rows)
    return rotate(heads, cos, sin, interleaved).reshape(x.shape)


@operator("RotaryEmbedding", domain=MICROSOFT)
def _microsoft_rotary_embedding(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,  # onnxruntime reads it and applies it nowhere
) -> Array:
    if position_ids.ndim < 2:  # the first token's position
        position_ids = position_ids.reshape(1, 1) + np.arange(x.shape[-2], dtype=np.int32)
    width = rotary_embedding_dim or 2 * cos_cache.shape[-1]
    num_heads = num_heads or x.shape[-1] // width
    return RotaryEmbedding(
        x, cos_cache, sin_cache, position_ids, interleaved=interleaved, num_heads=num_heads, rotary_embedding_dim=width
    )


@operator(domain=MICROSOFT, ranks={"position_ids": (3,)})
def MRotaryEmbedding(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    mrope_section: tuple[int, int, int],
    mrope_layout: Literal[0, 1] = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Array:
    """A token has three positions. Each turns a run of the pairs, or with `mrope_layout` 1 every third."""
    half = (rotary_embedding_dim or 2 * cos_cache.shape[-1]) // 2
    if sum(mrope_section) != half:
        raise ValueError(f"mrope_section must add up to {half}")
    pair, axis = np.arange(half), np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        axis = np.where(pair // 3 < np.array(mrope_section)[pair % 3], pair % 3, 0)

    def rows(table: Array) -> Array:
        time, height, width = jnp.unstack(jnp.asarray(widen(Gather(table, position_ids)))[..., :half])
        return scale * jnp.where(axis == 0, time, jnp.where(axis == 1, height, width))

    sizes = {"num_heads": num_heads or x.shape[-1] // (2 * half), "rotary_embedding_dim": 2 * half}
    return RotaryEmbedding(x, rows(cos_cache), rows(sin_cache), interleaved=interleaved, **sizes)
