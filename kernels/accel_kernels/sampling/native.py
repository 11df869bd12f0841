"""`sample` through native.cc."""

import jax
import jax.numpy as jnp

from accel_kernels import native
from accel_kernels.sampling.reference import Controls


@jax.jit
def sample(logits: jax.Array, controls: Controls) -> jax.Array:
    tokens = jax.ShapeDtypeStruct(logits.shape[:1], jnp.int32)
    return native.call("sample", tokens, [logits, *controls.filters(logits.shape[1]), controls.seed, controls.counter])
