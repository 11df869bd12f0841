"""Resize, one axis at a time: each output is a weighted sum of a few inputs, with weights known while tracing."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from accel.tracer.ops.indexing import Gather
from accel.tracer.registry import operator
from accel.tracer.values import Array, Static, along, axes_of, convert, is_float, namespace, widen

_Transformation = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
]
_ROUND: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operator(since=11, numpy=True)
def Resize(
    x: Array,
    roi: Static | None = None,
    scales: Static | None = None,
    sizes: Static | None = None,
    *,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: _Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Array:
    xp, chosen = namespace(x), axes_of(axes or range(x.ndim), x.ndim)
    old = np.array([x.shape[axis] for axis in chosen])
    new, factors = _targets(old, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T.tolist() if crops and roi is not None and roi.size else [(0, 1)] * len(chosen)

    y = x if mode == "nearest" else widen(x) if is_float(x.dtype) else convert(x, np.float32)
    outside = np.zeros((), bool)
    for axis, size, count, factor, region in zip(chosen, old, new, factors, regions, strict=True):
        if count == size and factor == 1 and tuple(region) == (0, 1):
            continue
        source = _sources(coordinate_transformation_mode, size, count, factor, region)
        outside = outside | along((source < 0) | (source > size - 1), axis, x.ndim)
        if mode == "nearest":
            # Rounded first, so that a position that is exactly on a boundary stays on it.
            y = Gather(y, np.clip(_ROUND[nearest_mode](source.round(9)), 0, size - 1).astype(np.int32), axis=axis)
            continue
        taps, weights = _taps(source, mode, min(factor, 1) if antialias else 1, cubic_coeff_a)
        weights = weights * ((taps >= 0) & (taps < size)) if exclude_outside else weights
        weights = (weights / weights.sum(1, keepdims=True)).astype(y.dtype)
        samples = Gather(y, np.clip(taps, 0, size - 1), axis=axis)  # (..., count, taps, ...)
        y = (samples * weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))).sum(axis + 1)
    if y.dtype != x.dtype and not is_float(x.dtype):
        y = xp.clip(xp.rint(y), float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max))
    y = convert(y, x.dtype)
    return xp.where(outside, np.asarray(extrapolation_value).astype(x.dtype), y) if crops else y


def _targets(
    old: np.ndarray, scales: np.ndarray | None, sizes: np.ndarray | None, policy: str
) -> tuple[np.ndarray, np.ndarray]:
    """The new size and the scale factor of each axis."""
    if sizes is None or not sizes.size:
        if scales is None or not scales.size:
            raise ValueError("either scales or sizes is needed")
        return np.floor(old.astype(np.float32) * scales).astype(int), scales.astype(np.float64)
    if policy == "stretch":
        return sizes, sizes / old
    factor = (sizes / old).min() if policy == "not_larger" else (sizes / old).max()
    return np.floor(factor * old + 0.5).astype(int), np.full(len(old), factor)


def _sources(transformation: str, size: int, count: int, factor: float, region: tuple[float, float]) -> np.ndarray:
    """Where in the input each of `count` outputs lies."""
    at = np.arange(count, dtype=np.float64)
    match transformation:
        case "asymmetric":
            return at / factor
        case "align_corners":
            return at * (size - 1) / max(count - 1, 1)
        case "tf_crop_and_resize":
            start, end = region
            return (start + (end - start) * (at / (count - 1) if count > 1 else at + 0.5)) * (size - 1)
        case "pytorch_half_pixel" if count == 1:
            return at
        case "half_pixel_symmetric":
            return (at + 0.5) / factor - 0.5 + (size - count / factor) / 2
    return (at + 0.5) / factor - 0.5


def _taps(source: np.ndarray, mode: str, sharpness: float, a: float) -> tuple[np.ndarray, np.ndarray]:
    """The inputs near each source position and their weights, both (outputs, taps). A low sharpness antialiases."""
    radius = int(np.ceil((1 if mode == "linear" else 2) / sharpness))
    taps = np.floor(source).astype(np.int32)[:, None] + np.arange(1 - radius, radius + 1, dtype=np.int32)
    d = np.abs(taps - source[:, None]) * sharpness
    if mode == "linear":
        return taps, np.maximum(1 - d, 0)
    return taps, np.select([d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)])
