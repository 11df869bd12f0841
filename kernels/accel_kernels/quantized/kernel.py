"""The quantised product as a Triton kernel. Codes are widened in registers on their way to the tensor cores."""

# ruff: noqa: ANN001, ANN201, ANN202
import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from accel_kernels.backend import Backend, target
from accel_kernels.launch import launch
from accel_kernels.quantized.layout import Quantized
from accel_kernels.settings import lookup

# The float32 with the bits MAGIC | code is 2 ** 23 + code. Building it is several times faster than converting.
MAGIC = tl.constexpr(0x4B000000)
MAGIC_VALUE = tl.constexpr(2.0**23)


@triton.jit
def _unpack(packed, BITS: tl.constexpr):
    """The codes of int32 bytes [..., bytes], in order along the last axis."""
    if BITS <= 4:
        packed = tl.interleave(packed & 15, packed >> 4)
    if BITS == 2:
        packed = tl.interleave(packed & 3, packed >> 2)
    return packed


@triton.jit
def wait_for(total):
    """Makes Triton wait for the product in this turn of the loop, by reading its result. It compiles to nothing else.

    Hopper's products are asynchronous, and Triton would leave them in flight while the next turn widens its weights.
    ptxas may give those the registers that the products are still reading: see `accel_kernels.hazards`.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, is_pure=True, pack=1)


@triton.jit
def widened_tile(
    codes_ptr, scales_ptr, zeros_ptr, table_ptr, column, tile, dtype: tl.constexpr,
    DEPTH: tl.constexpr, BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """W[column, :] at one tile of the depth. `column` is (n, 1)."""
    BLOCKS: tl.constexpr = (DEPTH + BLOCK_SIZE - 1) // BLOCK_SIZE
    ROW_BYTES: tl.constexpr = BLOCKS * BLOCK_SIZE * BITS // 8
    TILE_BLOCKS: tl.constexpr = (BLOCK_K + BLOCK_SIZE - 1) // BLOCK_SIZE

    byte = tile * (BLOCK_K * BITS // 8) + tl.arange(0, BLOCK_K * BITS // 8)[None, :]
    block = tile * BLOCK_K // BLOCK_SIZE + tl.arange(0, TILE_BLOCKS)[None, :]
    if DEPTH % BLOCK_K:
        packed = tl.load(codes_ptr + column * ROW_BYTES + byte, mask=byte < ROW_BYTES, other=0)
        block = tl.minimum(block, BLOCKS - 1)
    else:
        packed = tl.load(codes_ptr + column * ROW_BYTES + byte)
    scales = tl.load(scales_ptr + column * BLOCKS + block).to(tl.float32)

    codes = tl.reshape(_unpack(packed.to(tl.int32), BITS), [column.shape[0], TILE_BLOCKS, BLOCK_K // TILE_BLOCKS])
    levels = (codes | MAGIC).to(tl.float32, bitcast=True)
    if table_ptr is not None:
        levels = tl.load(table_ptr + codes)
    elif zeros_ptr is None:
        levels -= MAGIC_VALUE + (1 << BITS - 1)
    elif zeros_ptr.dtype.element_ty == tl.uint8:
        zeros = tl.load(zeros_ptr + column * ((BLOCKS * BITS + 7) // 8) + block * BITS // 8).to(tl.int32)
        zeros = (zeros >> block * BITS % 8) & ((1 << BITS) - 1)
        levels -= (zeros | MAGIC).to(tl.float32, bitcast=True)[:, :, None]
    else:
        levels = levels - MAGIC_VALUE - tl.load(zeros_ptr + column * BLOCKS + block).to(tl.float32)[:, :, None]
    return tl.reshape((levels * scales[:, :, None]).to(dtype), [column.shape[0], BLOCK_K])


@triton.jit
def quantized_matmul(
    x_ptr, codes_ptr, scales_ptr, zeros_ptr, table_ptr, bias_ptr, out_ptr, rows,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, BLOCK_SIZE: tl.constexpr, SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, ASYNC_PRODUCTS: tl.constexpr,
):  # fmt: skip
    """out[split] = x @ W.T over that split's SPAN of the depth. Grid: (row tiles, column tiles, splits).

    The weight is the product's left operand, the only one that Hopper reads from registers. That also leaves the
    rows of x on the axis that may be as narrow as 16.
    """
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    # Spare rows and columns repeat the last one, and are dropped by the store.
    x_ptr += tl.minimum(m, rows - 1).to(tl.int64)[None, :] * DEPTH
    column = tl.minimum(n, COLUMNS - 1).to(tl.int64)[:, None]

    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for tile in range(split * (SPAN // BLOCK_K), tl.cdiv(tl.minimum((split + 1) * SPAN, DEPTH), BLOCK_K)):
        k = tile * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        x = tl.load(x_ptr + k, mask=k < DEPTH, other=0.0) if DEPTH % BLOCK_K else tl.load(x_ptr + k)
        weight = widened_tile(
            codes_ptr, scales_ptr, zeros_ptr, table_ptr, column, tile, x.dtype, DEPTH, BITS, BLOCK_SIZE, BLOCK_K
        )
        total = tl.dot(weight, x, total, input_precision="ieee")
        if ASYNC_PRODUCTS:
            total = wait_for(total)

    if bias_ptr is not None:
        total += tl.where(split == 0, tl.load(bias_ptr + column).to(tl.float32), 0.0)
    out_ptr += (split.to(tl.int64) * rows + m[None, :]) * COLUMNS + n[:, None]
    tl.store(out_ptr, total, mask=(m[None, :] < rows) & (n[:, None] < COLUMNS))


def split_depth(steps: int, programs: int, waves: int) -> tuple[int, int]:
    """The steps along the depth that a program takes, and how many parts that makes.

    A grid too small for the device is split. XLA fuses the sum of the parts into what follows.
    """
    wanted = max(waves * target().multiprocessors // programs, 1)
    span = max(triton.cdiv(steps, wanted), 2)
    return span, triton.cdiv(steps, span)


@functools.partial(jax.jit, static_argnames="backend")
def matmul(x: jax.Array, weight: Quantized, bias: jax.Array | None, *, backend: Backend) -> jax.Array:
    (rows, depth), columns = x.shape, len(weight.codes)
    tiles = lookup(
        "matmul_nbits",
        rows=min(max(triton.next_power_of_2(rows), 16), 256),
        itemsize=x.dtype.itemsize,
        bits=weight.bits,
    )
    grid = triton.cdiv(rows, tiles["block_m"]), triton.cdiv(columns, tiles["block_n"])
    span, splits = split_depth(triton.cdiv(depth, tiles["block_k"]), grid[0] * grid[1], tiles["waves"])
    (out,) = launch(
        quantized_matmul,
        (*grid, splits),
        backend,
        tiles,
        x_ptr=x,
        codes_ptr=weight.codes,
        scales_ptr=weight.scales,
        zeros_ptr=weight.zero_points,
        table_ptr=weight.table,
        bias_ptr=bias,
        out_ptr=jax.ShapeDtypeStruct((splits, rows, columns), x.dtype if splits == 1 else jnp.float32),
        rows=rows,
        DEPTH=depth,
        COLUMNS=columns,
        BITS=weight.bits,
        BLOCK_SIZE=weight.block_size,
        SPAN=span * tiles["block_k"],
        BLOCK_M=tiles["block_m"],
        BLOCK_N=tiles["block_n"],
        BLOCK_K=tiles["block_k"],
        ASYNC_PRODUCTS=backend == "triton" and target().arch == 90,
    )
    return out[0] if splits == 1 else out.sum(0).astype(x.dtype)
