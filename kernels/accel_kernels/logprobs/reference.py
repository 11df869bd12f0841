"""The definition of token log-probabilities, over the whole matrix of logits."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class TokenLogprobs(NamedTuple):
    """One value of each for every row."""

    logprob: jax.Array  # float32, of the row's token
    logsumexp: jax.Array  # float32, of the row's logits
    argmax: jax.Array  # int32, the lowest id among the largest logits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """What turns hidden states into logits."""

    weight: jax.Array
    bias: jax.Array | None
    vocabulary_axis: int = dataclasses.field(metadata={"static": True})
    softcap: float | None = dataclasses.field(metadata={"static": True})

    @property
    def vocabulary(self) -> int:
        return self.weight.shape[self.vocabulary_axis]

    def logits(self, hidden: jax.Array, start: jax.Array | int, count: int) -> jax.Array:
        """Float32 logits of `count` tokens, from operands in the type of `hidden`."""
        weight = lax.dynamic_slice_in_dim(self.weight, start, count, self.vocabulary_axis).astype(hidden.dtype)
        contracted = ((1,), (1 - self.vocabulary_axis,)), ((), ())
        values = lax.dot_general(hidden, weight, contracted, precision="highest", preferred_element_type=jnp.float32)
        if self.bias is not None:
            values += lax.dynamic_slice_in_dim(self.bias, start, count)
        return self.softcap * jnp.tanh(values / self.softcap) if self.softcap else values


@jax.jit
def token_logprobs(hidden: jax.Array, tokens: jax.Array, head: Head) -> TokenLogprobs:
    values = head.logits(hidden.astype(jnp.float32), 0, head.vocabulary)
    chosen = jnp.where(lax.iota(jnp.int32, values.shape[1]) == tokens[:, None], values, -jnp.inf).max(1)
    logsumexp = jax.nn.logsumexp(values, 1)
    return TokenLogprobs(chosen - logsumexp, logsumexp, lax.argmax(values, 1, jnp.int32))
