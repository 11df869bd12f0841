"""The blocks in which tokens meet, and the ports of what each keeps."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from accel.convert.architecture import Architecture
from accel.convert.builder import MICROSOFT, Builder
from accel.convert.weights import FLOAT32, LazyTensor

L2_EPSILON = 1e-6  # of a delta net's queries and keys
FUSED_PAIRS = 8  # onnxruntime rotates part of a head inside attention only in multiples of this


class CachePort(NamedTuple):
    layer: int
    role: str  # "key", "value", "conv_state" or "recurrent_state"
    shape: tuple[int | None, ...]  # after the batch; None is the sequence

    @property
    def past(self) -> str:
        return f"past_key_values.{self.layer}.{self.role}"

    @property
    def present(self) -> str:
        return f"present.{self.layer}.{self.role}"


def cache_ports(shape: Architecture, *layers: int) -> list[CachePort]:
    """Those of `layers`, by default of all."""
    kept: dict[str, dict[str, tuple[int | None, ...]]] = {
        "attention": dict.fromkeys(("key", "value"), (shape.kv_heads, None, shape.head_size)),
        "convolution": {"conv_state": (shape.hidden, shape.taps - 1)},
    }
    if net := shape.delta_net:
        state = net.value_heads, net.key_size, net.value_size
        kept["delta_net"] = {"conv_state": (net.channels, shape.taps - 1), "recurrent_state": state}
    indices = layers or range(len(shape.layers))
    return [CachePort(index, *port) for index in indices for port in kept[shape.layers[index].mixer].items()]


def table_names(index: int) -> list[str]:
    """Of an architecture's rotary tables at `index`."""
    return [f"{name}_cache{f'.{index}' if index else ''}" for name in ("cos", "sin")]


def attention(b: Builder, scope: str, x: str, index: int) -> str:
    shape, layer, names = b.architecture, b.architecture.layers[index], b.architecture.names
    scope = f"{scope}.{names.attention}"
    tables = table_names(shape.rotaries.index(layer.rotary)) if layer.rotary else []
    pairs = len(layer.rotary.frequencies) if layer.rotary else 0
    turns_apart = 2 * pairs < shape.head_size and pairs % FUSED_PAIRS > 0

    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    widths = {"q": queries * (1 + shape.has_output_gate), "k": keys, "v": keys}
    parts = sum(widths.values()) if names.qkv else {f"{name}_proj": width for name, width in widths.items()}
    q, k, v = b.linear(scope, names.qkv or "qkv_proj", x, shape.hidden, parts, shape.qkv_bias), "", ""
    if shape.qk_norm != "none" or shape.has_output_gate or shape.query_growth or turns_apart:
        q, k, v = b.split(q, {f"{scope}.{name}": width for name, width in widths.items()})
    if shape.has_output_gate:
        both = b.reshape(q, f"{q}.both", shape.heads, 2 * shape.head_size)
        q, gate = b.split(both, dict.fromkeys([f"{scope}.query", f"{scope}.gate"], shape.head_size))
    if shape.qk_norm != "none":  # apart from the attention node, whose own norm inputs onnxruntime refuses on a CPU
        q = _normed(b, f"{scope}.{names.qk_norms[0]}", q, shape.heads)
        k = _normed(b, f"{scope}.{names.qk_norms[1]}", k, shape.kv_heads)
    if shape.query_growth:
        q = b.node("Mul", [q, _query_factors(b, scope, *shape.query_growth)], f"{q}.grown")
    if turns_apart:
        turn = partial(b.node, "RotaryEmbedding", domain=MICROSOFT, rotary_embedding_dim=2 * pairs)
        q = turn([q, b.positions, *tables], f"{q}.turned", num_heads=shape.heads)
        k = turn([k, b.positions, *tables], f"{k}.turned", num_heads=shape.kv_heads)
        tables = []

    key, value = cache_ports(shape, index)
    inputs = [q, k, v, key.past, value.past, "seqlens_k", "total_sequence_length", *tables]
    if shape.has_sinks:
        inputs += [""] * (11 - len(inputs))
        inputs.append(b.parameter(f"{scope}.sinks", shape.heads))
    attended = b.node(
        "GroupQueryAttention",
        inputs,
        *(scope, key.present, value.present),
        domain=MICROSOFT,
        num_heads=shape.heads,
        kv_num_heads=shape.kv_heads,
        scale=layer.scale or shape.head_size**-0.5,
        softcap=shape.score_cap,
        local_window_size=layer.window or -1,
        do_rotary=int(bool(tables)),
    )
    if shape.has_output_gate:
        opened = b.node("Sigmoid", [b.reshape(gate, f"{gate}.flat", queries)], f"{gate}.opened")
        attended = b.node("Mul", [attended, opened], f"{scope}.gated")
    return b.linear(scope, names.output, attended, queries, shape.hidden, shape.output_bias)


def _normed(b: Builder, name: str, x: str, heads: int) -> str:
    size = b.architecture.head_size
    if b.architecture.qk_norm == "whole":
        return b.norm(name, x, heads * size)
    return b.reshape(b.norm(name, b.reshape(x, f"{x}.heads", heads, size), size), f"{x}.normed", heads * size)


