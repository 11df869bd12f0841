"""Dense attention, and the standard `Attention` operator.

B is the batch, N the query heads, Nkv the key and value heads, S the queries, T the keys and H the head size.
"""

from functools import reduce
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.package.graph import Node
from accel.tracer.ops.linear import accumulation
from accel.tracer.registry import operator, wants
from accel.tracer.values import Array, convert, widen

PAST_RANKS = {"past_key": (4,), "past_value": (4,)}


class Attended(NamedTuple):
    output: Array  # (B, N, S, H), in the queries' type
    product: Array  # this and the rest: (B, N, S, T), in at least float32
    capped: Array
    masked: Array
    probabilities: Array


def attend(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None,
    softcap: float = 0.0,
    bias: Array = None,
    keep: Array = None,
    sink: Array = None,
) -> Attended:
    """Attention of q (B, N, S, H) over k and v (B, Nkv, T, H). A query that sees no key gives zeros.

    `bias` and the boolean `keep` broadcast to (B, N, S, T). `sink` (N,) is one more score, which has no value.
    """
    (batch, heads, queries, size), (kv_heads, keys) = q.shape, k.shape[1:3]
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads cannot share {kv_heads} key heads")
    grouped = (batch, kv_heads, heads // kv_heads, queries)
    product = jnp.einsum("bkgsh,bkth->bkgst", q.reshape(*grouped, size), k, **accumulation(q, k))
    product = product.reshape(batch, heads, queries, keys) * (size**-0.5 if scale is None else scale)
    capped = softcap * jnp.tanh(product / softcap) if softcap else product
    masked = capped if bias is None else capped + widen(bias)
    masked = masked if keep is None else jnp.where(keep, masked, -np.inf)

    sink = None if sink is None else widen(sink).reshape(heads, 1, 1)
    peak = jnp.max(masked, -1, keepdims=True, initial=-np.inf)
    peak = lax.stop_gradient(peak if sink is None else jnp.maximum(peak, sink))
    peak = jnp.where(peak == -np.inf, 0, peak)
    weights = jnp.exp(masked - peak)
    total = weights.sum(-1, keepdims=True) + (0 if sink is None else jnp.exp(sink - peak))
    probabilities = weights / jnp.where(total == 0, 1, total)

    rounded = convert(probabilities, v.dtype).reshape(*grouped, keys)
    output = jnp.einsum("bkgst,bkth->bkgsh", rounded, v, **accumulation(v))
    output = convert(output, q.dtype).reshape(batch, heads, queries, v.shape[-1])
    return Attended(output, product, capped, masked, probabilities)


def split_heads(x: Array, heads: int) -> Array:
    """(B, S, heads * H) to (B, heads, S, H)."""
    if x.ndim != 3 or heads <= 0 or x.shape[2] % heads:
        raise ValueError(f"a shape of {list(x.shape)} is not (batch, sequence, {heads} heads * head size)")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Array) -> Array:
    batch, heads, queries, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, queries, heads * size)


def positions(count: int) -> Array:
    return jnp.arange(count, dtype=np.int32)


def per_row(lengths: Array) -> Array:
    """(B,) to int32 (B, 1, 1, 1)."""
    return convert(lengths, np.int32).reshape(-1, 1, 1, 1)


def fit_keys(mask: Array, keys: int, fill: float) -> Array:
    """`mask` with its last axis cut, or padded with `fill`, to `keys`."""
    if mask.shape[-1] >= keys:
        return mask[..., :keys]
    return jnp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])], constant_values=fill)


@operator(since=23, ranks={"q": (3, 4), "k": (3, 4), "v": (3, 4), **PAST_RANKS})
def Attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array = None,
    past_key: Array = None,
    past_value: Array = None,
    nonpad_kv_seqlen: Array = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,  # never below float32 here
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    node: Node,
) -> tuple[Array, ...]:
    flat = q.ndim == 3
    q = split_heads(q, q_num_heads) if flat else q
    k, v = (split_heads(x, kv_num_heads) if x.ndim == 3 else x for x in (k, v))
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value come together")
    offset = 0  # the first query's position
    if past_key is not None:
        if nonpad_kv_seqlen is not None:
            raise ValueError("nonpad_kv_seqlen describes an external cache, so it cannot come with a past")
        offset = past_key.shape[2]
        k, v = jnp.concatenate([past_key, k], 2), jnp.concatenate([past_value, v], 2)

    queries, keys = q.shape[2], k.shape[2]
    bias, conditions, values = None, [], v
    if attn_mask is not None:
        if attn_mask.shape[-1] > keys:
            raise ValueError(f"the mask covers {attn_mask.shape[-1]} keys, but there are {keys}")
        if attn_mask.dtype == np.bool_:
            conditions.append(fit_keys(attn_mask, keys, False))
        else:
            bias = fit_keys(convert(attn_mask, widen(q).dtype), keys, -np.inf)
    if nonpad_kv_seqlen is not None:
        offset = per_row(nonpad_kv_seqlen) - queries
        conditions.append(positions(keys) < per_row(nonpad_kv_seqlen))
        values = jnp.where(conditions[-1].swapaxes(2, 3), v, 0)  # unwritten rows may hold NaN
    reach = 0 if is_causal else right_window_size
    if reach >= 0 or left_window_size >= 0:
        ahead = positions(keys) - (positions(queries)[:, None] + offset)
        conditions += [ahead <= reach] if reach >= 0 else []
        conditions += [ahead >= -left_window_size] if left_window_size >= 0 else []

    keep = reduce(jnp.logical_and, conditions) if conditions else None
    output, *stages = attend(q, k, values, scale=scale, softcap=softcap, bias=bias, keep=keep)
    scores = convert(stages[qk_matmul_output_mode], q.dtype) if wants(node, 3) else None
    return merge_heads(output) if flat else output, k, v, scores
