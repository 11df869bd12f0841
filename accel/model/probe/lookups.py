"""Slices of a position table whose bounds follow the length, restated as lookups that one token can make."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from accel.model.probe.record import Probe
from accel.model.probe.values import is_static
from accel.package.graph import Graph, Node

_SHAPE_AGNOSTIC = frozenset({"Identity", "Cast", "Squeeze", "Unsqueeze"})


def table_lookups(one: Probe, other: Probe) -> dict[Node, Graph]:
    """Equivalent graphs for `table[past:total]` and for the slice in `table[:total][positions]`.

    `one` and `other` are probes of one token at different lengths.
    """
    nodes = list(dict.fromkeys(one.producers.values()))
    readers = defaultdict(list)
    for node in nodes:
        for name in node.reads:
            readers[name].append(node)

    def is_own_rows(node: Node) -> bool:
        return _is_table_slice(node, one, other) and all(
            x.values[node.inputs[1]].item() == x.past for x in (one, other)
        )

    def is_fixed(node: Node) -> bool:
        """Whether the node picks, from a shape, sizes that are not the length."""
        name = node.outputs[0]
        return node.op in ("Gather", "Slice") and np.array_equal(one.values[name], other.values.get(name, ()))

    def only_gathered(name: str) -> bool:
        """Whether every use of a prefix of a table picks rows from it, so that the whole table serves as well."""
        return all(node.inputs[0] == name and picks_rows(node) for node in readers[name])

    def picks_rows(node: Node) -> bool:
        output = node.outputs[0]
        if output not in other.values:
            return False
        if node.op == "Shape":  # an exporter's squeeze first tests the size of its axis
            return all(map(is_fixed, readers[output]))
        if node.op in _SHAPE_AGNOSTIC:
            return only_gathered(output)
        if node.op == "Gather":
            index = one.values[node.inputs[1]]
            picks = is_static(index) and bool((index >= 0).all())
        else:
            picks = is_own_rows(node)
        return picks and one.values[output].shape == other.values[output].shape

    found = {}
    for node in nodes:
        if not _is_table_slice(node, one, other):
            continue
        table, start, end, axes, _ = (*node.inputs, "", "")[:5]
        if is_own_rows(node):
            found[node] = _as_gather(node, table, start, end, int(one.values[axes].item()) if axes else 0)
        elif not (one.values[start].item() or other.values[start].item()) and only_gathered(node.outputs[0]):
            found[node] = Graph((Node("Identity", (table,), node.outputs, name=node.name),), (), ())
    return found


def _is_table_slice(node: Node, *probes: Probe) -> bool:
    """Whether the node cuts something that depends on no token off at the sequence's length."""

    def holds(probe: Probe) -> bool:
        table, _, end, _, step = (probe.values.get(name, [1]) for name in (*node.inputs, "", "")[:5])
        is_table = is_static(table) or not getattr(table, "from_tokens", True)
        return is_table and np.array_equal(end, [probe.past + 1]) and np.array_equal(step, [1])

    return node.op == "Slice" and all(node.outputs[0] in probe.values and holds(probe) for probe in probes)


def _as_gather(node: Node, table: str, start: str, end: str, axis: int) -> Graph:
    first, last, step, rows = (f"{node.outputs[0]}/{part}" for part in ("first", "last", "step", "rows"))
    nodes = (
        Node("Squeeze", (start,), (first,)),
        Node("Squeeze", (end,), (last,)),
        Node("Range", (first, last, step), (rows,)),
        replace(node, op="Gather", inputs=(table, rows), attributes={"axis": axis}),
    )
    return Graph(nodes, (), (), {step: np.array(1)})
