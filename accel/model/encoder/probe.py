"""One abstract run of an encoder graph, for one item. What follows from shapes alone is computed in NumPy."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from accel.errors import UnsupportedError, naming
from accel.model.probe.record import Probe
from accel.model.probe.values import Traced, apply_to_reads, is_static
from accel.package.graph import Graph, Node, live_nodes
from accel.tracer import split_weights, static_inputs
from accel.tracer.values import at_hand

LARGEST_CONSTANT = 16  # elements of floats that a node is traced with; any more stand in by their shape


class NotPackable(UnsupportedError):
    """The graph could not be shown to be one whose tokens meet only in attention."""


def run_probe(graph: Graph, inputs: Mapping[str, Any], memo: dict[Hashable, Any], length: int = 0) -> Probe:
    """`inputs` are arrays or `Traced`, and may stand in for values that the graph computes. `length` is a text's."""
    probe = Probe(0, length, memo, initializers=dict(graph.initializers))
    weights = split_weights(graph)
    for name, tensor in graph.initializers.items():
        is_weight = name in weights
        probe.values[name] = Traced(tensor.shape, tensor.dtype, from_tokens=False) if is_weight else at_hand(tensor)
    probe.values.update(inputs)

    last_reader = {name: node for node in graph.nodes for name in node.reads}
    kept = {port.name for port in graph.outputs}
    with naming(graph.source):
        for node in graph.nodes:
            if inputs.keys() >= set(node.outputs):
                continue
            if run_node(probe, node):
                kept.update(node.reads)
            for name in node.reads:  # the steps towards a long text's mask are large
                if last_reader[name] is node and name not in kept and is_static(probe.values[name]):
                    del probe.values[name]
    return probe


def run_node(probe: Probe, node: Node) -> bool:
    """Adds the node's outputs to the probe. Returns whether they are left to the device, which makes it a step."""
    reads = [probe.values[name] for name in node.reads]
    if is_static(reads):
        outputs = apply_to_reads(node, reads)
    elif node.op in ("Shape", "Size"):
        outputs = apply_to_reads(node, [np.broadcast_to(np.int8(0), reads[0].shape)])
    else:
        outputs = probe.infer(node, abstract_reads(node, reads))
    for name, value in zip(node.outputs, outputs, strict=False):
        if name:
            probe.values[name] = value
            probe.producers[name] = node
    if not is_static(outputs):
        probe.steps.append(node)
    return not is_static(outputs)


def abstract_reads(node: Node, reads: list[Any]) -> list[Any]:
    """The reads with masks and weights as shapes, so that layers trace alike. Indices stay, to be checked."""
    if any(isinstance(value, Graph) for value in node.attributes.values()):
        return reads
    shaping = {node.inputs[position] for position in static_inputs(node)}

    def abstract(name: str, value: Any) -> Any:
        is_data = isinstance(value, np.ndarray) and value.dtype.kind not in "iu" and name not in shaping
        return Traced(value.shape, value.dtype, False) if is_data and value.size > LARGEST_CONSTANT else value

    return list(map(abstract, node.reads, reads))


def from_tokens(value: Any) -> bool:
    """Whether a value depends on the contents of the item."""
    return any(isinstance(leaf, Traced) and leaf.from_tokens for leaf in jax.tree.leaves(value))


def scalar(probe: Probe, name: str) -> float | None:
    value = probe.values.get(name)
    return float(value.item()) if isinstance(value, np.ndarray) and value.size == 1 else None


def live_steps(steps: Iterable[Node], graph: Graph) -> tuple[Node, ...]:
    return live_nodes(steps, (port.name for port in graph.outputs))[0]
