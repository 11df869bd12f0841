"""Slices of a position table whose bounds follow the length, restated as lookups that one token can make."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from accel.decoder.probe import Probe
from accel.decoder.values import is_static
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

    def only_gathered(name: str) -> bool:
        """Whether every use of a prefix of a table picks rows from it, so that the whole table serves as well."""
        for node in readers[name]:
            if node.inputs[0] != name or node.outputs[0] not in other.values:
                return False
            if node.op == "Gather":
                index = one.values[node.inputs[1]]
                same_shape = one.values[node.outputs[0]].shape == other.values[node.outputs[0]].shape
                if not (same_shape and is_static(index) and (index >= 0).all()):
                    return False
            elif node.op not in _SHAPE_AGNOSTIC or not only_gathered(node.outputs[0]):
                return False
        return True

    found = {}
    for node in nodes:
        if node.op != "Slice" or not all(_is_table_slice(probe, node) for probe in (one, other)):
            continue
        table, start, end, axes, _ = (*node.inputs, "", "")[:5]
        if one.values[table].shape != other.values[table].shape:
            continue
        if all(probe.values[start].item() == probe.past for probe in (one, other)):
            found[node] = _as_gather(node, table, start, end, int(one.values[axes].item()) if axes else 0)
        elif not (one.values[start].item() or other.values[start].item()) and only_gathered(node.outputs[0]):
            found[node] = Graph((Node("Identity", (table,), node.outputs, name=node.name),), (), ())
    return found


def _is_table_slice(probe: Probe, node: Node) -> bool:
    if node.outputs[0] not in probe.values:
        return False
    table, _, end, _, step = (probe.values.get(name) for name in (*node.inputs, "", "")[:5])
    is_table = is_static(table) or not getattr(table, "from_tokens", True)
    return is_table and np.array_equal(end, [probe.past + 1]) and (step is None or np.array_equal(step, [1]))


def _as_gather(node: Node, table: str, start: str, end: str, axis: int) -> Graph:
    first, last, step, rows = (f"{node.outputs[0]}/{part}" for part in ("first", "last", "step", "rows"))
    nodes = (
        Node("Squeeze", (start,), (first,)),
        Node("Squeeze", (end,), (last,)),
        Node("Range", (first, last, step), (rows,)),
        replace(node, op="Gather", inputs=(table, rows), attributes={"axis": axis}),
    )
    return Graph(nodes, (), (), {step: np.array(1)})
