"""Products in which each row picks its own matrices, as the tokens of a mixture of experts do."""

import jax
import jax.numpy as jnp

from accel_kernels.arguments import FLOATS, INTEGERS, check_array, check_count
from accel_kernels.backend import TRITON, Backend, resolve
from accel_kernels.grouped import reference, xla
from accel_kernels.grouped.routes import Routes, check_routes, sort
from accel_kernels.quantized import layout

__all__ = ["Routes", "grouped_matmul", "route"]


def route(groups: jax.Array, num_groups: int, *, backend: Backend = "auto") -> Routes:
    """Sorts the pairs of `groups`, (T, k), once for all the products that follow. An id out of range means none."""
    backend = resolve(backend)
    check_array("groups", groups, ("tokens", "k"), INTEGERS)
    num_groups = check_count("num_groups", num_groups)
    groups = jnp.where((groups >= 0) & (groups < num_groups), groups, num_groups).astype(jnp.int32)
    if backend not in TRITON:
        return Routes(groups, *sort(groups, num_groups))
    from accel_kernels.grouped import kernel

    return Routes(groups, *kernel.sort(groups, num_groups, backend))


def grouped_matmul(
    x: jax.Array,
    weight: jax.Array,
    routes: Routes,
    scales: jax.Array | None = None,
    zero_points: jax.Array | None = None,
    *,
    bits: int = 0,
    block_size: int = 0,
    backend: Backend = "auto",
) -> jax.Array:
    """`x[t] @ weight[groups[t, j]].T` as (T, k, N) in the type of `x`. A pair with no group gets zeros.

    Only the matrices that some pair picks are read. Sums are float32, and a pair's bits depend on no other pair.

    Args:
        x: (T, K), or (T, k, K) with a row for each pair.
        weight: (groups, N, K) in the type of `x`. With `scales`, the codes of `matmul_nbits` for each group.
        scales, zero_points, bits, block_size: as for `matmul_nbits`, with an axis of groups in front.
    """
    backend = resolve(backend)
    is_plain = scales is None
    check_array("weight", weight, ("groups", "N", "K") if is_plain else ("groups", "N", "blocks", "bytes"),
                FLOATS if is_plain else ("uint8",))  # fmt: skip
    check_routes(routes, len(weight))
    rows = routes.groups.shape if getattr(x, "ndim", 2) == 3 else routes.groups.shape[:1]
    check_array("x", x, (*rows, weight.shape[2] if is_plain else "K"), [weight.dtype.name] if is_plain else FLOATS)

    stacked = weight.reshape(-1, *weight.shape[2:])
    matrices: reference.Matrices = stacked
    if scales is not None:
        zeros = None if zero_points is None else zero_points.reshape(-1)
        matrices = layout.checked(x.shape[-1], stacked, scales.reshape(-1), zeros, bits, block_size)
    x = x.reshape(-1, x.shape[-1])
    if backend in TRITON:
        from accel_kernels.grouped import kernel

        product = kernel.matmul(x, matrices, routes, None, columns=weight.shape[1], backend=backend)
    else:
        product = (reference if backend == "reference" else xla).matmul(x, matrices, routes)
    return product.reshape(*routes.groups.shape, -1)
