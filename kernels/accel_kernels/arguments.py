"""Checks of arguments, made while tracing. Every message starts with the argument's name."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int32", "int64", "uint32", "uint64", "int16", "uint16", "int8", "uint8")


def check_array(name: str, value: Any, shape: Sequence[int | str | tuple[int, ...]], dtypes: Sequence[str]) -> None:
    """An axis of `shape` is a size, a tuple of allowed sizes, or a word that stands for any size but 0."""
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    if value.dtype.name not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(dtypes)}, got {value.dtype.name}")
    axes = [axis if isinstance(axis, tuple) else (axis,) for axis in shape]
    if value.ndim != len(axes) or not all(
        size > 0 if isinstance(axis[0], str) else size in axis for size, axis in zip(value.shape, axes, strict=True)
    ):
        wanted = ", ".join(" or ".join(map(str, axis)) for axis in axes)
        raise ValueError(f"{name} must have shape ({wanted}), got {value.shape}")


def check_count(name: str, value: Any) -> int:
    """A static integer of 1 or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python int, got {type(value).__name__}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    """A static, finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not (0 < float(value) < math.inf or (or_zero and value == 0)):
        raise ValueError(f"{name} must be finite and {'at least' if or_zero else 'above'} 0, got {value}")
    return float(value)


def check_layer(layer: Any, layers: int) -> Any:
    """`layer` as an int32 scalar. One that is traced cannot be checked; the kernels clamp it."""
    if isinstance(layer, numbers.Integral):
        if not 0 <= int(layer) < layers:
            raise ValueError(f"layer must be from 0 to {layers - 1} for this pool, got {layer}")
        return np.int32(int(layer))
    check_array("layer", layer, (), INTEGERS)
    return jnp.asarray(layer, jnp.int32)
