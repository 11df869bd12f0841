"""A bias on attention scores, shown to depend only on the head and on how far back the key lies."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from accel.model.probe.attention_call import Operands
from accel.model.probe.record import Probe
from accel.model.probe.values import NotPageable
from accel.package.graph import Node


def with_biases(
    nodes: Sequence[Node], longest: Probe, probes: Sequence[Probe]
) -> tuple[tuple[Node, ...], dict[str, np.ndarray]]:
    """`nodes`, with a table for each attention call that has a bias, and the tables. Equal ones are one."""
    tables = {}

    def with_bias(node: Node) -> Node:
        if not any(node.outputs[0] in probe.biases for probe in (longest, *probes)):
            return node
        table = _distance_table(node.outputs[0], longest, probes)
        name = f"bias/{hashlib.sha256(table.data).hexdigest()[:16]}"
        tables[name] = table
        return replace(node, inputs=tuple(Operands(*node.inputs)._replace(bias=name)))

    return tuple(map(with_bias, nodes)), tables


def _distance_table(output: str, longest: Probe, probes: Sequence[Probe]) -> np.ndarray:
    """The (heads, distances) bias of the attention behind `output`. Keys further back take the last column."""
    if output not in longest.biases:
        raise NotPageable(f"the attention behind '{output}' has a bias at some lengths only")
    table = longest.biases[output][:, 0, longest.past :: -1]
    for probe in probes:
        for query, position in enumerate(probe.positions):
            found = probe.biases[output][:, query, position::-1] if output in probe.biases else 0
            if position >= table.shape[1] or np.any(found != table[:, : position + 1]):
                raise NotPageable(f"the bias of the attention behind '{output}' is no function of distance alone")
    last_change = np.flatnonzero((table != table[:, -1:]).any(0)).max(initial=0)
    return np.ascontiguousarray(table[:, : last_change + 2], np.float32)
