"""ONNX graphs as plain immutable records: what the tracer, the decoder and the workflow compiler read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from accel.package.files import FileState
from accel.package.stored import Tensor

Dim = int | str | None  # a size, a symbol, or unknown


@dataclass(frozen=True)
class Port:
    """A graph input or output. `dtype` is None for sequences and undeclared types, `shape` for an unknown rank."""

    name: str
    dtype: np.dtype | None = None
    shape: tuple[Dim, ...] | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """One operator call. An omitted input or output is the empty name.

    Attributes are Python values: int, float, str, tuples of those, `np.ndarray` or `Graph`.
    """

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""  # "" is the standard one
    opset: int = 24  # the version of `domain` that the model imports
    name: str = ""

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every value that the node needs: its inputs, and what its subgraphs take from the enclosing scope."""
        captured = (name for graph in self.attributes.values() if isinstance(graph, Graph) for name in graph.captures)
        return tuple(dict.fromkeys([*filter(None, self.inputs), *captured]))

    @property
    def kind(self) -> tuple[str, str]:
        return self.domain, self.op

    def with_attributes(self, **changes: Any) -> Node:
        return replace(self, attributes={**self.attributes, **changes})

    def __str__(self) -> str:
        operator = f"{self.domain}::{self.op}" if self.domain else self.op
        return f"node '{self.name or next(filter(None, self.outputs), '')}' ({operator}, opset {self.opset})"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order, with local functions inlined and `Constant` nodes turned into initializers.

    Initializers that live in external data may be `StoredTensor`s. `inputs` excludes initializers.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    initializers: Mapping[str, Tensor] = field(default_factory=dict)
    source: str = ""  # the file, for error messages
    files: tuple[FileState, ...] = ()  # of that file and its data files, when they were opened

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """Names that a subgraph reads from the scope around it."""
        own = {port.name for port in self.inputs} | set(self.initializers)
        own.update(name for node in self.nodes for name in node.outputs)
        read = [*(name for node in self.nodes for name in node.reads), *(port.name for port in self.outputs)]
        return tuple(name for name in dict.fromkeys(read) if name not in own)

    def pruned(self, outputs: Iterable[str]) -> Graph:
        """The part of the graph that computes `outputs`, which may name any of its values."""
        declared = {port.name: port for port in self.outputs}
        ports = tuple(declared.get(name, Port(name)) for name in outputs)
        nodes, needed = live_nodes(self.nodes, (port.name for port in ports))
        return replace(
            self,
            nodes=nodes,
            inputs=tuple(port for port in self.inputs if port.name in needed),
            outputs=ports,
            initializers={name: array for name, array in self.initializers.items() if name in needed},
        )


def live_nodes(nodes: Iterable[Node], wanted: Iterable[str]) -> tuple[tuple[Node, ...], set[str]]:
    """The nodes that `wanted` depends on, in order, and the names of all values involved."""
    needed, kept = set(wanted), []
    for node in reversed(tuple(nodes)):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.reads)
    return tuple(reversed(kept)), needed
