"""The definition of the grouped product: every pair with every matrix in float32, of which one result is kept."""

import jax
import jax.numpy as jnp
from jax import lax

from accel_kernels.grouped.routes import Routes
from accel_kernels.quantized.layout import Quantized

Matrices = jax.Array | Quantized  # the rows of all groups, one group after another


def matrix_of(matrices: Matrices, group: jax.Array, num_groups: int, depth: int) -> jax.Array:
    """One group's (N, K) matrix."""

    def own_rows(array: jax.Array) -> jax.Array:
        size = len(array) // num_groups
        return lax.dynamic_slice_in_dim(array, group * size, size)

    own = jax.tree.map(own_rows, matrices)
    return own.dense()[:, :depth] if isinstance(own, Quantized) else own


@jax.jit
def matmul(x: jax.Array, matrices: Matrices, routes: Routes) -> jax.Array:
    groups = routes.groups.reshape(-1, 1)
    rows = jnp.repeat(x.astype(jnp.float32), len(groups) // len(x), 0)

    def add(group: jax.Array, out: jax.Array) -> jax.Array:
        matrix = matrix_of(matrices, group, routes.num_groups, x.shape[1]).astype(jnp.float32)
        return jnp.where(groups == group, jnp.matmul(rows, matrix.T, precision="highest"), out)

    columns = len(jax.tree.leaves(matrices)[0]) // routes.num_groups
    return lax.fori_loop(0, routes.num_groups, add, jnp.zeros((len(groups), columns), jnp.float32)).astype(x.dtype)
