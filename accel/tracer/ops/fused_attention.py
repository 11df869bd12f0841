"""The attention operators of com.microsoft, over dense caches. Axis letters are those of `attention.py`."""

from typing import Literal

import jax.numpy as jnp
import numpy as np

from accel.package.graph import Node
from accel.tracer.ops.attention import attend, merge_heads, per_row, positions, split_heads
from accel.tracer.ops.indexing import Gather, scatter
from accel.tracer.ops.normalization import RMSNormalization
from accel.tracer.ops.rotary import rotate
from accel.tracer.registry import MICROSOFT, operator, wants
from accel.tracer.values import Array, convert, known, namespace


@operator(domain=MICROSOFT)
def GroupQueryAttention(
    query: Array,
    key: Array,
    value: Array,
    past_key: Array,
    past_value: Array,
    seqlens_k: Array,
    total_sequence_length: Array,
    cos_cache: Array = None,
    sin_cache: Array = None,
    position_ids: Array = None,
    attention_bias: Array = None,
    head_sink: Array = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: Array = None,
    k_norm_weight: Array = None,
    query_seqlens: Array = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: Literal[0, 1, 2] = 0,
    node: Node,
) -> tuple[Array, ...]:
    """Rows are padded on the right. The present is as long as the past, or as the total if that is known and larger."""
    q, k, v = _unpack(query, key, value, num_heads, kv_num_heads)
    batch, _, queries, size = q.shape
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value come together")
    if past_key is None:
        past_key = past_value = jnp.zeros((batch, kv_num_heads, 0, size), q.dtype)
    lengths = convert(seqlens_k, np.int32).reshape(-1, 1) + 1  # (B, 1), after this step
    xp = namespace(lengths, query_seqlens)
    lengths = xp.broadcast_to(lengths, (batch, 1))
    live = xp.minimum(queries, lengths) if query_seqlens is None else convert(query_seqlens, np.int32).reshape(batch, 1)
    steps = np.arange(queries, dtype=np.int32)
    at = lengths - live + steps  # (B, S): each query's position

    if q_norm_weight is not None:
        q = RMSNormalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
    if k_norm_weight is not None and k.shape[2]:
        k = RMSNormalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]
    if do_rotary:
        turns = at
        if position_ids is not None:  # on a first prompt only the first id counts
            first = total_sequence_length.reshape(()) == queries
            turns = namespace(first, position_ids).where(first, position_ids.reshape(-1)[0] + steps, position_ids)
        turns = namespace(turns, live).where(steps < live, turns, 0)
        cos, sin = (Gather(table, turns)[:, None] for table in (cos_cache, sin_cache))
        q = rotate(q, cos, sin, rotary_interleaved)
        k = rotate(k, cos, sin, rotary_interleaved) if k.shape[2] else k

    # Row j of the working cache holds position base + j.
    capacity = past_key.shape[2]
    if sliding_window_cache:
        base = _evicted(lengths - live if k.shape[2] else lengths, capacity, local_window_size)
        rows = capacity + k.shape[2]
    else:
        base = np.zeros((batch, 1), np.int32)
        rows = max(capacity, int(total_sequence_length.item()) if known(total_sequence_length) else k.shape[2])
        if known(lengths) and lengths.size and not 0 <= lengths.min() <= lengths.max() <= rows:
            raise IndexError(f"seqlens_k gives lengths of {lengths.ravel().tolist()}, for a cache of {rows}")
    targets = xp.where(steps < live, at - base, rows)
    keys, values = _append(past_key, k, targets, rows), _append(past_value, v, targets, rows)

    key_at, query_at = per_row(base) + positions(rows), at[:, None, :, None]
    written = key_at < per_row(lengths)  # (B, 1, 1, rows); the rest may hold NaN
    keep = written & (key_at <= query_at) if causal else written
    if local_window_size >= 0:
        keep &= key_at > query_at - local_window_size
    if attention_bias is not None:
        attention_bias = jnp.take_along_axis(attention_bias, key_at, 3, mode="clip")
    if head_sink is None and smooth_softmax == 1:
        head_sink = np.zeros(num_heads, np.float32)
    result = attend(
        q,
        keys,
        jnp.where(written.swapaxes(2, 3), values, 0),
        scale=scale or None,
        softcap=softcap,
        bias=attention_bias,
        keep=keep,
        sink=head_sink,
    )

    if sliding_window_cache:
        kept = per_row(_evicted(lengths, capacity, local_window_size) - base) + positions(capacity)[:, None]
        keys, values = (jnp.take_along_axis(x, kept, 2, mode="clip") for x in (keys, values))
    scores = None
    if wants(node, 3):
        scores = result.probabilities if qk_output == 2 else jnp.where(keep, result.masked, 0)
        width = int(total_sequence_length.item()) if known(total_sequence_length) else rows
        scores = convert(scores[..., :width], q.dtype)
    return merge_heads(result.output), keys, values, scores


def _unpack(query: Array, key: Array, value: Array, heads: int, kv_heads: int) -> tuple[Array, ...]:
    if key is None:
        return tuple(jnp.split(split_heads(query, heads + 2 * kv_heads), [heads, heads + kv_heads], 1))
    return split_heads(query, heads), split_heads(key, kv_heads), split_heads(value, kv_heads)


def _append(past: Array, new: Array, targets: Array, rows: int) -> Array:
    """`past` grown to `rows`, with `new` (B, Nkv, S, H) written at the rows `targets` (B, S)."""
    cache = jnp.pad(past, [(0, 0), (0, 0), (0, rows - past.shape[2]), (0, 0)]) if rows > past.shape[2] else past
    if not new.shape[2]:  # the layer reads another layer's cache
        return cache
    where = (positions(past.shape[0])[:, None], slice(None), targets)
    return scatter(jnp.asarray(cache), where, new.transpose(0, 2, 1, 3))


def _evicted(lengths: Array, capacity: int, window: int) -> Array:
    """How many positions a sliding cache has dropped at these lengths. It drops all that it can spare at once."""
    if not 0 < window <= capacity:
        raise ValueError(f"sliding_window_cache needs a past of at least the window, {window}, but it holds {capacity}")
    stride = capacity - window + 1
    return namespace(lengths).maximum(lengths - capacity + stride - 1, 0) // stride * stride
