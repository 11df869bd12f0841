"""The one attention call that every form in a graph is reduced to, and the checks that make the reduction sound."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from accel.model.nodes import ATTENTION, CROSS_ATTENTION, make_node
from accel.model.probe import latent
from accel.model.probe.record import Probe
from accel.model.probe.values import Cache, NotPageable, Traced, position_labels
from accel.package.graph import Node

MASKED = -1e4  # an additive mask at or below this hides a key: exp() of it is zero in every float type


class Operands(NamedTuple):
    """The inputs of an attention call in order, as names or as values."""

    query: Any  # holds keys and values too if the call has `fused_qkv`
    key: Any = ""  # absent if the call reads what another has appended
    value: Any = ""
    cos: Any = ""
    sin: Any = ""
    positions: Any = ""
    sinks: Any = ""
    query_norm: Any = ""
    key_norm: Any = ""
    layer: Any = ""
    expansion: Any = ""  # of a latent, until a pass has folded it into the products on either side
    bias: Any = ""  # (heads, distances)


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    scale: float
    softcap: float | None = None
    window: int | None = None
    fused_qkv: bool = False
    interleaved: bool = False
    norm_eps: float = 1e-6
    smooth: bool = False  # a sink of zero for every head
    latent: bool = False  # the cache's key is a rotary key, and its value a latent that the queries meet too


def append(probe: Probe, node: Node, cache: Any, new: str, stride: int) -> Cache:
    """`cache` after the chunk's positions, held by the value `new`, have been written behind its past."""
    if not isinstance(cache, Cache) or cache.written or cache.axis is None or cache.scale != 1:
        raise NotPageable(f"{node} appends to something other than a cache input")
    axis, labels = cache.axis, cache.labels
    extent = max(cache.shape[axis], probe.past + probe.chunk)
    shape = (*cache.shape[:axis], extent, *cache.shape[axis + 1 :])
    if labels is not None and shape != cache.shape:
        labels = position_labels(shape, axis)
    return replace(cache, shape=shape, labels=labels, written=True, new=new, new_stride=stride)


