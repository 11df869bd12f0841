"""Finds the norms and gated activations between a layer's products, for backends that have a kernel for each."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from accel.model.nodes import ADD_NORM, GATE, QUANTISED_LINEAR, is_linear, linear, make_node
from accel.model.passes.fuse import RMS_NORMS
from accel.model.probe.values import Traced
from accel.model.program import Program
from accel.model.weights import FLOAT, HALVES
from accel.package.graph import Node


def _alike(program: Program, *names: str) -> bool:
    """Whether these are all floats of one shape and type, computed for each token."""
    value, *others = {program.shapes.get(name) for name in names}
    if others or not isinstance(value, Traced):
        return False
    return value.from_tokens and value.dtype in (FLOAT, *HALVES) and value.shape != ()


def fuse_norms(program: Program) -> Program:
    """Turns each RMS norm of a sum into an AddNorm."""
    producers, readers = program.producers(), program.readers()
    changed: dict[Node, Node | None] = {}
    for node in program.nodes:
        normed, *statistics, total = (*node.outputs, "", "", "")[:4]
        if node.op == "SkipSimplifiedLayerNormalization" and not any(node.inputs[3:]):
            add, inputs = node, node.inputs[:3]
            epsilon, axis = node.attributes.get("epsilon", 1e-12), -1
        elif node.op in RMS_NORMS and (add := producers.get(node.inputs[0], node)).op == "Add" and add not in changed:
            inputs, total = (*add.inputs, node.inputs[1]), node.inputs[0]
            epsilon, axis = node.attributes.get("epsilon", 1e-5), node.attributes.get("axis", -1)
        else:
            continue
        if not _alike(program, *inputs[:2], normed) or any(readers[name] for name in statistics if name):
            continue
        shape, weight = program.shapes[normed].shape, program.weights.get(inputs[2])
        if weight is not None and weight.shape == shape[-1:] and axis in (-1, len(shape) - 1) and epsilon >= 0:
            # It stands where the sum was made, since other nodes may read that before the norm.
            changed[node] = None
            changed[add] = make_node(ADD_NORM, node.name, inputs, (normed, total), epsilon=epsilon)
    return program.replacing(changed)


def match_products(program: Program, quantised_type: np.dtype) -> Program:
    """Tells each AddNorm of a float32 graph the types in which the products before and after it work."""
    producers, readers = program.producers(), program.readers()

    def works_in(node: Node | None) -> np.dtype:
        if node and node.attributes.get("routes"):
            return FLOAT
        if node and is_linear(node):
            return quantised_type if "int4" in node.attributes else program.weights[node.inputs[1]].dtype
        return quantised_type if node and node.kind == QUANTISED_LINEAR else FLOAT

    def type_of(*nodes: Node | None) -> np.dtype:
        types = set(map(works_in, nodes))
        return types.pop() if len(types) == 1 else FLOAT

    def match(node: Node) -> Node:
        if node.kind != ADD_NORM or program.shapes[node.outputs[0]].dtype != FLOAT:
            return node
        x, residual = sorted(node.inputs[:2], key=lambda name: type_of(producers.get(name)).itemsize)
        products = type_of(producers.get(x)), type_of(*readers[node.outputs[0]])
        return replace(node, inputs=(x, residual, node.inputs[2])).with_attributes(products=products)

    return program.rewritten(map(match, program.nodes))


def _activation_of(node: Node) -> str | None:
    if node.op in ("Swish", "QuickGelu"):
        return "silu" if node.attributes.get("alpha", 1 if node.op == "Swish" else None) == 1 else None
    if node.op == "FastGelu":
        return None if any(node.inputs[1:]) else "gelu_tanh"
    return "gelu_tanh" if node.op == "Gelu" and node.attributes.get("approximate") == "tanh" else None


def fuse_gates(program: Program) -> Program:
    """Turns `activation(gate) * up` into a Gate, which reads the two unsplit where one Linear makes them."""
    producers, readers = program.producers(), program.readers()
    changed, shapes = {}, dict(program.shapes)

    def activation(name: str) -> tuple[str, str, set[Node]] | None:
        """Its kind, its input, and the nodes that compute it."""
        if (node := producers.get(name)) is None or len(readers[name]) > 1:
            return None
        if kind := _activation_of(node):
            return kind, node.inputs[0], {node}
        for x, other in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
            if (inner := producers.get(other)) and inner.op == "Sigmoid" and inner.inputs == (x,):
                return ("silu", x, {node, inner}) if len(readers[other]) == 1 else None
        return None

    for node in program.nodes:
        for activated, up in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
            if not (found := activation(activated)) or not _alike(program, found[1], up, node.outputs[0]):
                continue
            kind, gate, parts = found
            inputs, product = (gate, up), producers.get(gate, node)
            if is_linear(product) and product.outputs == inputs and {*readers[gate], *readers[up]} == {node, *parts}:
                *rows, width = shapes[gate].shape
                inputs = f"{gate}+{up}", ""
                shapes[inputs[0]] = replace(shapes[gate], shape=(*rows, 2 * width))
                changed[product] = linear(product, product.inputs, inputs[:1], (2 * width,))
            changed[node] = make_node(GATE, node.name, inputs, node.outputs, activation=kind)
            break
    return program.replacing(changed, shapes=shapes)
