"""Rewrites that turn the graphs of an export into one flat decoder. None copies a weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx

from accel.package.graph import Graph, Node


def joined(first: Graph, second: Graph, fed: Mapping[str, str], shared: Mapping[str, str], prefix: str) -> Graph:
    """`second`, with each input in `fed` computed by the output of `first` that it maps to.

    `shared` maps inputs of `first` to the inputs of `second` that get the same value. Its other inputs keep their
    names where those are free, and all else in it takes `prefix`.
    """
    taken = {port.name for port in second.inputs} | set(second.initializers)
    taken.update(name for node in second.nodes for name in node.outputs)
    names = {port.name: port.name for port in first.inputs if port.name not in taken} | dict(shared)
    first = renamed(first, lambda name: names.get(name, f"{prefix}{name}"))
    opset = next((node.opset for node in second.nodes if not node.domain), 13)
    produced = {port.name: port.dtype for port in first.outputs}
    links = []
    for port in second.inputs:
        if port.name in fed:
            source = f"{prefix}{fed[port.name]}"
            if port.dtype is None or port.dtype == produced.get(source):
                links.append(Node("Identity", (source,), (port.name,), opset=opset))
            else:
                to = onnx.helper.np_dtype_to_tensor_dtype(port.dtype)
                links.append(Node("Cast", (source,), (port.name,), {"to": to}, opset=opset))
    inputs = {port.name: port for port in (*first.inputs, *second.inputs) if port.name not in fed}
    return replace(
        second,
        nodes=(*first.nodes, *links, *second.nodes),
        inputs=tuple(inputs.values()),
        initializers={**first.initializers, **second.initializers},
    )


def with_branch_taken(graph: Graph, choice: Node, branch: Graph) -> Graph:
    """`graph` with the `If` node `choice` replaced by the nodes of `branch`."""
    prefix = f"{choice.name or choice.outputs[0]}/"
    kept = {name: name for name in branch.captures}
    results = [(port.name, name) for port, name in zip(branch.outputs, choice.outputs, strict=False) if name]
    names = dict(reversed(results)) | kept
    flat = renamed(branch, lambda name: names.get(name, f"{prefix}{name}"))
    copies = [Node("Identity", (names[a],), (b,), opset=choice.opset) for a, b in results if names[a] != b]
    index = graph.nodes.index(choice)
    return replace(
        graph,
        nodes=(*graph.nodes[:index], *flat.nodes, *copies, *graph.nodes[index + 1 :]),
        initializers={**graph.initializers, **flat.initializers},
    )


def with_plain_concats(graph: Graph) -> Graph:
    """`graph` with `Concat` wherever it builds a sequence only to concatenate it, as exported `torch.cat` may."""
    built = {node.outputs[0]: node for node in graph.nodes if (node.domain, node.op) == ("", "SequenceConstruct")}

    def plain(node: Node) -> Node:
        source = built.get(node.inputs[0]) if node.op == "ConcatFromSequence" and node.inputs else None
        if source is None or node.attributes.keys() - {"new_axis"} != {"axis"} or node.attributes.get("new_axis"):
            return node
        return replace(node, op="Concat", inputs=source.inputs, attributes={"axis": node.attributes["axis"]})

    nodes = [plain(node) for node in graph.nodes]
    unread = built.keys() - {name for node in nodes for name in node.reads} - {port.name for port in graph.outputs}
    return replace(graph, nodes=tuple(node for node in nodes if node.outputs[0] not in unread))


def renamed(graph: Graph, rename: Callable[[str], str]) -> Graph:
    """`graph` with every value renamed, in its subgraphs too."""

    def node(old: Node) -> Node:
        attributes = {k: renamed(v, rename) if isinstance(v, Graph) else v for k, v in old.attributes.items()}
        inputs, outputs = (tuple(name and rename(name) for name in names) for names in (old.inputs, old.outputs))
        return replace(old, inputs=inputs, outputs=outputs, attributes=attributes)

    return replace(
        graph,
        nodes=tuple(map(node, graph.nodes)),
        inputs=tuple(replace(port, name=rename(port.name)) for port in graph.inputs),
        outputs=tuple(replace(port, name=rename(port.name)) for port in graph.outputs),
        initializers={rename(name): array for name, array in graph.initializers.items()},
    )
