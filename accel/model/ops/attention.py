"""Attention over paged keys and values: the pools that it needs, and its two kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

import accel_kernels as kernels
from accel.model.model import Model
from accel.model.ops.base import ForwardPass, Partition, Rewrite
from accel.model.probe.attention_call import AttentionSpec, Operands
from accel.model.probe.values import NotPageable
from accel.model.stores import AXIS, PagedKV, by_kv_heads
from accel.model.weights import Weight
from accel.package import Decoder
from accel.package.graph import Node


def assign_pools(calls: Sequence[Node], decoder: Decoder, dtype: np.dtype) -> tuple[list[PagedKV], dict[Node, Rewrite]]:
    """Gives each pair of cells a layer in the pool of its geometry. Calls that share the pair share the layer."""
    readers = defaultdict(list)
    for node in calls:
        readers[node.attributes["cells"]].append(node.attributes["spec"])
    if len({cell for cells in readers for cell in cells}) != 2 * len(readers):
        raise NotPageable("a cache is read as the keys or values of two different layers")

    evictable = {port.cell: port.evictable for port in decoder.caches}
    members = defaultdict(list)
    for cells, specs in readers.items():
        (kv_heads, head_dim, v_head_dim), *others = {(x.kv_heads, x.head_dim, x.v_head_dim) for x in specs}
        if others:
            raise NotPageable(f"cache '{cells[0]}' is read with different head sizes")
        slides = all(spec.window for spec in specs) and all(evictable[cell] for cell in cells)
        window = max(spec.window for spec in specs) if slides else None
        members[kv_heads, head_dim, v_head_dim, dtype, window].append(cells)
    groups = [PagedKV(tuple(cells), *geometry) for geometry, cells in members.items()]
    places = {cells: (index, layer) for index, group in enumerate(groups) for layer, cells in enumerate(group.cells)}

    def place(node: Node) -> Rewrite:
        """The layer's number is a weight, so that layers stay alike and can be rolled into a loop."""
        group, layer = places[node.attributes["cells"]]
        name = f"pool{group}/layer{layer}"
        inputs = tuple(Operands(*node.inputs)._replace(layer=name))
        attributes = {"spec": node.attributes["spec"], "shape": node.attributes["shape"], "group": group}
        return replace(node, inputs=inputs, attributes=attributes), {name: Weight.of(np.array(layer, np.int32))}

    return groups, {node: place(node) for node in calls}


def by_heads(node: Node, weights: Mapping[str, Weight], sharded: set[str], devices: int) -> Partition:
    """Each device attends with some of the heads, and keeps their results."""
    return {}, True


def attend(state: ForwardPass, node: Node, *inputs: Any) -> list[jax.Array]:
    model, operands = state.model, Operands(*inputs)
    spec: AttentionSpec = node.attributes["spec"]
    group = node.attributes["group"]
    rows = len(state.positions)
    dtype = operands.query.dtype
    # Tensor cores want the pool's type. The C++ kernels work in float32 whatever they are given.
    working = dtype if model.backend == "native" else model.groups[group].dtype
    query, key, value = jax.tree.map(lambda x: x.astype(working), operands[:3])
    if spec.fused_qkv and model.mesh is None:
        query = query.reshape(rows, -1)
    elif spec.fused_qkv:
        parts = query.reshape(rows, -1, spec.head_dim)
        query, key, value = jnp.split(parts, [spec.heads, spec.heads + spec.kv_heads], axis=1)
    else:
        query = query.reshape(rows, spec.heads, -1)
        key, value = (x if x is None else x.reshape(rows, spec.kv_heads, -1) for x in (key, value))
    positions = None if operands.positions is None else operands.positions.reshape(rows).astype(jnp.int32)
    sinks = jnp.zeros(spec.heads, jnp.float32) if spec.smooth else operands.sinks
    operands = operands._replace(query=query, key=key, value=value, positions=positions, sinks=sinks)

    run = partial(_attend_to_latents if spec.latent else _append_and_attend, spec, model)
    if model.mesh is not None:
        heads, whole = PartitionSpec(None, AXIS), PartitionSpec()
        specs = Operands(heads, heads, heads, *[whole] * 9)._replace(sinks=PartitionSpec(AXIS))
        pool = by_kv_heads(state.cache[group])
        in_specs, out_specs = (pool, whole, specs), (heads, pool)
        run = jax.shard_map(run, mesh=model.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    attended, state.cache[group] = run(state.cache[group], state.ragged[group], operands)
    return [attended.reshape(rows, *node.attributes["shape"]).astype(dtype)]


def _append_and_attend(
    spec: AttentionSpec, model: Model, pool: kernels.KVPool, batch: kernels.RaggedBatch, x: Operands
) -> tuple[jax.Array, kernels.KVPool]:
    query = x.query
    is_fused = query.ndim == 2
    if is_fused or any(operand is not None for operand in (x.key, x.cos, x.query_norm)):
        query, pool = kernels.rope_append(
            pool,
            batch,
            *x[:3],
            layer=x.layer,
            num_heads=spec.heads if is_fused else None,
            cos=x.cos,
            sin=x.sin,
            positions=x.positions,
            interleaved=spec.interleaved,
            q_norm=x.query_norm,
            k_norm=x.key_norm if is_fused or x.key is not None else None,
            norm_eps=spec.norm_eps,
            backend=model.backend,
        )
    attend = partial(kernels.paged_attention, deterministic=model.deterministic, backend=model.backend)
    scores: dict[str, Any] = {"scale": spec.scale, "window": spec.window, "softcap": spec.softcap, "sinks": x.sinks}
    bias = None if x.bias is None else _bias_by_key(x.bias, batch)
    return attend(query, pool, batch, layer=x.layer, bias=bias, **scores), pool


def _bias_by_key(table: jax.Array, batch: kernels.RaggedBatch) -> jax.Array:
    """(rows, heads, keys) from a (heads, distances) table. Each row is one slice of the table, reversed."""
    keys = batch.block_table.shape[1] * batch.page_size
    backwards = table[:, np.clip(np.arange(keys - 1, -keys, -1), 0, table.shape[1] - 1)].astype(jnp.float32)
    return jax.vmap(lambda position: lax.dynamic_slice_in_dim(backwards, keys - 1 - position, keys, 1))(batch.positions)


def _attend_to_latents(
    spec: AttentionSpec, model: Model, pool: kernels.KVPool, batch: kernels.RaggedBatch, x: Operands
) -> tuple[jax.Array, kernels.KVPool]:
    _, pool = kernels.rope_append(pool, batch, x.key, x.key, x.value, layer=x.layer, backend=model.backend)
    options: dict[str, Any] = {"scale": spec.scale, "window": spec.window, "deterministic": model.deterministic}
    return kernels.latent_attention(x.query, pool, batch, layer=x.layer, backend=model.backend, **options), pool
