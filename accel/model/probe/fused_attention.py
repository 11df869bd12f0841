"""Attention operators, read as one attention call."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from accel.model.probe.attention_call import (
    AttentionSpec,
    Operands,
    append,
    causal,
    check_layout,
    mask_and_bias,
    record,
)
from accel.model.probe.record import Probe
from accel.model.probe.values import Cache, NotPageable, Traced
from accel.package.graph import Node

GROUP_QUERY_INPUTS = (
    "query key value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache position_ids "
    "attention_bias head_sink k_scale v_scale q_norm_weight k_norm_weight query_seqlens"
)
MULTI_HEAD_INPUTS = (
    "query key value bias key_padding_mask attention_bias past_key past_value past_sequence_length cache_indirection"
)
STANDARD_INPUTS = "Q K V attn_mask past_key past_value nonpad_kv_seqlen"


class _Ports:
    """A node's inputs under the names that its schema gives them."""

    def __init__(self, probe: Probe, node: Node, schema: str, outputs: int = 3) -> None:
        self.probe, self.node = probe, node
        self.names = dict.fromkeys(schema.split(), "") | dict(zip(schema.split(), node.inputs, strict=False))
        self.bias: np.ndarray | None = None  # what `mask` has found beside a mask
        if any(node.outputs[outputs:]):
            raise NotPageable(f"{node} also returns its attention scores")

    def __getitem__(self, port: str) -> Any:
        return self.probe.values.get(self.names[port])

    def known(self, port: str) -> np.ndarray:
        if not self.names[port]:
            raise self.wrong(port, "is missing")
        return self.probe.known(self.names[port], self.node)

    def wrong(self, port: str, cause: str) -> NotPageable:
        return NotPageable(f"{self.node}: input {port} ('{self.names[port]}') {cause}")

    def refuse(self, *ports: str) -> None:
        for port in ports:
            if self.names[port]:
                raise self.wrong(port, "has no paged form")

    def cache(self, port: str) -> Cache:
        if not isinstance(self[port], Cache):
            raise self.wrong(port, "is not a cache")
        return self[port]

    def appended(self, past: str, new: str) -> Cache:
        """The cache at `past`, with the (1, chunk, channels) or (1, heads, chunk, dim) tensor at `new` behind it."""
        cache, tensor = self.cache(past), self[new]
        if not isinstance(tensor, Traced) or math.prod(tensor.shape) != cache.width * self.probe.chunk:
            raise self.wrong(new, f"does not hold {cache.width} channels a token, as cache '{cache.cell}' does")
        return append(self.probe, self.node, cache, self.names[new], tensor.shape[-1])

    def mask(self, port: str, extent: int) -> np.ndarray:
        """(..., chunk or 1, extent); a short mask hides the keys beyond it."""
        if not self.names[port]:
            return np.ones((1, extent), bool)
        mask = np.atleast_2d(self.known(port))[..., :extent]
        padding = [(0, 0)] * (mask.ndim - 1) + [(0, extent - mask.shape[-1])]
        hidden = False if mask.dtype == np.bool_ else -np.inf
        visible, self.bias = mask_and_bias(self.probe, self.node, np.pad(mask, padding, constant_values=hidden))
        return visible


def _geometry(node: Node, cache: Cache, heads: int | None) -> tuple[int, int, int]:
    """(KV heads, positions, dim) of a cache that an operator gets as (1, heads, positions, dim) or flat."""
    labels = cache.labels
    if len(cache.shape) == 4:
        heads, extent, dim = cache.shape[1:]
        labels = None if labels is None else labels[0]
    elif len(cache.shape) == 3 and heads and cache.shape[2] % heads == 0:
        extent, dim = cache.shape[1], cache.shape[2] // heads
        labels = None if labels is None else labels.reshape(extent, heads, dim).swapaxes(0, 1)
    else:
        raise NotPageable(f"{node} reads cache '{cache.cell}' with shape {cache.shape}")
    return check_layout(node, cache, labels, dim), extent, dim


def _spec(
    node: Node, keys: Cache, values: Cache, heads: int, kv_heads: int | None, **more: Any
) -> tuple[AttentionSpec, int]:
    """The call's sizes and scaling, and the number of key positions that the operator is given."""
    key_heads, extent, dim = _geometry(node, keys, kv_heads)
    value_heads, value_extent, v_dim = _geometry(node, values, kv_heads)
    if (key_heads, extent) != (value_heads, value_extent):
        raise NotPageable(f"{node}: caches '{keys.cell}' and '{values.cell}' differ in heads or length")
    scale = (node.attributes.get("scale") or dim**-0.5) * keys.scale
    return AttentionSpec(heads, key_heads, dim, v_dim, scale, node.attributes.get("softcap") or None, **more), extent


