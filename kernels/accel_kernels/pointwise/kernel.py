"""The norm and the gated activation as Triton kernels. Each reads its inputs once."""

# ruff: noqa: ANN001, ANN201
import functools
from typing import Any

import jax
import triton
import triton.language as tl

from accel_kernels.backend import Backend
from accel_kernels.launch import launch
from accel_kernels.settings import lookup


@triton.jit
def add_and_normalise(
    x_ptr, residual_ptr, weight_ptr, normed_ptr, total_ptr, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """Grid: rows. A row stays in registers."""
    columns = tl.arange(0, BLOCK)
    live, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(x_ptr + offsets, mask=live, other=0.0)
    residual = tl.load(residual_ptr + offsets, mask=live, other=0.0)
    weight = tl.load(weight_ptr + columns, mask=live, other=0.0)
    total = (x.to(tl.float32) + residual.to(tl.float32)).to(residual.dtype)
    tl.store(total_ptr + offsets, total, mask=live)
    wide = total.to(tl.float32)
    # The `where` changes no value. Fused into the sum, the square would round differently in each lane.
    squares = tl.where(wide != 0, wide * wide, 0.0)
    normed = wide * tl.rsqrt(tl.sum(squares) / WIDTH + eps) * weight.to(tl.float32)
    tl.store(normed_ptr + offsets, normed, mask=live)


@triton.jit
def activate_and_gate(gate_ptr, up_ptr, out_ptr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: (rows, blocks of columns). Without `up_ptr`, a row of `gate_ptr` holds both halves."""
    row = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if up_ptr is None:
        gates = gate_ptr + 2 * row + columns
        ups = gates + WIDTH
    else:
        gates = gate_ptr + row + columns
        ups = up_ptr + row + columns
    gate = tl.load(gates, mask=columns < WIDTH).to(tl.float32)
    up = tl.load(ups, mask=columns < WIDTH).to(tl.float32)
    if ACTIVATION == "silu":
        gate *= tl.sigmoid(gate)
    elif ACTIVATION == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z), and the constant is 2 sqrt(2 / pi)
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        tl.static_assert(ACTIVATION == "relu")
        gate = tl.where(gate < 0, 0.0, gate)
    tl.store(out_ptr + row + columns, gate * up, mask=columns < WIDTH)


@functools.partial(jax.jit, static_argnames=("eps", "dtype", "backend"))
def add_rms_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, eps: float, dtype: Any, backend: Backend
) -> tuple[jax.Array, ...]:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    arrays: dict[str, Any] = {
        "x_ptr": x,
        "residual_ptr": residual,
        "weight_ptr": weight,
        "normed_ptr": jax.ShapeDtypeStruct(x.shape, dtype),
        "total_ptr": jax.ShapeDtypeStruct(x.shape, residual.dtype),
    }
    tiles = lookup("add_rms_norm", width=block)
    return launch(add_and_normalise, (rows,), backend, tiles, **arrays, eps=eps, WIDTH=width, BLOCK=block)


@functools.partial(jax.jit, static_argnames=("activation", "backend"))
def gated_activation(gate: jax.Array, up: jax.Array | None, *, activation: str, backend: Backend) -> jax.Array:
    rows, width = len(gate), gate.shape[1] // (2 if up is None else 1)
    tiles = lookup("gated_activation", itemsize=gate.dtype.itemsize)
    grid = rows, triton.cdiv(width, tiles["block"])
    arrays: dict[str, Any] = {
        "gate_ptr": gate,
        "up_ptr": up,
        "out_ptr": jax.ShapeDtypeStruct((rows, width), gate.dtype),
    }
    constants: dict[str, Any] = {"WIDTH": width, "ACTIVATION": activation, "BLOCK": tiles["block"]}
    return launch(activate_and_gate, grid, backend, tiles, **arrays, **constants)[0]
