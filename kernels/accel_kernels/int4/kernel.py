"""The product with a repacked 4-bit weight, in Triton.

Codes reach the tensor cores' registers as 16-bit elements, as a 16-bit weight would. Only there are they widened, two
at a time, into the four planes of a unit.
"""

# ruff: noqa: ANN001, ANN201, ANN202
import functools

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from accel_kernels.backend import Backend, target
from accel_kernels.int4 import layout as layouts
from accel_kernels.launch import launch
from accel_kernels.quantized.kernel import split_depth, wait_for
from accel_kernels.settings import lookup

PLANES, PLANE, UNIT = tl.constexpr(layouts.PLANES), tl.constexpr(layouts.PLANE), tl.constexpr(layouts.UNIT)
STRIP = tl.constexpr(layouts.STRIP)

# (code - zero) * scale for two codes. In the last bits of BASE, a power of two whose last place is 1, a code makes
# BASE + code. The inputs are words of codes, their shifts, -(BASE + zero) and the scale. Ampere has no other bfloat16
# arithmetic than `fma`, hence the 1.0 and the -0.0.
_WIDEN = """{{
    .reg .b32 value, constant;
    shr.b32 value, $1, $2;
    lop3.b32 value, value, 0x000f000f, {base}, 0xea;
    mov.b32 constant, {one};
    fma.rn.{kind}x2 value, value, constant, $4;
    mov.b32 constant, 0x80008000;
    fma.rn.{kind}x2 $0, value, $5, constant;
}}"""
_WIDEN_BF16 = tl.constexpr(_WIDEN.format(kind="bf16", base="0x43004300", one="0x3f803f80"))
_WIDEN_F16 = tl.constexpr(_WIDEN.format(kind="f16", base="0x64006400", one="0x3c003c00"))