def group_query_attention(probe: Probe, node: Node) -> list[Any]:
    ports, attributes = _Ports(probe, node, GROUP_QUERY_INPUTS), node.attributes
    ports.refuse("k_scale", "v_scale", "query_seqlens")
    heads, kv_heads, total = attributes["num_heads"], attributes["kv_num_heads"], probe.past + probe.chunk
    fused_qkv = ports["key"] is None
    if fused_qkv:
        pasts = map(ports.cache, ("past_key", "past_value"))
        keys, values = (append(probe, node, past, node.outputs[0], 0) for past in pasts)  # no value holds them alone
    elif math.prod(ports["key"].shape) == 0:  # the past is another layer's present
        keys, values = ports.cache("past_key"), ports.cache("past_value")
        if keys.cell not in probe.appended:  # appending here would rotate and norm keys that the node leaves alone
            raise ports.wrong("past_key", "is not the present of an earlier attention")
    else:
        keys, values = ports.appended("past_key", "key"), ports.appended("past_value", "value")
    if ports.known("seqlens_k").reshape(-1).tolist() != [total - 1]:
        raise ports.wrong("seqlens_k", "is not the sequence's length minus one")
    longest = ports.known("total_sequence_length")
    if longest.size != 1 or longest.item() < total:
        raise ports.wrong("total_sequence_length", "is not the sequence's length")

    epsilons = {attributes.get(f"{side}_norm_epsilon", attributes.get("qk_norm_epsilon", 1e-6)) for side in "qk"}
    if len(epsilons) > 1:
        raise NotPageable(f"{node}: q_norm_epsilon and k_norm_epsilon differ")
    window = attributes.get("local_window_size", -1)
    if window == 0:
        raise NotPageable(f"{node}: local_window_size is 0")
    spec, extent = _spec(
        node,
        keys,
        values,
        heads,
        kv_heads,
        window=window if window > 0 else None,
        fused_qkv=fused_qkv,
        interleaved=bool(attributes.get("rotary_interleaved")),
        norm_eps=epsilons.pop(),
        smooth=attributes.get("smooth_softmax") == 1 and ports["head_sink"] is None,
    )
    channels = (heads + 2 * kv_heads * fused_qkv) * spec.head_dim
    if spec.kv_heads != kv_heads or ports["query"].shape != (1, probe.chunk, channels):
        raise ports.wrong("query", f"does not fit {heads} query and {kv_heads} KV heads of {spec.head_dim}")

    names = ports.names
    operands = Operands(
        names["query"], sinks=names["head_sink"], query_norm=names["q_norm_weight"], key_norm=names["k_norm_weight"]
    )
    if attributes.get("do_rotary"):
        if ports["cos_cache"] is None or ports["sin_cache"] is None:
            raise ports.wrong("cos_cache", "is missing")
        last = ports.known("position_ids").max() if names["position_ids"] else total - 1
        if last >= ports["cos_cache"].shape[0]:
            raise ports.wrong("cos_cache", f"has {ports['cos_cache'].shape[0]} positions")
        operands = operands._replace(cos=names["cos_cache"], sin=names["sin_cache"], positions=names["position_ids"])
    visible = ports.mask("attention_bias", extent) & (np.arange(extent) < total)
    if attributes.get("causal", 1):
        visible = visible & causal(probe, extent)
    shape = (1, probe.chunk, heads * spec.v_head_dim)
    return [
        record(probe, node, spec, operands, keys, values, visible, shape, heads_first=False, bias=ports.bias),
        keys,
        values,
    ]


def _keys_and_values(ports: _Ports, key: str, value: str) -> tuple[Cache, Cache]:
    """The operator appends to a past of its own, or is handed caches that the graph has appended to."""
    if ports["past_key"] is None:
        return ports.cache(key), ports.cache(value)
    return ports.appended("past_key", key), ports.appended("past_value", value)


def multi_head_attention(probe: Probe, node: Node) -> list[Any]:
    ports, heads = _Ports(probe, node, MULTI_HEAD_INPUTS), node.attributes["num_heads"]
    ports.refuse("bias", "past_sequence_length", "cache_indirection")
    keys, values = _keys_and_values(ports, "key", "value")
    spec, extent = _spec(node, keys, values, heads, heads)
    visible = ports.mask("attention_bias", extent)
    if ports["key_padding_mask"] is not None:
        padding = ports.known("key_padding_mask")
        visible = visible & (np.arange(extent) < padding[0] if padding.ndim == 1 else padding != 0)
    if node.attributes.get("unidirectional"):
        visible = visible & causal(probe, extent, extent - probe.chunk)
    operands, shape = Operands(ports.names["query"]), (1, probe.chunk, heads * spec.v_head_dim)
    return [
        record(probe, node, spec, operands, keys, values, visible, shape, heads_first=False, bias=ports.bias),
        keys,
        values,
    ]


def standard_attention(probe: Probe, node: Node) -> list[Any]:
    ports, attributes = _Ports(probe, node, STANDARD_INPUTS), node.attributes
    heads_first = len(ports["Q"].shape) == 4
    heads = ports["Q"].shape[1] if heads_first else attributes["q_num_heads"]
    keys, values = _keys_and_values(ports, "K", "V")
    spec, extent = _spec(node, keys, values, heads, attributes.get("kv_num_heads"))

    visible, offset = ports.mask("attn_mask", extent), 0
    if ports["past_key"] is not None:
        offset = ports["past_key"].shape[2]
    elif ports["nonpad_kv_seqlen"] is not None:
        length = int(ports.known("nonpad_kv_seqlen").item())
        visible, offset = visible & (np.arange(extent) < length), length - probe.chunk
    if attributes.get("is_causal"):
        visible = visible & causal(probe, extent, offset)
    if (right := attributes.get("right_window_size", -1)) >= 0:
        visible = visible & causal(probe, extent, offset + right)
    if (left := attributes.get("left_window_size", -1)) >= 0:
        visible = visible & ~causal(probe, extent, offset - left - 1)
    shape = (1, heads, probe.chunk, spec.v_head_dim) if heads_first else (1, probe.chunk, heads * spec.v_head_dim)
    operands = Operands(ports.names["Q"])
    return [record(probe, node, spec, operands, keys, values, visible, shape, heads_first, ports.bias), keys, values]


FORMS: Mapping[tuple[str, str], Callable[[Probe, Node], list[Any]]] = MappingProxyType(
    {
        ("com.microsoft", "GroupQueryAttention"): group_query_attention,
        ("com.microsoft", "MultiHeadAttention"): multi_head_attention,
        ("", "Attention"): standard_attention,
    }
)
