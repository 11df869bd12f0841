"""A decoder as the blocks that it is made of. The defaults are Llama's."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from accel.convert.rotary import Rotary

HEAD = "lm_head.weight"
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


class Names(NamedTuple):
    """What a checkpoint calls each part."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # a learned table that is added to the embedding
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    # Before and after a layer's first block, and before and after its second. None where there is no norm.
    norms: tuple[str | None, ...] = ("input_layernorm", None, "post_attention_layernorm", None)
    attention: str = "self_attn"
    qkv: str | None = None  # if Q, K and V are one tensor
    output: str = "o_proj"
    qk_norms: tuple[str, str] = ("q_norm", "k_norm")
    mlp: str = "mlp"
    first: tuple[str, ...] = ("gate_proj", "up_proj")  # the MLP's first tensors
    last: str = "down_proj"


class Layer(NamedTuple):
    mixer: Literal["attention", "delta_net", "convolution"] = "attention"
    rotary: Rotary | None = None
    window: int | None = None
    scale: float | None = None  # of the attention scores, if not the usual one
    has_experts: bool = False


class Experts(NamedTuple):
    total: int
    chosen: int
    width: int
    normalise: bool = True
    shared_width: int = 0  # of an expert that every token takes, behind a gate
    clamp: tuple[float, float] | None = None  # gpt-oss's alpha and limit; its experts and router have biases too


class DeltaNet(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    by_key_head: bool  # whether two tensors hold all the projections, one key head's after another

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    positions: int
    layers: tuple[Layer, ...]
    epsilon: float
    tied: bool
    activation: Activation = "silu"
    names: Names = field(default_factory=Names)
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    qk_norm: Literal["none", "head", "whole"] = "none"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    is_gated: bool = True  # the MLP
    input_major: bool = False  # the layers' matrices are stored (in, out)
    has_sinks: bool = False
    has_output_gate: bool = False  # each head of the queries has a gate for its result beside it
    score_cap: float | None = None
    logit_cap: float | None = None
    query_growth: tuple[float, int] | None = None  # queries times 1 + beta * log(1 + position // period)
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    experts: Experts | None = None
    delta_net: DeltaNet | None = None
    taps: int = 0  # of the convolutions
    convolution_bias: bool = False

    @property
    def rotaries(self) -> list[Rotary]:
        return list(dict.fromkeys(layer.rotary for layer in self.layers if layer.rotary))

    @property
    def context(self) -> int:
        return min((rotary.positions for rotary in self.rotaries), default=self.positions)
