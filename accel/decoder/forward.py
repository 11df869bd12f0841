"""Runs a one-token program over the packed tokens of many sequences.

Operators are mapped over the rows. Products and attention take all rows at once, so they reach the kernels as a batch.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import accel_kernels as kernels
from accel.decoder.attention_call import DOMAIN, AttentionSpec, Operands, is_attention
from accel.decoder.fuse import is_linear
from accel.decoder.layers import Repeat, is_repeat
from accel.decoder.packed import is_packed
from accel.decoder.shard import AXIS, BY_COLUMNS
from accel.decoder.values import apply_to_reads
from accel.package.graph import Node
from accel_kernels import panels
from accel_kernels.backend import Backend, on_cpu


@dataclass(frozen=True)
class Choice:
    """The weight of layer `index`. Indexing a stack would copy it, so a switch or the kernel itself picks it."""

    index: jax.Array
    options: tuple[jax.Array, ...]


@dataclass
class Pass:
    """The values of one forward pass as they are computed. Those named in `mapped` have a leading axis of rows."""

    values: dict[str, Any]
    mapped: set[str]
    positions: jax.Array
    backend: Backend
    mesh: Mesh | None = None
    deterministic: bool = False
    partition: Mapping[str, PartitionSpec] = field(default_factory=dict)  # of the weights that are sharded
    pools: list[kernels.KVPool] = field(default_factory=list)
    batches: Sequence[kernels.RaggedBatch] = ()
    logits: str = ""  # the one product whose float32 sums are not rounded to the graph's type
    quantised_type: np.dtype | None = None  # to which quantised products narrow their activations
    embeddings: jax.Array | None = None
    live_rows: jax.Array | None = None  # the rest are padding, which a kernel may skip


def run_nodes(state: Pass, nodes: Iterable[Node]) -> None:
    for node in nodes:
        if is_repeat(node):
            outputs = _repeat(state, node.attributes["loop"])
        else:
            with jax.named_scope(node.name or node.op):
                outputs = _with_layer_weights(state, node, [state.values[name] for name in node.reads])
        if is_linear(node) and len(node.outputs) > 1:  # outside any switch over the layers, so it is compiled once
            outputs = jnp.split(outputs[0], np.cumsum(node.attributes["widths"])[:-1].tolist(), axis=-1)
        state.values.update(zip(node.outputs, outputs, strict=True))
        if node.op == "Position" or not state.mapped.isdisjoint(node.reads):
            state.mapped.update(filter(None, node.outputs))


def _with_layer_weights(state: Pass, node: Node, reads: list[Any]) -> list[Any]:
    scope = dict(zip(node.reads, reads, strict=True))
    left_to_kernel = node.inputs[1] if is_linear(node) and is_packed(node) else None
    choices = {name: x for name, x in scope.items() if isinstance(x, Choice) and name != left_to_kernel}
    if not choices:
        return _run_node(state, node, reads)

    def branch(layer: int) -> list[Any]:
        return _run_node(state, node, list((scope | {name: x.options[layer] for name, x in choices.items()}).values()))

    first = next(iter(choices.values()))
    return lax.switch(first.index, [partial(branch, layer) for layer in range(len(first.options))])


def _run_node(state: Pass, node: Node, reads: list[Any]) -> list[Any]:
    scope = dict(zip(node.reads, reads, strict=True))
    inputs: list[Any] = [scope.get(name) for name in node.inputs]
    attributes = node.attributes
    if is_attention(node):
        return [_attention(state, node, Operands(*inputs))]
    if is_linear(node):
        return [_linear(state, node, *inputs)]
    if node.domain == DOMAIN and node.op == "Embed":
        return [_embed(state, node, *inputs)]
    if node.domain == DOMAIN and node.op == "AddNorm":
        return _add_norm(state, node, *inputs)
    if node.domain == DOMAIN and node.op == "Gate":
        return [kernels.gated_activation(*inputs, activation=attributes["activation"], backend=state.backend)]
    if node.domain == DOMAIN and node.op == "Position":
        positions = (state.positions + attributes["offset"]).reshape(-1, *attributes["shape"])
        return [positions.astype(jax.dtypes.canonicalize_dtype(attributes["dtype"]))]
    if node.op == "MatMulNBits" and _is_plain_quantised(state, node):
        return [_quantised_linear(state, node, *inputs)]

    mapped = [name for name in node.reads if name in state.mapped]
    if not mapped:
        return apply_to_reads(node, reads)

    def one_token(*rows: Any) -> list[Any]:
        return apply_to_reads(node, list((scope | dict(zip(mapped, rows, strict=True))).values()))

    return jax.vmap(one_token)(*(scope[name] for name in mapped))


def _linear(state: Pass, node: Node, x: jax.Array, matrix: Any, bias: jax.Array | None) -> jax.Array:
    rows, exact = x.reshape(-1, x.shape[-1]), state.logits in node.outputs
    if is_packed(node):
        index, options = (matrix.index, matrix.options) if isinstance(matrix, Choice) else (0, (matrix,))
        bits, block_size = node.attributes.get("codes", (0, 0))
        per_token = state.live_rows is not None and node.inputs[0] in state.mapped
        live = state.live_rows * (len(rows) // len(x)) if per_token else None  # type: ignore[operator]
        width = node.attributes["packed"][1]
        y = panels.matmul(rows, options, width, index=index, live_rows=live, bits=bits, block_size=block_size)
    else:
        # A GPU sums 16-bit products in float32 whatever type it returns. XLA:CPU is fast only when asked for float32.
        result = jnp.float32 if exact or on_cpu() else matrix.dtype
        precision = lax.Precision.HIGHEST if matrix.dtype == jnp.float32 else None
        y = jnp.dot(rows.astype(matrix.dtype), matrix, precision=precision, preferred_element_type=result)
        if state.mesh is not None and state.partition.get(node.inputs[1]) == BY_COLUMNS:
            # Left to choose, XLA may gather the whole matrix on every device and not the much smaller result.
            y = lax.with_sharding_constraint(y, NamedSharding(state.mesh, BY_COLUMNS))
    # In the product's own type, a GPU adds the bias in the same launch.
    y = (y if bias is None else y + bias.astype(y.dtype)).astype(jnp.float32 if exact else x.dtype)
    return y.reshape(*x.shape[:-1], -1)


def _add_norm(state: Pass, node: Node, x: jax.Array, residual: jax.Array, weight: jax.Array) -> list[jax.Array]:
    """Where 16-bit products stand on either side, these casts cancel theirs, which would each be a launch."""
    before, after = node.attributes.get("products", (x.dtype, x.dtype))
    settings = {"eps": node.attributes["epsilon"], "dtype": after, "backend": state.backend}
    normed, total = kernels.add_rms_norm(x.astype(before), residual, weight, **settings)
    return [normed.astype(x.dtype), total]


def _embed(state: Pass, node: Node, ids: jax.Array, table: jax.Array) -> jax.Array:
    if is_packed(node):
        shape = node.attributes["packed"]
        rows = panels.columns(table, shape, jnp.where(ids < 0, ids + shape[1], ids))
    else:
        rows = jnp.take(table, ids, node.attributes["axis"], mode="wrap")
        rows = jnp.moveaxis(rows, 0, -1) if node.attributes["axis"] else rows
    rows = rows.astype(node.attributes["dtype"])
    if state.embeddings is not None and node.attributes["of_tokens"]:
        rows = jnp.where(ids[..., None] < 0, state.embeddings.reshape(rows.shape).astype(rows.dtype), rows)
    return rows


def _is_plain_quantised(state: Pass, node: Node) -> bool:
    return not any(node.inputs[4:5]) and state.mapped.isdisjoint(node.inputs[1:]) and node.attributes["K"] > 0


def _quantised_linear(state: Pass, node: Node, x: jax.Array, codes: jax.Array, scales: jax.Array, *rest: Any) -> Any:
    zero_points, _, bias = (*rest, None, None, None)[:3]
    bits, block_size = node.attributes.get("bits", 4), node.attributes["block_size"]
    product = partial(kernels.matmul_nbits, bits=bits, block_size=block_size, backend=state.backend)
    codes = codes.reshape(node.attributes["N"], -1, block_size * bits // 8)
    rows = x.reshape(-1, x.shape[-1]).astype(x.dtype if state.quantised_type is None else state.quantised_type)
    y = on_every_device(product, state.mesh)(rows, codes, scales, zero_points, bias)
    return y.reshape(*x.shape[:-1], -1).astype(x.dtype)


def on_every_device(function: Any, mesh: Mesh | None) -> Any:
    """XLA cannot partition a kernel of ours, so over several devices each runs all of it."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)


