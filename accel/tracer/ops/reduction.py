"""Reductions, running totals and selection. Floats accumulate in at least float32.

JAX lowers `argmax` and the running totals by tracing helper functions, which fails for 64-bit values once the scope
that enabled them has ended. Those cases are therefore spelled out here, while the scope is open.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.tracer.registry import operator
from accel.tracer.values import Array, Static, axes_of, axis_of, convert, is_float, known, namespace, widen


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    """Registers `function(xp, x, axis=, keepdims=)` with the inputs and attributes that all reductions share."""

    def reduce(data: Array, axes: Static | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = () if axes is None else axes_of(axes, data.ndim)
        if not chosen and not noop_with_empty_axes:
            chosen = tuple(range(data.ndim))
        return convert(function(namespace(data), widen(data), axis=chosen, keepdims=bool(keepdims)), data.dtype)

    operator(function.__name__, numpy=True)(reduce)
    return function


def _limits(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype == np.bool_:
        return False, True
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(low), dtype.type(high)


@_reduction
def ReduceSum(xp: Any, x: Array, **over: Any) -> Array:
    return xp.sum(x, dtype=x.dtype, **over)


@_reduction
def ReduceProd(xp: Any, x: Array, **over: Any) -> Array:
    return xp.prod(x, dtype=x.dtype, **over)


@_reduction
def ReduceMax(xp: Any, x: Array, **over: Any) -> Array:
    return xp.max(x, **over) if x.size else xp.max(x, initial=_limits(x.dtype)[0], **over)


@_reduction
def ReduceMin(xp: Any, x: Array, **over: Any) -> Array:
    return xp.min(x, **over) if x.size else xp.min(x, initial=_limits(x.dtype)[1], **over)


@_reduction
def ReduceMean(xp: Any, x: Array, **over: Any) -> Array:
    total, count = ReduceSum(xp, x, **over), math.prod(x.shape[axis] for axis in over["axis"])
    return total / count if is_float(x.dtype) else xp.sign(total) * (abs(total) // count)


@_reduction
def ReduceL1(xp: Any, x: Array, **over: Any) -> Array:
    return ReduceSum(xp, abs(x), **over)


@_reduction
def ReduceSumSquare(xp: Any, x: Array, **over: Any) -> Array:
    return ReduceSum(xp, x * x, **over)


@_reduction
def ReduceL2(xp: Any, x: Array, **over: Any) -> Array:
    return xp.sqrt(ReduceSumSquare(xp, x, **over))


@_reduction
def ReduceLogSum(xp: Any, x: Array, **over: Any) -> Array:
    return xp.log(ReduceSum(xp, x, **over))


@_reduction
def ReduceLogSumExp(xp: Any, x: Array, **over: Any) -> Array:
    if xp is jnp:
        return jax.nn.logsumexp(x, **over)
    for axis in over["axis"]:
        x = np.logaddexp.reduce(x, axis, keepdims=True)
    return x if over["keepdims"] else x.squeeze(over["axis"])


@operator(numpy=True)
def ArgMax(data: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    return _position_of("max", data, axis, keepdims, select_last_index)


@operator(numpy=True)
def ArgMin(data: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    return _position_of("min", data, axis, keepdims, select_last_index)


def _position_of(extreme: str, x: Array, axis: int, keepdims: int, last: int) -> Array:
    xp, axis = namespace(x), axis_of(axis, x.ndim)
    x = xp.flip(x, axis) if last else x
    if xp is np:
        position = getattr(np, f"arg{extreme}")(x, axis)
    elif x.dtype.itemsize == 8:
        position = lax.argmax((x == getattr(jnp, extreme)(x, axis, keepdims=True)) | (x != x), axis, np.int32)
    else:
        position = getattr(lax, f"arg{extreme}")(x, axis, np.int32)
    position = convert(x.shape[axis] - 1 - position if last else position, np.int64)
    return xp.expand_dims(position, axis) if keepdims else position


@operator(numpy=True)
def CumSum(x: Array, axis: Static, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _running("cumsum", lax.add, 0, x, axis.item(), exclusive, reverse)


@operator(numpy=True)
def CumProd(x: Array, axis: Static, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _running("cumprod", lax.mul, 1, x, axis.item(), exclusive, reverse)


def _running(name: str, combine: Callable, identity: int, x: Array, axis: int, exclusive: int, reverse: int) -> Array:
    xp, axis, terms = namespace(x), axis_of(axis, x.ndim), widen(x)
    terms = xp.flip(terms, axis) if reverse else terms
    if exclusive:
        widths = [(int(other == axis), 0) for other in range(x.ndim)]
        terms = xp.pad(terms, widths, constant_values=identity)[(slice(None),) * axis + (slice(-1),)]
    if xp is jnp and x.dtype.itemsize == 8:
        totals = lax.associative_scan(combine, terms, axis=axis)
    else:
        totals = getattr(xp, name)(terms, axis, dtype=terms.dtype)
    return convert(xp.flip(totals, axis) if reverse else totals, x.dtype)


@operator(numpy=True)
def TopK(x: Array, k: Static, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Always sorted. Of equal values the one with the lower index comes first."""
    xp, axis, count = namespace(x), axis_of(axis, x.ndim), int(np.ravel(k).item())
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count} for an axis of {x.shape[axis]}")
    x = xp.moveaxis(x, axis, -1)

    def reversed_order(keys: Array) -> Array:
        return -keys if is_float(keys.dtype) else ~keys

    values: Array
    indices: Array
    if known(x):
        indices = np.argsort(widen(reversed_order(x) if largest else x), axis=-1, kind="stable")[..., :count]
        values = np.take_along_axis(x, indices, -1)
    else:
        values, indices = lax.top_k(x if largest else reversed_order(x), count)
        values = values if largest else reversed_order(values)
    return xp.moveaxis(values, -1, axis), xp.moveaxis(convert(indices, np.int64), -1, axis)
