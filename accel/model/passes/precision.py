"""Chooses the type in which each weight is held, and in which the graph computes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto

from accel.model.nodes import DOMAIN, is_linear
from accel.model.ops import batched_op
from accel.model.program import Program
from accel.model.weights import FLOAT, HALVES, Weight
from accel.package.graph import Node
from accel.package.stored import blocks
from accel_kernels.backend import on_cpu

SCANNED = 1 << 18  # elements at a time; a matrix that needs float32 shows it in the first few


def default_type(program: Program, graph_type: np.dtype) -> np.dtype:
    """The type that the matrices are stored in. On a CPU, which has no fast 16-bit path for every shape, float32."""
    if on_cpu():
        return FLOAT
    products = (node for node in program.nodes if is_linear(node) and not node.attributes.get("routes"))
    stored = {program.weights[node.inputs[1]].stored for node in products}
    return stored.pop() if graph_type == FLOAT and len(stored) == 1 else graph_type


def widened(program: Program) -> Program:
    """The program with every 16-bit float as float32."""

    def wide(value: Any) -> Any:
        if value.dtype not in HALVES:
            return value
        return value.astype(FLOAT) if isinstance(value, np.ndarray) else replace(value, dtype=FLOAT)

    def wide_node(node: Node) -> Node:
        if node.op == "Cast" and node.attributes["to"] in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
            return node.with_attributes(to=TensorProto.FLOAT)
        if node.domain == DOMAIN and node.attributes.get("dtype", FLOAT) in HALVES:
            return node.with_attributes(dtype=FLOAT)
        return node

    constants, weights, shapes = jax.tree.map(wide, (program.constants, program.weights, program.shapes))
    nodes = tuple(map(wide_node, program.nodes))
    return replace(program, nodes=nodes, constants=constants, weights=weights, shapes=shapes)


def _matrices(program: Program, count: int | None = None) -> Iterator[str]:
    """The first `count` weights that each operator holds in the model's dtype."""
    names = (node.inputs[index] for node in program.nodes for index in batched_op(node).matrices[:count])
    return filter(None, dict.fromkeys(names))


def narrowed(program: Program, dtype: np.dtype) -> Program:
    """Holds the matrices and their biases in `dtype`. Norms, residuals and routers keep the graph's type."""
    readers, weights = program.readers(), dict(program.weights)
    for name in _matrices(program):
        may_round = all(batched_op(node).matrices and not node.attributes.get("routes") for node in readers[name])
        if weights[name].dtype == FLOAT and may_round:
            weights[name] = replace(weights[name], dtype=dtype)
    return replace(program, weights=weights)


def with_exact_types(program: Program) -> Program:
    """Finds the float32 matrices that 16 bits can hold. This reads them, as far as it takes to tell.

    Most models are trained in 16 bits and exported in 32. Holding them in 16 halves what a decode step reads, and
    changes no bit of a result, since the native kernels widen to float32 before they multiply.
    """
    weights = dict(program.weights)
    for name in _matrices(program, 1):
        if weights[name].stored == FLOAT:
            weights[name] = replace(weights[name], stored=_exact_type(weights[name]))
    return replace(program, weights=weights)


def _exact_type(matrix: Weight) -> np.dtype:
    matrix = matrix.transpose_of or matrix  # the order of the elements does not matter
    tensor = matrix.arguments[0] if matrix.step == "tensor" else matrix.read()  # a stored one can be read in parts
    if not any(np.bitwise_or.reduce(block.view(np.uint32)) & 0xFFFF for block in blocks(tensor, SCANNED)):
        return np.dtype(jnp.bfloat16)
    with np.errstate(over="ignore"):
        first_few, everything = blocks(tensor, 64, stop=64), blocks(tensor, SCANNED)
        fits = all((block.astype(np.float16) == block).all() for block in chain(first_few, everything))
    return np.dtype(np.float16) if fits else FLOAT