def _attention(state: Pass, node: Node, operands: Operands) -> jax.Array:
    spec: AttentionSpec = node.attributes["spec"]
    group, rows, dtype = node.attributes["group"], len(state.positions), operands.query.dtype
    # Tensor cores want the pool's type. The C++ kernels work in float32 whatever they are given.
    working = dtype if state.backend == "native" else node.attributes["dtype"]
    query, key, value = jax.tree.map(lambda x: x.astype(working), operands[:3])
    if spec.packed and state.mesh is None:
        query = query.reshape(rows, -1)
    elif spec.packed:
        parts = query.reshape(rows, -1, spec.head_dim)
        query, key, value = jnp.split(parts, [spec.heads, spec.heads + spec.kv_heads], axis=1)
    else:
        query = query.reshape(rows, spec.heads, -1)
        key, value = (x if x is None else x.reshape(rows, spec.kv_heads, -1) for x in (key, value))
    positions = None if operands.positions is None else operands.positions.reshape(rows).astype(jnp.int32)
    sinks = jnp.zeros(spec.heads, jnp.float32) if spec.smooth else operands.sinks
    operands = operands._replace(query=query, key=key, value=value, positions=positions, sinks=sinks)

    attend = partial(_append_and_attend, spec, state.backend, state.deterministic)
    if state.mesh is not None:
        heads, pool, whole = PartitionSpec(None, AXIS), PartitionSpec(None, None, AXIS), PartitionSpec()
        specs = Operands(heads, heads, heads, *[whole] * 7)._replace(sinks=PartitionSpec(AXIS))
        attend = jax.shard_map(
            attend, mesh=state.mesh, in_specs=(pool, whole, specs), out_specs=(heads, pool), check_vma=False
        )
    out, state.pools[group] = attend(state.pools[group], state.batches[group], operands)
    return out.reshape(rows, *node.attributes["shape"]).astype(dtype)


