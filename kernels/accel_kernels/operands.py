"""Argument checks and `vmap` support for the kernels that treat each row on its own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

FLOATS = ("float32", "float16", "bfloat16")


def require(name: str, array: Any, shape: Sequence[int | str] | None, dtypes: Sequence[str] = FLOATS) -> None:
    """Refuses an array of another shape or type. A string in `shape` names an axis of any size but zero."""
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        raise TypeError(f"{name} must be an array, got {type(array).__name__}")
    if np.dtype(array.dtype).name not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dtypes)}, got {array.dtype}")
    if shape is None:
        if not array.shape or not array.size:
            raise ValueError(f"{name} must have at least one axis and one element, got shape {list(array.shape)}")
    elif len(array.shape) != len(shape) or not all(
        found > 0 if isinstance(wanted, str) else found == wanted
        for found, wanted in zip(array.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(array.shape)}")


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def over_rows(function: Callable[..., Any], rows: Sequence[Any], shared: Sequence[Any] = ()) -> Any:
    """`function(*rows, *shared)`, where `vmap` adds to the first axis of `rows` and of the results, in one launch."""

    @custom_vmap
    def call(rows: Sequence[Any], shared: Sequence[Any]) -> Any:
        return function(*rows, *shared)

    @call.def_vmap
    def batched(size: int, mapped: Any, rows: Sequence[Any], shared: Sequence[Any]) -> tuple[Any, Any]:
        def spread(arrays: Any, flags: Any) -> Any:
            return jax.tree.map(lambda array, flag: array if flag else lax.broadcast(array, (size,)), arrays, flags)

        rows = spread(rows, mapped[0])
        if any(jax.tree.leaves(mapped[1])):
            results = lax.map(lambda both: call(*both), (rows, spread(shared, mapped[1])))
        else:
            results = call(jax.tree.map(lambda array: lax.collapse(array, 0, 2), rows), shared)
            results = jax.tree.map(lambda array: array.reshape(size, -1, *array.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return call(tuple(rows), tuple(shared))
