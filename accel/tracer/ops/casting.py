"""Changes of element type."""

from typing import Any, Literal

import ml_dtypes
import numpy as np

from accel.errors import UnsupportedError
from accel.tracer.registry import operator
from accel.tracer.values import Array, convert, element_type, is_float, known, namespace, widen

_RoundMode = Literal["up", "down", "nearest"]  # matters only for float8e8m0


@operator(since=6, numpy=True)
def Cast(x: Array, *, to: int, saturate: int = 1, round_mode: _RoundMode = "up") -> Array:
    return cast(x, element_type(to), saturate, round_mode)


@operator(numpy=True)
def CastLike(x: Array, target: Array, *, saturate: int = 1, round_mode: _RoundMode = "up") -> Array:
    return cast(x, target.dtype, saturate, round_mode)


@operator(numpy=True)
def BitCast(x: Array, *, to: int) -> Array:
    dtype = element_type(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ValueError(f"{dtype} has another width than {x.dtype}")
    return x.view(dtype)


def cast(x: Array, dtype: Any, saturate: int = 1, round_mode: str = "up") -> Array:
    if x.dtype == dtype:
        return x
    if dtype.kind in "OSU" or x.dtype.kind in "OSU":
        raise UnsupportedError("string tensors are not supported")
    if dtype == ml_dtypes.float8_e8m0fnu:
        return _to_power_of_two(convert(x, np.float32), saturate, round_mode)
    if dtype.itemsize == 1 and is_float(dtype) and saturate:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = namespace(x).clip(convert(x, np.float32), -largest, largest)
    elif dtype.kind == "V" and not is_float(dtype):  # an integer of 2 or 4 bits
        wraps, limits, x = not is_float(x.dtype), ml_dtypes.iinfo(dtype), convert(x, np.int32)
        x = x if wraps else x * ((limits.min <= x) & (x <= limits.max))  # ONNX leaves the rest undefined
    elif known(x) and x.dtype.kind == "V":  # NumPy lacks casts between some of the narrow types
        x = widen(x) if is_float(x.dtype) else convert(x, np.int8)
    return convert(x, dtype)


def _to_power_of_two(x: Array, saturate: int, round_mode: str) -> Array:
    """Rounds the exponent field of a float32, which is all that a float8e8m0 holds. 255 is its NaN."""
    xp = namespace(x)
    carry = {"up": 0x7FFFFF, "nearest": 0x400000, "down": 0}[round_mode]
    exponent = (xp.minimum(x.view(np.int32) & 0x7FFFFFFF, 0x7F800000) + carry) >> 23
    exponent = xp.minimum(exponent, 254) if saturate else xp.where(x == 0, 255, exponent)
    return convert(xp.where(xp.isnan(x), 255, exponent), np.uint8).view(ml_dtypes.float8_e8m0fnu)
