"""Convolution and pooling over (batch, channels, *spatial)."""

import itertools
import math
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.package.graph import Node
from accel.tracer.ops.linear import accumulation
from accel.tracer.registry import operator, wants
from accel.tracer.values import Array, along, convert, is_float, widen

_AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
_Sizes = tuple[int, ...]


class _Axis(NamedTuple):
    """How a window moves along one spatial axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def padded_by(self, total: int, auto_pad: str) -> "_Axis":
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)

    def rounded_up(self) -> "_Axis":
        """Padded further so that a last, partial window counts, unless it would start in the padding."""
        last = -(-(self.size + self.before + self.after - self.span) // self.stride) * self.stride
        last -= self.stride if last >= self.size + self.before else 0
        return self._replace(after=last + self.span - self.size - self.before)


def _axes(x: Array, kernel: _Sizes, strides: _Sizes, dilations: _Sizes, pads: _Sizes, auto_pad: str) -> list[_Axis]:
    rank = x.ndim - 2
    pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * rank
    columns = (x.shape[2:], kernel, strides or (1,) * rank, dilations or (1,) * rank, pads[:rank], pads[rank:])
    if any(len(column) != rank for column in columns):
        raise ValueError(f"the kernel, strides, dilations and pads must each cover {rank} spatial axes")
    axes = [_Axis(*row) for row in zip(*columns, strict=True)]
    if auto_pad.startswith("SAME"):
        return [a.padded_by(max(0, (a.size - 1) // a.stride * a.stride + a.span - a.size), auto_pad) for a in axes]
    return axes


def _convolve(x: Array, w: Array, bias: Array, **geometry: Any) -> Array:
    dtype = jnp.result_type(x, w)
    # Widened, since JAX has no gradient for a convolution whose result is wider than its operands.
    x, w = (widen(convert(operand, dtype)) for operand in (x, w))
    y = lax.conv_general_dilated(x, w, **geometry, **accumulation(x, w))
    return convert(y if bias is None else y + along(widen(bias), 1, y.ndim), dtype)


@operator()
def Conv(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: _Sizes = (),
    group: int = 1,
    kernel_shape: _Sizes = (),
    pads: _Sizes = (),
    strides: _Sizes = (),
) -> Array:
    axes = _axes(x, kernel_shape or w.shape[2:], strides, dilations, pads, auto_pad)
    return _convolve(
        x,
        w,
        bias,
        window_strides=[a.stride for a in axes],
        padding=[(a.before, a.after) for a in axes],
        rhs_dilation=[a.dilation for a in axes],
        feature_group_count=group,
    )


@operator(since=11)
def ConvTranspose(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: _Sizes = (),
    group: int = 1,
    kernel_shape: _Sizes = (),
    output_padding: _Sizes = (),
    output_shape: _Sizes = (),
    pads: _Sizes = (),
    strides: _Sizes = (),
) -> Array:
    axes = _axes(x, kernel_shape or w.shape[2:], strides, dilations, pads, auto_pad)
    padding = []
    for i, (a, extra) in enumerate(zip(axes, output_padding or (0,) * len(axes), strict=True)):
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[i - len(axes)] if output_shape else a.size * a.stride
            surplus = (a.size - 1) * a.stride + a.span + extra - wanted
            a, extra = a.padded_by(max(surplus, 0), auto_pad), extra - min(surplus, 0)
        padding.append((a.span - 1 - a.before, a.span - 1 - a.after + extra))
    # (in, out / group, *kernel) to the mirrored (out, in / group, *kernel) of the equivalent convolution
    w = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)
    w = jnp.flip(w.reshape(-1, *w.shape[2:]), tuple(range(2, x.ndim)))
    return _convolve(
        x,
        w,
        bias,
        window_strides=[1] * len(axes),
        padding=padding,
        lhs_dilation=[a.stride for a in axes],
        rhs_dilation=[a.dilation for a in axes],
        feature_group_count=group,
    )


def _pad(x: Array, axes: list[_Axis], fill: Any) -> Array:
    widths = [(0, 0, 0)] * (x.ndim - len(axes)) + [(a.before, a.after, 0) for a in axes]
    return lax.pad(x, np.asarray(fill, x.dtype), widths)


def _pool(x: Array, axes: list[_Axis], identity: Any, combine: Any) -> Array:
    ones = [1] * (x.ndim - len(axes))
    return lax.reduce_window(
        _pad(x, axes, identity),
        np.asarray(identity, x.dtype),
        combine,
        window_dimensions=ones + [a.kernel for a in axes],
        window_strides=ones + [a.stride for a in axes],
        window_dilation=ones + [a.dilation for a in axes],
        padding="VALID",
    )


@operator()
def AveragePool(
    x: Array,
    *,
    kernel_shape: _Sizes,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: _Sizes = (),
    pads: _Sizes = (),
    strides: _Sizes = (),
) -> Array:
    stated = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    axes = [a.rounded_up() for a in stated] if ceil_mode else stated
    total = _pool(widen(x), axes, 0, lax.add)
    counts = np.ones((), total.dtype)
    for a, windows in zip(stated, total.shape[2:], strict=True):
        cells = np.arange(windows)[:, None] * a.stride + np.arange(a.kernel) * a.dilation - a.before
        low, high = (-a.before, a.size + a.after) if count_include_pad else (0, a.size)
        counts = counts[..., None] * ((low <= cells) & (cells < high)).sum(1, dtype=counts.dtype)
    return convert(total / counts, x.dtype)


@operator()
def MaxPool(
    x: Array,
    *,
    kernel_shape: _Sizes,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: _Sizes = (),
    pads: _Sizes = (),
    storage_order: int = 0,
    strides: _Sizes = (),
    node: Node,
) -> tuple[Array, Array]:
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    axes = [a.rounded_up() for a in axes] if ceil_mode else axes
    lowest = -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    y = _pool(x, axes, lowest, lax.max)
    if not wants(node, 1):
        return y, None
    cells = np.arange(math.prod(x.shape[2:]), dtype=np.int32).reshape(x.shape[2:], order="F" if storage_order else "C")
    planes = jnp.arange(math.prod(x.shape[:2]), dtype=np.int32).reshape(*x.shape[:2], *[1] * len(axes)) * cells.size
    values, numbers, found = _pad(x, axes, lowest), _pad(planes + cells, axes, -1), jnp.full(y.shape, -1, np.int32)
    for offsets in itertools.product(*(range(0, a.span, a.dilation) for a in axes)):  # the first maximum wins
        moves = zip(offsets, axes, y.shape[2:], strict=True)
        window = (..., *(slice(offset, offset + (n - 1) * a.stride + 1, a.stride) for offset, a, n in moves))
        found = jnp.where((found < 0) & (values[window] == y), numbers[window], found)
    return y, convert(found, np.int64)


@operator()
def GlobalAveragePool(x: Array) -> Array:
    return convert(jnp.mean(widen(x), tuple(range(2, x.ndim)), keepdims=True), x.dtype)


@operator()
def GlobalMaxPool(x: Array) -> Array:
    return jnp.max(x, tuple(range(2, x.ndim)), keepdims=True)
