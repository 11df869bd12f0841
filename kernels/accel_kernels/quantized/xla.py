"""The quantised product in plain JAX: a loop that widens one tile of the weight's rows at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from accel_kernels.backend import on_cpu
from accel_kernels.quantized.layout import Quantized

CPU_TILE = 2**19  # weights; widened, they stay in cache
DEVICE_TILE = 2**23


@jax.jit
def matmul(x: jax.Array, weight: Quantized, bias: jax.Array | None) -> jax.Array:
    (rows, depth), (columns, blocks, _) = x.shape, weight.codes.shape
    padded, planes = blocks * weight.block_size, 8 // weight.bits
    tile = min(columns, max(64, (CPU_TILE if on_cpu() else DEVICE_TILE) // padded // 64 * 64))
    dtype = jnp.float32 if on_cpu() else x.dtype

    # Plane p is the p-th code of every byte, and meets every `planes`-th column of x. A product for each plane keeps
    # the widening a plain vector loop; XLA:CPU is ten times slower at interleaving or joining them.
    inputs = jnp.pad(x.astype(dtype), ((0, 0), (0, padded - depth)))
    plane_inputs = [inputs[:, plane::planes] for plane in range(planes)]

    def step(index: jax.Array, out: jax.Array) -> jax.Array:
        start = index * tile  # slices are clamped, so the last tile overlaps the one before
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, tile) if x.ndim > 1 else x, weight)

        def product(plane: int) -> jax.Array:
            codes = (part.codes >> plane * weight.bits & (2**weight.bits - 1)).astype(jnp.float32)
            dense = part.values(codes).reshape(tile, -1).astype(dtype)
            return jnp.matmul(dense, plane_inputs[plane].T, precision="highest", preferred_element_type=jnp.float32)

        return lax.dynamic_update_slice_in_dim(out, sum(map(product, range(1, planes)), product(0)), start, 0)

    out = lax.fori_loop(0, -(-columns // tile), step, jnp.zeros((columns, rows), jnp.float32)).T
    return (out if bias is None else out + bias).astype(x.dtype)