@triton.jit
def _rows(strips_ptr, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """(columns, COUNT) of a unit's rows.

    A strip's rows are loaded as one run. Triton then copies them asynchronously, and they meet no bank conflict.
    """
    STRIPS: tl.constexpr = strips_ptr.shape[0]
    runs = tl.load(strips_ptr[:, None] + (tl.arange(0, COUNT * STRIP) + FIRST * STRIP)[None, :])
    return tl.reshape(tl.permute(tl.reshape(runs, [STRIPS, COUNT, STRIP]), (0, 2, 1)), [STRIPS * STRIP, COUNT])


@triton.jit
def _along_the_unit(x, N: tl.constexpr, PARTS: tl.constexpr):
    """(N or 1, PARTS or 1, UNIT / PARTS or 1) as (N, UNIT)."""
    return tl.reshape(tl.broadcast_to(x, [N, PARTS, UNIT // PARTS]), [N, UNIT])


@triton.jit
def _widen(words, shifts, zeros, scales, DTYPE: tl.constexpr, PTX: tl.constexpr):
    """A unit's (N, UNIT) weights, from (N, PLANE) `words` of codes, (N, 1) `zeros` or None, and (N, blocks) `scales`.

    Triton changes the layout at the loads, and not after this, only if all that it does is to broadcast and combine
    loaded or constant tensors. A range is neither, so the planes' `shifts` are loaded too.
    """
    N: tl.constexpr = words.shape[0]
    BASE: tl.constexpr = 128.0 if DTYPE.is_bf16() else 1024.0
    if zeros is None:
        offsets = tl.full([N, UNIT], -BASE - 8, DTYPE)
    else:
        bits = zeros.to(tl.int32) >> shifts[None, :] & 15 | (0xC300 if DTYPE.is_bf16() else 0xE400)
        offsets = _along_the_unit(bits.to(tl.uint16).to(DTYPE, bitcast=True)[:, :, None], N, PLANES)
    words, shifts = _along_the_unit(words[:, None, :], N, PLANES), _along_the_unit(shifts[None, :, None], N, PLANES)
    scales = _along_the_unit(scales.to(DTYPE, bitcast=True)[:, :, None], N, scales.shape[1])
    if PTX:
        CODE: tl.constexpr = _WIDEN_BF16 if DTYPE.is_bf16() else _WIDEN_F16
        operands = words, shifts, offsets, scales
        weights = tl.inline_asm_elementwise(CODE, "=r,r,r,r,r,r", operands, scales.dtype, is_pure=True, pack=2)
    else:
        codes = (words.to(tl.int32) >> shifts & 15).to(tl.float32)
        weights = ((BASE + codes + offsets.to(tl.float32)) * scales.to(tl.float32)).to(DTYPE)
    return weights


@triton.jit
def int4_matmul(
    x_ptr, weight_ptr, shifts_ptr, bias_ptr, out_ptr, rows,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, SCALE_ROWS: tl.constexpr, HAS_ZEROS: tl.constexpr, SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PTX: tl.constexpr, ASYNC_PRODUCTS: tl.constexpr,
):  # fmt: skip
    """out[split] = x @ W over that split's SPAN units of the depth. Grid: (row tiles, column tiles, splits).

    The weight is the product's left operand, the only one that Hopper reads from registers.
    """
    UNIT_ROWS: tl.constexpr = PLANE + SCALE_ROWS + HAS_ZEROS
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k, split = tl.arange(0, UNIT)[:, None], tl.program_id(2)
    # Spare rows and columns repeat the last ones, and are dropped by the store.
    x_ptr += tl.minimum(m, rows - 1).to(tl.int64) * DEPTH + k
    strips = tl.program_id(1) * (BLOCK_N // STRIP) + tl.arange(0, BLOCK_N // STRIP)
    if COLUMNS % BLOCK_N:
        strips = tl.minimum(strips, COLUMNS // STRIP - 1)
    shifts = tl.load(shifts_ptr + tl.arange(0, PLANES))

    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for unit in range(split * SPAN, tl.minimum((split + 1) * SPAN, tl.cdiv(DEPTH, UNIT))):
        strips_ptr = weight_ptr + unit * tl.full([], UNIT_ROWS * COLUMNS, tl.int64) + strips * (UNIT_ROWS * STRIP)
        words, scales = _rows(strips_ptr, 0, PLANE), _rows(strips_ptr, PLANE, SCALE_ROWS)
        zeros = _rows(strips_ptr, UNIT_ROWS - 1, 1) if HAS_ZEROS else None
        if DEPTH % UNIT.value:
            x = tl.load(x_ptr + unit * UNIT, mask=k < DEPTH - unit * UNIT, other=0.0)
        else:
            x = tl.load(x_ptr + unit * UNIT)
        total = tl.dot(_widen(words, shifts, zeros, scales, DTYPE, PTX), x, total)
        if ASYNC_PRODUCTS:
            total = wait_for(total)

    if bias_ptr is not None:
        total += tl.load(bias_ptr + n, mask=(n < COLUMNS) & (split == 0), other=0.0).to(tl.float32)
    tl.store(out_ptr + (split.to(tl.int64) * rows + m) * COLUMNS + n, total, mask=(m < rows) & (n < COLUMNS))


@functools.partial(jax.jit, static_argnames=("layout", "dtype", "backend"))
def matmul(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    layout: layouts.Int4Layout,
    dtype: np.dtype,
    backend: Backend,
) -> jax.Array:
    (rows, depth), columns = x.shape, weight.shape[1] // layout.unit_rows
    tiles = lookup("matmul_int4", rows=min(max(triton.next_power_of_2(rows), 16), 256))
    grid = triton.cdiv(rows, tiles["block_m"]), triton.cdiv(columns, tiles["block_n"])
    span, splits = split_depth(triton.cdiv(depth, layouts.UNIT), grid[0] * grid[1], tiles["waves"])
    (out,) = launch(
        int4_matmul,
        (*grid, splits),
        backend,
        tiles,
        x_ptr=x,
        weight_ptr=weight,
        shifts_ptr=4 * np.arange(layouts.PLANES, dtype=np.int32),
        bias_ptr=bias,
        out_ptr=jax.ShapeDtypeStruct((splits, rows, columns), dtype if splits == 1 else jnp.float32),
        rows=rows,
        DEPTH=depth,
        COLUMNS=columns,
        SCALE_ROWS=layout.scale_rows,
        HAS_ZEROS=int(layout.has_zero_points),
        SPAN=span,
        BLOCK_M=tiles["block_m"],
        BLOCK_N=tiles["block_n"],
        PTX=backend == "triton",
        ASYNC_PRODUCTS=backend == "triton" and target().arch == 90,
    )
    return out[0] if splits == 1 else out.sum(0).astype(dtype)
