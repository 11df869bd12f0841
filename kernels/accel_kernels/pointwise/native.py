"""The norms and the gated activation through native.cc."""

import jax
from jax.typing import DTypeLike

from accel_kernels import native
from accel_kernels.pointwise.reference import ACTIVATIONS


def add_rms_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, eps: float, dtype: DTypeLike
) -> tuple[jax.Array, ...]:
    return tuple(
        native.call("add_rms_norm", [jax.ShapeDtypeStruct(x.shape, dtype), residual], [x, residual, weight], eps=eps)
    )


def add_layer_norm(
    x: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array,
    bias: jax.Array | None,
    live_rows: jax.Array,
    eps: float,
    center: bool,
    return_sum: bool,
) -> tuple[jax.Array, ...]:
    results = [x, x if return_sum else jax.ShapeDtypeStruct((0,), x.dtype)]
    return tuple(native.call("add_layer_norm", results, [x, residual, weight, bias, live_rows], eps=eps, center=center))


def gated_activation(gate: jax.Array, up: jax.Array | None, *, activation: str) -> jax.Array:
    out = jax.ShapeDtypeStruct((len(gate), gate.shape[1] // (2 if up is None else 1)), gate.dtype)
    return native.call("gated_activation", out, [gate, up], activation=list(ACTIVATIONS).index(activation))
