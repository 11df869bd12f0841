"""Finds the norms and activations that a graph spells out in primitives, by what they compute.

A value that is made from one other by scalars and means of rows alone is computed for a sample, and compared.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from accel.model.probe.values import Traced, apply_to_reads
from accel.model.program import Program
from accel.package.graph import Node
from accel.tracer.registry import MICROSOFT
from accel.tracer.values import is_float

PRIMITIVES = frozenset("Add Sub Mul Div Pow Sqrt Reciprocal Neg Erf Tanh Sigmoid Cast ReduceMean".split())  # noqa: SIM905
# Rows of sizes from 1e-7 to 1e4, and means that are not zero.
SAMPLE = (np.linspace(-0.7, 1.3, 64) * np.logspace(-7, 4, 23)[:, None]).astype(np.float32)
TOLERANCE = 1e-5
_X = SAMPLE.astype(np.float64)
ACTIVATIONS: tuple[tuple[str, dict[str, str], np.ndarray], ...] = (
    ("Gelu", {}, _X * np.vectorize(math.erfc)(-_X / math.sqrt(2)) / 2),
    ("Gelu", {"approximate": "tanh"}, _X * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))) / 2),
    ("Swish", {}, _X * (1 + np.tanh(_X / 2)) / 2),
)


class _Function(NamedTuple):
    source: str
    sample: np.ndarray  # its value for `SAMPLE`
    epsilon: float | None = None  # the scalar last added to a mean


def restate_spelled(program: Program) -> Program:
    """Spelled norms and activations become ONNX's operators, and com.microsoft's fused ones come apart into those."""
    program = program.rewritten(part for node in program.nodes for part in _unfused(program, node))
    readers = program.readers()
    functions: dict[str, _Function] = {}
    changed = {}
    for node in program.nodes:
        if (function := _function(program, node, functions)) is None:
            continue
        source, result = (program.shapes[name] for name in (function.source, node.outputs[0]))
        found = _activation(node, function) or _norm(program, readers, node, function) if source == result else None
        if found is None:
            functions[node.outputs[0]] = function
        else:
            changed[found[0]] = found[1]
    return program.replacing(changed)


def _unfused(program: Program, node: Node) -> list[Node]:
    """The parts of an operator that adds before it normalises or activates. Their values are put in `shapes`."""
    result = program.shapes.get(node.outputs[0])
    if node.domain != MICROSOFT or any(node.outputs[1:3]) or program.shapes.get(node.inputs[0]) != result:
        return [node]
    x, rest = node.inputs[0], [*node.inputs[1:], "", "", ""]
    if node.op in ("BiasGelu", "FastGelu"):
        terms = rest[:1]
        last = Node("Gelu", (), node.outputs, {"approximate": "tanh"} if node.op == "FastGelu" else {})
    elif node.op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        centers = node.op == "SkipLayerNormalization"
        terms = [rest[2 + centers], rest[0]]
        op, epsilon = "LayerNormalization" if centers else "RMSNormalization", node.attributes.get("epsilon", 1e-12)
        last = Node(op, tuple(rest[1 : 2 + centers]), node.outputs[:1], {"epsilon": epsilon})
    else:
        return [node]
    if result is None or result.dtype != np.float32:  # the operator sums in float32, and its parts would not
        return [node]
    parts: list[Node] = []
    for term in filter(None, terms):
        total = "".join(node.outputs[3:]) if term == terms[-1] else ""
        parts.append(Node("Add", (x, term), (total or f"{node.outputs[0]}/sum{len(parts)}",), name=node.name))
        x = parts[-1].outputs[0]
        program.shapes[x] = result
    return [*parts, replace(last, inputs=(x, *last.inputs), name=node.name)]


def _function(program: Program, node: Node, functions: dict[str, _Function]) -> _Function | None:
    """What the node computes from one earlier value, if it is a primitive that reads nothing else but scalars."""
    result = program.shapes.get(node.outputs[0])
    if node.op not in PRIMITIVES or not isinstance(result, Traced) or not result.shape or not is_float(result.dtype):
        return None
    operands, scalars = {}, {}
    for name in node.reads:
        if name in program.constants and np.size(program.constants[name]) == 1:
            scalars[name] = program.constants[name].reshape(())
        elif isinstance(value := program.shapes.get(name), Traced) and value.from_tokens and is_float(value.dtype):
            operands[name] = functions.get(name, _Function(name, SAMPLE))
        else:
            return None
    if len({operand.source for operand in operands.values()}) != 1:
        return None
    first = next(iter(operands.values()))
    epsilon = next((x.epsilon for x in operands.values() if x.epsilon is not None), None)
    if node.op == "Cast":
        return first
    if node.op == "ReduceMean":
        axes = np.ravel(node.attributes.get("axes", list(scalars.values()))).tolist()
        over_rows = axes in ([-1], [len(result.shape) - 1]) and node.attributes.get("keepdims", 1)
        return first._replace(sample=first.sample.mean(-1, keepdims=True)) if over_rows else None
    if node.op == "Add" and scalars and first.sample.shape[-1] == 1:
        epsilon = float(*scalars.values())
    values = {name: x.sample for name, x in operands.items()} | {name: np.float32(x) for name, x in scalars.items()}
    (sample,) = apply_to_reads(node, [np.asarray(values[name]) for name in node.reads])
    return _Function(first.source, sample, epsilon)


def _agrees(function: _Function, expected: np.ndarray) -> bool:
    bound = TOLERANCE * np.abs(expected).max(-1, keepdims=True)
    return function.sample.shape == expected.shape and bool((np.abs(function.sample - expected) <= bound).all())


def _activation(node: Node, function: _Function) -> tuple[Node, Node] | None:
    for op, attributes, expected in ACTIVATIONS:
        if _agrees(function, expected):
            return node, Node(op, (function.source,), node.outputs, attributes, name=node.name)
    return None


def _norm(program: Program, readers: Any, node: Node, function: _Function) -> tuple[Node, Node] | None:
    """The last node of a norm, with the weight and the bias that follow `node`, and the operator for its place."""
    if function.epsilon is None or function.epsilon < 0:
        return None
    width = program.shapes[node.outputs[0]].shape[-1:]

    def applied(last: Node, op: str) -> tuple[Node, str]:
        """The only reader of `last`, if it is `op` with a vector, and that vector."""
        after, *others = readers[last.outputs[0]]
        vectors = [name for name in after.inputs if name in program.weights and program.weights[name].shape == width]
        return (after, vectors[0]) if after.op == op and vectors and not others else (last, "")

    scaled, weight = applied(node, "Mul")
    for op, x in (("LayerNormalization", _X - _X.mean(-1, keepdims=True)), ("RMSNormalization", _X)):
        if weight and _agrees(function, x / np.sqrt((x * x).mean(-1, keepdims=True) + function.epsilon)):
            last, bias = applied(scaled, "Add") if op == "LayerNormalization" else (scaled, "")
            inputs = tuple(filter(None, (function.source, weight, bias)))
            return last, Node(op, inputs, last.outputs, {"epsilon": function.epsilon}, name=node.name)
    return None
