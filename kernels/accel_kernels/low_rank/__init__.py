"""LoRA's update to a product, with an adapter of its own for each row."""

from collections.abc import Sequence

import jax

from accel_kernels.arguments import FLOATS, check_array, check_count, check_layer
from accel_kernels.backend import TRITON, Backend, resolve
from accel_kernels.grouped.routes import Routes, check_routes
from accel_kernels.low_rank import native, reference


def add_low_rank(
    y: jax.Array,
    x: jax.Array,
    down: jax.Array,
    up: jax.Array,
    routes: Routes,
    *,
    layer: int | jax.Array = 0,
    widths: Sequence[int] | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """`y + x @ down[layer, a].T @ up[layer, a]` for each row's adapter a. A row that has none keeps its bits.

    Args:
        y: (T, N), updated in place.
        x: (T, K).
        down: (layers, adapters, parts * rank, K). A GPU rounds `x` to its type.
        up: (layers, adapters, rank, N), with the adapter's scale in it.
        routes: from `route`, with one adapter for each row.
        widths: for projections that lie side by side, such as Q, K and V. Each has `rank` rows of `down` to itself.
    """
    backend = resolve(backend)
    check_array("up", up, ("layers", "adapters", "rank", "N"), FLOATS)
    layers, adapters, rank, columns = up.shape
    check_routes(routes, adapters)
    check_array("routes.groups", routes.groups, ("tokens", 1), ["int32"])
    check_array("y", y, (len(routes.groups), columns), FLOATS)
    check_array("x", x, (len(y), "K"), FLOATS)
    widths = tuple(check_count("widths", width) for width in widths or [columns])
    if sum(widths) != columns:
        raise ValueError(f"widths must add up to {columns}, got {widths}")
    check_array("down", down, (layers, adapters, len(widths) * rank, x.shape[1]), [up.dtype.name])
    arguments = y, x, down, up, routes, check_layer(layer, layers), widths
    if backend not in TRITON:
        return (native if backend == "native" else reference).add_low_rank(*arguments)
    from accel_kernels.low_rank import kernel

    return kernel.add_low_rank(*arguments, backend)
