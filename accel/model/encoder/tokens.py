"""The program of one token of a text encoder, read off probes at several lengths, which must all agree on it.

The token axis of a value is a stride, as in `probe/mixing.py`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from accel.model.encoder import ports
from accel.model.encoder.attention import RESHAPES
from accel.model.encoder.probe import NotPackable, abstract_reads, from_tokens, live_steps, run_node
from accel.model.encoder.reading import POSITIONS, Reading, length_dependents, one_shape, take_operands
from accel.model.nodes import FIRST_TOKEN, PACKED_ATTENTION, POSITION, RUNNING_SUM, make_node
from accel.model.probe.mixing import Mixes, follow, token_place
from accel.model.probe.record import Probe
from accel.model.probe.values import Traced, apply_to_reads, is_static, signature, trace_node
from accel.package.graph import Graph, Node
from accel.tracer import OperandError

AXIS_AWARE = frozenset({"Trilu", "EyeLike"})  # treat each row differently without reading another


def one_token(graph: Graph, outputs: Mapping[str, int | None], probes: Sequence[Probe]) -> Probe:
    """A probe whose steps compute one token's outputs, or one text's. Raises `NotPackable` with the reason."""
    one = Probe(0, 1, probes[0].memo, initializers=dict(graph.initializers))
    reading = Reading(probes, one, length_dependents(graph, probes[0]))
    position = make_node(POSITION, "", (), (POSITIONS,), offset=0, shape=(), dtype=np.int32)
    reading.add(position, Traced((), np.dtype(np.int32)))
    for port in ports.contents(graph):
        one.values[port.name] = Traced((1, 1), probes[0].values[port.name].dtype)
        reading.strides[port.name] = (1,) * len(probes)

    steps = [live_steps(probe.steps, graph) for probe in probes]
    if len({tuple((node.op, node.inputs, node.outputs) for node in nodes) for nodes in steps}) > 1:
        raise NotPackable("the graph changes with the length of the text")
    for nodes in zip(*steps, strict=True):
        try:
            _read_step(reading, nodes)
        except Mixes as primitive:
            raise NotPackable(f"{nodes[0]} may mix the tokens of a text outside attention ({primitive})") from None
        except OperandError as error:
            raise NotPackable(f"it does not run for one token alone: {error}") from None
    for name, axis in outputs.items():
        _check_output(reading, name, axis)
    return one


def _read_step(reading: Reading, nodes: tuple[Node, ...]) -> None:
    node, one = nodes[-1], reading.one
    results = [name for name in node.outputs if name]
    if not any(from_tokens(reading.probes[0].values[name]) for name in results):
        if reading.from_length.isdisjoint(results):  # else it is computed here, by the node that reads it
            take_operands(reading, node)
            run_node(one, node)
        return
    if node.kind == PACKED_ATTENTION:
        return _attention(reading, nodes)
    if node.inputs[0] in reading.strides and (node.op == "Expand" or _keeps_order(reading, node)):
        return _reshape(reading, node)

    take_operands(reading, node)
    with_tokens = [name for name in node.reads if name in reading.strides]
    if any(from_tokens(one.values[name]) for name in node.reads if name not in with_tokens) and with_tokens:
        raise NotPackable(f"{node} gives each token what was computed from the first")
    if _takes_first_token(reading, node):
        first = f"{results[0]}/first token"
        reading.add(make_node(FIRST_TOKEN, node.name, node.inputs[:1], (first,)), one.values[node.inputs[0]])
        node = replace(node, inputs=(first, *node.inputs[1:]))
    elif _counts_tokens(reading, node):
        reading.strides[results[0]] = reading.strides[node.inputs[0]]
        return reading.add(make_node(RUNNING_SUM, node.name, node.inputs[:1], node.outputs), one.values[node.inputs[0]])
    elif with_tokens:
        found, constants = zip(*(_follow(reading, index, node) for index in range(len(reading.probes))), strict=True)
        if len(set(constants)) > 1:
            raise NotPackable(f"{node} depends on how many tokens the text has")
        reading.strides.update(zip(results, zip(*found, strict=True), strict=True))
    run_node(one, node)
    for name in results:
        if not isinstance(one.values[name], Traced) or one.values[name].shape != one_shape(reading, name):
            raise NotPackable(f"{node} depends on how many tokens the text has")


def _keeps_order(reading: Reading, node: Node) -> bool:
    """Whether the node gives all the elements of its first input, in their order."""
    if node.op != "Slice":
        return node.op in RESHAPES
    before, after = ([value.shape for value in reading.values(name)] for name in (node.inputs[0], node.outputs[0]))
    steps = [value for name in filter(None, node.inputs[4:]) for value in reading.values(name)]
    return before == after and all((value == 1).all() for value in steps)


def _reshape(reading: Reading, node: Node) -> None:
    """Gives a node whose other inputs only state its result's shape the shape of one token."""
    (x, *_), (result,) = node.inputs, node.outputs
    reading.strides[result] = reading.strides[x]
    if node.op == "Expand":
        reading.strides[result] = tuple(_follow(reading, index, node)[0][0] for index in range(len(reading.probes)))
    reading.one.values[f"{result}/one token"] = np.array(one_shape(reading, result), np.int64)
    op = "Expand" if node.op == "Expand" else "Reshape"
    run_node(reading.one, Node(op, (x, f"{result}/one token"), node.outputs, name=node.name))