def mask_and_bias(probe: Probe, node: Node, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The keys that a boolean or additive mask leaves visible, and what it adds to their scores, if anything."""
    if mask.dtype == np.bool_:
        return mask, None
    mask = mask.astype(np.float32)
    visible = ~(mask <= MASKED)
    bias = np.where(visible, mask, 0)
    # A step forms the bias of every key that a request could have, and only an encoder-decoder has few enough.
    if bias.any() and not probe.has_memory:
        raise NotPageable(f"{node} adds a bias to the scores (ALiBi or the like), not only a mask")
    return visible, bias if bias.any() else None


def causal(probe: Probe, keys: int, offset: int | None = None) -> np.ndarray:
    """(chunk, keys): query i sees the keys up to i + offset."""
    return np.arange(keys) <= np.arange(probe.chunk)[:, None] + (probe.past if offset is None else offset)


def check_layout(node: Node, cache: Cache, labels: np.ndarray | None, dim: int) -> int:
    """Checks that `labels`, (heads, positions, dim), show the cache in order, heads repeated in place. -> KV heads."""
    if not cache.written:
        raise NotPageable(f"{node} reads cache '{cache.cell}' without the new tokens")
    if cache.expansion:  # `record` checks its order
        return 1
    if cache.width % dim:
        raise NotPageable(f"{node} reads cache '{cache.cell}' of {cache.width} channels as heads of {dim}")
    kv_heads = cache.width // dim
    if labels is not None:
        heads, extent, _ = labels.shape
        expected = position_labels((kv_heads, extent, dim), 1)
        if heads % kv_heads or not (labels.reshape(kv_heads, -1, extent, dim) == expected[:, None]).all():
            raise NotPageable(f"{node} reads cache '{cache.cell}' in an order that is not grouped-query attention's")
    return kv_heads


def record(
    probe: Probe,
    node: Node,
    spec: AttentionSpec,
    operands: Operands,
    keys: Cache,
    values: Cache,
    visible: np.ndarray,
    shape: tuple[int, ...],
    heads_first: bool,
    bias: np.ndarray | None = None,
) -> Traced:
    """Adds an attention call whose result, of `shape`, is the node's first output.

    `visible` and `bias` are (..., chunk, keys).
    Queries and result are (heads, chunk, dim) if `heads_first`, else (chunk, ...).
    """
    query = probe.values[operands.query]
    if not isinstance(query, Traced):
        raise NotPageable(f"{node}: the queries '{operands.query}' are not computed from the tokens")
    query_stride = spec.head_dim if heads_first else math.prod(query.shape) // probe.chunk
    result_stride, channels = spec.v_head_dim * (1 if heads_first else spec.heads), None
    if keys.expansion or values.expansion:
        if values.scale != 1 or spec.softcap or spec.smooth or any(operands[1:]):
            raise NotPageable(f"{node} has a cap, sinks or rotary tables, which latent attention does not take")
        matrix, keys, values, channels = latent.absorb(node, keys, values, spec.heads)
        spec = replace(spec, kv_heads=1, head_dim=keys.width, v_head_dim=values.width, latent=True)
        operands = operands._replace(expansion=matrix)
    if values.scale != 1 or keys.cell == values.cell or spec.heads % spec.kv_heads:
        raise NotPageable(f"{node}: caches '{keys.cell}' and '{values.cell}' are not plain keys and values")
    output = node.outputs[0]
    if keys.is_memory or values.is_memory:
        is_plain = bias is None and visible.all() and not (spec.window or spec.smooth or any(operands[1:]))
        if not (keys.is_memory and values.is_memory and is_plain):
            raise NotPageable(f"{node} attends to an encoder's memory with a mask, a bias, sinks or rotation")
        call = make_node(CROSS_ATTENTION, node.name or output, operands[:1], (output,), spec=spec, shape=shape)
        probe.steps.append(call.with_attributes(cells=(keys.cell, values.cell), strides=(query_stride, result_stride)))
        return Traced(shape, query.dtype)
    if (keys.cell in probe.appended) != (values.cell in probe.appended):
        raise NotPageable(f"{node} pairs caches '{keys.cell}' and '{values.cell}' of different layers")
    if keys.cell not in probe.appended and not spec.fused_qkv:
        operands = operands._replace(key=keys.new, value=values.new)
    for cache in (keys, values):
        if probe.appended.setdefault(cache.cell, cache.new) != cache.new:
            raise NotPageable(f"{node} appends '{cache.new}' to cache '{cache.cell}', which another call has written")

    if probe.has_memory and visible.all():  # its cached branch was traced for one token, which needs no mask
        visible = causal(probe, visible.shape[-1])
    probe.key_counts[output] = _count_keys(probe, node, visible)
    if bias is not None:
        by_head = bias.reshape(-1, *bias.shape[-2:])
        probe.biases[output] = np.broadcast_to(by_head, (spec.heads, probe.chunk, visible.shape[-1]))
    strides = *Operands(query_stride, keys.new_stride, values.new_stride, None, None, 1, *[None] * 6), result_stride
    attributes = {"spec": spec, "cells": (keys.cell, values.cell), "strides": strides, "shape": shape}
    attributes |= {"channels": channels} if spec.latent else {}
    probe.steps.append(make_node(ATTENTION, node.name or output, tuple(operands), (output,), **attributes))
    return Traced(shape, query.dtype)


def _count_keys(probe: Probe, node: Node, visible: np.ndarray) -> np.ndarray:
    """How many keys each query sees. They must be a run that ends at the query's own, the same for every head."""
    visible = np.broadcast_to(visible, (*visible.shape[:-2], probe.chunk, visible.shape[-1]))
    visible = visible.reshape(-1, *visible.shape[-2:])
    counts, own, key = visible[0].sum(-1), probe.positions[:, None], np.arange(visible.shape[-1])
    if not counts.all() or not (visible == ((key <= own) & (key > own - counts[:, None]))).all():
        raise NotPageable(
            f"{node}: the mask for {probe.chunk} new token(s) after {probe.past} is neither causal nor a window"
        )
    return counts
