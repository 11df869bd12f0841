"""Argument checks and `vmap` support for the kernels that treat each row on its own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap

from accel_kernels.arguments import FLOATS, check_array


def check_any_rank(name: str, value: Any, dtypes: Sequence[str] = FLOATS) -> None:
    """Refuses all but an array with one axis or more, none of them empty."""
    check_array(name, value, ["n"] * max(getattr(value, "ndim", 1), 1), dtypes)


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
