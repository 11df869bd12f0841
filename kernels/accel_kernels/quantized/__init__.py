"""Products with block-quantised weights."""

import dataclasses
import functools

import jax

from accel_kernels.arguments import FLOATS, check_array
from accel_kernels.backend import TRITON, Backend, resolve
from accel_kernels.quantized import layout, reference, xla
from accel_kernels.rows import check_any_rank, over_rows


def matmul_nbits(
    x: jax.Array,
    codes: jax.Array,
    scales: jax.Array,
    zero_points: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    bits: int,
    block_size: int,
    table: jax.Array | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """`x @ W.T + bias` for `x` [..., K] and a weight in the layout of com.microsoft MatMulNBits, never built whole.

    W[n, k] = (code[n, k] - zero[n, k // block_size]) * scale[n, k // block_size]. Products are summed in float32,
    and the result [..., N] has the type of `x`. On a GPU, W is rounded to that type first.

    Args:
        codes: uint8 [N, blocks, block_size * bits / 8] with blocks = ceil(K / block_size); low bits come first.
        scales: [N, blocks], or flat.
        zero_points: floats [N, blocks], or uint8 [N, ceil(blocks * bits / 8)] packed like `codes`; either may be
            flat. 2 ** (bits - 1) without.
        bias: [N].
        bits: 2, 4 or 8.
        block_size: a power of two, 16 or more.
        table: float32 [16], for 4 bits: what each code stands for in place of `code - zero`, as with NF4.
    """
    backend = resolve(backend)
    check_any_rank("x", x)
    weight = layout.checked(x.shape[-1], codes, scales, zero_points, bits, block_size)
    if table is not None:
        check_array("table", table, (16,), ["float32"])
        if bits != 4 or zero_points is not None:
            raise ValueError("table is for 4 bits and no zero_points")
        weight = dataclasses.replace(weight, table=table)
    if bias is not None:
        check_array("bias", bias, codes.shape[:1], FLOATS)

    rows = x.reshape(-1, x.shape[-1])
    if backend not in TRITON:
        product = (reference if backend == "reference" else xla).matmul(rows, weight, bias)
    else:
        from accel_kernels.quantized import kernel

        product = over_rows(functools.partial(kernel.matmul, backend=backend), [rows], [weight, bias])
    return product.reshape(*x.shape[:-1], -1)
