"""The definition of the quantised product: build the weight, then multiply in float32."""

import jax
import jax.numpy as jnp

from accel_kernels.quantized.layout import Quantized


@jax.jit
def matmul(x: jax.Array, weight: Quantized, bias: jax.Array | None) -> jax.Array:
    dense = weight.dense()[:, : x.shape[1]]
    product = jnp.matmul(x.astype(jnp.float32), dense.T, precision="highest")
    return (product if bias is None else product + bias).astype(x.dtype)
