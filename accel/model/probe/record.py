"""What a probe has learned so far. `run` walks the graph, and the forms of attention add their calls to this."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel.model.probe.values import NotPageable, Traced, apply_to_reads, signature, trace_node
from accel.package.graph import Node
from accel.package.stored import Tensor


@dataclass
class Probe:
    past: int
    chunk: int
    memo: dict[Hashable, Any]  # shared by all probes of a graph: traces by signature, and stand-ins by node
    values: dict[str, Any] = field(default_factory=dict)
    initializers: dict[str, Tensor] = field(default_factory=dict)
    producers: dict[str, Node] = field(default_factory=dict)
    steps: list[Node] = field(default_factory=list)  # the nodes with traced results, in order
    key_counts: dict[str, np.ndarray] = field(default_factory=dict)  # attention output -> keys that each query sees
    has_memory: bool = False  # the graph is the decoder of an encoder-decoder
    biases: dict[str, np.ndarray] = field(default_factory=dict)  # attention output -> (heads, chunk, keys)
    appended: dict[str, str] = field(default_factory=dict)  # cell -> the value that an attention call wrote to it
    updated: dict[str, str] = field(default_factory=dict)  # cell of state -> the output of the call that updates it

    @property
    def positions(self) -> np.ndarray:
        return self.past + np.arange(self.chunk)

    def known(self, name: str, node: Node) -> np.ndarray:
        """The contents of a value that `node` needs while tracing, such as a mask cut from a large table."""
        value = np.asarray(self.initializers[name]) if name in self.initializers else self.values[name]
        if isinstance(value, np.ndarray):
            return value
        if not isinstance(value, Traced) or value.from_tokens:
            raise NotPageable(f"{node}: input '{name}' depends on the tokens, but must follow from lengths alone")
        producer = self.producers[name]
        return apply_to_reads(producer, [self.known(read, node) for read in producer.reads])[
            producer.outputs.index(name)
        ]

    def infer(self, node: Node, reads: list[Any]) -> list[Any]:
        key = signature(node, [[reads[node.reads.index(name)] if name else None for name in node.inputs], reads])
        if key not in self.memo:
            self.memo[key] = trace_node(node, reads)[1]
        return self.memo[key]
