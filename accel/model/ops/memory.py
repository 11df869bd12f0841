"""Operators that read what an encoder has made: attention to its keys and values, and an image's features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import accel_kernels as kernels
from accel.model.ops.base import ForwardPass, Rewrite
from accel.model.probe.attention_call import AttentionSpec
from accel.model.probe.values import NotPageable
from accel.model.stores import CrossKV, Features
from accel.model.weights import Weight
from accel.package import Decoder
from accel.package.graph import Node


def assign_layers(
    calls: Sequence[Node], decoder: Decoder, dtype: np.dtype
) -> tuple[list[CrossKV], dict[Node, Rewrite]]:
    """Gives each pair of the encoder's outputs a layer of one pool."""
    if not calls:
        return [], {}
    specs = [node.attributes["spec"] for node in calls]
    geometry, *others = {(spec.kv_heads, spec.head_dim, spec.v_head_dim) for spec in specs}
    if others:
        raise NotPageable("the layers attend to the encoder with heads of different sizes")
    layers = tuple(dict.fromkeys(node.attributes["cells"] for node in calls))

    def place(node: Node) -> Rewrite:
        layer = layers.index(node.attributes["cells"])
        name = f"memory/layer{layer}"
        attributes = {"spec": node.attributes["spec"], "shape": node.attributes["shape"]}
        rewritten = replace(node, inputs=(node.inputs[0], name), attributes=attributes)
        return rewritten, {name: Weight.of(np.array(layer, np.int32))}

    return [CrossKV(layers, *geometry, dtype, window=None)], {node: place(node) for node in calls}


def attend(state: ForwardPass, node: Node, query: jax.Array, layer: jax.Array) -> list[jax.Array]:
    model, rows = state.model, len(state.positions)
    spec: AttentionSpec = node.attributes["spec"]
    assert state.cross_batch is not None
    working = query.dtype if model.backend == "native" else model.dtype
    attended = kernels.paged_attention(
        query.astype(working).reshape(rows, spec.heads, -1),
        state.cache[-1],
        state.cross_batch,
        layer=layer,
        scale=spec.scale,
        softcap=spec.softcap,
        causal=False,
        deterministic=model.deterministic,
        backend=model.backend,
    )
    return [attended.reshape(rows, *node.attributes["shape"]).astype(query.dtype)]


def assign_features(
    nodes: Sequence[Node], decoder: Decoder, dtype: np.dtype
) -> tuple[list[Features], dict[Node, Rewrite]]:
    return [Features(node.attributes["width"], dtype) for node in nodes], {}


def place_features(state: ForwardPass, node: Node, embeddings: jax.Array) -> list[jax.Array]:
    if "features" not in state.inputs:
        return [embeddings]
    pages, offsets = state.inputs["features"].T
    features = state.cache[-1][pages, offsets].reshape(embeddings.shape).astype(embeddings.dtype)
    return [jax.vmap(jnp.where)(pages >= 0, features, embeddings)]