def _follow(reading: Reading, index: int, node: Node) -> tuple[list[int], tuple[Any, ...]]:
    """The strides of the node's outputs in one probe, and the shapes of the constants that it makes for itself.

    Raises `Mixes` unless it treats all tokens alike and apart.
    """
    probe = reading.probes[index]
    strides = {name: reading.strides[name][index] for name in node.reads if name in reading.strides}
    values = [probe.values[name] for name in node.reads]
    if node.op in AXIS_AWARE or any(
        isinstance(value, list) for value in (*values, *map(probe.values.get, node.outputs))
    ):
        raise Mixes(node.op)
    reads = [
        Traced(value.shape, value.dtype) if name in strides else value
        for name, value in zip(node.reads, abstract_reads(node, values), strict=True)
    ]
    if node.op == "MatMulNBits" and list(strides) == [node.inputs[0]]:  # its jaxpr has a loop
        rows, rest = divmod(strides[node.inputs[0]], reads[0].shape[-1])
        if not rest:
            return [rows * node.attributes["N"]], ()
    incoming = [strides.get(name) for name, read in zip(node.reads, reads, strict=True) if isinstance(read, Traced)]
    key = "strides", signature(node, reads), tuple(incoming), probe.chunk
    if key not in probe.memo:
        jaxpr, _ = trace_node(node, reads)
        if " iota[" in str(jaxpr):
            raise Mixes("iota")  # it may number the tokens
        probe.memo[key] = follow(jaxpr, incoming, probe.chunk), tuple(var.aval.shape for var in jaxpr.constvars)
    found, constants = probe.memo[key]
    if len(found) != sum(map(bool, node.outputs)) or not all(found):
        raise Mixes(node.op)
    return found, constants


def _attention(reading: Reading, nodes: tuple[Node, ...]) -> None:
    node = nodes[-1]
    *qkv, bias = node.inputs
    width = node.attributes["heads"] * node.attributes["head_dim"]
    stride = width if qkv[1] else 3 * width
    for name in filter(None, qkv):
        if set(reading.strides.get(name, ())) != {stride} or math.prod(reading.one.values[name].shape) != stride:
            raise NotPackable(f"{node}: its input '{name}' does not hold one row for each token")
    for probe, own in zip(reading.probes, nodes, strict=True):
        same = all(own.attributes[name] == node.attributes[name] for name in ("heads", "head_dim", "scale"))
        own_bias, longest_bias = (_at_distances(x.values[bias], probe.chunk) for x in (probe, reading.probes[-1]))
        same &= np.array_equal(own_bias, longest_bias)
        if not same or own.attributes["length"] != probe.chunk:
            raise NotPackable(f"{node} changes with the length of the text")
    reading.one.values[bias] = reading.probes[-1].values[bias]
    reading.strides[node.outputs[0]] = (width,) * len(nodes)
    result = replace(reading.probes[0].values[node.outputs[0]], shape=one_shape(reading, node.outputs[0]))
    reading.add(node.with_attributes(length=None, shape=result.shape), result)


def _at_distances(table: np.ndarray, length: int) -> np.ndarray:
    return table.take(np.arange(1 - length, length) + table.shape[1] // 2, axis=1, mode="clip")


def _takes_first_token(reading: Reading, node: Node) -> bool:
    x = node.inputs[0]
    if node.op not in ("Slice", "Gather") or x not in reading.strides:
        return False
    if not is_static(rest := [reading.one.values[name] for name in node.reads[1:]]):
        return False
    for probe, stride in zip(reading.probes, reading.strides[x], strict=True):
        shape = probe.values[x].shape
        axis, within = token_place(node.op, shape, stride, probe.chunk)
        owners = (np.arange(shape[axis]) // within % probe.chunk).reshape(-1, *[1] * (len(shape) - axis - 1))
        if apply_to_reads(node, [np.broadcast_to(owners, shape), *rest])[0].any():
            return False
    return True


def _counts_tokens(reading: Reading, node: Node) -> bool:
    """Whether the node is a running sum of integers along the text, as of the tokens that are not padding."""
    if node.op != "CumSum" or any(node.attributes.values()) or node.inputs[0] not in reading.strides:
        return False
    x, axis = (reading.probes[0].values[name] for name in node.inputs)
    return (
        x.dtype.kind == "i" and x.shape == (1, reading.probes[0].chunk) and is_static(axis) and axis.item() in (1, -1)
    )


def _check_output(reading: Reading, name: str, axis: int | None) -> None:
    probe = reading.probes[-1]
    shape = probe.values[name].shape
    if axis is None:
        fits = name not in reading.strides and from_tokens(reading.one.values.get(name))
    else:
        is_whole = shape[axis] == probe.chunk and (axis % len(shape) == 0 or shape[0] == 1)
        fits = is_whole and name in reading.strides and reading.strides[name][-1] == math.prod(shape[axis:][1:])
    if not fits:
        raise NotPackable(f"its output '{name}' does not have a row for each {'text' if axis is None else 'token'}")
