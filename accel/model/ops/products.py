"""Operators that read a large matrix: float and block-quantised products, and the embedding lookup.

A node whose matrix is laid out in panels for the native kernels has its (depth, width) as the attribute `panels`.
If it also has `activation`, which may be None, the kernel adds the bias and applies that.
One whose matrix is 4-bit and repacked for a GPU has its layout as `int4`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import accel_kernels as kernels
from accel.model.nodes import is_linear, linear
from accel.model.ops.base import ForwardPass, LayerWeight, Partition, Rewrite, on_every_device
from accel.model.stores import AXIS
from accel.model.weights import FLOAT, HALVES, Weight
from accel.package.graph import Node
from accel_kernels import panels
from accel_kernels.backend import TRITON, on_cpu
from accel_kernels.int4.layout import STRIP, UNIT

BY_ROWS, BY_COLUMNS = PartitionSpec(AXIS, None), PartitionSpec(None, AXIS)


def multiply(state: ForwardPass, node: Node, x: jax.Array, matrix: Any, bias: jax.Array | None) -> list[jax.Array]:
    """`x @ matrix + bias`, with all of the node's outputs side by side."""
    rows = x.reshape(-1, x.shape[-1])
    is_logits = state.logits in node.outputs
    if "activation" in node.attributes:
        y, bias = _multiply_panels(state, node, rows, len(rows) // len(x), matrix, bias), None
    elif "panels" in node.attributes:
        y = _multiply_panels(state, node, rows, len(rows) // len(x), matrix)
    elif "int4" in node.attributes:
        y, bias = _multiply_int4(state, node, rows, matrix, bias), None
    else:
        # A GPU sums 16-bit products in float32 whatever type it returns. XLA:CPU is fast only when asked for float32.
        result = jnp.float32 if is_logits or on_cpu() else matrix.dtype
        precision = lax.Precision.HIGHEST if matrix.dtype == jnp.float32 else None
        y = jnp.dot(rows.astype(matrix.dtype), matrix, precision=precision, preferred_element_type=result)
        if state.model.mesh is not None and state.partition.get(node.inputs[1]) == BY_COLUMNS:
            # Left to choose, XLA may gather the whole matrix on every device and not the much smaller result.
            y = lax.with_sharding_constraint(y, NamedSharding(state.model.mesh, BY_COLUMNS))
    if bias is not None:
        y += bias.astype(y.dtype)  # in the product's own type, a GPU adds it in the same launch
    return [y.astype(jnp.float32 if is_logits else x.dtype).reshape(*x.shape[:-1], -1)]


def _multiply_panels(
    state: ForwardPass, node: Node, rows: jax.Array, rows_per_token: int, matrix: Any, bias: jax.Array | None = None
) -> jax.Array:
    index, options = (matrix.index, matrix.options) if isinstance(matrix, LayerWeight) else (0, (matrix,))
    bits, block_size = node.attributes.get("codes", (0, 0))
    live_rows = None
    if state.live_rows is not None and node.inputs[0] in state.per_token:
        live_rows = state.live_rows * rows_per_token
    _, width = node.attributes["panels"]
    in_bfloat16 = state.model.dtype == jnp.bfloat16 and all(option.dtype == jnp.uint16 for option in options)
    table, may_round = _table(node), not node.attributes.get("routes")
    return panels.matmul(
        rows,
        options,
        width,
        index=index,
        live_rows=live_rows,
        bits=bits,
        block_size=block_size,
        table=table,
        int8_activations=may_round and bits > 0 and table is None and state.model.int8_activations,
        bfloat16_activations=may_round and in_bfloat16 and panels.has_bfloat16_products(),
        bias=bias,
        activation=node.attributes.get("activation"),
    )


def _table(node: Node) -> jax.Array | None:
    """What the codes stand for, if not for integers."""
    return jnp.array(node.attributes["table"], jnp.float32) if "table" in node.attributes else None


def _multiply_int4(state: ForwardPass, node: Node, rows: jax.Array, matrix: Any, bias: jax.Array | None) -> jax.Array:
    model = state.model
    result = jnp.float32 if state.logits in node.outputs else model.dtype
    product = partial(kernels.matmul_int4, layout=node.attributes["int4"], dtype=result, backend=model.backend)
    rows, spec = rows.astype(model.dtype), state.partition.get(node.inputs[1])
    on_shards = partial(jax.shard_map, mesh=model.mesh, check_vma=False)
    if spec == BY_COLUMNS:
        in_specs = PartitionSpec(), BY_COLUMNS, PartitionSpec(AXIS)
        return on_shards(product, in_specs=in_specs, out_specs=BY_COLUMNS)(rows, matrix, bias)
    if spec == BY_ROWS:
        summed = on_shards(
            lambda *parts: lax.psum(product(*parts), AXIS), in_specs=(BY_COLUMNS, BY_ROWS), out_specs=PartitionSpec()
        )(rows, matrix)
        return summed if bias is None else summed + bias.astype(summed.dtype)
    return on_every_device(product, model.mesh)(rows, matrix, bias)


def is_plain_quantised(state: ForwardPass, node: Node) -> bool:
    """Whether the kernel takes it: the weights are the same for every token, and in no permuted order."""
    return not any(node.inputs[4:5]) and state.per_token.isdisjoint(node.inputs[1:]) and node.attributes["K"] > 0


def multiply_quantised(
    state: ForwardPass, node: Node, x: jax.Array, codes: jax.Array, scales: jax.Array, *optional: Any
) -> list[jax.Array]:
    model = state.model
    zero_points, _, bias = (*optional, None, None, None)[:3]
    bits, block_size = node.attributes.get("bits", 4), node.attributes["block_size"]
    codes = codes.reshape(node.attributes["N"], -1, block_size * bits // 8)
    rows = x.reshape(-1, x.shape[-1])
    has_tensor_cores = model.backend in TRITON or not on_cpu()
    if model.dtype in HALVES and has_tensor_cores and not node.attributes.get("routes"):
        rows = rows.astype(model.dtype)
    product = partial(kernels.matmul_nbits, bits=bits, block_size=block_size, table=_table(node), backend=model.backend)
    y = on_every_device(product, model.mesh)(rows, codes, scales, zero_points, bias)
    return [y.reshape(*x.shape[:-1], -1).astype(x.dtype)]


def embed(state: ForwardPass, node: Node, ids: jax.Array, table: jax.Array) -> list[jax.Array]:
    """Looks up `ids`. In the token embedding, the batch's own embeddings take the place of negative ones."""
    if shape := node.attributes.get("panels"):
        rows = panels.columns(table, shape, jnp.where(ids < 0, ids + shape[1], ids))
    else:
        rows = jnp.take(table, ids, node.attributes["axis"], mode="wrap")
        rows = jnp.moveaxis(rows, 0, -1) if node.attributes["axis"] else rows
    rows = rows.astype(node.attributes["dtype"])
    if "embeddings" in state.inputs and node.attributes["of_tokens"]:
        rows = jnp.where(ids[..., None] < 0, state.inputs["embeddings"].reshape(rows.shape).astype(rows.dtype), rows)
    return [rows]


def matrix_to_panels(node: Node, weights: Mapping[str, Weight]) -> Rewrite:
    """Lays a float matrix out in the narrowest type that holds it. A tied embedding gets the same name as the head."""
    x, name, *rest = node.inputs
    matrix = weights[name]
    if not is_linear(node) and node.attributes["axis"] == 0:
        name, matrix = f"{name}/T", matrix.transposed()
    dtype = next((dtype for dtype in (matrix.dtype, matrix.stored) if dtype in HALVES), FLOAT)
    depth, width = matrix.shape
    name += "/panels"
    node = replace(node, inputs=(x, name, *rest)).with_attributes(panels=(depth, width))
    return node, {name: Weight.like(panels.packed_like(depth, width, dtype), "panels", matrix, dtype)}


def quantised_to_panels(node: Node, weights: Mapping[str, Weight]) -> Rewrite:
    """Turns a block-quantised product into a Linear whose panels hold its codes, scales and zero points."""
    x, *names, order, bias = (*node.inputs, "", "", "")[:6]
    depth, width, block_size = (node.attributes[key] for key in ("K", "N", "block_size"))
    if order or not depth or not all(name in weights for name in names if name):
        return node, {}
    bits = node.attributes.get("bits", 4)
    num_blocks = math.ceil(depth / block_size)
    codes, scales, zero_points = map(weights.get, names)
    assert codes is not None
    shape = width, num_blocks, block_size * bits // 8
    result = panels.quantised_like(num_blocks, width, bits, block_size, zero_points is not None)
    matrix = Weight.like(result, "quantised_panels", codes.then("reshape", shape, shape), scales, zero_points, bits)
    name = f"{'+'.join(names)}/panels"
    kept = {key: node.attributes[key] for key in ("table", "routes") if key in node.attributes}
    product = linear(node, (x, name, bias), node.outputs, (width,)).with_attributes(**kept)
    return product.with_attributes(panels=(depth, width), codes=(bits, block_size)), {name: matrix}


def by_rows_or_columns(node: Node, weights: Mapping[str, Weight], sharded: set[str], devices: int) -> Partition:
    """Shards a block's first product by columns and its last by rows, so that the block needs one sum."""
    x, matrix, _ = node.inputs
    rows, columns = weights[matrix].shape
    whole_rows = True
    if "int4" in node.attributes:  # it can be cut between whole units of its depth, and between strips
        whole_rows, columns = node.attributes["depth"] % UNIT == 0, sum(node.attributes["widths"]) // STRIP
    if node.attributes.get("routes"):  # every device needs all of its few columns
        return {}, False
    if x in sharded and whole_rows and rows % devices == 0:
        return {matrix: BY_ROWS}, False
    if columns % devices == 0:
        return {matrix: BY_COLUMNS}, True
    return {}, False
