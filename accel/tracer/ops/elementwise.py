"""Arithmetic, comparison, logic and bit operators."""

from functools import reduce
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.tracer.registry import operator
from accel.tracer.values import Array, convert, is_float, known, namespace, widen

# Operators that are exactly a function which NumPy and jax.numpy both have.
_UNARY = {
    "Abs": "abs", "Acos": "arccos", "Acosh": "arccosh", "Asin": "arcsin", "Asinh": "arcsinh", "Atan": "arctan",
    "Atanh": "arctanh", "BitwiseNot": "invert", "Ceil": "ceil", "Cos": "cos", "Cosh": "cosh", "Exp": "exp",
    "Expm1": "expm1", "Floor": "floor", "IsNaN": "isnan", "Log": "log", "Log1p": "log1p", "Neg": "negative",
    "Not": "logical_not", "Reciprocal": "reciprocal", "Round": "rint", "Sign": "sign", "Sin": "sin", "Sinh": "sinh",
    "Sqrt": "sqrt", "Tan": "tan", "Tanh": "tanh",
}  # fmt: skip
_BINARY = {
    "Add": "add", "And": "logical_and", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor", "Equal": "equal", "Greater": "greater", "GreaterOrEqual": "greater_equal",
    "Less": "less", "LessOrEqual": "less_equal", "Mul": "multiply", "Or": "logical_or", "Sub": "subtract",
    "Xor": "logical_xor",
}  # fmt: skip
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}


def _register(name: str, function: str) -> None:
    def unary(x: Array) -> Array:
        return getattr(namespace(x), function)(x)

    def binary(a: Array, b: Array) -> Array:
        return getattr(namespace(a, b), function)(a, b)

    def variadic(*data: Array) -> Array:
        return reduce(binary, data)

    operator(name, numpy=True)(unary if name in _UNARY else binary if name in _BINARY else variadic)


for _name, _function in (_UNARY | _BINARY | _VARIADIC).items():
    _register(_name, _function)


@operator(numpy=True)
def Div(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return namespace(a, b).divide(a, b)
    if known(a, b):  # integers round towards zero
        _check_divisor(b)
        return (a - np.fmod(a, b)) // b
    return lax.div(*_alike(a, b))


@operator(numpy=True)
def Mod(a: Array, b: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    if known(a, b) and not is_float(b.dtype):
        _check_divisor(b)
    xp = namespace(a, b)
    remainder = xp.fmod(a, b) if fmod else xp.mod(a, b)
    return xp.copysign(remainder, b) if is_float(a.dtype) and not fmod else remainder


@operator(numpy=True)
def Pow(x: Array, y: Array) -> Array:
    if not known(x) and known(y) and y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3, 4):
        return lax.integer_pow(x, int(y.item()))
    xp = namespace(x, y)
    if is_float(x.dtype):
        base = widen(x)
        return convert(xp.power(base, convert(y, base.dtype)), x.dtype)
    if is_float(y.dtype):
        return convert(xp.power(convert(x, np.float64), convert(y, np.float64)), x.dtype)
    power = xp.power(x, convert(xp.abs(y), x.dtype))
    return xp.where((y < 0) & (xp.abs(x) != 1), xp.zeros((), power.dtype), power)  # 1 / power, truncated


@operator(numpy=True)
def Mean(*data: Array) -> Array:
    return convert(reduce(namespace(*data).add, map(widen, data)) / len(data), data[0].dtype)


@operator(numpy=True)
def BitShift(x: Array, y: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    xp = namespace(x, y)
    return xp.left_shift(x, y) if direction == "LEFT" else xp.right_shift(x, y)


@operator(numpy=True)
def Clip(x: Array, low: Array = None, high: Array = None) -> Array:
    xp = namespace(x, low, high)
    x = x if low is None else xp.maximum(x, low.reshape(()))
    return x if high is None else xp.minimum(x, high.reshape(()))


@operator(numpy=True)
def IsInf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = widen(x)
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


@operator(numpy=True)
def Where(condition: Array, x: Array, y: Array) -> Array:
    return namespace(condition, x, y).where(condition, x, y)


def _alike(a: Array, b: Array) -> list[Array]:
    dtype = jnp.promote_types(a.dtype, b.dtype)
    return jnp.broadcast_arrays(convert(a, dtype), convert(b, dtype))


def _check_divisor(b: np.ndarray) -> None:
    if not b.all():
        raise ValueError("integer division by zero")
