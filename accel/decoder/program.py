"""A tape made ready for the device: its weights told from its constants, folded, and in the chosen precision."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto

from accel.decoder.attention_call import DOMAIN
from accel.decoder.tape import Tape
from accel.decoder.values import Traced, apply_to_reads
from accel.package.graph import Graph, Node, live_nodes
from accel.package.stored import Tensor, read_tensor
from accel.tracer import shape_deciding
from accel.tracer.values import at_hand

HALVES = np.dtype(np.float16), np.dtype(jnp.bfloat16)
FLOAT = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Weight:
    """An argument of the program. Nothing is read before `load`, so planning a model costs no memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    stored: np.dtype  # the type that holds its values exactly
    read: Callable[[], np.ndarray]  # in any type
    transpose_of: Weight | None = None
    tensor: Tensor | None = None  # the graph's own, if the weight is just that; it can be read in parts

    @classmethod
    def of(cls, tensor: Tensor) -> Weight:
        dtype = jax.dtypes.canonicalize_dtype(tensor.dtype)
        return cls(tensor.shape, dtype, tensor.dtype, lambda: read_tensor(tensor), tensor=tensor)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def transposed(self) -> Weight:
        return self.transpose_of or Weight(self.shape[::-1], self.dtype, self.stored, lambda: self.read().T, self)

    def load(self) -> np.ndarray:
        return np.asarray(self.read(), self.dtype, order="C")


def joined(weights: list[Weight], join: Callable[..., np.ndarray], axis: int, shape: tuple[int, ...]) -> Weight:
    """One weight made of several by `np.concatenate` or `np.stack`."""
    stored = weights[0].stored if len({weight.stored for weight in weights}) == 1 else weights[0].dtype
    return Weight(shape, weights[0].dtype, stored, lambda: join([weight.read() for weight in weights], axis))


@dataclass(frozen=True)
class Program:
    """Nodes over one token. A value is a constant, a weight, or computed; `shapes` has the computed ones."""

    nodes: tuple[Node, ...]
    constants: dict[str, Any]
    weights: dict[str, Weight]
    shapes: dict[str, Any]
    tokens: str
    logits: str
    activations: tuple[str, ...] = ()  # other values that a caller wants

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.logits, *self.activations

    def rewritten(self, nodes: Iterable[Node], weights: dict[str, Weight], **changes: Any) -> Program:
        """The program with other nodes and more weights, less whatever the logits and the caches no longer need."""
        nodes = tuple(nodes)
        stateful = [node.outputs[0] for node in nodes if node.domain == DOMAIN and node.op == "Attention"]
        nodes, needed = live_nodes(nodes, [*self.outputs, *stateful])
        weights = {name: weight for name, weight in (self.weights | weights).items() if name in needed}
        return replace(self, nodes=nodes, weights=weights, **changes)

    def readers(self) -> dict[str, list[Node]]:
        """The nodes that read each value. The caller counts as one, so that no pass fuses an output away."""
        found = defaultdict(list, {name: [Node("Output", (name,), ())] for name in self.outputs})
        for node in self.nodes:
            for name in node.reads:
                found[name].append(node)
        return found

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}


def from_tape(tape: Tape) -> Program:
    """Lifts the tape's tensors to weights, and computes at load what depends on nothing else."""
    static = shape_deciding(Graph(tuple(node for node in tape.nodes if node.domain != DOMAIN), (), ()))
    weights = {
        name: Weight.of(value)
        for name, value in tape.constants.items()
        if isinstance(value, Tensor) and value.size > 1 and name not in static
    }
    constants = {name: at_hand(value) for name, value in tape.constants.items() if name not in weights}
    nodes = []
    for node in tape.nodes:
        folded = _fold(node, weights, constants, tape.shapes)
        if folded is None:
            nodes.append(node)
        else:
            weights.update(folded)
    return Program((), constants, {}, tape.shapes, tape.tokens, tape.logits, tape.activations).rewritten(nodes, weights)


def _fold(
    node: Node, weights: dict[str, Weight], constants: dict[str, Any], shapes: dict[str, Any]
) -> dict[str, Weight] | None:
    """The node's outputs as weights, if it reads only weights and would not inflate them (as dequantising does)."""
    sources = [weights[name] for name in node.reads if name in weights]
    results: dict[str, Any] = {name: shapes.get(name) for name in node.outputs if name}
    if not sources or not all(name in weights or name in constants for name in node.reads):
        return None
    if not all(isinstance(result, Traced) for result in results.values()):
        return None
    source, (name, result) = sources[0], next(iter(results.items()))
    if node.op == "Identity" or (node.op == "Cast" and result.dtype == source.dtype):
        return {name: source}
    if node.op == "Transpose" and node.attributes.get("perm", (1, 0)) == (1, 0) and len(source.shape) == 2:
        return {name: source.transposed()}
    if node.op == "Cast" and source.dtype in HALVES and result.dtype == FLOAT:
        return {name: Weight(source.shape, FLOAT, source.stored, source.read)}
    if sum(math.prod(x.shape) * x.dtype.itemsize for x in results.values()) > sum(x.nbytes for x in sources):
        return None
    reads = [weights.get(name, constants.get(name)) for name in node.reads]

    def output(name: str) -> Callable[[], np.ndarray]:
        index = node.outputs.index(name)
        return lambda: apply_to_reads(node, [x.load() if isinstance(x, Weight) else x for x in reads])[index]

    return {name: Weight(x.shape, x.dtype, x.dtype, output(name)) for name, x in results.items()}


def widened(program: Program) -> Program:
    """The program with every 16-bit float as float32."""

    def wide(value: Any) -> Any:
        if value.dtype not in HALVES:
            return value
        return value.astype(FLOAT) if isinstance(value, np.ndarray) else replace(value, dtype=FLOAT)

    def wide_node(node: Node) -> Node:
        if node.op == "Cast" and node.attributes["to"] in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
            return replace(node, attributes={**node.attributes, "to": TensorProto.FLOAT})
        if node.domain == DOMAIN and node.attributes.get("dtype", FLOAT) in HALVES:
            return replace(node, attributes={**node.attributes, "dtype": FLOAT})
        return node

    return replace(
        program,
        nodes=tuple(map(wide_node, program.nodes)),
        constants=jax.tree.map(wide, program.constants),
        weights=jax.tree.map(wide, program.weights),
        shapes=jax.tree.map(wide, program.shapes),
    )


def narrowed(program: Program, dtype: np.dtype) -> Program:
    """Holds the matrices and their biases in `dtype`. Products take that type; norms and residuals keep the graph's."""
    products = (node for node in program.nodes if node.domain == DOMAIN and node.op in ("Linear", "Embed"))
    matrices = {name for node in products for name in node.inputs[1:] if name}
    readers = program.readers()
    changed = {
        name: replace(program.weights[name], dtype=dtype)
        for name in matrices
        if program.weights[name].dtype == FLOAT and all(node.op in ("Linear", "Embed") for node in readers[name])
    }
    return replace(program, weights=program.weights | changed)
