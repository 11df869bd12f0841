"""`add_low_rank` on a GPU: a grouped product down to the rank, and a kernel that goes back up and adds."""

# ruff: noqa: ANN001, ANN201
import functools
import itertools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from accel_kernels.backend import Backend
from accel_kernels.grouped.kernel import matmul, pairs_of
from accel_kernels.grouped.routes import Routes
from accel_kernels.launch import launch
from accel_kernels.settings import lookup


@triton.jit
def expand_and_add(
    narrow_ptr, up_ptr, order_ptr, starts_ptr, layer_ptr, bounds_ptr, y_ptr, rows,
    RANK: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr, ADAPTERS: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """Grid: (column tiles, tiles of rows). Part p has the columns from `bounds[p]` to `bounds[p + 1]`."""
    adapter, row, exists = pairs_of(tl.program_id(1), order_ptr, starts_ptr, rows, ADAPTERS, BLOCK_G, BLOCK_M)
    if adapter < ADAPTERS:
        n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        factor = up_ptr + (tl.load(layer_ptr) * ADAPTERS + adapter).to(tl.int64) * (RANK * COLUMNS) + n
        total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for first in range(0, RANK, BLOCK_R):
            j = first + tl.arange(0, BLOCK_R)
            up = tl.load(factor + j[:, None] * COLUMNS, mask=(j[:, None] < RANK) & (n < COLUMNS), other=0.0)
            for part in tl.static_range(PARTS):
                own = narrow_ptr + (row[:, None] * PARTS + part) * RANK + j[None, :]
                product = tl.dot(tl.load(own, mask=j[None, :] < RANK, other=0.0), up, input_precision="ieee")
                is_inside = (n >= tl.load(bounds_ptr + part)) & (n < tl.load(bounds_ptr + part + 1))
                total += tl.where(is_inside, product, 0.0)
        y = y_ptr + row[:, None] * COLUMNS + n
        wanted = exists[:, None] & (n < COLUMNS)
        tl.store(y, tl.load(y, mask=wanted, other=0.0).to(tl.float32) + total, mask=wanted)


@functools.partial(jax.jit, static_argnums=(6, 7))
def add_low_rank(
    y: jax.Array,
    x: jax.Array,
    down: jax.Array,
    up: jax.Array,
    routes: Routes,
    layer: jax.Array,
    widths: tuple[int, ...],
    backend: Backend,
) -> jax.Array:
    layers, adapters, rank, columns = up.shape
    layer = jnp.clip(layer, 0, layers - 1)
    matrices = down.reshape(-1, x.shape[1])
    narrow = matmul(x.astype(down.dtype), matrices, routes, layer, columns=down.shape[2], backend=backend)
    tiles = lookup("add_low_rank", itemsize=up.dtype.itemsize)
    return launch(
        expand_and_add,
        (triton.cdiv(columns, tiles["block_n"]), routes.most_tiles(tiles["block_m"])),
        backend,
        tiles,
        in_place=["y_ptr"],
        narrow_ptr=narrow,
        up_ptr=up,
        order_ptr=routes.order,
        starts_ptr=routes.starts,
        layer_ptr=layer,
        bounds_ptr=jnp.array([0, *itertools.accumulate(widths)], jnp.int32),
        y_ptr=y,
        rows=len(y),
        RANK=rank,
        PARTS=len(widths),
        COLUMNS=columns,
        ADAPTERS=adapters,
        BLOCK_G=triton.next_power_of_2(adapters + 1),
        BLOCK_M=tiles["block_m"],
        BLOCK_N=tiles["block_n"],
        BLOCK_R=16,
    )[0]
