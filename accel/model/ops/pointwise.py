"""Operators that work on each row by itself."""

from __future__ import annotations

from typing import Any

import jax

import accel_kernels as kernels
from accel.model.ops.base import ForwardPass
from accel.model.probe.values import apply_to_reads
from accel.package.graph import Node


def for_each_row(state: ForwardPass, node: Node, *inputs: Any) -> list[Any]:
    """Runs any ONNX operator as the graph does for one token, mapped over the rows."""
    scope = {name: state.values[name] for name in node.reads}  # with those that a subgraph captures
    mapped = [name for name in node.reads if name in state.per_token]

    def one_token(*rows: Any) -> list[Any]:
        own = scope | dict(zip(mapped, rows, strict=True))
        return apply_to_reads(node, list(own.values()))

    return jax.vmap(one_token)(*(scope[name] for name in mapped)) if mapped else one_token()


def position(state: ForwardPass, node: Node) -> list[jax.Array]:
    shape = len(state.positions), *node.attributes["shape"]
    if node.attributes.get("by_axis") and "axes" in state.inputs:
        positions = state.inputs["axes"].reshape(shape)
    else:
        positions = jax.lax.broadcast_in_dim(state.positions + node.attributes["offset"], shape, (0,))
    return [positions.astype(jax.dtypes.canonicalize_dtype(node.attributes["dtype"]))]


def add_norm(state: ForwardPass, node: Node, x: jax.Array, residual: jax.Array, weight: jax.Array) -> list[jax.Array]:
    """The norm of a sum, and the sum. Its casts cancel those of 16-bit products beside it, which would be launches."""
    before, after = node.attributes.get("products", (x.dtype, x.dtype))
    normed, total = kernels.add_rms_norm(
        x.astype(before), residual, weight, eps=node.attributes["epsilon"], dtype=after, backend=state.model.backend
    )
    return [normed.astype(x.dtype), total]


def gate(state: ForwardPass, node: Node, *inputs: Any) -> list[jax.Array]:
    return [kernels.gated_activation(*inputs, activation=node.attributes["activation"], backend=state.model.backend)]
