"""The pairs of a token and a group, in the order in which grouped products take them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from accel_kernels.ragged import iota


class Routes(NamedTuple):
    """Made by `route`. Pair `t * k + j` is token t with its j-th group."""

    groups: jax.Array  # (T, k); the number of groups stands for none
    order: jax.Array  # (T * k,) the pairs, group after group, and last those that have none
    starts: jax.Array  # (groups + 1,) where in `order` each of those runs begins

    @property
    def num_groups(self) -> int:
        return len(self.starts) - 1

    def most_tiles(self, rows: int) -> int:
        """How many tiles of `rows` pairs there can be, if each run starts a new one."""
        pairs = len(self.order)
        return min(pairs, pairs // rows + len(self.starts))


def sort(groups: jax.Array, num_groups: int) -> tuple[jax.Array, jax.Array]:
    """`order` and `starts` in plain JAX."""
    flat = groups.reshape(-1)
    order = jnp.argsort(flat, stable=True).astype(jnp.int32)
    return order, jnp.searchsorted(flat[order], iota(num_groups + 1)).astype(jnp.int32)


def check_routes(routes: Routes, num_groups: int) -> None:
    if not isinstance(routes, Routes):
        raise TypeError(f"routes must come from route, got {type(routes).__name__}")
    if routes.num_groups != num_groups:
        raise ValueError(f"routes has {routes.num_groups} groups, and the weight has {num_groups}")
