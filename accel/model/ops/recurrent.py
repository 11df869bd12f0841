"""Linear attention and the causal convolution: the states that they need, and their kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import accel_kernels as kernels
from accel.model.ops.base import ForwardPass, Partition, Rewrite, on_every_device
from accel.model.stores import RecurrentState
from accel.model.weights import HALVES, Weight
from accel.package import Decoder
from accel.package.graph import Node


def assign_states(
    calls: Sequence[Node], decoder: Decoder, dtype: np.dtype
) -> tuple[list[RecurrentState], dict[Node, Rewrite]]:
    """Gives each call a layer in the store of its state's shape."""
    members, rewrites = defaultdict[tuple[int, ...], list[str]](list), {}
    for node in calls:
        attributes = dict(node.attributes)
        cells = members[attributes["state"]]
        name = f"states{list(attributes['state'])}/layer{len(cells)}"  # a weight, as an attention call's layer is
        layer = Weight.of(np.array(len(cells), np.int32))
        cells.append(attributes.pop("cell"))
        rewrites[node] = replace(node, inputs=(*node.inputs, name), attributes=attributes), {name: layer}
    return [RecurrentState(tuple(cells), shape) for shape, cells in members.items()], rewrites


def on_each_device(node: Node, weights: Mapping[str, Weight], sharded: set[str], devices: int) -> Partition:
    return {}, False


def convolve(state: ForwardPass, node: Node, x: jax.Array, weight: Any, bias: Any, layer: Any) -> list[jax.Array]:
    def kernel(states: jax.Array, batch: Any, x: jax.Array, weight: jax.Array, bias: Any, layer: Any) -> Any:
        options = {name: node.attributes[name] for name in ("dilation", "silu")}
        return kernels.causal_conv(x, weight, states, batch, bias, layer=layer, backend=state.model.backend, **options)

    return [_update(state, node, kernel, x[:, 0, :, 0], jnp.asarray(weight)[:, 0], bias, layer).reshape(x.shape)]


def attend(state: ForwardPass, node: Node, *inputs: Any) -> list[jax.Array]:
    (heads, key_dim, value_dim), model, rows = node.attributes["state"], state.model, len(state.positions)
    shapes = (-1, key_dim), (-1, key_dim), (heads, value_dim), (heads, -1), (-1,)
    pairs = zip(node.inputs, shapes, strict=False)
    q, k, v, decay, beta = (state.rows_of(name).reshape(rows, *shape) if name else None for name, shape in pairs)
    beta = None if beta is None else jnp.broadcast_to(beta, (rows, heads))
    options: dict[str, Any] = {"scale": node.attributes["scale"], "backend": model.backend}
    options |= {"deterministic": model.deterministic, "allow_tf32": model.dtype in HALVES}

    def kernel(states: jax.Array, batch: Any, q: Any, k: Any, v: Any, decay: Any, beta: Any, layer: Any) -> Any:
        return kernels.linear_attention(q, k, v, states, batch, decay, beta, layer=layer, **options)

    return [_update(state, node, kernel, q, k, v, decay, beta, inputs[-1]).reshape(rows, 1, 1, -1)]


def _update(state: ForwardPass, node: Node, kernel: Callable[..., Any], *inputs: Any) -> jax.Array:
    """Runs a kernel on the node's store, and returns its output."""
    stores = state.model.stores
    index = [isinstance(store, RecurrentState) and store.shape for store in stores].index(node.attributes["state"])
    out, state.cache[index] = on_every_device(kernel, state.model.mesh)(state.cache[index], state.state_batch, *inputs)
    return out
