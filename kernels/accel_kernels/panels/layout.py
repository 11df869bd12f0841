"""A (depth, width) matrix as panels of 64 columns, so that a product reads its weights once and in order.

An array's type and shape say what it holds. Columns past the width, and rows past the depth, are zeros.

    float32, float16   (panels, depth, 64)
    bfloat16           uint16 (panels, depth / 2, 64, 2): rows 2i and 2i + 1 share their 32-bit words
    quantised          uint32 (panels, blocks, rows, 64): the float32 bits of the scales; those of -zero * scale, if
                       there are zero points; then the codes of each column, with the first in the lowest bits
"""

import ctypes
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from accel_kernels import native
from accel_kernels.arguments import FLOATS, check_array

COLUMNS = 64
ALIGNMENT = 64  # bytes; JAX takes over an array that has it without a copy


def packed_like(depth: int, width: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """The shape and type that `pack` gives."""
    panels = -(-width // COLUMNS)
    if jnp.dtype(dtype) == jnp.bfloat16:
        return jax.ShapeDtypeStruct((panels, -(-depth // 2), COLUMNS, 2), np.uint16)
    return jax.ShapeDtypeStruct((panels, depth, COLUMNS), dtype)


def pack(matrix: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A float matrix, rounded to `dtype`."""
    check_array("matrix", matrix := np.asarray(matrix), ("depth", "width"), (*FLOATS, "float64"))
    if (dtype := np.dtype(dtype)).name not in FLOATS:
        raise TypeError(f"dtype must be {' or '.join(FLOATS)}, got {dtype.name}")
    if matrix.dtype.name not in FLOATS or matrix.itemsize not in matrix.strides:
        matrix = np.ascontiguousarray(matrix, np.float32)
    out = _zeros(packed_like(len(matrix), matrix.shape[1], dtype))
    source = matrix.ctypes.data, FLOATS.index(matrix.dtype.name), *matrix.shape, *matrix.strides
    native.library().accel_pack(*map(ctypes.c_int64, (*source, out.ctypes.data, FLOATS.index(dtype.name))))
    return out


def quantised_like(blocks: int, width: int, bits: int, block_size: int, zero_points: bool) -> jax.ShapeDtypeStruct:
    """The shape and type that `pack_quantised` gives."""
    rows = 1 + zero_points + block_size * bits // 32
    return jax.ShapeDtypeStruct((-(-width // COLUMNS), blocks, rows, COLUMNS), np.uint32)


def pack_quantised(codes: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None, bits: int) -> np.ndarray:
    """From the arguments of `matmul_nbits`."""
    width, blocks, block_bytes = codes.shape
    header = [scales.reshape(width, blocks, 1).astype(np.float32)]
    if zero_points is not None:
        zeros = zero_points.reshape(width, -1, 1)
        if zeros.dtype == np.uint8:
            zeros = (zeros >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)).reshape(width, -1, 1)[:, :blocks]
        header.append(-zeros.astype(np.float32) * header[0])
    words = np.concatenate([np.ascontiguousarray(x).view(np.uint32) for x in (*header, codes)], -1)
    out = _zeros(quantised_like(blocks, width, bits, block_bytes * 8 // bits, zero_points is not None))
    for panel, target in enumerate(out):
        part = words[panel * COLUMNS : (panel + 1) * COLUMNS]
        target[..., : len(part)] = part.transpose(1, 2, 0)
    return out


def _zeros(like: jax.ShapeDtypeStruct) -> np.ndarray:
    size = math.prod(like.shape) * like.dtype.itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(like.dtype).reshape(like.shape)
