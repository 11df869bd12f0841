"""Values while tracing: a NumPy array is known now, a JAX array only at run time, and a list is a sequence."""

from collections.abc import Iterable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import helper

from accel.package.stored import StoredTensor

Array = Any  # np.ndarray or jax.Array
Value = Any  # an Array, a list of them, or None for an omitted input or an empty optional
Static = Annotated[np.ndarray, "static"]  # an operator input that must be known while tracing


def known(*values: Value) -> bool:
    """Whether nothing in `values` has to wait for run time."""
    for value in values:
        if isinstance(value, list | tuple):
            if not known(*value):
                return False
        elif value is not None and not isinstance(value, np.ndarray | np.generic):
            return False
    return True


def at_hand(value: Value) -> Value:
    """A value as operators take it: an initializer that is still in its file is read."""
    return np.asarray(value) if isinstance(value, StoredTensor) else value


def namespace(*values: Value) -> Any:
    """`numpy` if every value is known, else `jax.numpy`."""
    return np if known(*values) else jnp


def ints(values: Any) -> list[int]:
    """A static input, or the attribute that it was in an earlier opset, as a list."""
    return np.ravel(values).tolist()


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int] | np.ndarray, rank: int) -> tuple[int, ...]:
    return tuple(axis_of(axis, rank) for axis in ints(axes))


def along(vector: Array, axis: int, rank: int) -> Array:
    """`vector` laid along `axis`, to broadcast against an array of `rank` axes."""
    return vector.reshape([vector.size if other == axis else 1 for other in range(rank)])


def element_type(code: int) -> np.dtype:
    """The dtype for a `TensorProto.DataType`."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def convert(x: Array, dtype: Any) -> Array:
    """`x` as `dtype`. With x64 off, a run-time value takes the 32-bit type in place of a 64-bit one."""
    if known(x):
        return np.asarray(x).astype(dtype, copy=False)
    return x.astype(jax.dtypes.canonicalize_dtype(dtype))


def widen(x: Array) -> Array:
    """A float of under 32 bits as float32; anything else as it is."""
    return convert(x, np.float32) if x.dtype.itemsize < 4 and is_float(x.dtype) else x


def narrow(value: Value) -> Value:
    """A known value in the type that it will have on the device, still in NumPy.

    Exporters write INT64_MAX for "no bound", so integers saturate where JAX would wrap them.
    """
    if isinstance(value, list | tuple):
        return [narrow(item) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype.itemsize != 8:
        return value
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if dtype == value.dtype:
        return value
    distinct = value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
    if dtype.kind in "iu":
        distinct = np.clip(distinct, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.broadcast_to(distinct.astype(dtype), value.shape)


def fits_32_bits(array: np.ndarray) -> bool:
    """Whether `narrow` keeps every value of an integer array."""
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 8 or not array.size:
        return True
    limits = np.iinfo(f"{array.dtype.kind}4")
    return bool(limits.min <= array.min() and array.max() <= limits.max)


def describe(value: Value) -> str:
    """`float32[2, 3]`, for error messages."""
    if isinstance(value, list | tuple):
        return f"sequence({', '.join(map(describe, value))})"
    return "nothing" if value is None else f"{value.dtype}{list(value.shape)}"
