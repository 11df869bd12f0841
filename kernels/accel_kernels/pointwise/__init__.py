"""The norms and the activation between a layer's matrix products."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from accel_kernels.arguments import FLOATS, check_array, check_positive
from accel_kernels.backend import Backend, resolve
from accel_kernels.pointwise import native, reference
from accel_kernels.rows import check_any_rank, over_rows


def add_rms_norm(
    x: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    *,
    eps: float,
    dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> tuple[jax.Array, jax.Array]:
    """The RMS norm of `x + residual` [..., H] times `weight` [H], and that sum. One launch, where XLA makes two.

    The sum is rounded to the type of `residual`, which is that of `x` or float32. The norm of it is computed in
    float32 and rounded to `dtype`, by default the same type.
    """
    backend = resolve(backend)
    check_any_rank("x", x)
    check_array("residual", residual, x.shape, sorted({x.dtype.name, "float32"}))
    if (dtype := jnp.dtype(residual.dtype if dtype is None else dtype)).name not in FLOATS:
        raise TypeError(f"dtype must be {' or '.join(FLOATS)}, got {dtype.name}")
    check_array("weight", weight, x.shape[-1:], FLOATS)
    eps = check_positive("eps", eps, or_zero=True)
    if backend in ("xla", "reference"):
        return reference.add_rms_norm(x, residual, weight, eps, dtype)
    rows = [array.reshape(-1, x.shape[-1]) for array in (x, residual)]
    normed, total = over_rows(_kernel("add_rms_norm", backend, eps=eps, dtype=dtype), rows, [weight])
    return normed.reshape(x.shape), total.reshape(x.shape)


def add_layer_norm(
    x: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    eps: float,
    center: bool = True,
    return_sum: bool = False,
    live_rows: int | jax.Array | None = None,
    backend: Backend = "auto",
) -> tuple[jax.Array, jax.Array | None]:
    """The layer norm of `x + residual` (rows, H), times `weight` plus `bias`; and with `return_sum` that sum.

    All arithmetic is float32, and the results have the type of `x`. Without `center` it is an RMS norm. Rows from
    `live_rows` on get zeros, and on a CPU cost nothing. Only `native` has a kernel; other backends leave it to XLA.
    """
    backend = resolve(backend)
    check_array("x", x, ("rows", "width"), FLOATS)
    check_array("weight", weight, x.shape[1:], FLOATS)
    if residual is not None:
        check_array("residual", residual, x.shape, FLOATS)
    if bias is not None:
        check_array("bias", bias, x.shape[1:], FLOATS)
    eps = check_positive("eps", eps, or_zero=True)
    live = jnp.asarray(len(x) if live_rows is None else live_rows, jnp.int32)
    if backend == "native":
        normed, total = native.add_layer_norm(x, residual, weight, bias, live, eps, center, return_sum)
    else:
        results = reference.add_layer_norm(x, residual, weight, bias, eps, center)
        normed, total = (jnp.where(jnp.arange(len(x))[:, None] < live, result, 0) for result in results)
    return normed, total if return_sum else None


def gated_activation(
    gate: jax.Array,
    up: jax.Array | None = None,
    *,
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu",
    backend: Backend = "auto",
) -> jax.Array:
    """`activation(gate) * up` for two arrays [..., F], computed in float32 and rounded to their type.

    Without `up`, `gate` is [..., 2F] and holds both, the gate first. `auto` means `xla` everywhere: XLA makes one
    launch of this as well, and may fuse it with its neighbours.
    """
    backend = resolve("xla" if backend == "auto" else backend)
    check_any_rank("gate", gate)
    if up is not None:
        check_array("up", up, gate.shape, (gate.dtype.name,))
    elif gate.shape[-1] % 2:
        raise ValueError(f"gate must have an even last axis when it holds `up` too, got shape {gate.shape}")
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(reference.ACTIVATIONS)}; got {activation!r}")
    if backend in ("xla", "reference"):
        return reference.gated_activation(gate, up, activation)
    rows = [None if array is None else array.reshape(-1, gate.shape[-1]) for array in (gate, up)]
    gated = over_rows(_kernel("gated_activation", backend, activation=activation), rows)
    return gated.reshape(*gate.shape[:-1], -1)


def _kernel(name: str, backend: Backend, **settings: Any) -> Any:
    if backend == "native":
        return functools.partial(getattr(native, name), **settings)
    from accel_kernels.pointwise import kernel

    return functools.partial(getattr(kernel, name), backend=backend, **settings)
