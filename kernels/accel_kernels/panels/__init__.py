"""Products with weights that were laid out once for the `native` backend."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_kernels import native
from accel_kernels.arguments import FLOATS, INTEGERS, check_array
from accel_kernels.backend import resolve
from accel_kernels.panels.layout import COLUMNS, pack, pack_quantised, packed_like, quantised_like
from accel_kernels.pointwise.reference import ACTIVATIONS

__all__ = [
    "columns",
    "grouped_matmul",
    "has_bfloat16_products",
    "matmul",
    "pack",
    "pack_quantised",
    "packed_like",
    "quantised_like",
]


def has_bfloat16_products() -> bool:
    """Whether the kernels were built with bfloat16 instructions, which `bfloat16_activations` needs."""
    resolve("native")
    return bool(native.library().accel_has_bfloat16_products())


def matmul(
    x: jax.Array,
    matrices: Sequence[jax.Array],
    width: int,
    *,
    index: int | jax.Array = 0,
    live_rows: int | jax.Array | None = None,
    bits: int = 0,
    block_size: int = 0,
    table: jax.Array | None = None,
    int8_activations: bool = False,
    bfloat16_activations: bool = False,
    bias: jax.Array | None = None,
    activation: str | None = None,
) -> jax.Array:
    """`activation(x @ matrices[index] + bias)` as float32 (rows, width). A row's bits depend on no other row.

    Args:
        matrices: packed, and of one shape. The kernel picks one, so a loop over layers copies no weight.
        live_rows: rows from this one on cost nothing, and get zeros.
        bits, block_size, table: those of quantised matrices, as for `matmul_nbits`.
        int8_activations: for quantised matrices, round each 32 values of a row (16 in blocks of 16) to int8 by their
            largest magnitude, and multiply in integers.
        bfloat16_activations: for bfloat16 matrices, round `x` to that type too. The sums are float32, as all
            arithmetic is without either option.
        bias, activation: (width,), and a name that `gated_activation` takes. Neither goes with `int8_activations`.
    """
    resolve("native")
    check_array("x", x, ("rows", "depth"), FLOATS)
    if int8_activations and any(matrix.dtype != np.uint32 for matrix in matrices):
        raise TypeError("int8_activations needs quantised matrices")
    if table is not None:
        check_array("table", table, (16,), ["float32"])
        if bits != 4 or int8_activations or any(matrix.dtype != np.uint32 for matrix in matrices):
            raise TypeError("table is for 4-bit matrices and float activations")
    if bfloat16_activations and not (has_bfloat16_products() and all(each.dtype == np.uint16 for each in matrices)):
        raise TypeError("bfloat16_activations needs bfloat16 matrices, and a processor with AVX-512 BF16")
    if int8_activations and (bias is not None or activation is not None):
        raise TypeError("int8_activations takes no bias and no activation")
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {activation!r}")
    if bias is not None:
        check_array("bias", bias, (width,), FLOATS)
        bias = jnp.pad(bias.astype(jnp.float32), (0, -width % COLUMNS))
    rows, depth = x.shape
    (padded,) = {_checked_depth(matrix, depth, width, bits, block_size) for matrix in matrices}
    x = x.astype(jnp.float32) if padded == depth else jnp.pad(x.astype(jnp.float32), ((0, 0), (0, padded - depth)))
    live, index = (jnp.asarray(value, jnp.int32) for value in (rows if live_rows is None else live_rows, index))
    result = jax.ShapeDtypeStruct((rows, len(matrices[0]) * COLUMNS), jnp.float32)
    kernel = "panel_matmul_int8" if int8_activations else "panel_matmul"
    settings: dict[str, Any] = {"bits": bits, "block_size": block_size, "bfloat16_activations": bfloat16_activations}
    settings["activation"] = -1 if activation is None else list(ACTIVATIONS).index(activation)
    return native.call(kernel, result, [x, live, table, bias, index, *matrices], **settings)[:, :width]


def grouped_matmul(
    x: jax.Array,
    matrices: Sequence[jax.Array],
    width: int,
    groups: jax.Array,
    *,
    index: int | jax.Array = 0,
    bits: int = 0,
    block_size: int = 0,
) -> jax.Array:
    """`x[t] @ matrices[index][groups[t, j]]` as float32 (T, k, width), with zeros where an id is out of range.

    `x` is (T, depth) or (T, k, depth), and each of `matrices` a stack of packed ones. The rest is as for `matmul`.
    """
    resolve("native")
    check_array("groups", groups, ("tokens", "k"), INTEGERS)
    check_array("x", x, (*groups.shape[: 2 if getattr(x, "ndim", 2) == 3 else 1], "depth"), FLOATS)
    ((shape, dtype),) = {(stack.shape, stack.dtype) for stack in matrices}
    depth = x.shape[-1]
    padded = _checked_depth(np.broadcast_to(np.zeros((), dtype), shape[1:]), depth, width, bits, block_size)
    rows = jnp.pad(x.reshape(-1, depth).astype(jnp.float32), ((0, 0), (0, padded - depth)))
    inputs = [rows, groups.astype(jnp.int32), jnp.asarray(index, jnp.int32), *matrices]
    result = jax.ShapeDtypeStruct((groups.size, shape[1] * COLUMNS), jnp.float32)
    product = native.call("panel_grouped_matmul", result, inputs, bits=bits, block_size=block_size)
    return product[:, :width].reshape(*groups.shape, width)


def columns(matrix: jax.Array, shape: tuple[int, int], ids: jax.Array) -> jax.Array:
    """Columns `ids` of a packed float matrix of `shape`, as float32 (*ids.shape, depth): an embedding lookup."""
    resolve("native")
    result = jax.ShapeDtypeStruct((ids.size, _checked_depth(matrix, *shape, 0, 0)), jnp.float32)
    found = native.call("panel_columns", result, [ids.astype(jnp.int32), matrix])
    return found[:, : shape[0]].reshape(*ids.shape, -1)


def _checked_depth(matrix: Any, depth: int, width: int, bits: int, block_size: int) -> int:
    """The rows that `matrix` holds, padding included. Refuses one that is not a packed (depth, width) matrix."""
    if matrix.dtype == np.uint32:
        if bits not in (2, 4, 8) or block_size < 16 or block_size.bit_count() != 1:
            raise ValueError(f"bits and block_size must be those of `matmul_nbits`, got {bits} and {block_size}")
        blocks = -(-depth // block_size)
        shapes = [quantised_like(blocks, width, bits, block_size, offsets).shape for offsets in (False, True)]
        check_array("matrix", matrix, list(zip(*shapes, strict=True)), ("uint32",))
        return blocks * block_size
    pairs = matrix.dtype == np.uint16
    like = packed_like(depth, width, jnp.bfloat16 if pairs else matrix.dtype)
    check_array("matrix", matrix, like.shape, ("float32", "float16", "uint16"))
    return like.shape[1] * (1 + pairs)
