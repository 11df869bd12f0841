"""The definition of sampling, written with a sort."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel_kernels.sampling.threefry import uniform

MIN_TEMPERATURE = 1e-6
MIN_TOP_P = 1e-6
LARGEST = float(np.finfo(np.float32).max)


def comparable(logits: jax.Array) -> jax.Array:
    """Float32 logits in which NaN counts as -inf and +inf as the largest finite value."""
    logits = logits.astype(jnp.float32)
    return jnp.where(jnp.isnan(logits), -jnp.inf, jnp.minimum(logits, LARGEST))


class Controls(NamedTuple):
    """The arguments of `sample` that have an entry for each row."""

    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    seed: jax.Array
    counter: jax.Array

    def filters(self, vocabulary: int) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """The first four in their working ranges. A filter that is off (or NaN) has top_k 0, top_p 1 or min_p 0."""
        return (
            jnp.where(self.temperature > MIN_TEMPERATURE, jnp.minimum(self.temperature, LARGEST), MIN_TEMPERATURE),
            jnp.where((self.top_k > 0) & (self.top_k < vocabulary), self.top_k, 0),
            jnp.where(self.top_p < 1, jnp.maximum(self.top_p, MIN_TOP_P), 1),
            jnp.where(self.min_p > 0, jnp.minimum(self.min_p, 1), 0),
        )

    def draws(self) -> jax.Array:
        return uniform(self.seed, self.counter)


def kept_weights(logits: jax.Array, controls: Controls) -> jax.Array:
    """Each token's probability relative to its row's best, and 0 where a filter removes it."""
    logits = comparable(logits)
    ids = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    temperature, top_k, top_p, min_p = (setting[:, None] for setting in controls.filters(logits.shape[1]))

    negated, order = lax.sort((-logits, ids), num_keys=1)  # stable, so ties go to the lower id
    weights = jnp.exp((negated[:, :1] - negated) / temperature)
    weights = jnp.where((weights >= min_p) & ((top_k == 0) | (ids < top_k)), weights, 0)
    running = jnp.cumsum(weights, 1)
    in_nucleus = running - weights < top_p * running[:, -1:]
    weights = jnp.where(in_nucleus | (top_p >= 1), weights, 0)
    return lax.sort((order, weights), num_keys=1)[1]


@jax.jit
def sample(logits: jax.Array, controls: Controls) -> jax.Array:
    weights = kept_weights(logits, controls)
    ids = lax.iota(jnp.int32, logits.shape[1])
    running = jnp.cumsum(weights, 1)
    reached = (weights > 0) & (running >= controls.draws()[:, None] * running[:, -1:])
    last_kept = jnp.max(jnp.where(weights > 0, ids, 0), 1, keepdims=True)
    return jnp.min(jnp.where(reached, ids, last_kept), 1)
