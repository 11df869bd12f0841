"""The layers that hybrid decoders put in place of attention, each with a state of fixed size."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.package.graph import Node
from accel.tracer.ops.activation import Swish
from accel.tracer.ops.normalization import normalize
from accel.tracer.registry import MICROSOFT, operator, wants
from accel.tracer.values import Array, convert, widen


@operator()
@operator(domain=MICROSOFT)
def CausalConvWithState(
    x: Array,
    weight: Array,
    bias: Array = None,
    past_state: Array = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
    ndim: Literal[1] = 1,  # these are only in com.microsoft
    state_window: Literal[0] = 0,
    channels_last: Literal[0] = 0,
) -> tuple[Array, Array]:
    """Depthwise over `x` (batch, channels, length). The state is the samples that the next call looks back on."""
    length, taps = x.shape[2], weight.shape[2]
    past = jnp.zeros((*x.shape[:2], (taps - 1) * dilation), x.dtype) if past_state is None else past_state
    samples = jnp.concatenate([past, x], 2)
    y = 0 if bias is None else widen(bias)[:, None]
    for tap in range(taps):
        y = y + widen(weight[:, :, tap]) * widen(samples[:, :, tap * dilation : tap * dilation + length])
    return convert(y if activation == "none" else Swish(y), x.dtype), samples[:, :, length:]


@operator()
@operator(domain=MICROSOFT)
def LinearAttention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array = None,
    decay: Array = None,
    beta: Array = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    chunk_size: int = 64,  # a hint for kernels that work in chunks; this one goes token by token
    state_window: Literal[0] = 0,
    node: Node,
) -> tuple[Array, ...]:
    """Inputs are (batch, tokens, heads * size), and the state is (batch, value heads, key size, value size)."""
    for name, given, needed in (("decay", decay, "gated" in update_rule), ("beta", beta, "delta" in update_rule)):
        if (given is not None) != needed:
            raise ValueError(f"the update rule '{update_rule}' takes {'a' if needed else 'no'} {name}")
    batch, tokens, _ = query.shape
    heads = v_num_heads or kv_num_heads
    key_heads = key.shape[2] * q_num_heads // query.shape[2]  # in com.microsoft, fewer than kv_num_heads will do
    readers = max(q_num_heads, heads)

    def by_token(x: Array, own: int, repeated: int) -> Array:  # (tokens, batch, repeated, size)
        x = convert(x, np.float32).reshape(batch, tokens, own, x.shape[2] // own)
        return jnp.repeat(x, repeated // own, 2).swapaxes(0, 1)

    q, k, v = by_token(query, q_num_heads, readers), by_token(key, key_heads, heads), by_token(value, heads, heads)
    gates = None if decay is None else jnp.exp(by_token(decay, heads, heads))
    rates = None if beta is None else by_token(beta, beta.shape[2], heads)

    stored = (query if past_state is None else past_state).dtype

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        q, k, v, gate, rate = token
        state = state if gate is None else state * gate[..., None]
        update = v if rate is None else rate * (v - (k[..., None] * state).sum(2))
        state = state + k[..., None] * update[:, :, None]
        output = (q[..., None] * jnp.repeat(state, readers // heads, 1)).sum(2)
        return state, (output, convert(state, stored) if wants(node, 2) else None)

    shape = (batch, heads, k.shape[3], v.shape[3])
    state = jnp.zeros(shape, np.float32) if past_state is None else convert(past_state, np.float32)
    state, (output, history) = lax.scan(step, state, (q, k, v, gates, rates))
    output = (output * (scale or k.shape[3] ** -0.5)).swapaxes(0, 1).reshape(batch, tokens, readers * v.shape[3])
    return convert(output, query.dtype), convert(state, stored), None if history is None else history.swapaxes(0, 1)


@operator(domain=MICROSOFT)
def LinearAttentionGate(a: Array, dt_bias: Array, decay_scale: Array, b: Array = None) -> tuple[Array, Array]:
    """The `decay` and `beta` of the gated delta rule."""
    decay = convert(widen(decay_scale) * jax.nn.softplus(jnp.add(widen(a), widen(dt_bias))), a.dtype)
    return decay, None if b is None else convert(jax.nn.sigmoid(widen(b)), b.dtype)


@operator(domain=MICROSOFT)
def GatedRMSNorm(
    x: Array,
    scale: Array,
    gate: Array,
    *,
    epsilon: float = 1e-5,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
) -> Array:
    """Each run of `len(scale)` channels has a norm of its own."""
    normed, _, _ = normalize(
        x.reshape(*x.shape[:-1], x.shape[-1] // len(scale), len(scale)), (-1,), epsilon, center=False
    )
    factor = (jax.nn.sigmoid if activation == "sigmoid" else jax.nn.silu)(widen(gate))
    return convert((normed * widen(scale)).reshape(x.shape) * factor, x.dtype)


@operator(domain=MICROSOFT)
def GatedAdd(x: Array, y: Array, gate: Array) -> Array:
    return jnp.add(x, jnp.multiply(y, gate))
