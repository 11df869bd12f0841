"""Activations and softmax. All compute in at least float32."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from accel.tracer.ops.reduction import ArgMax
from accel.tracer.registry import MICROSOFT, operator
from accel.tracer.values import Array, along, axis_of, convert, namespace, widen


def _in_float32(function: Callable[..., Array]) -> Callable[..., Array]:
    @wraps(function)
    def widened(x: Array, *others: Array, **attributes: Any) -> Array:
        others = tuple(None if other is None else widen(other) for other in others)
        return convert(function(widen(x), *others, **attributes), x.dtype)

    return widened


def _sigmoid(x: Array) -> Array:
    xp = namespace(x)
    return lax.logistic(x) if xp is jnp else xp.exp(-xp.logaddexp(0, -x))


@operator(numpy=True)
def Relu(x: Array) -> Array:
    xp = namespace(x)
    return jax.nn.relu(x) if xp is jnp else xp.maximum(x, xp.zeros((), x.dtype))


@operator(numpy=True)
@_in_float32
def Sigmoid(x: Array) -> Array:
    return _sigmoid(x)


@operator(numpy=True)
@_in_float32
def Swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * _sigmoid(x if alpha == 1 else alpha * x)


@operator(domain=MICROSOFT, numpy=True)
def QuickGelu(x: Array, *, alpha: float = 1.702) -> Array:
    return Swish(x, alpha=alpha)


@operator(numpy=True)
@_in_float32
def SwiGLU(a: Array, b: Array, *, alpha: float = 1.0) -> Array:
    return Swish(a, alpha=alpha) * b


@operator()
@_in_float32
def Erf(x: Array) -> Array:
    return lax.erf(x)


@operator()
@operator(domain=MICROSOFT)
@_in_float32
def Gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    if approximate == "none":
        return jax.nn.gelu(x, approximate=False)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    return x * lax.logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


@operator()
@_in_float32
def GeGLU(a: Array, b: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return Gelu(a, approximate=approximate) * b


@operator(domain=MICROSOFT)
@_in_float32
def BiasGelu(x: Array, bias: Array) -> Array:
    return Gelu(x + bias)


@operator(domain=MICROSOFT)
@_in_float32
def FastGelu(x: Array, bias: Array = None) -> Array:
    return Gelu(x if bias is None else x + bias, approximate="tanh")


@operator(numpy=True)
@_in_float32
def LeakyRelu(x: Array, *, alpha: float = 0.01) -> Array:
    return namespace(x).where(x < 0, alpha * x, x)


@operator(since=7, numpy=True)
def PRelu(x: Array, slope: Array) -> Array:
    return namespace(x, slope).where(x < 0, slope * x, x)


@operator(numpy=True)
@_in_float32
def Elu(x: Array, *, alpha: float = 1.0) -> Array:
    xp = namespace(x)
    return xp.where(x > 0, x, alpha * xp.expm1(xp.minimum(x, 0)))


@operator(numpy=True)
@_in_float32
def Selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * Elu(x, alpha=alpha)


@operator(numpy=True)
@_in_float32
def HardSigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return namespace(x).clip(alpha * x + beta, 0, 1)


@operator(numpy=True)
@_in_float32
def HardSwish(x: Array) -> Array:
    return x * HardSigmoid(x, alpha=1 / 6)


@operator(numpy=True)
@_in_float32
def Softplus(x: Array) -> Array:
    return namespace(x).logaddexp(x, 0)


@operator(numpy=True)
@_in_float32
def Softsign(x: Array) -> Array:
    return x / (1 + abs(x))


@operator(numpy=True)
@_in_float32
def Mish(x: Array) -> Array:
    return x * namespace(x).tanh(Softplus(x))


@operator(since=13)
@_in_float32
def Softmax(x: Array, *, axis: int = -1) -> Array:
    return jax.nn.softmax(x, axis_of(axis, x.ndim))


@operator("Softmax")
@_in_float32
def _softmax_over_trailing_axes(x: Array, *, axis: int = 1) -> Array:
    return jax.nn.softmax(x, tuple(range(axis_of(axis, x.ndim), x.ndim)))


@operator(since=13)
@_in_float32
def LogSoftmax(x: Array, *, axis: int = -1) -> Array:
    shifted = x - lax.stop_gradient(jnp.max(x, axis, keepdims=True, initial=-jnp.inf))
    # The peak's own 1 stays out of the sum, so that a probability near 1 keeps its digits.
    peaks = shifted == 0
    ties = convert(peaks, x.dtype).sum(axis, keepdims=True) - 1
    return shifted - jnp.log1p(ties + (jnp.exp(shifted) - convert(peaks, x.dtype)).sum(axis, keepdims=True))


@operator(since=13, numpy=True)
def Hardmax(x: Array, *, axis: int = -1) -> Array:
    axis = axis_of(axis, x.ndim)
    positions = along(namespace(x).arange(x.shape[axis], dtype="int32"), axis, x.ndim)
    return convert(ArgMax(x, axis=axis) == positions, x.dtype)
