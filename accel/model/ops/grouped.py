"""Operators whose rows pick their own matrices: experts with their router, and LoRA's update."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

import accel_kernels as kernels
from accel.model.ops.base import ForwardPass, LayerWeight, Partition, Rewrite, on_every_device
from accel.model.stores import AXIS
from accel.model.weights import FLOAT, HALVES, Weight
from accel.package.graph import Node
from accel.tracer.ops.experts import choose_experts
from accel_kernels import panels
from accel_kernels.backend import TRITON

BY_OUTPUTS, BY_INPUTS = PartitionSpec(None, AXIS), PartitionSpec(None, None, AXIS)  # of (groups, N, K), or (T, k, K)


def choose(state: ForwardPass, node: Node, logits: jax.Array, mixing: jax.Array | None) -> list[jax.Array]:
    logits, mixing = jax.tree.map(lambda x: x.reshape(len(x), -1), (logits, mixing))
    return list(choose_experts(logits, mixing, node.attributes["k"], node.attributes["normalise"]))


def gate(state: ForwardPass, node: Node, first: jax.Array, third: jax.Array | None) -> list[jax.Array]:
    return [node.attributes["gating"](first, third)]


def _live_groups(state: ForwardPass, name: str) -> jax.Array:
    """(rows, k) the ids in the value `name`. Padding gets none, so that it costs nothing."""
    ids = state.rows_of(name)
    ids = ids.reshape(len(ids), -1).astype(jnp.int32)
    return ids if state.live_rows is None else jnp.where(jnp.arange(len(ids))[:, None] < state.live_rows, ids, -1)


def _routes(state: ForwardPass, name: str, num_groups: int) -> kernels.Routes:
    """Sorted once, for all the products that read these ids."""
    if (key := f"{name}/routes{num_groups}") not in state.values:
        route = partial(kernels.route, num_groups=num_groups, backend=state.model.backend)
        state.values[key] = on_every_device(route, state.model.mesh)(_live_groups(state, name))
    return state.values[key]


def multiply(state: ForwardPass, node: Node, x: jax.Array, matrix: Any, bias: Any, _: Any, *rest: Any) -> list[Any]:
    """Each token's product with each of its groups' matrices, or with `shares` the weighted sum of those."""
    (shares, *quantisation), attributes, model = rest, node.attributes, state.model
    ids, dtype = _live_groups(state, node.inputs[3]), x.dtype
    x = state.rows_of(node.inputs[0]).reshape(len(ids), -1, attributes["depth"])
    x = x[:, 0] if x.shape[1] < ids.shape[1] else x
    bits, block_size = attributes.get("codes", (0, 0))
    layout: dict[str, Any] = {"bits": bits, "block_size": block_size}

    def mixed(y: jax.Array, shares: jax.Array | None) -> jax.Array:
        return y if shares is None else (y.astype(FLOAT) * shares.reshape(*y.shape[:2], 1).astype(FLOAT)).sum(1)

    if "panels" in attributes:
        index, options = (matrix.index, matrix.options) if isinstance(matrix, LayerWeight) else (0, (matrix,))
        y = mixed(panels.grouped_matmul(x, options, attributes["panels"][1], ids, index=index, **layout), shares)
    else:
        if not bits or (model.dtype in HALVES and model.backend in TRITON):
            x = x.astype(model.dtype if bits else matrix.dtype)
        spec, whole = state.partition.get(node.inputs[1], PartitionSpec()), PartitionSpec()

        def product(x: jax.Array, weights: Any, routes: kernels.Routes, shares: Any) -> jax.Array:
            y = mixed(
                kernels.grouped_matmul(x, weights[0], routes, *weights[1:], **layout, backend=model.backend), shares
            )
            return lax.psum(y, AXIS) if spec == BY_INPUTS else y

        run: Any = product
        if model.mesh is not None:
            inputs = PartitionSpec(*[None] * (x.ndim - 1), AXIS) if spec == BY_INPUTS else whole
            outputs = PartitionSpec(*[None] * (2 if shares is None else 1), AXIS) if spec == BY_OUTPUTS else whole
            specs = {"in_specs": (inputs, spec, whole, whole), "out_specs": outputs}
            run = jax.shard_map(product, mesh=model.mesh, check_vma=False, **specs)  # type: ignore[call-overload]
        y = run(x, (matrix, *quantisation), _routes(state, node.inputs[3], len(matrix)), shares)
    if bias is not None:
        y = y + mixed(jnp.asarray(bias)[ids], shares)
    return [y.astype(dtype).reshape(len(ids), *attributes["shape"])]


def add_low_rank(state: ForwardPass, node: Node, y: jax.Array, x: jax.Array, *factors: jax.Array) -> list[jax.Array]:
    down, up, layer, _ = factors
    rows, routes = len(y), _routes(state, node.inputs[-1], up.shape[1])
    options: dict[str, Any] = {"layer": layer, "widths": node.attributes["parts"], "backend": state.model.backend}
    return [
        kernels.add_low_rank(y.reshape(rows, -1), x.reshape(rows, -1), down, up, routes, **options).reshape(y.shape)
    ]


def to_panels(node: Node, weights: Mapping[str, Weight]) -> Rewrite:
    """Lays each group's matrix out as that of a plain product is."""
    x, name, bias, ids, shares, *quantisation = node.inputs
    matrix, depth = weights[name], node.attributes["depth"]
    groups, width = matrix.shape[:2]
    arguments: tuple[Any, ...]
    if "codes" in node.attributes:
        (bits, block_size), (scales, zeros) = node.attributes["codes"], map(weights.get, quantisation)
        one = panels.quantised_like(math.ceil(depth / block_size), width, bits, block_size, zeros is not None)
        function, arguments = _pack_quantised, (matrix, scales, zeros, bits)
    else:
        dtype = next((dtype for dtype in (matrix.dtype, matrix.stored) if dtype in HALVES), FLOAT)
        one, function, arguments = panels.packed_like(depth, width, dtype), _pack, (matrix, dtype)  # type: ignore[assignment]
    packed = replace(node, inputs=(x, f"{name}/panels", bias, ids, shares, "", "")).with_attributes(
        panels=(depth, width)
    )
    return packed, {packed.inputs[1]: Weight.made_by(function, (groups, *one.shape), one.dtype, *arguments)}


def _pack(matrices: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.stack([panels.pack(matrix.T, dtype) for matrix in matrices])


def _pack_quantised(codes: np.ndarray, scales: np.ndarray, zeros: Any, bits: int) -> np.ndarray:
    parts = zip(codes, scales, [None] * len(codes) if zeros is None else zeros, strict=True)
    return np.stack([panels.pack_quantised(*own, bits) for own in parts])


def by_outputs_or_inputs(node: Node, weights: Mapping[str, Weight], sharded: set[str], devices: int) -> Partition:
    """Each device holds a slice of every expert, so all do equal work whatever the routing, and one sum follows."""
    x, matrix, _, _, _, *quantisation = node.inputs
    names = [matrix, *filter(None, quantisation)]
    depths = [weights[name].shape[2] for name in names]
    if x in sharded and len(set(depths)) == 1 and depths[0] % devices == 0:  # packed zero points cannot be cut so
        return dict.fromkeys(names, BY_INPUTS), False
    if weights[matrix].shape[1] % devices == 0:
        return dict.fromkeys(names, BY_OUTPUTS), True
    return {}, False