def _append_and_attend(
    spec: AttentionSpec, backend: Backend, deterministic: bool, pool: kernels.KVPool, batch: Any, x: Operands
) -> tuple[jax.Array, kernels.KVPool]:
    query = x.query
    if query.ndim == 2 or any(operand is not None for operand in (x.key, x.cos, x.query_norm)):
        query, pool = kernels.rope_append(
            pool,
            batch,
            *x[:3],
            layer=x.layer,
            num_heads=spec.heads if query.ndim == 2 else None,
            cos=x.cos,
            sin=x.sin,
            positions=x.positions,
            interleaved=spec.interleaved,
            q_norm=x.query_norm,
            k_norm=x.key_norm if query.ndim == 2 or x.key is not None else None,
            norm_eps=spec.norm_eps,
            backend=backend,
        )
    settings: dict[str, Any] = {
        "scale": spec.scale,
        "window": spec.window,
        "softcap": spec.softcap,
        "deterministic": deterministic,
    }
    return kernels.paged_attention(query, pool, batch, layer=x.layer, sinks=x.sinks, backend=backend, **settings), pool


def _repeat(state: Pass, loop: Repeat) -> list[Any]:
    attention, *rest = loop.body
    (attended,) = attention.outputs

    def turn(layer: jax.Array, carry: tuple[dict[str, Any], list[kernels.KVPool]]) -> Any:
        values = state.values | carry[0]
        values |= {name: state.values[stack][layer] for name, stack in loop.stacked.items()}
        values |= {name: Choice(layer, tuple(state.values[x] for x in names)) for name, names in loop.chosen.items()}
        inner = replace(state, values=values, mapped=set(state.mapped), pools=list(carry[1]))
        run_nodes(inner, [attention])

        def finish() -> dict[str, Any]:
            run_nodes(inner, rest)
            return {name: values[produced] for name, produced in loop.carried.items()}

        unchanged = {name: values[name] for name in loop.carried}
        return lax.cond(layer < loop.count - 1, finish, lambda: unchanged) | {attended: values[attended]}, inner.pools

    query = state.values[attention.inputs[0]]
    start = {name: state.values[name] for name in loop.carried}
    start[attended] = jnp.zeros((len(query), *attention.attributes["shape"]), query.dtype)
    carried, state.pools = lax.fori_loop(0, loop.count, turn, (start, state.pools))
    return [carried[name] for name in loop.results]
