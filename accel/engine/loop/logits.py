"""The logit processors: constraints, penalties and bias before the workflow, log-probabilities after.

Few requests ask for either, so both are skipped unless one does.
That takes a `cond`: XLA hoists the work out of a loop of no turns.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from accel.engine.loop.state import HEADER, Constraints, Slots
from accel.engine.sizes import MAX_LOGIT_BIAS, MAX_LOGPROBS

HISTORY_BLOCK = 256


def needs_processors(slots: Slots) -> jax.Array:
    """Whether any running request asks for anything in this module."""
    header = slots.header
    asks = _is_penalised(header) | (header["min_tokens"] > 0) | (header["bias_len"] > 0)
    return jnp.any(slots.running & (asks | (header["constraint"] >= 0) | (header["logprobs"] >= 0)))


def _is_penalised(header: dict[str, jax.Array]) -> jax.Array:
    return (header["repetition_penalty"] != 1) | (header["presence_penalty"] != 0) | (header["frequency_penalty"] != 0)


def next_state(constraints: Constraints, automaton: jax.Array, state: jax.Array, token: jax.Array) -> jax.Array:
    """The state after `token`, for arguments that broadcast. Free text, automaton -1, stays in state 0."""
    entry = constraints.start[automaton] + state * constraints.classes[automaton]
    return jnp.where(automaton < 0, 0, constraints.next_state[entry + constraints.token_class[automaton, token]])


def adjust(logits: jax.Array, slots: Slots, picked: jax.Array, live: jax.Array, constraints: Constraints) -> jax.Array:
    """Applies constraints, logit bias, `min_tokens` and the penalties. Row r belongs to slot `picked[r]`."""
    header = HEADER.unpack(slots.request[picked])
    num_tokens = slots.num_tokens[picked]
    repetition, presence, frequency = (
        header[f"{kind}_penalty"][:, None] for kind in ("repetition", "presence", "frequency")
    )
    penalised = live & _is_penalised(header)
    early = num_tokens - header["prompt_len"] < header["min_tokens"]
    row = jnp.arange(len(logits))[:, None]
    vocab = logits.shape[1]

    def count_block(block: jax.Array, counts: jax.Array) -> jax.Array:
        position = block * HISTORY_BLOCK + jnp.arange(HISTORY_BLOCK)
        tokens = jnp.where(position < num_tokens[:, None], slots.tokens[picked[:, None], position], vocab)
        generated = position >= header["prompt_len"][:, None]
        # Twice the times that a token was generated, and at least 1 if it was in the prompt.
        return counts.at[row, tokens].add(2 * generated, mode="drop").at[row, tokens].max(1, mode="drop")

    def apply(logits: jax.Array) -> jax.Array:
        ids, bits = jnp.moveaxis(slots.bias[picked], -1, 0)
        ids = jnp.where(jnp.arange(MAX_LOGIT_BIAS) < header["bias_len"][:, None], ids, vocab)
        logits = logits.at[row, ids].add(lax.bitcast_convert_type(bits, jnp.float32), mode="drop")
        held_back = jnp.where(early[:, None] & (header["stop_ids"] >= 0), header["stop_ids"], vocab)
        state = slots.constraint_state[picked]
        legal = next_state(constraints, header["constraint"][:, None], state[:, None], jnp.arange(vocab)) >= 0
        logits = jnp.where(legal, logits, -jnp.inf)
        # A constraint that leaves nothing but a stop outranks `min_tokens`.
        delayed = logits.at[row, held_back].set(-jnp.inf, mode="drop")
        logits = jnp.where(delayed.max(-1, keepdims=True) > -jnp.inf, delayed, logits)

        blocks = (jnp.where(penalised, num_tokens, 0).max() + HISTORY_BLOCK - 1) // HISTORY_BLOCK
        counts = lax.fori_loop(0, blocks, count_block, jnp.zeros(logits.shape, jnp.int32))
        logits = jnp.where(counts > 0, jnp.where(logits > 0, logits / repetition, logits * repetition), logits)
        return logits - frequency * (counts >> 1) - presence * (counts > 1)

    needed = jnp.any(penalised | (live & (early | (header["bias_len"] > 0) | (header["constraint"] >= 0))))
    return lax.cond(needed, apply, lambda logits: logits, logits)


def log_probabilities(logits: jax.Array, tokens: jax.Array, alternatives: jax.Array) -> tuple[jax.Array, ...]:
    """Each token's rank, the best `alternatives` ids, and the log-probabilities of the token and then of those.

    `alternatives` is -1 if no row wants any. The best are taken one at a time, which needs no sort.
    """
    rows, column = len(logits), jnp.arange(logits.shape[1])

    def next_best(index: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ids, values = found
        last_id, last = ids[:, index, None], values[:, index, None]
        rest = jnp.where((logits < last) | ((logits == last) & (column > last_id)), logits, -jnp.inf)
        return ids.at[:, index + 1].set(rest.argmax(-1)), values.at[:, index + 1].set(rest.max(-1))

    def compute() -> tuple[jax.Array, ...]:
        start = jnp.full((rows, 1 + MAX_LOGPROBS), -1), jnp.full((rows, 1 + MAX_LOGPROBS), jnp.inf, jnp.float32)
        ids, values = lax.fori_loop(0, alternatives, next_best, start)
        chosen = jnp.take_along_axis(logits, tokens[:, None], 1, mode="clip")
        values = values.at[:, :1].set(chosen) - jax.nn.logsumexp(logits, -1, keepdims=True)
        return 1 + (logits > chosen).sum(-1), ids[:, 1:], values

    nothing = (
        jnp.zeros(rows, jnp.int32),
        jnp.zeros((rows, MAX_LOGPROBS), jnp.int32),
        jnp.zeros((rows, 1 + MAX_LOGPROBS)),
    )
    return lax.cond(alternatives >= 0, compute, lambda: nothing)
