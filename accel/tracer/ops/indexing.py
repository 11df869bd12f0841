"""Gathers and scatters.

A known index is checked while tracing. One that is out of range at run time cannot raise: a read takes the nearest
element and a write is dropped.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.tracer.errors import OutOfRange
from accel.tracer.registry import operator
from accel.tracer.values import Array, Static, along, axis_of, convert, is_float, known, namespace, widen

_Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINE = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def checked(indices: Array, size: int) -> Array:
    """Indices into an axis of `size`, as int32 and counted from the front.

    int32 also keeps gathers working when `vmap` or lowering meets them after a scope with x64 has ended.
    """
    if not known(indices):
        if indices.dtype.itemsize == 8:  # a huge index must not wrap into range
            indices = jnp.clip(indices, -size - 1, size)
        indices = convert(indices, np.int32)
        return lax.select(indices < 0, indices + size, indices)
    if indices.size and not (-size <= indices.min() and indices.max() < size):
        bad = indices[(indices < -size) | (indices >= size)].flat[0]
        raise OutOfRange(f"index {bad} is out of range for an axis of size {size}")
    return np.where(indices < 0, indices + np.int64(size), indices).astype(np.int32)


@operator(numpy=True)
def Gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = axis_of(axis, data.ndim)
    indices = checked(indices, data.shape[axis])
    if known(data, indices):  # not np.take, which first copies a broadcast or transposed table
        return data[(slice(None),) * axis + (indices if indices.ndim else int(indices),)]
    if known(indices) and indices.ndim == 0:
        return lax.index_in_dim(data, int(indices), axis, keepdims=False)
    return jnp.take(data, indices, axis, mode="clip")


@operator(numpy=True)
def GatherElements(data: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = axis_of(axis, data.ndim)
    indices = checked(indices, data.shape[axis])
    if indices.ndim != data.ndim:
        raise ValueError("the indices must have the rank of the data")
    data = data[tuple(slice(None if other == axis else size) for other, size in enumerate(indices.shape))]
    if known(data, indices):
        return np.take_along_axis(data, indices, axis)
    return jnp.take_along_axis(data, indices, axis, mode="clip")


@operator(numpy=True)
def GatherND(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    xp = namespace(data, indices)
    batch = [along(xp.arange(data.shape[axis], dtype=np.int32), axis, indices.ndim - 1) for axis in range(batch_dims)]
    where = (*batch, *_columns(indices, data.shape[batch_dims:]))
    return data[where] if xp is np else jnp.asarray(data).at[where].get(mode="clip", wrap_negative_indices=False)


@operator(numpy=True)
def ScatterElements(
    data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: _Reduction = "none"
) -> Array:
    axis, xp = axis_of(axis, data.ndim), namespace(data, indices, updates)
    where = [along(xp.arange(size, dtype=np.int32), other, data.ndim) for other, size in enumerate(indices.shape)]
    where[axis] = checked(indices, data.shape[axis])
    return scatter(data, tuple(where), updates, reduction)


@operator(numpy=True)
def ScatterND(data: Array, indices: Array, updates: Array, *, reduction: _Reduction = "none") -> Array:
    return scatter(data, _columns(indices, data.shape), updates, reduction)


@operator(numpy=True)
def TensorScatter(
    past_cache: Array,
    update: Array,
    write_indices: Array = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    axis, xp = axis_of(axis, past_cache.ndim), namespace(past_cache, update, write_indices)
    if axis == 0:
        raise ValueError("axis 0 is the batch")
    batch, count, capacity = update.shape[0], update.shape[axis], past_cache.shape[axis]
    starts = np.zeros(batch, np.int32) if write_indices is None else write_indices
    rows = starts.reshape(batch, 1) + np.arange(count, dtype=np.int32)  # (batch, count)
    rows = rows % capacity if mode == "circular" else rows
    if known(rows) and rows.size and not 0 <= rows.min() <= rows.max() < capacity:
        raise OutOfRange(f"rows {rows.min()} to {rows.max()} do not fit a cache of {capacity}")
    where = (np.arange(batch, dtype=np.int32)[:, None], *[slice(None)] * (axis - 1), convert(rows, np.int32))
    return scatter(past_cache, where, xp.moveaxis(update, axis, 1))


def scatter(data: Array, where: tuple, updates: Array, reduction: str = "none") -> Array:
    """A copy of `data` with `updates` written at, or combined into, `data[where]`."""
    if reduction == "mean":  # of the old value and all its updates
        total = scatter(widen(data), where, widen(updates), "add")
        ones = namespace(total).ones
        count = scatter(ones(data.shape, total.dtype), where, ones(updates.shape, total.dtype), "add")
        return convert(total / count if is_float(data.dtype) else total // count, data.dtype)
    if not known(data, updates, *(index for index in where if not isinstance(index, slice))):
        write = getattr(jnp.asarray(data).at[where], {"none": "set", "mul": "multiply"}.get(reduction, reduction))
        return write(convert(updates, data.dtype), mode="drop", wrap_negative_indices=False)
    result = np.array(data)
    if reduction == "none":
        result[where] = updates
    else:
        getattr(np, _COMBINE[reduction]).at(result, where, updates)
    return result


def _columns(indices: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """The last axis of `indices` as one index array for each leading axis of `shape`."""
    if indices.shape[-1] > len(shape):
        raise ValueError(f"indices of {indices.shape[-1]} coordinates for {len(shape)} axes")
    return tuple(checked(indices[..., axis], shape[axis]) for axis in range(indices.shape[-1]))


@operator(numpy=True)
def OneHot(indices: Array, depth: Static, values: Array, *, axis: int = -1) -> Array:
    xp, rank, size = namespace(indices, values), indices.ndim + 1, int(depth.item())
    axis = axis_of(axis, rank)
    indices = xp.expand_dims(convert(indices, np.int64), axis)
    hot = xp.where(indices < 0, indices + size, indices) == along(xp.arange(size, dtype=np.int32), axis, rank)
    return xp.where(hot, values[1], values[0])


@operator(numpy=True)
def NonZero(x: Static) -> np.ndarray:
    return np.argwhere(x).T.astype(np.int64)


@operator(numpy=True)
def Compress(x: Array, condition: Static, *, axis: int | None = None) -> Array:
    return Gather(x.reshape(-1) if axis is None else x, np.flatnonzero(condition), axis=axis or 0)
