"""The grouped product in plain JAX: a loop over the tiles that hold pairs, each with one group's matrix."""

import jax
import jax.numpy as jnp
from jax import lax

from accel_kernels.backend import on_cpu
from accel_kernels.grouped.reference import Matrices, matrix_of
from accel_kernels.grouped.routes import Routes
from accel_kernels.ragged import iota, owner, running_total

CPU_ROWS, DEVICE_ROWS = 16, 128


@jax.jit
def matmul(x: jax.Array, matrices: Matrices, routes: Routes) -> jax.Array:
    pairs, size = len(routes.order), CPU_ROWS if on_cpu() else DEVICE_ROWS
    dtype = jnp.float32 if on_cpu() else x.dtype
    tiles = (jnp.diff(routes.starts) + size - 1) // size
    ends = running_total(tiles)

    def multiply(tile: jax.Array, out: jax.Array) -> jax.Array:
        group = owner(ends, tile)
        places = routes.starts[group] + (tile - ends[group] + tiles[group]) * size + iota(size)
        own = jnp.where(places < routes.starts[group + 1], routes.order[jnp.minimum(places, pairs - 1)], pairs)
        rows = x.at[own // (pairs // len(x))].get(mode="clip").astype(dtype)
        matrix = matrix_of(matrices, group, routes.num_groups, x.shape[1]).astype(dtype)
        product = jnp.matmul(rows, matrix.T, precision="highest", preferred_element_type=jnp.float32)
        return out.at[own].set(product, mode="drop")

    columns = len(jax.tree.leaves(matrices)[0]) // routes.num_groups
    return lax.fori_loop(0, ends[-1], multiply, jnp.zeros((pairs, columns), jnp.float32)).astype(x.dtype)
