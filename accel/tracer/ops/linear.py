"""Matrix products. Float32 operands keep all their bits, and 16-bit ones accumulate in float32."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.tracer.registry import MICROSOFT, operator
from accel.tracer.values import Array, convert, is_float, widen


def accumulation(*operands: Array) -> dict[str, Any]:
    """The `precision` and `preferred_element_type` for a product of `operands`."""
    dtype = jnp.result_type(*operands)
    if is_float(dtype) and dtype.itemsize < 4:
        return {"precision": lax.Precision.DEFAULT, "preferred_element_type": np.dtype(np.float32)}
    return {"precision": lax.Precision.HIGHEST, "preferred_element_type": dtype}


@operator()
def MatMul(a: Array, b: Array) -> Array:
    return convert(jnp.matmul(a, b, **accumulation(a, b)), jnp.result_type(a, b))


@operator(since=7)
def Gemm(
    a: Array, b: Array, c: Array = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Array:
    if b.ndim != 2:
        raise ValueError("B must be a matrix")
    inner = (a.ndim - (2 if transA and a.ndim > 1 else 1), 1 if transB else 0)
    y = jnp.tensordot(a, b, inner, **accumulation(a, b))
    y = y if alpha == 1 else alpha * y
    if c is not None and beta != 0:
        y = y + (widen(c) if beta == 1 else beta * widen(c))
    return convert(y, jnp.result_type(a, b))


@operator(domain=MICROSOFT)
def FusedMatMul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, batch_follows_rows: int, transposed: int) -> Array:
        x = jnp.moveaxis(x, 0, -2) if batch_follows_rows else x
        return jnp.swapaxes(x, -1, -2) if transposed and x.ndim > 1 else x

    a, b = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    return convert(alpha * jnp.matmul(a, b, **accumulation(a, b)), jnp.result_type(a, b))


@operator()
def Einsum(*inputs: Array, equation: str) -> Array:
    return convert(jnp.einsum(equation, *inputs, **accumulation(*inputs)), jnp.result_type(*inputs))
