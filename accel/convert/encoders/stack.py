"""A stack of transformer layers in standard operators: an encoder, or a decoder that also attends to one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from accel.convert.architecture import Activation
from accel.convert.builder import GraphBuilder
from accel.convert.config import Config
from accel.convert.mixers import CachePort
from accel.errors import PackageError

MEMORY = "encoder_hidden_states"


class Block(NamedTuple):
    """What a checkpoint calls the parts of an attention or an MLP, within its layer."""

    scope: str
    inputs: tuple[str, ...]  # Q, K and V; or the MLP's first projection, and then its second if it is gated
    output: str
    norm: str


@dataclass(frozen=True)
class Stack:
    layers: str  # what comes before a layer's number
    attention: Block
    mlp: Block
    depth: int
    hidden: int
    heads: int
    head_size: int
    intermediate: int
    activation: Activation
    epsilon: float
    norm_first: bool  # else a norm follows each sum
    cross: Block | None = None  # which makes it a decoder
    norm: Literal["layer", "rms"] = "layer"
    has_bias: bool = True
    has_key_bias: bool = True
    scale: float | None = None  # of the attention scores, if not the usual one

    def cache_ports(self, layer: int) -> list[CachePort]:
        return [CachePort(layer, role, (self.heads, None, self.head_size)) for role in ("key", "value")]


def head_size(config: Config, hidden: str, heads: str) -> int:
    """The quotient of the two fields."""
    size, remainder = divmod(config.get(hidden), config.get(heads))
    if remainder:
        raise PackageError(f"{config.path}: {hidden} is no multiple of {heads}")
    return size


def norm(b: GraphBuilder, stack: Stack, name: str, x: str) -> str:
    op, parts = ("RMSNormalization", ["weight"]) if stack.norm == "rms" else ("LayerNormalization", ["weight", "bias"])
    weights = [b.parameter(f"{name}.{part}", stack.hidden) for part in parts]
    return b.node(op, [x, *weights], name, epsilon=stack.epsilon, axis=-1)


def layers(b: GraphBuilder, stack: Stack, x: str, mask: str = "", memory_mask: str = "") -> str:
    """`x` after all layers. The masks are those of `Attention`; a decoder's own is causal besides."""
    for index in range(stack.depth):
        layer = f"{stack.layers}.{index}"
        caches = stack.cache_ports(index) if stack.cross else []
        x = _residual(b, stack, layer, stack.attention, x, partial(_attention, mask=mask, caches=caches))
        if stack.cross:
            x = _residual(b, stack, layer, stack.cross, x, partial(_attention, mask=memory_mask, source=MEMORY))
        x = _residual(b, stack, layer, stack.mlp, x, _mlp)
    return x


def _residual(b: GraphBuilder, stack: Stack, layer: str, block: Block, x: str, body: Callable[..., str]) -> str:
    name, scope = f"{layer}.{block.norm}", f"{layer}.{block.scope}".rstrip(".")
    update = body(b, stack, scope, block, norm(b, stack, name, x) if stack.norm_first else x)
    total = b.node("Add", [x, update], f"{name}.residual")
    return total if stack.norm_first else norm(b, stack, name, total)


def _attention(
    b: GraphBuilder,
    stack: Stack,
    scope: str,
    block: Block,
    x: str,
    mask: str,
    source: str | None = None,
    caches: list[CachePort] | None = None,
) -> str:
    """Attention of `x` to `source`, by default to itself."""
    width, (query, key, value) = stack.heads * stack.head_size, block.inputs
    q = b.linear(scope, query, x, stack.hidden, width, stack.has_bias)
    k = b.linear(scope, key, source or x, stack.hidden, width, stack.has_bias and stack.has_key_bias)
    v = b.linear(scope, value, source or x, stack.hidden, width, stack.has_bias)
    optional = [mask, *(port.past for port in caches or ())]
    attended = b.node(
        "Attention",
        [q, k, v, *(optional if any(optional) else [])],
        f"{scope}.attended",
        *(port.present for port in caches or ()),
        q_num_heads=stack.heads,
        kv_num_heads=stack.heads,
        scale=stack.scale or stack.head_size**-0.5,
        is_causal=int(bool(caches)),
    )
    return b.linear(scope, block.output, attended, width, stack.hidden, stack.has_bias)


def _mlp(b: GraphBuilder, stack: Stack, scope: str, block: Block, x: str) -> str:
    first, *gated = (
        b.linear(scope, name, x, stack.hidden, stack.intermediate, stack.has_bias) for name in block.inputs
    )
    hidden = b.activated(scope, first, stack.activation)
    if gated:
        hidden = b.node("Mul", [hidden, *gated], f"{scope}.gated")
    return b.linear(scope, block.output, hidden, stack.intermediate, stack.hidden, stack.has_bias)
