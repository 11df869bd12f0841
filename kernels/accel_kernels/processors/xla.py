"""The logit processors in plain JAX, for a CPU. Few requests ask for any, so the work is skipped unless one does.

That takes a `cond`: XLA hoists the work out of a loop of no turns.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accel_kernels.processors import reference
from accel_kernels.processors.options import Constraints, Processors, RawLogits, TopLogprobs, ordering_key, penalise

HISTORY_BLOCK = 256


@jax.jit
def process(
    logits: jax.Array, requests: jax.Array, processors: Processors, constraints: Constraints
) -> tuple[jax.Array, RawLogits]:
    own = jax.tree.map(lambda array: array[requests], processors._replace(tokens=None))  # type: ignore[arg-type]
    is_live = requests >= 0
    rows, vocabulary = logits.shape
    # An idle row's updates are out of range, and so dropped.
    row = jnp.where(is_live, lax.iota(jnp.int32, rows), rows)[:, None]
    outside: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}

    def count_block(block: jax.Array, counts: jax.Array) -> jax.Array:
        """Twice the times that a token was generated, and at least 1 if it was in the prompt."""
        position = block * HISTORY_BLOCK + lax.iota(jnp.int32, HISTORY_BLOCK)
        tokens = jnp.where(position < own.lengths[:, None], processors.tokens[requests[:, None], position], -1)
        is_generated = (position >= own.prompt_lengths[:, None]).astype(jnp.int32)
        return counts.at[row, tokens].add(2 * is_generated, **outside).at[row, tokens].max(1, **outside)

    def apply(logits: jax.Array) -> jax.Array:
        automaton = jnp.where(is_live, own.automaton, -1)[:, None]
        is_legal = constraints.after(automaton, own.state[:, None], lax.iota(jnp.int32, vocabulary)) >= 0
        logits = jnp.where(is_legal, logits.at[row, own.bias_ids].add(own.bias, **outside), -jnp.inf)
        delayed = logits.at[row, jnp.where(own.is_early[:, None], own.stop_ids, -1)].set(-jnp.inf, **outside)
        logits = jnp.where((delayed > -jnp.inf).any(1, keepdims=True), delayed, logits)

        longest = jnp.where(is_live & own.is_penalised, own.lengths, 0).max()
        counts = lax.fori_loop(0, -(-longest // HISTORY_BLOCK), count_block, jnp.zeros(logits.shape, jnp.int32))
        return penalise(logits, own, counts > 0, counts >> 1)

    asks = own.is_penalised | own.is_early | (own.bias_ids >= 0).any(1) | (own.automaton >= 0)
    result = lax.cond(jnp.any(is_live & asks), apply, lambda logits: logits, logits)
    return result, RawLogits(logits, jnp.where(is_live, own.alternatives, -1))


def top_logprobs(raw: RawLogits, tokens: jax.Array, most: int) -> TopLogprobs:
    """Takes the alternatives one at a time, which needs no sort."""
    rows, vocabulary = raw.logits.shape
    column = lax.iota(jnp.int32, vocabulary)
    count = raw.alternatives.max()

    def next_best(index: jax.Array, found: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        ids, last_id, last = found
        keys = ordering_key(raw.logits)
        rest = jnp.where((keys < last) | ((keys == last) & (column > last_id)), keys, -jnp.inf)
        best = rest.argmax(1).astype(jnp.int32)
        return ids.at[:, index].set(best), best[:, None], rest.max(1, keepdims=True)

    ids = jnp.zeros((rows, most), jnp.int32)

    def compute() -> TopLogprobs:
        start = ids, jnp.full((rows, 1), -1, jnp.int32), jnp.full((rows, 1), jnp.inf, jnp.float32)
        return reference.score(raw.logits, tokens, lax.fori_loop(0, count, next_best, start)[0])

    nothing = TopLogprobs(jnp.zeros(rows, jnp.int32), ids, jnp.zeros((rows, 1 + most), jnp.float32))
    return lax.cond(count >= 0, compute, lambda: nothing)
