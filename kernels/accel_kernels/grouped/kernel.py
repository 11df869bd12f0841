"""The sort and the grouped product as Triton kernels.

A tile is up to BLOCK_M pairs of one group. The grid has as many as any routing could need, and each program works
out its own from `starts`, so nothing is padded and a tile that is not needed ends at once.
"""

# ruff: noqa: ANN001, ANN201
import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from accel_kernels.backend import Backend, target
from accel_kernels.grouped.reference import Matrices
from accel_kernels.grouped.routes import Routes
from accel_kernels.launch import launch
from accel_kernels.quantized.kernel import wait_for, widened_tile
from accel_kernels.quantized.layout import Quantized
from accel_kernels.settings import lookup


@triton.jit
def sort_pairs(groups_ptr, order_ptr, starts_ptr, pairs, BLOCK: tl.constexpr):
    """A counting sort. Grid: one more than the groups. A program counts the pairs before its own, then lists those."""
    own, index = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, pairs, BLOCK):
        earlier += (tl.load(groups_ptr + first + index, mask=first + index < pairs, other=own) < own).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(starts_ptr + own, place)
    for first in range(0, pairs, BLOCK):
        is_own = (tl.load(groups_ptr + first + index, mask=first + index < pairs, other=-1) == own).to(tl.int32)
        tl.store(order_ptr + place + tl.cumsum(is_own, 0) - 1, first + index, mask=is_own > 0)
        place += tl.sum(is_own)


@triton.jit
def pairs_of(tile, order_ptr, starts_ptr, pairs, GROUPS: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr):
    """A tile's group, its pairs and which of them exist. The group is GROUPS or more if it has no matrix."""
    run = tl.arange(0, BLOCK_G)
    starts = tl.load(starts_ptr + run, mask=run <= GROUPS, other=pairs)
    ends = tl.load(starts_ptr + run + 1, mask=run < GROUPS, other=pairs)
    tiles = (ends - starts + BLOCK_M - 1) // BLOCK_M
    tiles_through = tl.cumsum(tiles, 0)
    group = tl.sum((tiles_through <= tile).to(tl.int32))
    first = tl.sum(tl.where(run == group, starts + (tile - tiles_through + tiles) * BLOCK_M, 0))
    places = first + tl.arange(0, BLOCK_M)
    exists = places < tl.sum(tl.where(run == group, ends, 0))
    return group, tl.load(order_ptr + places, mask=exists, other=0).to(tl.int64), exists


@triton.jit
def multiply_groups(
    x_ptr, weight_ptr, scales_ptr, zeros_ptr, order_ptr, starts_ptr, layer_ptr, out_ptr, pairs,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr, SHARING: tl.constexpr, BITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, ASYNC_PRODUCTS: tl.constexpr,
):  # fmt: skip
    """Grid: (column tiles, tiles of pairs). SHARING pairs read one row of x. The weight is the left operand."""
    group, pair, exists = pairs_of(tl.program_id(1), order_ptr, starts_ptr, pairs, GROUPS, BLOCK_G, BLOCK_M)
    steps = tl.where(group < GROUPS, (DEPTH + BLOCK_K - 1) // BLOCK_K, 0)
    if layer_ptr is not None:
        group += tl.load(layer_ptr) * GROUPS
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    column = group.to(tl.int64) * COLUMNS + tl.minimum(n, COLUMNS - 1)[:, None]
    x_ptr += (pair // SHARING)[None, :] * DEPTH

    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for tile in range(steps):
        k = tile * BLOCK_K + tl.arange(0, BLOCK_K)
        inside = k < DEPTH if DEPTH % BLOCK_K else tl.full([BLOCK_K], True, tl.int1)
        x = tl.load(x_ptr + k[:, None], mask=inside[:, None], other=0.0)
        if scales_ptr is None:
            weight = tl.load(weight_ptr + column * DEPTH + k[None, :], mask=inside[None, :], other=0.0)
        else:
            weight = widened_tile(
                weight_ptr, scales_ptr, zeros_ptr, None, column, tile, x.dtype, DEPTH, BITS, BLOCK_SIZE, BLOCK_K
            )
        total = tl.dot(weight, x, total, input_precision="ieee")
        if ASYNC_PRODUCTS:
            total = wait_for(total)
    tl.store(out_ptr + pair[None, :] * COLUMNS + n[:, None], total, mask=exists[None, :] & (n[:, None] < COLUMNS))


@functools.partial(jax.jit, static_argnums=(1, 2))
def sort(groups: jax.Array, num_groups: int, backend: Backend) -> tuple[jax.Array, ...]:
    tiles = lookup("route")
    return launch(
        sort_pairs,
        (num_groups + 1,),
        backend,
        tiles,
        groups_ptr=groups,
        order_ptr=jax.ShapeDtypeStruct((groups.size,), jnp.int32),
        starts_ptr=jax.ShapeDtypeStruct((num_groups + 1,), jnp.int32),
        pairs=groups.size,
        BLOCK=min(tiles["block"], max(triton.next_power_of_2(groups.size), 128)),
    )


@functools.partial(jax.jit, static_argnames=("columns", "backend"))
def matmul(
    x: jax.Array, matrices: Matrices, routes: Routes, layer: jax.Array | None, *, columns: int, backend: Backend
) -> jax.Array:
    """With a `layer`, `matrices` are those of all layers, one layer after another."""
    pairs, coded = len(routes.order), matrices if isinstance(matrices, Quantized) else None
    rows = min(max(triton.next_power_of_2(triton.cdiv(pairs, routes.num_groups)), 8), 128)
    tiles = lookup("grouped_matmul", rows=rows, itemsize=x.dtype.itemsize, bits=coded.bits if coded else 0)
    (out,) = launch(
        multiply_groups,
        (triton.cdiv(columns, tiles["block_n"]), routes.most_tiles(tiles["block_m"])),
        backend,
        tiles,
        x_ptr=x,
        weight_ptr=coded.codes if coded else matrices,
        scales_ptr=coded and coded.scales,
        zeros_ptr=coded and coded.zero_points,
        order_ptr=routes.order,
        starts_ptr=routes.starts,
        layer_ptr=layer,
        out_ptr=jax.ShapeDtypeStruct((pairs, columns), x.dtype),
        pairs=pairs,
        DEPTH=x.shape[1],
        COLUMNS=columns,
        GROUPS=routes.num_groups,
        SHARING=pairs // len(x),
        BITS=coded and coded.bits,
        BLOCK_SIZE=coded and coded.block_size,
        BLOCK_G=triton.next_power_of_2(len(routes.starts)),
        BLOCK_M=tiles["block_m"],
        BLOCK_N=tiles["block_n"],
        BLOCK_K=tiles["block_k"],
        ASYNC_PRODUCTS=coded is not None and backend == "triton" and target().arch == 90,
    )
    return out
