"""Triton functions that move values in and out of a pool, and the pool as the arguments of a launch.

fp8 is encoded with integer arithmetic, so every GPU writes the same bits. Ampere has no fp8 type at all: there
the kernels see the pool as uint8 and decode it the same way.
"""
# ruff: noqa: ANN001, ANN201

from typing import Any

import triton
import triton.language as tl

from accel_kernels.backend import target
from accel_kernels.pool import KVPool

# Each of these widens the four bytes of a register to two registers of float16, which the compiler would do one by one.
# 0x6400 is 1024.0, whose last place is 1, and 0x6480 is 1152.0. The GPU's own integer conversion is too slow.
_INT8 = """{{
    .reg .b32 biased, offset;
    xor.b32 biased, $2, 0x80808080;
    mov.b32 offset, 0x64806480;
    prmt.b32 $0, biased, 0x64, {};
    prmt.b32 $1, biased, 0x64, {};
    sub.f16x2 $0, $0, offset;
    sub.f16x2 $1, $1, offset;
}}"""
_INT8_IN_ORDER = tl.constexpr(_INT8.format("0x4140", "0x4342"))
_INT8_PAIRS = tl.constexpr(_INT8.format("0x4240", "0x4341"))
_FP8_PAIRS = tl.constexpr("""{
    .reg .b32 sorted;
    .reg .b16 low, high;
    prmt.b32 sorted, $2, 0, 0x3120;
    mov.b32 {low, high}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, low;
    cvt.rn.f16x2.e4m3x2 $1, high;
}""")


def pool_view(pool: KVPool) -> dict[str, Any]:
    """The `view` of a launch whose kernel takes the pool as `k_pool_ptr` and `v_pool_ptr`."""
    as_bits = pool.dtype.name == "float8_e4m3fn" and target().arch < 89
    return dict.fromkeys(("k_pool_ptr", "v_pool_ptr"), "uint8" if as_bits else pool.dtype)


@triton.jit
def encode(x, STORED: tl.constexpr):
    """Float32 to an 8-bit pool's type: to nearest, ties to even, saturating."""
    if STORED.is_int8():
        # Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
        stored = (tl.clamp(x, -128.0, 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # the last place of 2^14 is fp8's, 2^-9
        code = tl.where(x == x, tl.where(size < 0.015625, subnormal, normal), 0x7F)
        stored = (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8).to(STORED, bitcast=True)
    return stored


@triton.jit
def decode(stored, DTYPE: tl.constexpr, PTX: tl.constexpr):
    """A pool's elements as DTYPE, not yet multiplied by their scale. `PTX` says that this is not the interpreter."""
    if stored.dtype.is_uint8():
        # Sign extension and one shift put the sign and the other seven bits in place, at an exponent bias of 8 more.
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        value = bits.to(tl.float16, bitcast=True) * 256.0
    elif stored.dtype.is_int8() and PTX:
        value = tl.inline_asm_elementwise(_INT8_IN_ORDER, "=r,=r,r", [stored], tl.float16, is_pure=True, pack=4)
    else:
        value = stored
    return value.to(DTYPE)


@triton.jit
def decode_pairs(pairs, STORED: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr):
    """As `decode`, for the low and for the high bytes of uint16 `pairs`."""
    if STORED.is_uint8() or not PTX:
        low = decode((pairs & 0xFF).to(tl.uint8).to(STORED, bitcast=True), DTYPE, False)
        high = decode((pairs >> 8).to(tl.uint8).to(STORED, bitcast=True), DTYPE, False)
    else:
        CODE: tl.constexpr = _INT8_PAIRS if STORED.is_int8() else _FP8_PAIRS
        low, high = tl.inline_asm_elementwise(CODE, "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2)
    return low.to(DTYPE), high.to(DTYPE)
