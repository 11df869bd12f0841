"""The operators of an encoder. A value's leading axis holds the tokens of packed texts, or else whole items."""

from __future__ import annotations

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import accel_kernels as kernels
from accel.model.ops.base import ForwardPass
from accel.package.graph import Node
from accel_kernels.backend import TRITON

STARTS = "accel/starts"  # the input that holds the first row of each packed text, and the end of the last


def attend(
    state: ForwardPass, node: Node, q: jax.Array, k: jax.Array | None, v: jax.Array | None, bias: jax.Array | None
) -> list[jax.Array]:
    """The inputs hold (tokens, heads, head size) in that order, whatever their shapes."""
    heads, head_dim, length = (node.attributes[name] for name in ("heads", "head_dim", "length"))
    if k is None or v is None:
        qkv = q.reshape(-1, 3, heads, head_dim)
    else:
        qkv = jnp.stack([x.reshape(-1, heads, head_dim) for x in (q, k, v)], axis=1)
    starts: Any = state.inputs[STARTS] if length is None else np.arange(0, len(qkv) + 1, length, dtype=np.int32)
    backend = state.model.backend
    qkv = qkv.astype(state.model.dtype) if backend in TRITON else qkv  # for the tensor cores
    attended = kernels.packed_attention(qkv, starts, scale=node.attributes["scale"], bias=bias, backend=backend)
    return [attended.reshape(len(q), *node.attributes["shape"]).astype(q.dtype)]


def layer_norm(
    state: ForwardPass, node: Node, x: jax.Array, residual: jax.Array | None, weight: jax.Array, bias: jax.Array | None
) -> list[jax.Array | None]:
    rows = x.reshape(-1, x.shape[-1])
    results = kernels.add_layer_norm(
        rows,
        None if residual is None else residual.reshape(rows.shape),
        weight,
        bias,
        eps=node.attributes["epsilon"],
        center=node.attributes["center"],
        return_sum=bool(node.outputs[1]),
        live_rows=None if state.live_rows is None else state.live_rows * (len(rows) // len(x)),
        backend=state.model.backend,
    )
    return [None if result is None else result.reshape(x.shape) for result in results]


def first_token(state: ForwardPass, node: Node, x: jax.Array) -> list[jax.Array]:
    return [jnp.take(x, state.inputs[STARTS][:-1], axis=0, mode="clip")]


def running_sum(state: ForwardPass, node: Node, x: jax.Array) -> list[jax.Array]:
    sums = jnp.cumsum(x, axis=0, dtype=x.dtype)
    return [sums - (sums - x)[jnp.arange(len(x)) - state.positions]]


def patches(state: ForwardPass, node: Node, x: jax.Array) -> list[jax.Array]:
    """(items, batch, channels, *sizes) to (items, batch, *places, kernel * channels)."""
    kernel, strides, pads, places = (node.attributes[name] for name in ("kernel", "strides", "pads", "places"))
    rank = len(kernel)
    x = jnp.pad(jnp.moveaxis(x, 2, -1), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True), (0, 0)])
    if kernel == strides:  # the windows tile the input
        x = x[:, :, *(slice(count * size) for count, size in zip(places, kernel, strict=True))]
        x = x.reshape(*x.shape[:2], *itertools.chain(*zip(places, kernel, strict=True)), -1)
        x = x.transpose(0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2), x.ndim - 1)
        return [x.reshape(*x.shape[:2], *places, math.prod(kernel) * x.shape[-1])]
    windows = []
    for offsets in np.ndindex(*kernel):
        ends = [first + (count - 1) * step + 1 for first, count, step in zip(offsets, places, strides, strict=True)]
        windows.append(jax.lax.slice(x, (0, 0, *offsets, 0), (*x.shape[:2], *ends, x.shape[-1]), (1, 1, *strides, 1)))
    return [jnp.concatenate(windows, axis=-1)]
