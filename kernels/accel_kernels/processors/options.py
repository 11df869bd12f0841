"""What every implementation of `process_logits` and `top_logprobs` takes and gives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from accel_kernels.sampling.reference import LARGEST


class Processors(NamedTuple):
    """What each of S requests asks to have done to its logits. Lists are padded with -1."""

    tokens: jax.Array  # int32 (S, width): the prompt, then the output so far
    lengths: jax.Array  # int32 (S,) of both together
    prompt_lengths: jax.Array  # int32 (S,)
    repetition_penalty: jax.Array  # float32 (S,); off at 1
    presence_penalty: jax.Array  # float32 (S,); off at 0
    frequency_penalty: jax.Array  # float32 (S,); off at 0
    bias_ids: jax.Array  # int32 (S, K)
    bias: jax.Array  # float32 (S, K), finite
    min_tokens: jax.Array  # int32 (S,) of output, before which `stop_ids` are held back
    stop_ids: jax.Array  # int32 (S, M), each at most once
    automaton: jax.Array  # int32 (S,) its row of `Constraints`; -1 for free text
    state: jax.Array  # int32 (S,) of that automaton
    alternatives: jax.Array  # int32 (S,) that `top_logprobs` will report; -1 for not even the chosen token

    @property
    def is_penalised(self) -> jax.Array:
        return (self.repetition_penalty != 1) | (self.presence_penalty != 0) | (self.frequency_penalty != 0)

    @property
    def is_early(self) -> jax.Array:
        return self.lengths - self.prompt_lengths < self.min_tokens


class Constraints(NamedTuple):
    """Automata over tokens. State 0 is the start, and a next state of -1 forbids a token."""

    token_class: Any  # uint16 (automata, vocabulary): tokens that an automaton treats alike share a class
    classes: Any  # int32 (automata,)
    start: Any  # int32 (automata,) where its (states, classes) table begins in `next_state`
    next_state: Any  # int32 (entries,)

    def after(self, automaton: jax.Array, state: jax.Array, token: jax.Array) -> jax.Array:
        """The state after `token`, for arguments that broadcast. Free text, automaton -1, stays in state 0."""
        entry = self.start[automaton] + state * self.classes[automaton]
        return jnp.where(automaton < 0, 0, self.next_state[entry + self.token_class[automaton, token]])


class RawLogits(NamedTuple):
    """The logits as the model gave them, for `top_logprobs`. Rows whose `alternatives` is -1 may hold anything."""

    logits: jax.Array
    alternatives: jax.Array
    maxima: jax.Array | None = None  # the Triton kernels' own: of each group of tokens
    logsumexp: jax.Array | None = None


class TopLogprobs(NamedTuple):
    rank: Any  # int32 (B,) of the chosen token, from 1
    ids: Any  # int32 (B, N) the likeliest tokens, ties by rising id
    logprobs: Any  # float32 (B, 1 + N): the chosen token's, then those of `ids`


def penalise(logits: jax.Array, own: Processors, is_seen: jax.Array, generated: jax.Array) -> jax.Array:
    """Row r under the penalties of `own[r]`, given how often each token was `generated`. What is finite stays so."""
    repetition = jnp.where(is_seen, own.repetition_penalty[:, None], 1)
    result = jnp.where(logits > 0, logits / repetition, logits * repetition)
    result = result - own.frequency_penalty[:, None] * generated - own.presence_penalty[:, None] * (generated > 0)
    return jnp.where(jnp.isfinite(logits), result.clip(-LARGEST, LARGEST), logits)


def ordering_key(logits: jax.Array) -> jax.Array:
    """Logits with NaN and -inf raised to the lowest finite value, so that every token has a place in the order."""
    return jnp.where(logits > -LARGEST, logits, -LARGEST)
