"""The weight layout of com.microsoft MatMulNBits."""

import dataclasses

import jax
import jax.numpy as jnp

from accel_kernels.arguments import FLOATS, check_array
from accel_kernels.rows import check_any_rank


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """W[n, k] = (code[n, k] - zero[n, k // block_size]) * scale[n, k // block_size]. Bytes hold low bits first."""

    codes: jax.Array  # uint8 [N, blocks, block_size * bits / 8]
    scales: jax.Array  # [N, blocks]
    zero_points: jax.Array | None  # float [N, blocks], or packed uint8 [N, ceil(blocks * bits / 8)]
    bits: int = dataclasses.field(metadata={"static": True})
    table: jax.Array | None = None  # float32 [16]; with it, W[n, k] = table[code[n, k]] * scale[n, k // block_size]

    @property
    def block_size(self) -> int:
        return self.codes.shape[2] * 8 // self.bits

    def zeros(self) -> jax.Array:
        """The zero point of each block, as float32 [N, blocks]."""
        if self.zero_points is None:
            return jnp.full(self.scales.shape, 2 ** (self.bits - 1), jnp.float32)
        if self.zero_points.dtype == jnp.uint8:
            return unpack(self.zero_points, self.bits)[:, : self.scales.shape[1]]
        return self.zero_points.astype(jnp.float32)

    def values(self, codes: jax.Array) -> jax.Array:
        """What some codes of each block, float32 [N, blocks, any], stand for."""
        levels = codes - self.zeros()[..., None] if self.table is None else self.table[codes.astype(jnp.int32)]
        return levels * self.scales[..., None]

    def dense(self) -> jax.Array:
        """W in float32, with the columns that pad its last block."""
        return self.values(unpack(self.codes, self.bits)).reshape(len(self.codes), -1)


def unpack(packed: jax.Array, bits: int) -> jax.Array:
    """The codes along the last axis, as float32."""
    codes = packed[..., None] >> jnp.arange(0, 8, bits, dtype=jnp.uint8) & (2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1).astype(jnp.float32)


def checked(
    depth: int, codes: jax.Array, scales: jax.Array, zero_points: jax.Array | None, bits: int, block_size: int
) -> Quantized:
    """The weight for inputs of `depth` columns, with flat scales and zero points given their rows."""
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, got {bits!r}")
    if not isinstance(block_size, int) or block_size < 16 or block_size.bit_count() != 1:
        raise ValueError(f"block_size must be a power of two, 16 or more; got {block_size!r}")
    blocks = -(-depth // block_size)
    check_array("codes", codes, ("N", blocks, block_size * bits // 8), ("uint8",))
    columns = codes.shape[0]

    def per_row(name: str, array: jax.Array, width: int) -> jax.Array:
        if array.shape not in ((columns, width), (columns * width,), (columns, width, 1)):
            raise ValueError(f"{name} must have shape ({columns}, {width}) or be flat, got {array.shape}")
        return array.reshape(columns, width)

    check_any_rank("scales", scales)
    if zero_points is not None:
        check_any_rank("zero_points", zero_points, ("uint8", *FLOATS))
        packed = zero_points.dtype == jnp.uint8
        zero_points = per_row("zero_points", zero_points, -(-blocks * bits // 8) if packed else blocks)
    return Quantized(codes, per_row("scales", scales, blocks), zero_points, bits)