def _query_factors(b: Builder, scope: str, beta: float, period: int) -> str:
    positions = np.arange(b.architecture.context)[:, None]
    table = b.store("query_factors", LazyTensor.of(1 + beta * np.log1p(positions // period)))
    return b.node("Gather", [table, b.positions], f"{scope}.query_factors")


def convolution(b: Builder, scope: str, x: str, index: int) -> str:
    """A short convolution between two gates."""
    scope, size, bias = f"{scope}.conv", b.architecture.hidden, b.architecture.convolution_bias
    parts = b.linear(scope, "in_proj", x, size, 3 * size, bias)
    before, after, x = b.split(parts, {f"{scope}.{name}": size for name in ("before", "after", "x")})
    convolved = _convolved(b, f"{scope}.conv", b.node("Mul", [before, x], f"{scope}.input"), index, "none")
    return b.linear(scope, "out_proj", b.node("Mul", [after, convolved], f"{scope}.gated"), size, size, bias)


def _convolved(b: Builder, name: str, x: str, index: int, activation: str) -> str:
    shape = b.architecture
    port, *_ = cache_ports(shape, index)
    channels = port.shape[0] or 0
    weight = b.parameter(f"{name}.weight", channels, 1, shape.taps)
    bias = b.parameter(f"{name}.bias", channels) if shape.convolution_bias else ""
    inputs = [b.node("Transpose", [x], f"{name}.channels", perm=[0, 2, 1]), weight, bias, port.past]
    b.node("CausalConvWithState", inputs, name, port.present, domain=MICROSOFT, activation=activation)
    return b.node("Transpose", [name], f"{name}.tokens", perm=[0, 2, 1])


def delta_net(b: Builder, scope: str, x: str, index: int) -> str:
    """Linear attention under the gated delta rule."""
    scope, net = f"{scope}.linear_attn", b.architecture.delta_net
    assert net is not None
    keys, values = net.key_heads * net.key_size, net.value_heads * net.value_size
    qkv, z, rate, step = _delta_net_inputs(b, scope, x)
    convolved = _convolved(b, f"{scope}.conv1d", qkv, index, "silu")
    q, k, v = b.split(convolved, {f"{scope}.q": keys, f"{scope}.k": keys, f"{scope}.v": values})

    def unit_length(x: str) -> str:
        factors = b.store("unit_length", LazyTensor.of(np.full(net.key_size, net.key_size**-0.5)))
        inputs = [b.reshape(x, f"{x}.heads", net.key_heads, net.key_size), factors]
        settings = {"epsilon": L2_EPSILON / net.key_size, "axis": -1, "stash_type": 1}
        return b.reshape(b.node("SimplifiedLayerNormalization", inputs, f"{x}.unit", **settings), f"{x}.flat", keys)

    bias = b.store(f"{scope}.dt_bias", b.tensors.take(f"{scope}.dt_bias", net.value_heads), FLOAT32)
    logs = b.tensors.take(f"{scope}.A_log", net.value_heads)
    scale = b.store(f"{scope}.decay_scale", logs.mapped(lambda values: -np.exp(values)), FLOAT32)
    decay, beta = f"{scope}.decay", f"{scope}.beta"
    b.node("LinearAttentionGate", [step, bias, scale, rate], decay, beta, domain=MICROSOFT)
    _, port = cache_ports(b.architecture, index)
    inputs = [unit_length(q), unit_length(k), v, port.past, decay, beta]
    heads = {"q_num_heads": net.key_heads, "kv_num_heads": net.value_heads}
    b.node("LinearAttention", inputs, scope, port.present, domain=MICROSOFT, update_rule="gated_delta", **heads)
    inputs = [scope, b.parameter(f"{scope}.norm.weight", net.value_size), z]
    normed = b.node("GatedRMSNorm", inputs, f"{scope}.norm", domain=MICROSOFT, epsilon=b.architecture.epsilon)
    return b.linear(scope, "out_proj", normed, values, b.architecture.hidden)


def _delta_net_inputs(b: Builder, scope: str, x: str) -> list[str]:
    """Q, K and V side by side; the output's gate; and what beta and the decay are made of."""
    net, hidden = b.architecture.delta_net, b.architecture.hidden
    assert net is not None
    keys, values = net.key_heads * net.key_size, net.value_heads * net.value_size
    if not net.by_key_head:
        widths = {"qkv": net.channels, "z": values, "b": net.value_heads, "a": net.value_heads}
        return [b.linear(scope, f"in_proj_{name}", x, hidden, width) for name, width in widths.items()]

    def apart(name: str, *widths: int) -> list[str]:
        whole = b.linear(scope, f"in_proj_{name}", x, hidden, sum(widths))
        by_head = b.reshape(whole, f"{whole}.heads", net.key_heads, sum(widths) // net.key_heads)
        parts = b.split(
            by_head, {f"{whole}.{n}": width // net.key_heads for n, width in zip(name, widths, strict=True)}
        )
        return [b.reshape(part, f"{part}.flat", width) for part, width in zip(parts, widths, strict=True)]

    *qkv, z = apart("qkvz", keys, keys, values, values)
    return [b.node("Concat", qkv, f"{scope}.qkv", axis=-1), z, *apart("ba", net.value_heads, net.value_heads)]


MIXERS = {"attention": attention, "convolution": convolution, "delta_net": delta_net}
