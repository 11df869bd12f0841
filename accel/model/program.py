"""A tape made ready for the device: its weights told from its constants, and folded."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from accel.model.nodes import DOMAIN
from accel.model.ops import is_stateful
from accel.model.ops.base import Rewrite
from accel.model.probe.tape import Tape
from accel.model.probe.values import Traced
from accel.model.weights import FLOAT, HALVES, Weight
from accel.package.graph import Graph, Node, live_nodes
from accel.package.stored import StoredTensor, Tensor
from accel.tracer import shape_deciding
from accel.tracer.values import at_hand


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

    @cached_property
    def trunk(self) -> tuple[Node, ...]:
        """The nodes up to the last stateful one, which run for every token."""
        return self.nodes[: 1 + max(index for index, node in enumerate(self.nodes) if is_stateful(node))]

    @property
    def head(self) -> tuple[Node, ...]:
        """The nodes after the trunk, which run only for the rows that need them."""
        return self.nodes[len(self.trunk) :]

    def rewritten(self, nodes: Iterable[Node], weights: Mapping[str, Weight] | None = None, **changes: Any) -> Program:
        """The program with other nodes and more weights, less whatever the outputs and the stores no longer need."""
        nodes = tuple(nodes)
        stateful = [node.outputs[0] for node in nodes if is_stateful(node)]
        nodes, needed = live_nodes(nodes, [*self.outputs, *stateful])
        weights = {name: weight for name, weight in {**self.weights, **(weights or {})}.items() if name in needed}
        return replace(self, nodes=nodes, weights=weights, **changes)

    def replacing(self, changed: Mapping[Node, Node | None], *weights: Mapping[str, Weight], **changes: Any) -> Program:
        """As `rewritten`, with each key of `changed` replaced by its value, or dropped for None."""
        return self.rewritten(filter(None, (changed.get(node, node) for node in self.nodes)), *weights, **changes)

    def with_rewrites(self, rewrites: Mapping[Node, Rewrite]) -> Program:
        added = {name: weight for _, weights in rewrites.values() for name, weight in weights.items()}
        return self.replacing({old: new for old, (new, _) in rewrites.items()}, added)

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
        name: Weight.of(value).named(name, value.dtype)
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
    empty = Program((), constants, {}, tape.shapes, tape.tokens, tape.logits, tape.activations)
    return empty.rewritten(nodes, weights)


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
    source = sources[0]
    name, result = next(iter(results.items()))
    if node.op == "Identity" or (node.op == "Cast" and result.dtype == source.dtype):
        # An exporter may store equal norms once. A matrix stays the same object, which shows a tied embedding.
        return {name: source.named(name, result.dtype) if len(source.shape) == 1 else source}
    if node.op == "Transpose" and node.attributes.get("perm", (1, 0)) == (1, 0) and len(source.shape) == 2:
        return {name: source.transposed()}
    if node.op == "Cast" and source.dtype in HALVES and result.dtype == FLOAT:
        return {name: source.cast(FLOAT).named(name, FLOAT)}
    index = constants.get(node.inputs[-1]) if node.op == "Gather" and not node.attributes.get("axis") else None
    if index is not None and index.size == 1 and (entry := _entry(source, index.item(), result.shape)):
        return {name: entry.named(name, result.dtype)}
    if sum(math.prod(x.shape) * x.dtype.itemsize for x in results.values()) > sum(x.nbytes for x in sources):
        return None
    reads = [weights.get(name, constants.get(name)) for name in node.reads]
    return {
        name: Weight.like(x, "operator", node, node.outputs.index(name), *reads).named(name, x.dtype)
        for name, x in results.items()
    }


def _entry(stack: Weight, index: int, shape: tuple[int, ...]) -> Weight | None:
    """One entry of a stored stack, such as an expert's matrix, to be read without the others."""
    tensor = stack.arguments[0]
    if not isinstance(tensor, StoredTensor) or tensor.bits < 8 or not 0 <= index < tensor.shape[0]:
        return None
    return Weight.of(replace(tensor, shape=shape, offset=tensor.offset + index * math.prod(shape) * tensor.bits // 8))
