"""Tensors with one axis whose length is known only at run time, and the operators that they may pass through."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.errors import UnsupportedError
from accel.package.graph import Node
from accel.tracer import apply
from accel.tracer.values import Array, Value, along, axes_of, axis_of, ints, known


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Growing:
    """The first `length` entries of `buffer` along `axis`. The rest means nothing."""

    buffer: Array
    length: Array  # int64 scalar
    axis: int = field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return self.buffer.ndim

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple(None if axis == self.axis else size for axis, size in enumerate(self.buffer.shape))

    @property
    def capacity(self) -> int:
        return self.buffer.shape[self.axis]

    def valid(self) -> Array:
        """Which entries count, in a shape that broadcasts against the buffer."""
        return along(jnp.arange(self.capacity) < self.length, self.axis, self.ndim)

    def resized(self, capacity: int) -> Growing:
        return replace(self, buffer=resized(self.buffer, self.axis, capacity))


def growing(value: Value, axis: int) -> Growing:
    """`value` as a tensor that may grow along `axis`."""
    if not isinstance(value, Growing):
        return Growing(on_device(value), jnp.asarray(value.shape[axis], jnp.int64), axis)
    if value.axis != axis:
        raise UnsupportedError(f"a tensor may change along one axis only, not along both {value.axis} and {axis}")
    return value


def on_device(value: Value) -> Value:
    """A known array as a traced one. One that is a broadcast, such as an empty cache, stays out of the program text."""
    if not isinstance(value, np.ndarray):
        return value
    distinct = value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
    return jnp.broadcast_to(distinct, value.shape)


def resized(array: Array, axis: int, size: int) -> Array:
    """`array` cut, or extended with zeros, to `size` along `axis`."""
    edges = [(0, size - array.shape[axis] if other == axis else 0, 0) for other in range(array.ndim)]
    return lax.pad(array, jnp.zeros((), array.dtype), edges)


def apply_growing(node: Node, inputs: Sequence[Value]) -> list[Value] | None:
    """The outputs of a node that reads or makes a tensor of run-time length; None for any other node."""
    rule = _RULES.get(node.op)
    return rule(node, list(inputs)) if rule else None


def _any_growing(values: Sequence[Value]) -> bool:
    return any(isinstance(value, Growing) for value in values)


def _elementwise(node: Node, inputs: list[Value]) -> list[Value] | None:
    (x,) = inputs
    return [replace(x, buffer=apply(node, [x.buffer])[0])] if isinstance(x, Growing) else None


def _concat(node: Node, inputs: list[Value]) -> list[Value] | None:
    if not _any_growing(inputs):
        return None
    axis = axis_of(node.attributes["axis"], inputs[0].ndim)
    first, *rest = parts = [growing(part, axis) for part in inputs]
    if any((part.shape, part.dtype) != (first.shape, first.dtype) for part in rest):
        raise ValueError(f"cannot join {', '.join(f'{part.dtype}{list(part.shape)}' for part in parts)}")
    joined = first.resized(sum(part.capacity for part in parts))
    for part in rest:
        buffer = lax.dynamic_update_slice_in_dim(joined.buffer, part.buffer, joined.length, axis)
        joined = Growing(buffer, joined.length + part.length, axis)
    return [joined]


def _shape(node: Node, inputs: list[Value]) -> list[Value] | None:
    (x,) = inputs
    if not isinstance(x, Growing):
        return None
    sizes = x.shape[node.attributes.get("start") : node.attributes.get("end")]
    if None not in sizes:
        return [np.array(sizes, np.int64)]
    return [jnp.array([x.length if size is None else size for size in sizes], jnp.int64)]


def _sum(node: Node, inputs: list[Value]) -> list[Value] | None:
    x, *rest = inputs
    if not isinstance(x, Growing) or not known(*rest):
        return None
    axes = rest[0] if rest and rest[0] is not None else node.attributes.get("axes", ())
    everything = not np.size(axes) and not node.attributes.get("noop_with_empty_axes")
    if not everything and x.axis not in axes_of(axes, x.ndim):
        return None
    return apply(node, [jnp.where(x.valid(), x.buffer, jnp.zeros((), x.dtype)), *rest])


def _prefix(node: Node, inputs: list[Value]) -> list[Value] | None:
    """A Slice from the start of one axis to a run-time end, which is how a cache is rolled back."""
    if len(inputs) < 3:
        return None
    x, starts, ends = inputs[:3]
    axes, steps = [*inputs, None, None][3:5]
    if (known(ends) and not isinstance(x, Growing)) or isinstance(ends, Growing) or not known(starts, axes, steps):
        return None
    if ints(starts) != [0] or (steps is not None and ints(steps) != [1]):
        return None
    x = growing(x, 0 if axes is None else axes_of(axes, x.ndim)[0])
    end = jnp.asarray(ends, jnp.int64).reshape(())
    return [replace(x, length=jnp.clip(jnp.where(end < 0, end + x.length, end), 0, x.length))]


def _attention(node: Node, inputs: list[Value]) -> list[Value] | None:
    """GroupQueryAttention takes its lengths as data. Its present has the longer of the past and total lengths."""
    if len(inputs) < 7 or inputs[3] is None or inputs[4] is None or node.attributes.get("sliding_window_cache"):
        return None
    pasts, total, others = inputs[3:5], inputs[6], [*inputs[:3], *inputs[5:]]
    if _any_growing(others) or any(node.outputs[3:]) or (known(total) and not _any_growing(pasts)):
        return None
    key, value = (growing(past, 2) for past in pasts)
    capacity = max(key.capacity + inputs[0].shape[1], value.capacity)
    buffers = [past.resized(capacity).buffer for past in (key, value)]
    attended, *presents = apply(node, [*inputs[:3], *buffers, *inputs[5:]])
    length = jnp.clip(jnp.asarray(total, jnp.int64).reshape(()), key.length, capacity)
    return [attended, *(None if present is None else Growing(present, length, 2) for present in presents)]


_RULES: dict[str, Callable[[Node, list[Value]], list[Value] | None]] = {
    "Cast": _elementwise,
    "Concat": _concat,
    "GroupQueryAttention": _attention,
    "Identity": _elementwise,
    "ReduceSum": _sum,
    "Shape": _shape,
    "Slice": _prefix,
}
ALLOWED_USES = (
    "Concat and ReduceSum along that axis, a Slice that keeps a prefix of it, Shape, Cast, Identity, "
    "and the past of GroupQueryAttention"
)
