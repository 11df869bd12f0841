"""Operators on quantised weights, which stay quantised in memory."""

from typing import Literal

import jax.numpy as jnp

import accel_kernels
from accel.tracer.registry import MICROSOFT, operator
from accel.tracer.values import Array


@operator(domain=MICROSOFT)
def MatMulNBits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array = None,
    g_idx: None = None,
    bias: Array = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,  # permission to round A, which we do not use
    weight_prepacked: Literal[0] = 0,
) -> Array:
    if a.shape[-1] != K:
        raise ValueError(f"A has {a.shape[-1]} columns, but K is {K}")
    shape = (*a.shape[:-1], N)
    if not b.size or not a.size:
        return jnp.zeros(shape, a.dtype) if bias is None else jnp.broadcast_to(bias, shape)
    codes = b.reshape(N, -(-K // block_size), block_size * bits // 8)
    zero_points = None if zero_points is None else zero_points.reshape(N, -1)
    y = accel_kernels.matmul_nbits(
        a.reshape(-1, K),
        codes,
        scales.reshape(N, -1),
        zero_points,
        bias,
        bits=bits,
        block_size=block_size,
        backend="xla",
    )
    return y.reshape(shape)
