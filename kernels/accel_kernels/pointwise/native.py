"""The norm and the gated activation through native.cc."""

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


def gated_activation(gate: jax.Array, up: jax.Array | None, *, activation: str) -> jax.Array:
    out = jax.ShapeDtypeStruct((len(gate), gate.shape[1] // (2 if up is None else 1)), gate.dtype)
    return native.call("gated_activation", out, [gate, up], activation=list(ACTIVATIONS).index(activation))
