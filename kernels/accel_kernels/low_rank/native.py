"""`add_low_rank` through native.cc."""

import jax
import jax.numpy as jnp
import numpy as np

from accel_kernels import native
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
    floats = [array.astype(jnp.float32) for array in (y, x, down, up)]
    inputs = [*floats, routes.groups, layer, np.array(widths, np.int32)]
    return native.call("add_low_rank", floats[0], inputs, in_place={0: 0}).astype(y.dtype)
