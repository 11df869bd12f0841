"""Token log-probabilities in plain JAX: a loop over vocabulary tiles, then a merge that the Triton kernel shares."""

import jax
import jax.numpy as jnp
from jax import lax

from accel_kernels.backend import on_cpu
from accel_kernels.logprobs.reference import Head, TokenLogprobs

CPU_TILE = 1024  # tokens of the vocabulary
DEVICE_TILE = 8192
LOWEST = float(jnp.finfo(jnp.float32).min)


def merge(peaks: jax.Array, sums: jax.Array, best: jax.Array, chosen: jax.Array) -> TokenLogprobs:
    """Joins parts of the vocabulary, each [parts, rows].

    A part gives its largest logit (at least LOWEST), its sum of exp(logit - largest), the id of the largest, and the
    logit of the row's token if it has it, else -inf.
    """
    peak = peaks.max(0)
    log_sum = jnp.log((sums * jnp.exp(peaks - peak)).sum(0))
    argmax = jnp.where(peaks < peak, jnp.iinfo(jnp.int32).max, best).min(0)
    return TokenLogprobs(chosen.max(0) - peak - log_sum, peak + log_sum, argmax)


@jax.jit
def token_logprobs(hidden: jax.Array, tokens: jax.Array, head: Head) -> TokenLogprobs:
    vocabulary = head.vocabulary
    tile = min(vocabulary, CPU_TILE if on_cpu() else DEVICE_TILE)
    hidden = hidden.astype(jnp.float32 if on_cpu() else hidden.dtype)

    def part(first: jax.Array) -> tuple[jax.Array, ...]:
        start = jnp.minimum(first, vocabulary - tile)  # the last tile overlaps the one before
        ids = start + lax.iota(jnp.int32, tile)
        values = jnp.where(ids >= first, head.logits(hidden, start, tile), -jnp.inf)
        peak = jnp.maximum(values.max(1, keepdims=True), LOWEST)
        best = jnp.where(values < peak, vocabulary - 1, ids).min(1)
        chosen = jnp.where(ids == tokens[:, None], values, -jnp.inf).max(1)
        return peak[:, 0], jnp.exp(values - peak).sum(1), best, chosen

    return merge(*lax.map(part, jnp.arange(0, vocabulary, tile, dtype=jnp.int32)))
