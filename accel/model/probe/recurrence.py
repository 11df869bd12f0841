"""Operators that keep a state of fixed size, each read as one call that updates it in place."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from accel.model.nodes import CONVOLUTION, LINEAR_ATTENTION, make_node
from accel.model.probe.record import Probe
from accel.model.probe.values import NotPageable, State, Traced
from accel.package.graph import Node

PAST = 3  # the input that takes the state, in both operators


def step(probe: Probe, node: Node) -> list[Any]:
    """The outputs of a node that reads a state."""
    reads = [probe.values[name] for name in node.reads]
    state, *others = (value for value in reads if isinstance(value, State))
    outputs = probe.infer(node, [Traced(x.shape, x.dtype) if isinstance(x, State) else x for x in reads])
    if node.op in ("Identity", "Cast") and outputs[0].dtype.kind in "fV":
        return [replace(state, dtype=outputs[0].dtype)]
    is_known = node.op in ("CausalConvWithState", "LinearAttention") and not any(node.outputs[2:])
    if not is_known or others or probe.values.get((*node.inputs, "", "", "")[PAST]) is not state:
        raise NotPageable(f"{node} uses the state '{state.cell}' in a way that the recurrent kernels cannot")
    if state.updated or state.cell in probe.updated:
        raise NotPageable(f"{node} is the second to update the state '{state.cell}'")

    call = (_convolution if node.op == "CausalConvWithState" else _linear_attention)(probe, node, state, outputs[0])
    probe.steps.append(call.with_attributes(cell=state.cell))
    probe.updated[state.cell] = node.outputs[0]
    return [outputs[0], replace(state, updated=True)]


def _convolution(probe: Probe, node: Node, state: State, result: Traced) -> Node:
    x, weight, bias = node.inputs[:PAST]
    (_, channels, width), dilation = state.shape, node.attributes.get("dilation", 1)
    if result.shape != (1, channels, probe.chunk) or not 0 < width == (probe.values[weight].shape[2] - 1) * dilation:
        raise NotPageable(f"{node}: its input and its state '{state.cell}' do not fit its weight")
    return make_node(
        CONVOLUTION,
        node.name,
        (x, weight, bias),
        node.outputs[:1],
        state=(width, channels),
        dilation=dilation,
        silu=node.attributes.get("activation", "none") != "none",
        strides=(1, None, None, 1),
    )


def _linear_attention(probe: Probe, node: Node, state: State, result: Traced) -> Node:
    inputs = (*node.inputs[:PAST], *(*node.inputs[PAST + 1 :], "", "")[:2])  # q, k, v, decay and beta
    shapes = [probe.values[name].shape if name else None for name in inputs]
    scale = node.attributes.get("scale") or state.shape[2] ** -0.5
    if any(shape and shape[:-1] != (1, probe.chunk) for shape in shapes) or not 0 < scale < math.inf:
        raise NotPageable(f"{node}: its inputs do not hold one row for each token, or its scale is not positive")
    strides = *(shape and shape[-1] for shape in shapes), result.shape[-1]
    attributes = {"state": state.shape[1:], "scale": scale, "strides": strides}
    return make_node(LINEAR_ATTENTION, node.name, inputs, node.outputs[:1], **attributes)
