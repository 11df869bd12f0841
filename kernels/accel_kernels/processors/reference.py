"""The definition of the logit processors, with a whole array for each, and of the alternatives, with a sort."""

import jax
import jax.numpy as jnp
from jax import lax

from accel_kernels.processors.options import Constraints, Processors, RawLogits, TopLogprobs, ordering_key, penalise


@jax.jit
def process(
    logits: jax.Array, requests: jax.Array, processors: Processors, constraints: Constraints
) -> tuple[jax.Array, RawLogits]:
    own = jax.tree.map(lambda array: array[requests], processors)
    token = lax.iota(jnp.int32, logits.shape[1])

    def total(ids: jax.Array, amounts: jax.Array) -> jax.Array:
        """(B, V) the sum of the `amounts` of each id."""
        row = lax.iota(jnp.int32, len(logits))[:, None]
        return jnp.zeros_like(logits).at[row, ids].add(amounts, mode="drop", wrap_negative_indices=False)

    is_legal = constraints.after(own.automaton[:, None], own.state[:, None], token) >= 0
    result = jnp.where(is_legal, logits, -jnp.inf) + total(own.bias_ids, own.bias)
    delayed = jnp.where(total(own.stop_ids, own.is_early[:, None]) > 0, -jnp.inf, result)
    result = jnp.where((delayed > -jnp.inf).any(1, keepdims=True), delayed, result)

    position = lax.iota(jnp.int32, own.tokens.shape[1])
    is_present = position < own.lengths[:, None]
    generated = total(own.tokens, is_present & (position >= own.prompt_lengths[:, None]))
    result = penalise(result, own, total(own.tokens, is_present) > 0, generated)
    is_live = requests >= 0
    return jnp.where(is_live[:, None], result, logits), RawLogits(logits, jnp.where(is_live, own.alternatives, -1))


def top_logprobs(raw: RawLogits, tokens: jax.Array, most: int) -> TopLogprobs:
    ids = jnp.argsort(-ordering_key(raw.logits), axis=1, stable=True)[:, :most].astype(jnp.int32)
    ids = jnp.pad(ids, ((0, 0), (0, most - ids.shape[1])))
    return score(raw.logits, tokens, ids)


def score(logits: jax.Array, tokens: jax.Array, ids: jax.Array) -> TopLogprobs:
    """The result for the alternatives `ids`."""
    values = jnp.take_along_axis(logits, jnp.concatenate([tokens[:, None], ids], 1), 1, mode="clip")
    rank = 1 + (logits > values[:, :1]).sum(1, dtype=jnp.int32)
    return TopLogprobs(rank, ids, values - jax.nn.logsumexp(logits, 1, keepdims=True))
