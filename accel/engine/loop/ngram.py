"""Guesses that a request will go on as it did after an earlier occurrence of its last tokens."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from accel.speculation import Speculation


def propose(config: Speculation, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    """(rows, guesses) what followed the longest, and then the latest, match in each row of `tokens`; -1 with none."""
    width = tokens.shape[1]
    end, last = jnp.arange(width), lengths[:, None] - 1
    padded = jnp.pad(tokens, ((0, 0), (config.longest, 0)), constant_values=-1)
    matches, matched = end < last, jnp.zeros(tokens.shape, jnp.int32)
    for back in range(config.longest):
        wanted = jnp.take_along_axis(tokens, last - back, 1, mode="clip")
        matches &= padded[:, config.longest - back :][:, :width] == wanted
        matched += matches
    best = jnp.where(matched >= config.shortest, matched * width + end, -1).max(1, keepdims=True)

    # A match close to the end is a repeating pattern, which goes on past the end.
    period = jnp.maximum(last - best % width, 1)
    following = best % width + 1 + jnp.arange(config.num_speculative_tokens) % period
    return jnp.where(best >= 0, jnp.take_along_axis(tokens, following, 1, mode="clip"), -1)
