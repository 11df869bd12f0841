"""Normalisations. All compute in at least float32, whatever `stash_type` allows, and round once."""

from typing import Literal

import jax.numpy as jnp
from jax import lax

from accel.package.graph import Node
from accel.tracer.registry import MICROSOFT, operator, wants
from accel.tracer.values import Array, along, axis_of, convert, element_type, widen


def normalize(x: Array, axes: tuple[int, ...], epsilon: float, *, center: bool) -> tuple[Array, Array, Array]:
    """`x` at unit root mean square over `axes`, the mean that was taken off it (or None), and the factor."""
    x = jnp.asarray(widen(x))
    mean = jnp.mean(x, axes, keepdims=True) if center else None
    x = x if mean is None else x - mean
    factor = lax.rsqrt(jnp.mean(x * x, axes, keepdims=True) + epsilon)
    return x * factor, mean, factor


def _affine(x: Array, scale: Array, bias: Array = None) -> Array:
    return x * widen(scale) if bias is None else x * widen(scale) + widen(bias)


def _from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(axis_of(axis, x.ndim), x.ndim))


@operator()
def LayerNormalization(
    x: Array, scale: Array, bias: Array = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array, Array]:
    y, mean, factor = normalize(x, _from(axis, x), epsilon, center=True)
    stash = element_type(stash_type)
    return convert(_affine(y, scale, bias), x.dtype), convert(mean, stash), convert(factor, stash)


@operator()
@operator("SimplifiedLayerNormalization")  # onnxruntime's name for it, in the standard domain
@operator("SimplifiedLayerNormalization", domain=MICROSOFT)
def RMSNormalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    y, _, factor = normalize(x, _from(axis, x), epsilon, center=False)
    return convert(_affine(y, scale), scale.dtype), factor


@operator(domain=MICROSOFT)
def SkipLayerNormalization(
    x: Array, skip: Array, gamma: Array, beta: Array = None, bias: Array = None, *, epsilon: float = 1e-12, node: Node
) -> tuple[Array, ...]:
    return _add_and_normalize(x, skip, gamma, beta, bias, epsilon, node, center=True)


@operator(domain=MICROSOFT)
def SkipSimplifiedLayerNormalization(
    x: Array, skip: Array, gamma: Array, bias: Array = None, *, epsilon: float = 1e-12, node: Node
) -> tuple[Array, ...]:
    return _add_and_normalize(x, skip, gamma, None, bias, epsilon, node, center=False)


def _add_and_normalize(
    x: Array, skip: Array, gamma: Array, beta: Array, bias: Array, epsilon: float, node: Node, *, center: bool
) -> tuple[Array, ...]:
    total = jnp.add(widen(x), widen(skip))
    total = total if bias is None else total + widen(bias)
    y, mean, factor = normalize(total, (-1,), epsilon, center=center)
    if mean is None and wants(node, 1):
        mean = jnp.zeros_like(factor)
    return convert(_affine(y, gamma, beta), x.dtype), mean, factor, convert(total, x.dtype) if wants(node, 3) else None


@operator(since=9)
def BatchNormalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> Array:
    scale, bias, mean, variance = (along(widen(vector), 1, x.ndim) for vector in (scale, bias, mean, variance))
    return convert(_affine((widen(x) - mean) * lax.rsqrt(variance + epsilon), scale, bias), x.dtype)


@operator()
def InstanceNormalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    y, _, _ = normalize(x, _from(2, x), epsilon, center=True)
    return convert(_affine(y, along(scale, 1, x.ndim), along(bias, 1, x.ndim)), x.dtype)


@operator()
def GroupNormalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    groups = x.reshape(x.shape[0], num_groups, -1, *x.shape[2:])
    y, _, _ = normalize(groups, _from(2, groups), epsilon, center=True)
    # One scale and bias per channel, or before opset 21 per group.
    scale, bias = (vector.reshape(num_groups, -1, *[1] * (x.ndim - 2)) for vector in (scale, bias))
    return convert(_affine(y, scale, bias), x.dtype).reshape(x.shape)


@operator()
def LpNormalization(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    norm = jnp.linalg.norm(widen(x), p, axis, keepdims=True)
    return convert(widen(x) / jnp.where(norm == 0, 1, norm), x.dtype)
