"""Our sampler as a graph operator, and as a stand-in for the standard sampler graph, which sorts twice a token."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from onnx import TensorProto

from accel.package import manifest as m
from accel.package.graph import Graph, Node, Port

SAMPLE = "accel", "Sample"  # (logits, temperature, top_k, top_p, min_p, seed, counter) -> int32 tokens
SETTINGS = "logits", "temperature", "top_k", "top_p", "min_p", "seed", "counter"
# `structure` of the graph that onnx-genai packages ship as token-sampler version 2. `accel_kernels.sample` has its
# generator, filters and distribution.
STANDARD = "34317c7f1f90cf6a8bbd81f67027bd716f9da850186a05dadb75012173780b04"


def sample_op(sampler: Callable[..., jax.Array], live: jax.Array) -> Callable[..., list[jax.Array]]:
    """The Sample operator over `sampler`. Mapping it over the rows makes one call for all of them."""

    @jax.custom_batching.custom_vmap
    def sample(*inputs: jax.Array) -> jax.Array:
        return sampler(*inputs)

    @sample.def_vmap
    def all_rows(rows: int, mapped: list[bool], *inputs: jax.Array) -> tuple[jax.Array, bool]:
        full = (x if known else jnp.broadcast_to(x, (rows, *x.shape)) for x, known in zip(inputs, mapped, strict=True))
        with jax.enable_x64(False):
            return sampler(*(x.reshape(-1, *x.shape[2:]) for x in full)).reshape(rows, -1), True

    def op(logits: Any, temperature: Any, top_k: Any, top_p: Any, min_p: Any, seed: Any, counter: Any) -> list[Any]:
        filters = temperature, jnp.clip(top_k, 0, logits.shape[-1]).astype(jnp.int32), top_p, min_p
        # An idle row is made greedy, so that it never costs a search.
        settings = [jnp.where(live, own, greedy) for own, greedy in zip(filters, (0.0, 1, 1.0, 0.0), strict=True)]
        return [sample(logits, *settings, _word_pairs(seed), _word_pairs(counter))]

    return op


def _word_pairs(x: Any) -> jax.Array:
    """(rows, 2) uint32, low word first, from that, from 64-bit integers, or from a 32-bit count."""
    if x.dtype.itemsize == 8:
        return lax.bitcast_convert_type(x, jnp.uint32)
    return x if x.ndim == 2 else jnp.stack([x, jnp.zeros_like(x)], -1).astype(jnp.uint32)


def likeliest(logits: Any, *_: Any) -> list[Any]:
    """Serves as Sample where only shapes, or any token at all, are needed."""
    return [logits.argmax(-1).astype(np.int32)]


def structure(graph: Graph, bindings: Mapping[str, str]) -> str:
    """A hash of what a graph computes from its bound ports: equal whatever its names and the order of its nodes."""

    def digest(*parts: Any) -> str:
        plain = [(x.dtype.name, x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x for x in parts]
        return hashlib.sha256(repr(plain).encode()).hexdigest()

    meanings = {port: meaning for meaning, port in bindings.items()}
    hashes = {port.name: digest(meanings.get(port.name), str(port.dtype)) for port in graph.inputs}
    hashes |= {name: digest(array) for name, array in graph.initializers.items()}
    for node in graph.nodes:
        attributes = [part for pair in sorted(node.attributes.items()) for part in pair]
        call = digest(node.domain, node.op, *attributes, *map(hashes.get, node.inputs))
        hashes |= {name: digest(call, index) for index, name in enumerate(node.outputs) if name}
    return digest(*sorted((str(meanings.get(port.name)), hashes[port.name]) for port in graph.outputs))


def standing_in(workflow: m.Workflow, graph_of: Callable[[str], Graph]) -> Callable[[str], Graph]:
    """`graph_of`, with a graph around Sample in place of each that is the standard sampler."""

    def graph(component: str) -> Graph:
        own, contract = graph_of(component), workflow.components[component].contract
        bindings = contract.bindings if contract else {port.name: port.name for port in (*own.inputs, *own.outputs)}
        if "logits" not in bindings or "seed" not in bindings or structure(own, bindings) != STANDARD:
            return own
        return _stand_in(own, bindings)

    return graph


def _stand_in(own: Graph, port: Mapping[str, str]) -> Graph:
    """A row that is not active, or is done, gives -1 and keeps its counter."""
    nodes = (
        Node("Not", (port["done"],), ("~going",)),
        Node("And", (port["active"], "~going"), ("~on",)),
        Node(SAMPLE[1], tuple(port[name] for name in SETTINGS), ("~drawn",), domain=SAMPLE[0]),
        Node("Cast", ("~drawn",), ("~id",), {"to": TensorProto.INT64}),
        Node("Where", ("~on", "~id", "~none"), (port["token"],)),
        Node("Add", (port["counter"], "~one"), ("~next",)),
        Node("Where", ("~on", "~next", port["counter"]), (port["next_counter"],)),
    )
    outputs = tuple(Port(port[name]) for name in ("token", "next_counter"))
    return Graph(nodes, own.inputs, outputs, {"~none": np.array(-1), "~one": np.array(1)}, own.source)
