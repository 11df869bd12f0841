"""Operators on quantised weights, which stay quantised in memory."""

from typing import Literal

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from onnx import TensorProto

import accel_kernels
from accel.tracer.ops.casting import cast
from accel.tracer.ops.indexing import Gather, checked
from accel.tracer.ops.linear import MatMul
from accel.tracer.registry import MICROSOFT, operator
from accel.tracer.values import Array, along, axis_of, convert, element_type, is_float, namespace, widen

# What each code of MatMulBnb4 stands for, by `quant_type`: a 4-bit float, and QLoRA's quantiles of the normal.
_FP4 = 0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4
BNB4_TABLES = (
    (*_FP4, *(-value for value in _FP4)),
    (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
)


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
    if not b.size or not a.size:
        shape = (*a.shape[:-1], N)
        return jnp.zeros(shape, a.dtype) if bias is None else jnp.broadcast_to(bias, shape)
    codes = b.reshape(N, -(-K // block_size), block_size * bits // 8)
    arrays = jax.tree.map(jnp.asarray, (a, codes, scales, zero_points, bias))
    return accel_kernels.matmul_nbits(*arrays, bits=bits, block_size=block_size, backend="xla")


@operator(domain=MICROSOFT)
def MatMulBnb4(
    a: Array,
    b: Array,
    absmax: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: Literal[1] = 1,
    training_mode: int = 0,
) -> Array:
    """The codes are those of (N, K) in one run, with the high half of a byte first."""
    codes = jnp.stack([b >> 4, b & 15], -1).reshape(-1)[: N * K]
    levels = jnp.asarray(BNB4_TABLES[quant_type], np.float32)[codes]
    return MatMul(a, convert(levels * jnp.repeat(widen(absmax), block_size)[: N * K], a.dtype).reshape(N, K).T)


@operator(numpy=True)
def DynamicQuantizeLinear(x: Array) -> tuple[Array, Array, Array]:
    xp = namespace(x)
    low, high = xp.min(x, initial=0), xp.max(x, initial=0)
    scale = xp.asarray(xp.where(high > low, (high - low) / np.float32(255), np.float32(1)))
    zero = convert(xp.clip(xp.rint(-low / scale), 0, 255), np.uint8)
    return QuantizeLinear(x, scale, zero), scale, zero


@operator()
def MatMulInteger(a: Array, b: Array, a_zero_point: Array = None, b_zero_point: Array = None) -> Array:
    a, b = convert(a, np.int32), convert(b, np.int32)
    if a_zero_point is not None:
        a = a - convert(a_zero_point[:, None] if a_zero_point.ndim == 1 else a_zero_point, np.int32)
    return jnp.matmul(a, b if b_zero_point is None else b - convert(b_zero_point, np.int32))


@operator(domain=MICROSOFT)
def MatMulIntegerToFloat(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero_point: Array = None,
    b_zero_point: Array = None,
    bias: Array = None,
) -> Array:
    y = convert(MatMulInteger(a, b, a_zero_point, b_zero_point), np.float32) * (widen(a_scale) * widen(b_scale))
    return convert(y if bias is None else y + widen(bias), b_scale.dtype)


@operator(domain=MICROSOFT)
def DynamicQuantizeMatMul(a: Array, b: Array, b_scale: Array, b_zero_point: Array = None, bias: Array = None) -> Array:
    codes, scale, zero = DynamicQuantizeLinear(a)
    return MatMulIntegerToFloat(codes, b, scale, b_scale, zero, b_zero_point, bias)


@operator(domain=MICROSOFT)
def GatherBlockQuantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Only the gathered rows are dequantised. An index that is out of range at run time gives zeros."""
    gather, quantize = axis_of(gather_axis, data.ndim), axis_of(quantize_axis, data.ndim)
    packed, size = data.dtype == np.uint8, data.shape[gather]
    if packed and bits < 8 and (quantize != data.ndim - 1 or gather == quantize):
        raise ValueError("packed codes must be quantised along the last axis and gathered along another")
    block_size = block_size or data.shape[quantize]
    rows = checked(indices, size)
    codes = Gather(data, rows, axis=gather)
    codes = unpack_bytes(codes, bits) if packed else codes

    def per_code(blocks: Array, unpack: bool) -> Array:
        index = rows // block_size if gather == quantize else rows
        blocks = Gather(blocks, index if blocks.shape[gather] > 1 else index * 0, axis=gather)
        blocks = unpack_bytes(blocks, bits) if unpack else blocks
        axis = quantize if quantize < gather else quantize + indices.ndim - 1
        return blocks if gather == quantize else _spread(convert(blocks, np.float32), codes.shape, axis, block_size)

    zero = (2 ** (bits - 1) if packed else 0) if zero_points is None else per_code(zero_points, packed)
    y = (convert(codes, np.float32) - convert(jnp.asarray(zero), np.float32)) * widen(per_code(scales, False))
    inside = ((rows >= 0) & (rows < size)).reshape(*rows.shape, *[1] * (data.ndim - gather - 1))
    return convert(jnp.where(inside, y, 0), scales.dtype)


@operator(numpy=True)
def DequantizeLinear(
    x: Array, scale: Array, zero_point: Array = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    y = convert(x, np.float32)
    if zero_point is not None:
        y = y - _spread(convert(zero_point, np.float32), x.shape, axis, block_size)
    y = y * _spread(widen(scale), x.shape, axis, block_size)
    return convert(y, element_type(output_dtype) if output_dtype else scale.dtype)


@operator(numpy=True)
def QuantizeLinear(
    x: Array,
    scale: Array,
    zero_point: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    xp = namespace(x, scale, zero_point)
    dtype = element_type(output_dtype or TensorProto.UINT8) if zero_point is None else zero_point.dtype
    division = element_type(precision) if precision else scale.dtype if scale.dtype.itemsize > 1 else np.float32
    y = widen(convert(x, division) / _spread(convert(scale, division), x.shape, axis, block_size))
    y = y if is_float(dtype) else xp.rint(y)
    if zero_point is not None:
        y = y + _spread(convert(zero_point, np.float32), x.shape, axis, block_size)
    if not is_float(dtype):
        y = xp.clip(y, ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    return cast(y, dtype, saturate)


def unpack_bytes(packed: Array, bits: int) -> Array:
    """The fields of each byte along the last axis, low bits first."""
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _spread(parameter: Array, shape: tuple[int, ...], axis: int, block_size: int) -> Array:
    """A scale or zero point for the tensor, for each index of `axis` or for each block, to broadcast to `shape`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = axis_of(axis, len(shape))
    if not block_size:
        return along(parameter, axis, len(shape))
    return namespace(parameter).repeat(parameter, block_size, axis)[(slice(None),) * axis + (slice(shape[axis]),)]
