"""A 4-bit weight repacked so that a GPU widens two codes with each instruction, as Marlin does.

It is one uint16 array, (units, strips x rows x STRIP): a UNIT of the depth after another, and in each the outputs in
strips of STRIP. So weights can be joined along the last axis, and cut along either. A strip of a unit has these rows:

- PLANE rows of codes. Nibble p of row r is the code at depth `p * PLANE + r` of the unit.
- A row for each block in the unit: the bits of its scale, in the type of the activations.
- If there are zero points, a row in which nibble p is that of plane p.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

PLANES, PLANE = 4, 32
UNIT = PLANES * PLANE
STRIP = 8  # columns: one vector load, and a row of the matrix that `ldmatrix` moves


@dataclasses.dataclass(frozen=True)
class Int4Layout:
    block_size: int  # a power of two, PLANE or more
    has_zero_points: bool  # without them, 8 stands for zero

    @property
    def scale_rows(self) -> int:
        return max(UNIT // self.block_size, 1)

    @property
    def unit_rows(self) -> int:
        return PLANE + self.scale_rows + self.has_zero_points

    def shape(self, depth: int, columns: int) -> tuple[int, int]:
        return -(-depth // UNIT), columns * self.unit_rows


def repack_int4(
    codes: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None, *, depth: int, dtype: DTypeLike
) -> np.ndarray:
    """A weight of `matmul_nbits`, as `matmul_int4` takes it for activations of `depth` columns and type `dtype`.

    Args:
        codes: uint8 [N, blocks, block_size / 2], with N a multiple of 8 and blocks of 32 or more.
        scales: [N, blocks], or flat. They are rounded to `dtype`, float16 or bfloat16.
        zero_points: uint8 [N, ceil(blocks / 2)], or flat.
    """
    columns, blocks, block_size = *codes.shape[:2], 2 * codes.shape[2]
    if block_size < PLANE or block_size.bit_count() != 1 or blocks != -(-depth // block_size):
        raise ValueError(
            f"codes must be blocks of {PLANE} or a larger power of two that cover {depth}; got {codes.shape}"
        )
    if columns % STRIP:
        raise ValueError(f"codes must have a multiple of {STRIP} rows, got {columns}")
    if jnp.dtype(dtype).name not in ("float16", "bfloat16"):
        raise TypeError(f"dtype must be float16 or bfloat16, got {jnp.dtype(dtype).name}")
    if zero_points is not None and zero_points.dtype != np.uint8:
        raise TypeError(f"zero_points must be packed in uint8, got {zero_points.dtype}")
    layout, units = Int4Layout(block_size, zero_points is not None), -(-depth // UNIT)

    def in_units(values: np.ndarray, *shape: int) -> np.ndarray:
        """(N, n) as (N, units, *shape), cut or padded at the end."""
        size = units * np.prod(shape)
        return np.pad(values[:, :size], ((0, 0), (0, max(size - values.shape[1], 0)))).reshape(columns, units, *shape)

    # A block that the depth does not reach repeats the last one. Its activations are zeros.
    block = np.minimum(np.arange(units * PLANES) * PLANE // block_size, blocks - 1)
    scale_bits = np.asarray(scales, dtype).reshape(columns, blocks).view(np.uint16)
    rows = [
        _packed(in_units(_nibbles(codes.reshape(columns, -1)), PLANES, PLANE)),
        in_units(scale_bits[:, block[:: PLANES // layout.scale_rows]], layout.scale_rows),
    ]
    if zero_points is not None:
        rows.append(_packed(in_units(_nibbles(zero_points.reshape(columns, -1))[:, block], PLANES, 1)))
    strips = np.concatenate(rows, 2).reshape(-1, STRIP, units, layout.unit_rows)
    return strips.transpose(2, 0, 3, 1).reshape(units, -1)


def _nibbles(packed: np.ndarray) -> np.ndarray:
    return np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)


def _packed(planes: np.ndarray) -> np.ndarray:
    """(N, units, PLANES, rows) of nibbles as uint16 (N, units, rows)."""
    low, high = (planes[:, :, plane] | planes[:, :, plane + 1] << 4 for plane in (0, 2))
    return low | high.astype(np.uint16) << 8


def widened(weight: jax.Array, layout: Int4Layout, dtype: DTypeLike) -> jax.Array:
    """The (depth, N) matrix that `weight` stands for, padded to whole units."""
    strips = weight.reshape(len(weight), -1, layout.unit_rows, STRIP)
    units = strips.swapaxes(1, 2).reshape(len(weight), 1, layout.unit_rows, -1)
    shifts = jnp.arange(0, 16, 4, dtype=jnp.uint16)[:, None, None]
    codes = (units[:, :, :PLANE] >> shifts & 15).astype(dtype)
    zeros = (units[:, :, -1:] >> shifts & 15).astype(dtype) if layout.has_zero_points else 8
    scales = lax.bitcast_convert_type(units[:, 0, PLANE : PLANE + layout.scale_rows, None], dtype)
    return ((codes - zeros) * jnp.repeat(scales, PLANES // layout.scale_rows, 1)).reshape(len(weight) * UNIT, -1)
