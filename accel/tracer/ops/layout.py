"""Operators that read shapes, make tensors or rearrange them. In NumPy they give views wherever one will do."""

import itertools
import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.errors import UnsupportedError
from accel.package.graph import Node
from accel.tracer.registry import operator, wants
from accel.tracer.values import Array, Static, Value, axes_of, axis_of, element_type, ints, known, namespace, widen


@operator(numpy=True)
def Identity(x: Value) -> Value:
    return x


@operator(since=7, numpy=True)
def Dropout(
    x: Array, ratio: Static | None = None, training_mode: Static | None = None, *, seed: int = 0, node: Node
) -> tuple[Array, Array]:
    if training_mode is not None and training_mode and (ratio is None or ratio):
        raise UnsupportedError("training mode is not supported")
    return x, np.broadcast_to(True, x.shape) if wants(node, 1) else None


@operator(numpy=True)
def Shape(data: Array, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(data.shape[start:end], np.int64)


@operator(numpy=True)
def Size(data: Array) -> np.ndarray:
    return np.array(math.prod(data.shape), np.int64)


@operator(numpy=True)
def Constant(
    *,
    value: np.ndarray | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
) -> np.ndarray:
    forms = [(value, None), (value_int, "i8"), (value_ints, "i8"), (value_float, "f4"), (value_floats, "f4")]
    (constant,) = (np.asarray(given, dtype) for given, dtype in forms if given is not None)
    return constant


@operator(numpy=True)
def ConstantOfShape(shape: Static, *, value: np.ndarray | None = None) -> np.ndarray:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), ints(shape))


@operator(numpy=True)
def Range(start: Static, limit: Static, delta: Static, *, stash_type: int = 1) -> np.ndarray:
    first, step = widen(start).reshape(()), widen(delta).reshape(())
    span = widen(limit).item() - first.item()
    count = max(0, math.ceil(span / step.item()) if first.dtype.kind == "f" else -(-span // step.item()))
    return (first + np.arange(count, dtype=first.dtype) * step).astype(start.dtype, copy=False)


@operator(numpy=True)
def EyeLike(x: Array, *, dtype: int = 0, k: int = 0) -> np.ndarray:
    rows, columns = x.shape
    return np.eye(rows, columns, k, dtype=element_type(dtype) if dtype else x.dtype)


@operator(numpy=True)
def Reshape(data: Array, shape: Static, *, allowzero: int = 0) -> Array:
    sizes = [size if size or allowzero else data.shape[axis] for axis, size in enumerate(ints(shape))]
    if -1 in sizes and 0 in sizes and not data.size:  # as in onnxruntime, the axes that are not empty decide
        sizes[sizes.index(-1)] = math.prod(filter(None, data.shape)) // -math.prod(filter(None, sizes))
    return data.reshape(sizes)


@operator(numpy=True)
def Flatten(x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator(numpy=True)
def Squeeze(data: Array, axes: Static | None = None) -> Array:
    return data.squeeze(None if axes is None else axes_of(axes, data.ndim))


@operator(numpy=True)
def Unsqueeze(data: Array, axes: Static) -> Array:
    return namespace(data).expand_dims(data, tuple(ints(axes)))


@operator(numpy=True)
def Transpose(data: Array, *, perm: tuple[int, ...] | None = None) -> Array:
    return namespace(data).transpose(data, perm)


@operator(numpy=True)
def Expand(x: Array, shape: Static) -> Array:
    return namespace(x).broadcast_to(x, np.broadcast_shapes(x.shape, tuple(ints(shape))))


@operator(since=6, numpy=True)
def Tile(x: Array, repeats: Static) -> Array:
    if repeats.size != x.ndim:
        raise ValueError(f"{repeats.size} repeats for rank {x.ndim}")
    return namespace(x).tile(x, ints(repeats))


@operator(numpy=True)
def Concat(*inputs: Array, axis: int) -> Array:
    # An empty input need not match the others' shape, as in onnxruntime: exporters write an absent cache as [0].
    rank = max(x.ndim for x in inputs)
    parts = [x for x in inputs if x.size] or [x for x in inputs if x.ndim == rank]
    return parts[0] if len(parts) == 1 else namespace(*parts).concatenate(parts, axis_of(axis, rank))


@operator(numpy=True)
def Slice(data: Array, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None) -> Array:
    count = np.size(starts)
    chosen = range(count) if axes is None else axes_of(axes, data.ndim)
    strides = [1] * count if steps is None else ints(steps)
    for axis, start, end, step in zip(chosen, ints(starts), ints(ends), strides, strict=True):
        size = data.shape[axis]
        # Walking backwards from before the first element, ONNX starts at that element where Python gives nothing.
        data = _take_range(data, axis, range(size)[max(start, -size) : end : step])
    return data


@operator(numpy=True)
def Split(x: Array, split: Static | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node) -> tuple:
    if split is not None:
        return tuple(split_sizes(x, ints(split), axis))
    count, size = num_outputs or len(node.outputs), x.shape[axis]
    chunk = -(-size // count)
    return tuple(split_sizes(x, [max(0, min(chunk, size - i * chunk)) for i in range(count)], axis))


def split_sizes(x: Array, sizes: list[int], axis: int) -> list[Array]:
    axis = axis_of(axis, x.ndim)
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"an axis of {x.shape[axis]} cannot be split into {sizes}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_take_range(x, axis, range(start, stop)) for start, stop in bounds]


def _take_range(x: Array, axis: int, positions: range) -> Array:
    if positions == range(x.shape[axis]):
        return x
    if len(positions) > 1 and positions.step < 0:
        return namespace(x).flip(_take_range(x, axis, positions[::-1]), axis)
    start, stop = (positions[0], positions[-1] + 1) if positions else (0, 0)
    step = positions.step if len(positions) > 1 else 1
    if known(x):
        return x[(slice(None),) * axis + (slice(start, stop, step),)]
    return lax.slice_in_dim(x, start, stop, step, axis)


@operator(since=2, numpy=True)
def Pad(
    data: Array,
    pads: Static,
    constant_value: Array = None,
    axes: Static | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    widths = [(0, 0)] * data.ndim
    chosen = range(data.ndim) if axes is None else axes_of(axes, data.ndim)
    for axis, before, after in zip(chosen, *np.reshape(pads, (2, -1)).tolist(), strict=True):
        size = data.shape[axis]
        kept = range(max(-before, 0), size + min(after, 0))
        data = _take_range(data, axis, kept)
        widths[axis] = (max(before, 0), max(after, 0)) if kept else (size + before + after, 0)
    options: dict[str, Any] = {}
    if mode == "constant" and constant_value is not None and constant_value.size:
        options["constant_values"] = constant_value.reshape(())
    return namespace(data, constant_value).pad(data, widths, mode, **options) if widths else data


@operator(numpy=True)
def Trilu(x: Array, k: Array = None, *, upper: int = 1) -> Array:
    xp = namespace(x, k)
    rows, columns = (xp.arange(size, dtype=jnp.int32) for size in x.shape[-2:])
    diagonal, offset = columns - rows[:, None], 0 if k is None else k.reshape(())
    return xp.where(diagonal >= offset if upper else diagonal <= offset, x, xp.zeros((), x.dtype))


@operator(numpy=True)
def DepthToSpace(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * blocksize, width * blocksize)


@operator(numpy=True)
def SpaceToDepth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    batch, depth, height, width = x.shape
    x = x.reshape(batch, depth, height // blocksize, blocksize, width // blocksize, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, depth * blocksize**2, height // blocksize, width // blocksize)
