"""The definitions of the recurrent kernels, in float32. They are the XLA backend too."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accel_kernels.ragged import iota
from accel_kernels.recurrent.batch import StateBatch


def update(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, decay: jax.Array | None, beta: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """One token of linear attention: the new (N, K, V) state, and the output before its scale."""
    q, k, v = (array.astype(jnp.float32) for array in (q, k, v))
    heads = len(state)
    k = jnp.repeat(k, heads // len(k), 0)[:, :, None]
    if decay is not None:
        state = state * jnp.exp(decay.astype(jnp.float32))[:, :, None]
    if beta is not None:
        v = beta.astype(jnp.float32)[:, None] * (v - (k * state).sum(1))
    state = state + k * v[:, None, :]
    queries = jnp.repeat(q, max(heads // len(q), 1), 0).reshape(heads, -1, q.shape[1], 1)
    return state, (queries * state[:, None]).sum(2).reshape(-1, v.shape[1])


def linear_attention(
    states: jax.Array, batch: StateBatch, layer: jax.Array, *inputs: Any, scale: float
) -> tuple[jax.Array, jax.Array]:
    def step(own: jax.Array, token: Any) -> tuple[jax.Array, jax.Array]:
        (sequence, _, live), values = token
        state, out = update(own[sequence], *values)
        return own.at[jnp.where(live, sequence, len(own))].set(state, mode="drop"), out

    own, out = lax.scan(step, _read(states, batch, layer), (batch.tokens(), inputs))
    return out * scale, _write(states, batch, layer, own)


def causal_conv(
    states: jax.Array,
    batch: StateBatch,
    layer: jax.Array,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    dilation: int,
    silu: bool,
) -> tuple[jax.Array, jax.Array]:
    old, (starts, counts) = _read(states, batch, layer), batch.work.T[:2]
    width = old.shape[1]

    def inputs(sequence: jax.Array, place: jax.Array) -> jax.Array:
        """Counted from the sequence's first new token, so that a negative place is in its state."""
        new = x[jnp.clip(starts[sequence] + place, 0, len(x) - 1)].astype(jnp.float32)
        return jnp.where((place >= 0)[..., None], new, old[sequence, jnp.minimum(width + place, width - 1)])

    sequence, offset, _ = batch.tokens()
    window = inputs(sequence[:, None], offset[:, None] - width + dilation * iota(weight.shape[1]))
    out = (window * weight.T.astype(jnp.float32)).sum(1) + (0 if bias is None else bias.astype(jnp.float32))
    latest = inputs(iota(len(old))[:, None], counts[:, None] - width + iota(width))
    return jax.nn.silu(out) if silu else out, _write(states, batch, layer, latest)


def _read(states: jax.Array, batch: StateBatch, layer: jax.Array) -> jax.Array:
    _, _, source, _, _ = batch.work.T
    return states.at[layer, source].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _write(states: jax.Array, batch: StateBatch, layer: jax.Array, own: jax.Array) -> jax.Array:
    _, counts, _, *destinations = batch.work.T
    for rows in destinations:
        states = states.at[layer, jnp.where((counts > 0) & (rows >= 0), rows, batch.num_rows)].set(own, mode="drop")
    return states
