"""The probes of a text encoder at several lengths, and what one token reads of the values that are not its own.

A value that the graph computes from the length must be the same at every length, or else a table with a row for each
position.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel.model.encoder.probe import NotPackable, run_node
from accel.model.probe.mixing import token_place
from accel.model.probe.record import Probe
from accel.model.probe.values import Traced
from accel.package.graph import Graph, Node
from accel.tracer import static_inputs

POSITIONS = "accel/positions"
Strides = tuple[int, ...]  # one for each probe


@dataclass
class Reading:
    probes: Sequence[Probe]  # the longest is last
    one: Probe  # of one token, which is being made
    from_length: set[str]
    strides: dict[str, Strides] = field(default_factory=dict)  # of the values that have a row for each token

    def values(self, name: str) -> list[Any]:
        return [probe.values[name] for probe in self.probes]

    def add(self, node: Node, result: Traced) -> None:
        """Appends a node of accel's own."""
        self.one.steps.append(node)
        self.one.values[node.outputs[0]] = result


def length_dependents(graph: Graph, probe: Probe) -> set[str]:
    """The values that may differ from one text to another."""
    found = {port.name for port in graph.inputs}
    for node in (*graph.nodes, *probe.steps):
        if not found.isdisjoint(node.reads):
            found.update(filter(None, node.outputs))
    return found


def one_shape(reading: Reading, name: str) -> tuple[int, ...]:
    """The shape of a value for one token, or of one that has no token axis."""
    shapes = set()
    for index, probe in enumerate(reading.probes):
        shape = list(probe.values[name].shape)
        if name in reading.strides:
            shape[token_place("reshape", tuple(shape), reading.strides[name][index], probe.chunk)[0]] //= probe.chunk
        shapes.add(tuple(shape))
    if len(shapes) > 1:
        raise NotPackable(f"the shape of '{name}' changes with the length other than by a row for each token")
    return shapes.pop()


def take_operands(reading: Reading, node: Node) -> None:
    """Gives the one token what the node reads that does not depend on the text's contents."""
    one, longest = reading.one, reading.probes[-1]
    for name in node.reads:
        if name in one.values:
            continue
        if name not in reading.from_length:
            one.values[name] = longest.values[name]
            continue
        arrays = [probe.known(name, node) for probe in reading.probes]
        if all(np.array_equal(array, arrays[0]) for array in arrays):
            one.values[name] = arrays[0]
        elif name in (node.inputs[position] for position in static_inputs(node)):
            raise NotPackable(f"{node}: its input '{name}' decides a shape, and depends on the length")
        else:
            _look_up(reading, node, name, arrays)


def _look_up(reading: Reading, node: Node, name: str, arrays: list[np.ndarray]) -> None:
    """Makes `name` the row of a table at the token's position."""
    longest, lengths = arrays[-1], [probe.chunk for probe in reading.probes]
    axes = [axis for axis in range(longest.ndim) if [array.shape[axis] for array in arrays] == lengths]
    table = np.moveaxis(longest, axes[0], 0) if axes else longest
    if len(axes) != 1 or not all(np.array_equal(np.moveaxis(x, axes[0], 0), table[: x.shape[axes[0]]]) for x in arrays):
        raise NotPackable(f"{node}: its input '{name}' depends on the length, not on the token's position")
    (axis,), one = axes, reading.one
    one.values[f"{name}/table"] = np.ascontiguousarray(table).reshape(len(table), -1)
    one.values[f"{name}/shape"] = np.array([*longest.shape[:axis], 1, *longest.shape[axis + 1 :]], np.int64)
    run_node(one, Node("Gather", (f"{name}/table", POSITIONS), (f"{name}/row",), name=node.name))
    run_node(one, Node("Reshape", (f"{name}/row", f"{name}/shape"), (name,), name=node.name))
    reading.strides[name] = (math.prod(longest.shape[axis + 1 :]),) * len(arrays)
