"""The definition of token log-probabilities, over the whole matrix of logits."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class TokenLogprobs(NamedTuple):
    """One value of each for every row."""

    logprob: jax.Array  # float32, of the row's token
    logsumexp: jax.Array  # float32, of the row's logits
    argmax: jax.Array  # int32, the lowest id among the largest logits


def logits(
    hidden: jax.Array, weight: jax.Array, bias: jax.Array | None, vocabulary_axis: int, softcap: float | None
) -> jax.Array:
    contracted = ((1,), (1 - vocabulary_axis,)), ((), ())
    values = lax.dot_general(hidden, weight, contracted, precision="highest", preferred_element_type=jnp.float32)
    if bias is not None:
        values += bias
    return softcap * jnp.tanh(values / softcap) if softcap else values


@functools.partial(jax.jit, static_argnames=("vocabulary_axis", "softcap"))
def token_logprobs(
    hidden: jax.Array,
    tokens: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    vocabulary_axis: int,
    softcap: float | None,
) -> TokenLogprobs:
    values = logits(hidden.astype(jnp.float32), weight.astype(jnp.float32), bias, vocabulary_axis, softcap)
    chosen = jnp.where(lax.iota(jnp.int32, values.shape[1]) == tokens[:, None], values, -jnp.inf).max(1)
    logsumexp = jax.nn.logsumexp(values, 1)
    return TokenLogprobs(chosen - logsumexp, logsumexp, lax.argmax(values, 1, jnp.int32))
