"""The attention operators of com.microsoft, over dense caches. Axis letters are those of `attention.py`."""

from typing import Literal

import jax.numpy as jnp
import numpy as np

from accel.package.graph import Node
from accel.tracer.ops.attention import attend, fit_keys, merge_heads, per_row, positions, split_heads
from accel.tracer.ops.indexing import Gather, TensorScatter, scatter
from accel.tracer.ops.normalization import RMSNormalization
from accel.tracer.ops.rotary import rotate
from accel.tracer.registry import MICROSOFT, operator, wants
from accel.tracer.values import Array, convert, known, namespace, widen

_PAST = {"past_key": (4,), "past_value": (4,)}
_TABLES = {"cos_cache": (2,), "sin_cache": (2,)}


@operator(domain=MICROSOFT, ranks={"query": (3,), "key": (3,), "value": (3,), **_PAST, **_TABLES})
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
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0, 16, 32] = 0,
    node: Node,
) -> tuple[Array, ...]:
    """Rows are padded on the right. The present is as long as the past, or as the total if that is known and larger."""
    q, k, v = _unpack(query, key, value, num_heads, kv_num_heads)
    batch, _, queries, size = q.shape
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value come together")
    if past_key is None:
        past_key = past_value = jnp.zeros((batch, kv_num_heads, 0, size), q.dtype)
    if (*past_key.shape[:2], past_key.shape[3]) != (batch, kv_num_heads, size) or past_value.shape != past_key.shape:
        raise ValueError(f"past_key and past_value must both be [{batch}, {kv_num_heads}, capacity, {size}]")
    if do_rotary and (cos_cache is None or sin_cache is None):
        raise ValueError("do_rotary needs cos_cache and sin_cache")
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
    slides = sliding_window_cache and 0 < local_window_size <= capacity  # a smaller past grows like any other
    if slides:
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

    output = result.output
    if slides:
        kept = per_row(_evicted(lengths, capacity, local_window_size) - base) + positions(capacity)[:, None]
        keys, values = (jnp.take_along_axis(x, kept, 2, mode="clip") for x in (keys, values))
    elif not known(lengths):  # too late to raise, and a row that has lost keys must not look right
        output = jnp.where(per_row(lengths) > rows, np.nan, output)
    scores = None
    if wants(node, 3):
        scores = result.probabilities if qk_output == 2 else jnp.where(keep, result.masked, 0)
        width = int(total_sequence_length.item()) if known(total_sequence_length) else rows
        scores = convert(scores[..., :width], q.dtype)
    return merge_heads(output), keys, values, scores


@operator(domain=MICROSOFT, ranks={"query": (3, 5), "key": (3, 4, 5), "value": (3, 4), **_PAST})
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


def _unpadded(mask: Array, batch: int, keys: int) -> Array:
    """A `key_padding_mask` in any of its forms as booleans (B, 1, 1 or S, T)."""
    if mask.ndim > 1:
        return fit_keys(mask > 0, keys, False).reshape(batch, 1, -1, keys)
    if mask.size not in (batch, 3 * batch + 2):  # lengths, which offsets for packed kernels may follow
        raise ValueError(f"a key_padding_mask of {mask.size} values does not suit a batch of {batch}")
    return positions(keys) < per_row(mask[:batch])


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
    stride = capacity - window + 1
    return namespace(lengths).maximum(lengths - capacity + stride - 1, 0) // stride * stride
