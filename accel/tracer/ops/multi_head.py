"""com.microsoft's Attention and MultiHeadAttention, over dense caches. Axis letters are those of `attention.py`."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from accel.package.graph import Node
from accel.tracer.ops.attention import PAST_RANKS, attend, fit_keys, merge_heads, per_row, positions, split_heads
from accel.tracer.ops.indexing import TensorScatter
from accel.tracer.ops.linear import accumulation
from accel.tracer.registry import MICROSOFT, operator, wants
from accel.tracer.values import Array, convert, namespace, widen


@operator(domain=MICROSOFT, ranks={"query": (3, 5), "key": (3, 4, 5), "value": (3, 4), **PAST_RANKS})
def MultiHeadAttention(
    query: Array,
    key: Array = None,
    value: Array = None,
    bias: Array = None,
    key_padding_mask: Array = None,
    attention_bias: Array = None,
    past_key: Array = None,
    past_value: Array = None,
    past_sequence_length: Array = None,
    cache_indirection: None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    node: Node,
) -> tuple[Array, ...]:
    """With `past_sequence_length` the past is a buffer, filled up to there."""
    projected = key is not None and key.ndim == 4  # a cross-attention cache, which has its bias already
    if query.ndim == 5:  # (B, S, N, 3, H)
        q, k, v = jnp.unstack(query.swapaxes(1, 2), axis=3)
    elif key.ndim == 5:  # (B, T, N, 2, H)
        q, k, v = split_heads(query, num_heads), *jnp.unstack(key.swapaxes(1, 2), axis=3)
    else:
        q, k, v = (x if x.ndim == 4 else split_heads(x, num_heads) for x in (query, key, value))
    if bias is not None:
        width = num_heads * q.shape[3]
        for_q, for_k, for_v = (part.reshape(num_heads, 1, -1) for part in jnp.split(bias, [width, 2 * width]))
        q, k, v = (q + for_q, k, v) if projected else (q + for_q, k + for_k, v + for_v)

    offset, keep = 0, None
    if past_key is not None and past_sequence_length is not None:
        offset = convert(past_sequence_length, np.int32).reshape(())
        starts = namespace(offset).broadcast_to(offset, q.shape[:1])
        keep = positions(past_key.shape[2]) < offset + k.shape[2]
        k, v = TensorScatter(past_key, k, starts), TensorScatter(past_value, v, starts)
    elif past_key is not None:
        offset = past_key.shape[2]
        k, v = jnp.concatenate([past_key, k], 2), jnp.concatenate([past_value, v], 2)
    values = v if keep is None else jnp.where(keep[:, None], v, 0)  # unwritten rows may hold NaN

    queries, keys = q.shape[2], k.shape[2]
    added = None if attention_bias is None else fit_keys(widen(attention_bias), keys, 0)
    if key_padding_mask is not None:
        penalty = jnp.where(_unpadded(key_padding_mask, q.shape[0], keys), 0, np.float32(mask_filter_value))
        added = penalty if added is None else added + penalty
    if unidirectional and queries > 1:
        causal = positions(keys) <= positions(queries)[:, None] + offset
        keep = causal if keep is None else keep & causal
    result = attend(q, k, values, scale=scale or None, bias=added, keep=keep)
    return merge_heads(result.output), k, v, convert(result.masked, q.dtype) if wants(node, 3) else None


@operator(domain=MICROSOFT, ranks={"x": (3,), "weights": (2,)})
def Attention(
    x: Array,
    weights: Array,
    bias: Array = None,
    mask_index: Array = None,
    past: None = None,
    attention_bias: Array = None,
    past_sequence_length: None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,  # read only with `do_rotary`
    past_present_share_buffer: Literal[0] = 0,
    node: Node,
) -> Array:
    """Self-attention that makes its own queries, keys and values, with one matrix for all three."""
    projected = jnp.matmul(x, weights, **accumulation(x, weights))
    projected = convert(projected if bias is None else projected + bias, x.dtype)
    q, k, v = jnp.split(projected, np.cumsum(qkv_hidden_sizes[:2]).tolist() or 3, axis=2)
    settings: dict[str, Any] = {
        "mask_filter_value": mask_filter_value,
        "scale": scale,
        "unidirectional": unidirectional,
    }
    return MultiHeadAttention(q, k, v, None, mask_index, attention_bias, num_heads=num_heads, node=node, **settings)[0]


def _unpadded(mask: Array, batch: int, keys: int) -> Array:
    """A `key_padding_mask` in any of its forms as booleans (B, 1, 1 or S, T)."""
    if mask.ndim > 1:
        return fit_keys(mask > 0, keys, False).reshape(batch, 1, -1, keys)
    if mask.size not in (batch, 3 * batch + 2):  # lengths, which offsets for packed kernels may follow
        raise ValueError(f"a key_padding_mask of {mask.size} values does not suit a batch of {batch}")
    return positions(keys) < per_row(mask[:batch])
