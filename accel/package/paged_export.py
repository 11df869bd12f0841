"""Restates a graph that was exported for another runtime's pages as a plain decoder.

`PagedAttention` takes the tokens of all sequences packed in one axis, with block tables that a scheduler fills. The
engine has its own of both, so each such node becomes a `GroupQueryAttention` between two reshapes.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from accel.errors import UnsupportedError
from accel.package.graph import Graph, Node, Port

_MASK = "attention_mask"
_KNOWN_INPUTS = 17


def without_paged_attention(graph: Graph) -> Graph:
    paged = [node for node in graph.nodes if node.kind == ("com.microsoft", "PagedAttention")]
    if not paged:
        return graph
    caches = {name for node in paged for name in (*node.inputs[3:5], *node.outputs[1:3])}
    tables = {name for node in paged for name in (*node.inputs[5:8], *node.inputs[16:17])}
    others = [port for port in graph.inputs if port.name not in caches | tables]
    selections = {port.name for port in others if _selects_rows(graph, port)}
    packed = [port for port in others if port.name not in selections]
    results = [port for port in graph.outputs if port.name not in caches]
    inner = {port.name: f"{port.name}/packed" for port in (*packed, *results)}

    constants = {f"paged/{name}": np.array(value, np.int64) for name, value in (("1", 1), ("[1]", [1]))}

    def constant(*values: int) -> str:
        constants[name := f"paged/{list(values)}"] = np.array(values, np.int64)
        return name

    def unpacked(name: str, output: str) -> Node:
        return Node("Reshape", (name, "paged/shape"), (output,), opset=21)

    tokens = next((port.name for port in packed if len(port.shape or ()) == 1), None)
    if tokens is None:
        raise UnsupportedError(f"{graph.source} has PagedAttention, and takes embeddings or no token ids")
    nodes = [
        Node("Shape", (tokens,), ("paged/batch",)),
        Node("Concat", ("paged/batch", constant(-1)), ("paged/shape",), {"axis": 0}),
        *_lengths(),
        *(Node("Reshape", (x.name, constant(*[0] * (len(x.shape or ()) - 1), -1)), (inner[x.name],)) for x in packed),
    ]
    for node in graph.nodes:
        node = replace(
            node,
            inputs=tuple(inner.get(name, name) for name in node.inputs),
            outputs=tuple(inner.get(name, name) for name in node.outputs),
        )
        if node.op == "PagedAttention":
            (output, *presents), parts = node.outputs, [x and f"{node.outputs[0]}/{x}" for x in node.inputs[:3]]
            nodes += [unpacked(x, part) for x, part in zip(node.inputs, parts, strict=False) if x]
            nodes.append(_attention(graph, node, parts, (f"{output}/attended", *presents)))
            nodes.append(Node("Flatten", (f"{output}/attended",), (output,), {"axis": 2}))
        elif selections.intersection(node.inputs):
            nodes.append(Node("Identity", node.inputs[:1], node.outputs))
        else:
            nodes.append(node)
    nodes += [unpacked(inner[port.name], port.name) for port in results]

    def cache(port: Port, length: str) -> Port:
        heads, size = (port.shape or (None, None))[-2:]
        return replace(port, shape=("batch", heads, length, size))

    read = {name for node in nodes for name in node.reads}
    inputs = [replace(port, shape=(*(port.shape or ())[:-1], "batch", "sequence")) for port in packed]
    inputs += [Port(_MASK, np.dtype(np.int64), ("batch", "total_sequence"))]
    inputs += [cache(port, "past_sequence") for port in graph.inputs if port.name in caches]
    inputs += [port for port in graph.inputs if port.name in tables & read]  # no role explains these
    outputs = [replace(port, shape=("batch", "sequence", *(port.shape or (None,))[-1:])) for port in results]
    outputs += [cache(port, "total_sequence") for port in graph.outputs if port.name in caches]
    initializers = {**graph.initializers, **constants}
    return replace(graph, nodes=tuple(nodes), inputs=tuple(inputs), outputs=tuple(outputs), initializers=initializers)


def _selects_rows(graph: Graph, port: Port) -> bool:
    """Whether the input picks the rows that get logits. The engine picks its own."""
    users = [node for node in graph.nodes if port.name in node.reads]
    computed = {name for node in graph.nodes for name in node.outputs if node.op != "DequantizeLinear"}
    tables = {node.outputs[0] for node in graph.nodes if all(x in graph.initializers for x in node.reads)}
    return all(x.op == "Gather" and not x.attributes.get("axis") and x.inputs[0] in computed - tables for x in users)


def _lengths() -> list[Node]:
    return [
        Node("ReduceSum", (_MASK, "paged/[1]"), ("paged/lengths",), {"keepdims": 0}),
        Node("Sub", ("paged/lengths", "paged/1"), ("paged/last",)),
        Node("Cast", ("paged/last",), ("paged/seqlens_k",), {"to": TensorProto.INT32}),
        Node("Shape", (_MASK,), ("paged/mask_shape",)),
        Node("Gather", ("paged/mask_shape", "paged/1"), ("paged/width",)),
        Node("Cast", ("paged/width",), ("paged/total",), {"to": TensorProto.INT32}),
    ]


def _attention(graph: Graph, node: Node, qkv: list[str], outputs: tuple[str, ...]) -> Node:
    given = (*node.inputs, *[""] * _KNOWN_INPUTS)
    cos, sin, slots, sinks, q_norm, k_norm, k_scale, v_scale = given[8:16]
    if slots or any(given[_KNOWN_INPUTS:]):
        raise UnsupportedError(f"{graph.source}: {node}: slot_mapping and a scale for each token are not supported")
    inputs = *qkv, *given[3:5], "paged/seqlens_k", "paged/total", cos, sin, "", "", sinks, k_scale, v_scale
    width = {"kv_cache_bit_width": 8} if k_scale else {}
    restated = replace(node, op="GroupQueryAttention", inputs=(*inputs, q_norm, k_norm), outputs=outputs)
    return restated.with_attributes(**width)
