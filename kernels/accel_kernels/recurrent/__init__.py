"""Layers that keep a state of fixed size for each sequence: linear attention, and a short causal convolution.

States are float32 (layers, rows, ...) arrays, updated in place. A `StateBatch` says which rows a sequence has.
"""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from accel_kernels.arguments import FLOATS, check_array, check_count, check_layer, check_positive
from accel_kernels.backend import TRITON, Backend, resolve
from accel_kernels.recurrent import native, reference
from accel_kernels.recurrent.batch import StateBatch, check_states, state_batch

__all__ = ["StateBatch", "causal_conv", "linear_attention", "state_batch"]


def linear_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    states: jax.Array,
    batch: StateBatch,
    decay: jax.Array | None = None,
    beta: jax.Array | None = None,
    *,
    layer: int | jax.Array,
    scale: float | None = None,
    deterministic: bool = False,
    allow_tf32: bool = False,
    backend: Backend = "auto",
) -> tuple[jax.Array, jax.Array]:
    """For each token in order: `S *= exp(decay)`, `S += outer(k, beta * (v - k @ S))`, and out is `scale * q @ S`.

    Without `beta` the update is `outer(k, v)`. Where two counts of heads differ, each of the fewer serves a run of
    the others.

    Args:
        q, k: (T, Nq, K) and (T, Nk, K). Nq divides N or is a multiple of it; Nk divides N.
        v: (T, N, V).
        states: (layers, rows, N, K, V).
        decay: (T, N, 1), or (T, N, K) with a logarithm for each key channel.
        beta: (T, N).
        scale: 1 / sqrt(K) by default.
        deterministic: make a token's bits independent of how its sequence was cut into steps. A GPU then takes a
            prompt a token at a time, as it does if `decay` is by channel, and as a CPU always does.
        allow_tf32: let a GPU round the operands of a prompt's products to tf32.

    Returns:
        (T, max(Nq, N), V) in the type of `q`, and the states.
    """
    backend = resolve(backend)
    check_states(states, batch, ("heads", "K", "V"))
    tokens, (heads, key_dim, value_dim) = batch.num_tokens, states.shape[2:]
    check_array("q", q, (tokens, "heads", key_dim), FLOATS)
    check_array("k", k, (tokens, "heads", key_dim), FLOATS)
    check_array("v", v, (tokens, heads, value_dim), FLOATS)
    if heads % k.shape[1] or max(heads, q.shape[1]) % min(heads, q.shape[1]):
        raise ValueError(f"q and k have {q.shape[1]} and {k.shape[1]} heads, which do not go with the states' {heads}")
    if decay is not None:
        check_array("decay", decay, (tokens, heads, (1, key_dim)), FLOATS)
    if beta is not None:
        check_array("beta", beta, (tokens, heads), FLOATS)
    options: dict[str, Any] = {"scale": key_dim**-0.5 if scale is None else check_positive("scale", scale)}
    if backend in TRITON:
        options |= {"deterministic": bool(deterministic), "allow_tf32": bool(allow_tf32)}
    layer = check_layer(layer, len(states))
    return _run("linear_attention", backend, tuple(options.items()), states, batch, layer, q, k, v, decay, beta)


def causal_conv(
    x: jax.Array,
    weight: jax.Array,
    states: jax.Array,
    batch: StateBatch,
    bias: jax.Array | None = None,
    *,
    layer: int | jax.Array,
    dilation: int = 1,
    silu: bool = False,
    backend: Backend = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Convolves each channel of `x`, (T, C), over its sequence. Returns (T, C) in that type, and the states.

    Args:
        weight: (C, taps). The last tap meets the token itself.
        states: (layers, rows, (taps - 1) * dilation, C): a sequence's latest inputs, the oldest first.
        bias: (C,).
        silu: apply that activation to the result.
    """
    backend = resolve(backend)
    check_array("weight", weight, ("channels", "taps"), FLOATS)
    channels, taps = weight.shape
    check_states(states, batch, ((taps - 1) * check_count("dilation", dilation), channels))
    if taps < 2:
        raise ValueError("weight must have 2 taps or more")
    check_array("x", x, (batch.num_tokens, channels), FLOATS)
    if bias is not None:
        check_array("bias", bias, (channels,), FLOATS)
    options = ("dilation", int(dilation)), ("silu", bool(silu))
    return _run("causal_conv", backend, options, states, batch, check_layer(layer, len(states)), x, weight, bias)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    name: str, backend: Backend, options: Any, states: jax.Array, batch: StateBatch, layer: jax.Array, *inputs: Any
) -> tuple[jax.Array, jax.Array]:
    module: ModuleType = native if backend == "native" else reference
    if backend in TRITON:
        from accel_kernels.recurrent import attention_kernel, conv_kernel

        module = conv_kernel if name == "causal_conv" else attention_kernel
        options += (("backend", backend),)
    with jax.named_scope(name):
        out, states = getattr(module, name)(
            states, batch, jnp.clip(layer, 0, len(states) - 1), *inputs, **dict(options)
        )
        if backend != "native":  # a Triton kernel leaves the other rows unwritten
            out = jax.vmap(jnp.where)(batch.tokens()[2], out, jnp.zeros_like(out))
        return out.astype(inputs[0].dtype), states
