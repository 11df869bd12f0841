"""The definitions of the norms and the activations. They are the XLA backend too: XLA fuses them as they are."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


def add_rms_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, eps: float, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    total = x + residual
    wide = total.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps) * weight.astype(jnp.float32)
    return normed.astype(dtype), total


def add_layer_norm(
    x: jax.Array, residual: jax.Array | None, weight: jax.Array, bias: jax.Array | None, eps: float, center: bool
) -> tuple[jax.Array, jax.Array]:
    total = x.astype(jnp.float32) if residual is None else x.astype(jnp.float32) + residual.astype(jnp.float32)
    centered = total - jnp.mean(total, -1, keepdims=True) if center else total
    normed = centered * lax.rsqrt(jnp.mean(centered * centered, -1, keepdims=True) + eps) * weight.astype(jnp.float32)
    if bias is not None:
        normed += bias.astype(jnp.float32)
    return normed.astype(x.dtype), total.astype(x.dtype)


def gated_activation(gate: jax.Array, up: jax.Array | None, activation: str) -> jax.Array:
    if up is None:
        gate, up = jnp.split(gate, 2, -1)
    return (ACTIVATIONS[activation](gate.astype(jnp.float32)) * up.astype(jnp.float32)).astype(gate.dtype)
