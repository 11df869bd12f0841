"""Where a graph's values go and how wide they are: the evidence from which its ports are recognised."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping

import numpy as np

from accel.package.graph import Graph, Node

Edges = Mapping[str, tuple[int, ...] | None]  # operator -> the inputs that a value passes through; None for all

# Operators that move or retype a value and do no arithmetic on it.
LAYOUT: Edges = dict.fromkeys(
    (
        "Identity",
        "Cast",
        "CastLike",
        "Reshape",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
        "Expand",
        "Transpose",
        "Slice",
        "Tile",
    ),
    (0,),
)
# For each fused attention: its past inputs, and the output that continues each.
_PAST_TO_PRESENT = {
    ("", "Attention"): {4: 1, 5: 2},
    ("com.microsoft", "Attention"): {4: 1},
    ("com.microsoft", "GroupQueryAttention"): {3: 1, 4: 2},
    ("com.microsoft", "MultiHeadAttention"): {6: 1, 7: 2},
}
RECURRENT = frozenset({"CausalConvWithState", "LinearAttention"})  # output 1 continues input 3
_KEEPS_WIDTH = {
    "Identity", "Cast", "Add", "Mul", "Div", "Tanh", "Clip", "RotaryEmbedding", "LayerNormalization",
    "RMSNormalization", "SimplifiedLayerNormalization",
}  # fmt: skip


def past_to_present(node: Node) -> Mapping[int, int]:
    return _PAST_TO_PRESENT.get((node.domain, node.op), {})


class Flow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producer = {name: node for node in graph.nodes for name in node.outputs if name}
        self.users: dict[str, list[tuple[Node, int]]] = defaultdict(list)  # the index is -1 inside a subgraph
        for node in graph.nodes:
            for index, name in enumerate(node.inputs):
                self.users[name].append((node, index))
            for name in set(node.reads).difference(node.inputs):
                self.users[name].append((node, -1))

    def uses(self, name: str, through: Edges = LAYOUT) -> Iterator[tuple[Node, int]]:
        """Each node, with the index of its input, that reads `name` directly or by way of `through`; nearest first."""
        queue, seen = deque([name]), {name}
        while queue:
            for node, index in self.users[queue.popleft()]:
                yield node, index
                passing = through.get(node.op, ())
                if (passing is None or index in passing) and node.outputs[0] not in seen:
                    seen.add(node.outputs[0])
                    queue.append(node.outputs[0])

    def feeds(self, name: str, sinks: Mapping[str, tuple[int, ...]], through: Edges = LAYOUT) -> bool:
        return any(index in sinks.get(node.op, ()) for node, index in self.uses(name, through))

    def descendants(self, name: str) -> Iterator[str]:
        """Values computed from the contents of `name`, nearest first. In a fused layer, past leads to present."""
        queue, seen = deque([name]), {name, ""}
        while queue:
            for node, index in self.users[queue.popleft()]:
                present = ({3: 1} if node.op in RECURRENT else past_to_present(node)).get(index)
                outputs = node.outputs if present is None else node.outputs[present : present + 1]
                for output in outputs if node.op not in ("Shape", "Size") else ():
                    if output not in seen:
                        seen.add(output)
                        queue.append(output)
                        yield output

    def weight_shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of an initializer, seen through casts, dequantization and transposes."""
        flipped = False
        while name not in self.graph.initializers:
            node = self.producer.get(name)
            if node is None or not node.inputs or node.op not in ("Identity", "Cast", "DequantizeLinear", "Transpose"):
                return None
            flipped ^= node.op == "Transpose"
            name = node.inputs[0]
        shape = self.graph.initializers[name].shape
        return shape if not flipped else shape[::-1] if len(shape) == 2 else None

    def width(self, name: str) -> int | None:
        """The size of a value's last axis, if the weights that produce it show it."""
        while (node := self.producer.get(name)) is not None and node.inputs:
            if node.op in ("MatMulNBits", "MatMulBnb4"):
                return size if isinstance(size := node.attributes.get("N"), int) else None
            if node.op in ("MatMul", "Gemm") and len(node.inputs) > 1:
                shape = self.weight_shape(node.inputs[1])
                return shape[0 if node.attributes.get("transB") else -1] if shape else None
            if node.op == "Reshape":
                target = self.graph.initializers.get(node.inputs[-1])
                if not isinstance(target, np.ndarray) or target.dtype.kind != "i" or not target.size:
                    return None
                return int(target.flat[-1]) if target.flat[-1] > 0 else None
            if node.op not in _KEEPS_WIDTH:
                return None
            name = next((operand for operand in node.inputs if operand not in self.graph.initializers), "")
        return None
