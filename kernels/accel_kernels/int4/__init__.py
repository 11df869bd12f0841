"""Products of 16-bit activations with a 4-bit weight that has been repacked for the tensor cores."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from accel_kernels.arguments import FLOATS, check_array
from accel_kernels.backend import TRITON, Backend, resolve
from accel_kernels.int4.layout import STRIP, Int4Layout, repack_int4, widened
from accel_kernels.rows import check_any_rank, over_rows

__all__ = ["Int4Layout", "matmul_int4", "repack_int4"]


def matmul_int4(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    layout: Int4Layout,
    dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """`x @ W + bias` for `x` [..., K] in float16 or bfloat16, and a `weight` from `repack_int4` for that type.

    W is rounded to the type of `x`, and products are summed in float32. Only Triton has a kernel for this layout: the
    other backends build W whole.

    Args:
        dtype: of the result [..., N]; that of `x` by default.
    """
    backend = resolve(backend)
    check_any_rank("x", x, ("float16", "bfloat16"))
    check_array("weight", weight, (layout.shape(x.shape[-1], 1)[0], "words"), ("uint16",))
    if weight.shape[1] % (STRIP * layout.unit_rows):
        raise ValueError(f"weight of shape {weight.shape} was not repacked in {layout}")
    if bias is not None:
        check_array("bias", bias, (weight.shape[1] // layout.unit_rows,), FLOATS)
    rows, dtype = x.reshape(-1, x.shape[-1]), jnp.dtype(x.dtype if dtype is None else dtype)
    if backend in TRITON:
        from accel_kernels.int4 import kernel

        multiply = functools.partial(kernel.matmul, layout=layout, dtype=dtype, backend=backend)
        product = over_rows(multiply, [rows], [weight, bias])
    else:
        matrix = widened(weight, layout, x.dtype)[: rows.shape[1]]
        product = jnp.dot(rows, matrix, preferred_element_type=jnp.float32)
        product = (product if bias is None else product + bias).astype(dtype)
    return product.reshape(*x.shape[:-1], -1)
