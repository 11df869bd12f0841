"""The norm and the activation between a layer's matrix products. For both, `auto` is XLA's own fusion."""

import functools
from typing import Literal

import jax

from accel_kernels.backend import Backend, resolve
from accel_kernels.operands import over_rows, require
from accel_kernels.pointwise import reference


def add_rms_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, eps: float, backend: Backend = "auto"
) -> tuple[jax.Array, jax.Array]:
    """The RMS norm of `x + residual` [..., H] times `weight` [H], and that sum. Both have the type of `x`.

    The sum is rounded to that type first, and the norm is computed in float32.
    """
    backend = resolve("xla" if backend == "auto" else backend)
    require("x", x, None)
    require("residual", residual, x.shape, (x.dtype.name,))
    require("weight", weight, x.shape[-1:])
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more, got {eps!r}")
    if backend in ("xla", "reference"):
        return reference.add_rms_norm(x, residual, weight, float(eps))
    from accel_kernels.pointwise import kernel

    rows = [array.reshape(-1, x.shape[-1]) for array in (x, residual)]
    normed, total = over_rows(functools.partial(kernel.add_rms_norm, eps=float(eps), backend=backend), rows, [weight])
    return normed.reshape(x.shape), total.reshape(x.shape)


def gated_activation(
    gate: jax.Array,
    up: jax.Array | None = None,
    *,
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu",
    backend: Backend = "auto",
) -> jax.Array:
    """`activation(gate) * up` for two arrays [..., F], computed in float32 and rounded to their type.

    Without `up`, `gate` is [..., 2F] and holds both, the gate first.
    """
    backend = resolve("xla" if backend == "auto" else backend)
    require("gate", gate, None)
    if up is not None:
        require("up", up, gate.shape, (gate.dtype.name,))
    elif gate.shape[-1] % 2:
        raise ValueError(f"gate must have an even last axis when it holds `up` too, got shape {list(gate.shape)}")
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(reference.ACTIVATIONS)}; got {activation!r}")
    if backend in ("xla", "reference"):
        return reference.gated_activation(gate, up, activation)
    from accel_kernels.pointwise import kernel

    rows = [None if array is None else array.reshape(-1, gate.shape[-1]) for array in (gate, up)]
    gated = over_rows(functools.partial(kernel.gated_activation, activation=activation, backend=backend), rows)
    return gated.reshape(*gate.shape[:-1], -1)
