"""com.microsoft's GroupQueryAttention, over dense caches. Axis letters are those of `attention.py`."""

from typing import Literal

import jax.numpy as jnp
import numpy as np

from accel.package.graph import Node
from accel.tracer.errors import OutOfRange
from accel.tracer.ops.attention import PAST_RANKS, attend, merge_heads, per_row, positions, split_heads
from accel.tracer.ops.casting import cast
from accel.tracer.ops.indexing import Gather, scatter
from accel.tracer.ops.normalization import RMSNormalization
from accel.tracer.ops.quantized import unpack_bytes
from accel.tracer.ops.rotary import rotate
from accel.tracer.registry import MICROSOFT, operator, wants
from accel.tracer.values import Array, convert, is_float, known, namespace, widen

_Quantization = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]
_TABLES = {"cos_cache": (2,), "sin_cache": (2,)}


@operator(domain=MICROSOFT, ranks={"query": (3,), "key": (3,), "value": (3,), **PAST_RANKS, **_TABLES})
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
    k_scale: Array = None,
    v_scale: Array = None,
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
    k_quant_type: _Quantization = "NONE",
    v_quant_type: _Quantization = "NONE",
    kv_cache_bit_width: int = 0,
    node: Node,
) -> tuple[Array, ...]:
    """Rows are padded on the right. The present is as long as the past, or as the total if that is known and larger."""
    q, k, v = _unpack(query, key, value, num_heads, kv_num_heads)
    batch, _, queries, size = q.shape
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value come together")
    if (k_quant_type == "NONE") != (k_scale is None) or (v_quant_type == "NONE") != (v_scale is None):
        raise ValueError("a quantised cache needs both its type and its scale")
    nibbles = k_scale is not None and kv_cache_bit_width == 4
    stored = (size + 1) // 2 if nibbles else size
    if past_key is None:
        dtype = q.dtype if k_scale is None else np.uint8 if nibbles else np.int8
        past_key = past_value = jnp.zeros((batch, kv_num_heads, 0, stored), dtype)
    if past_key.shape != (batch, kv_num_heads, past_key.shape[2], stored) or past_value.shape != past_key.shape:
        raise ValueError(f"past_key and past_value must both be [{batch}, {kv_num_heads}, capacity, {stored}]")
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
            raise OutOfRange(f"seqlens_k gives lengths of {lengths.ravel().tolist()}, for a cache of {rows}")
    targets = xp.where(steps < live, at - base, rows)
    keys = _append(past_key, _quantize(k, k_scale, past_key.dtype), targets, rows)
    values = _append(past_value, _quantize(v, v_scale, past_value.dtype), targets, rows)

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
        _dequantize(keys, k_scale, k),
        jnp.where(written.swapaxes(2, 3), _dequantize(values, v_scale, v), 0),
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


def _quantize(x: Array, scale: Array, dtype: np.dtype) -> Array:
    """`x` as a cache of `dtype` holds it. A uint8 is two channels of 4 bits, each offset by 8, the first one low."""
    if scale is None:
        return x
    x = jnp.divide(widen(x), _per_channel(scale, x))
    if is_float(dtype):
        return cast(x, dtype)
    x = jnp.rint(x)
    if dtype != np.uint8:
        return convert(jnp.clip(x, -128, 127), dtype)
    codes = convert(jnp.pad(jnp.clip(x, -8, 7), [(0, 0)] * 3 + [(0, x.shape[3] % 2)]) + 8, np.uint8)
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def _dequantize(cache: Array, scale: Array, like: Array) -> Array:
    if scale is None:
        return cache
    if cache.dtype == np.uint8:
        cache = convert(unpack_bytes(cache, 4)[..., : like.shape[3]], np.int8) - 8
    return convert(convert(cache, np.float32) * _per_channel(scale, like), like.dtype)


def _per_channel(scale: Array, like: Array) -> Array:
    return scale.reshape(() if scale.size == 1 else (like.shape[1], 1, like.shape[3]))


def _evicted(lengths: Array, capacity: int, window: int) -> Array:
    """How many positions a sliding cache has dropped at these lengths. It drops all that it can spare at once."""
    stride = capacity - window + 1
    return namespace(lengths).maximum(lengths - capacity + stride - 1, 0) // stride * stride
