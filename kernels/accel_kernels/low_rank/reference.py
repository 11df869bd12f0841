"""The definition of `add_low_rank`: all rows with each adapter in turn. It is the XLA backend too."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel_kernels.grouped.routes import Routes


def add_low_rank(
    y: jax.Array,
    x: jax.Array,
    down: jax.Array,
    up: jax.Array,
    routes: Routes,
    layer: jax.Array,
    widths: tuple[int, ...],
) -> jax.Array:
    def add(adapter: jax.Array, out: jax.Array) -> jax.Array:
        first, second = (jnp.asarray(factors)[layer, adapter].astype(jnp.float32) for factors in (down, up))
        narrow = jnp.split(jnp.matmul(x.astype(jnp.float32), first.T, precision="highest"), len(widths), 1)
        pairs = zip(narrow, jnp.split(second, np.cumsum(widths)[:-1], 1), strict=True)
        update = jnp.concatenate([jnp.matmul(a, b, precision="highest") for a, b in pairs], 1)
        return jnp.where(routes.groups == adapter, (y + update).astype(y.dtype), out)

    return lax.fori_loop(0, routes.num_groups, add, y)
