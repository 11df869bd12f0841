"""An ONNX file, binary or protobuf text, as a `Graph`.

onnx-ir could do the inlining and sorting. But its import, with SymPy's, adds 0.3 s to every start, and it takes ten
times as long over a graph of 400 nodes (version 1.2).
"""

from __future__ import annotations

import heapq
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf import message, text_format
from onnx import AttributeProto

from accel.errors import PackageError, UnsupportedError
from accel.package.files import FileChangedError, FileState
from accel.package.graph import Dim, Graph, Node, Port
from accel.package.stored import read_tensor
from accel.package.tensors import TensorReader, element_type, external_location

MAX_NODES = 2_000_000  # after inlining, which can grow a small file without bound
MAX_DEPTH = 64  # of subgraphs and function calls

# Exporters attach a portable body to these operators. Inlining it would hide a state or unpack the weights.
_KEPT_CALLS = {
    *(
        ("com.microsoft", op)
        for op in ("GroupQueryAttention", "MultiHeadAttention", "MatMulNBits", "GatherBlockQuantized")
    ),
    *((domain, op) for domain in ("", "com.microsoft") for op in ("CausalConvWithState", "LinearAttention")),
}
_CONSTANT_TYPES = {"value": None, "value_int": np.int64, "value_float": np.float32, "value_string": object}


def load_graph(path: str | os.PathLike[str], root: str | os.PathLike[str] | None = None) -> Graph:
    """Reads a `.onnx` or `.onnx.textproto` file. Its external data must lie under `root`, by default its own folder."""
    path = Path(path)
    tensors = TensorReader(str(path), path.parent, None if root is None else Path(root))
    state = _state(path)
    graph = _ModelReader(read_model(path), str(path), tensors).read()
    if state is None or state != _state(path):  # then the data files may be those of another graph
        raise FileChangedError.of(path)
    return replace(graph, files=(state, *(file.state for file in tensors.files.values())))


def _state(path: Path) -> FileState | None:
    try:
        return FileState.of(path.stat())
    except (OSError, ValueError):
        return None


def graph_from_model(model: onnx.ModelProto, source: str = "", folder: str | os.PathLike[str] | None = None) -> Graph:
    """The graph of a model in memory. `source` names it in errors, and `folder` holds its external data."""
    tensors = TensorReader(source or "the model", None if folder is None else Path(folder), None)
    return _ModelReader(model, source, tensors).read()


def read_model(path: Path) -> onnx.ModelProto:
    """Parses a model without touching its external data."""
    model = onnx.ModelProto()
    try:
        if not path.is_file():
            raise PackageError(f"{path}: no such file")
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise PackageError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
        if path.suffix == ".textproto":
            text_format.Parse(data.decode("utf-8-sig"), model)
        else:
            model.ParseFromString(data)
    except OSError as error:
        raise PackageError(f"{path} cannot be read: {error.strerror}") from None
    except (message.DecodeError, text_format.ParseError, UnicodeError, RecursionError) as error:
        raise PackageError(f"{path} is cut off, damaged or not an ONNX model: {str(error)[:200]}") from None
    if not model.graph.output or not model.opset_import:
        raise PackageError(f"{path} is cut off or not an ONNX model: it has no graph outputs or no opset")
    return model


def external_files(model: onnx.ModelProto) -> list[str]:
    """The data files that a model names, relative to its folder."""
    return sorted({external_location(tensor) or "" for tensor in all_tensors(model)} - {""})


def all_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """A model's initializers and the tensors in its attributes, in subgraphs and functions too."""

    def tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
        for attribute in (attribute for node in nodes for attribute in node.attribute):
            yield from (attribute.t, *attribute.tensors, *attribute.g.initializer)
            yield from tensors(attribute.g.node)

    nodes = itertools.chain(model.graph.node, *(function.node for function in model.functions))
    return [*model.graph.initializer, *tensors(nodes)]


@dataclass(frozen=True)
class _Scope:
    """How names read in the main graph, or in one call of a local function."""

    opsets: Mapping[str, int]
    prefix: str = ""
    arguments: Mapping[str, str] = field(default_factory=dict)  # the function's names -> the caller's
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, name: str) -> str:
        return self.arguments.get(name, name and f"{self.prefix}{name}")


class _ModelReader:
    def __init__(self, model: onnx.ModelProto, source: str, tensors: TensorReader) -> None:
        self.model, self.source, self.tensors = model, source, tensors
        self.where = source or "the model"
        self.functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self.count = 0

    def read(self) -> Graph:
        graph = self.graph(self.model.graph, _Scope(_opsets(self.model.opset_import)), 0)
        for name in graph.captures:
            user = next((f"{node} reads" for node in graph.nodes if name in node.reads), "the graph returns")
            raise PackageError(f"{self.where}: {user} '{name}', which no node, input or initializer provides")
        return graph

    def graph(self, proto: onnx.GraphProto, scope: _Scope, depth: int) -> Graph:
        if proto.sparse_initializer:
            raise UnsupportedError(f"{self.where}: sparse initializers are not supported")
        initializers = {scope(tensor.name): self.tensors(tensor) for tensor in proto.initializer}
        inputs = tuple(self.port(scope(v.name), v.type) for v in proto.input if scope(v.name) not in initializers)
        outputs = tuple(self.port(scope(value.name), value.type) for value in proto.output)
        assigned, nodes = {port.name for port in inputs} | set(initializers), []
        for node in self.nodes(proto.node, scope, depth):
            for name in filter(None, node.outputs):
                if name in assigned:
                    raise PackageError(f"{self.where}: {node} assigns '{name}' a second time")
                assigned.add(name)
            if (node.domain, node.op) == ("", "Constant"):
                initializers[node.outputs[0]] = self.constant(node)
            else:
                nodes.append(node)
        return Graph(self.ordered(nodes), inputs, outputs, initializers, self.source)

    def nodes(self, protos: Iterable[onnx.NodeProto], scope: _Scope, depth: int) -> Iterator[Node]:
        if depth > MAX_DEPTH:
            raise PackageError(f"{self.where}: functions or subgraphs recurse, or nest more than {MAX_DEPTH} deep")
        for proto in protos:
            self.count += 1
            if self.count > MAX_NODES:
                raise PackageError(f"{self.where} has more than {MAX_NODES:,} nodes once its functions are inlined")
            domain = _domain(proto.domain)
            node = Node(
                proto.op_type,
                tuple(map(scope, proto.input)),
                tuple(map(scope, proto.output)),
                self.attributes(proto.attribute, scope, depth),
                domain,
                scope.opsets.get(domain, 1),
                proto.name and f"{scope.prefix}{proto.name}",
            )
            function = self.functions.get((domain, node.op, proto.overload))
            if function is not None and (domain, node.op) not in _KEPT_CALLS:
                yield from self.inlined(node, function, scope, depth + 1)
            elif not domain and domain not in scope.opsets:
                raise PackageError(f"{self.where}: the model uses {node.op} and imports no standard opset")
            elif not node.outputs:
                raise PackageError(f"{self.where}: {node} has no outputs")
            else:
                yield node

    def inlined(self, call: Node, function: onnx.FunctionProto, caller: _Scope, depth: int) -> Iterator[Node]:
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise PackageError(f"{self.where}: {call} has more inputs or outputs than its function")
        arguments = dict(itertools.zip_longest(function.input, call.inputs, fillvalue=""))
        results = [(formal, actual) for formal, actual in zip(function.output, call.outputs, strict=False) if actual]
        for formal, actual in results:
            arguments.setdefault(formal, actual)
        scope = _Scope(
            {**caller.opsets, **_opsets(function.opset_import)},
            f"{call.name or call.op}#{self.count}/",
            arguments,
            {**self.attributes(function.attribute_proto, caller, depth), **call.attributes},
        )
        yield from self.nodes(function.node, scope, depth)
        for formal, actual in results:
            if arguments[formal] != actual:  # the function returns an argument, or one value twice
                yield Node("Identity", (arguments[formal],), (actual,), opset=scope.opsets.get("", 13))

    def attributes(self, protos: Iterable[AttributeProto], scope: _Scope, depth: int) -> dict[str, Any]:
        found = {}
        for proto in protos:
            if not proto.ref_attr_name:
                found[proto.name] = self.attribute(proto, scope, depth)
            elif proto.ref_attr_name in scope.attributes:
                found[proto.name] = scope.attributes[proto.ref_attr_name]
        return found

    def attribute(self, proto: AttributeProto, scope: _Scope, depth: int) -> Any:
        match proto.type:
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.INTS:
                return tuple(proto.ints)
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.FLOATS:
                return tuple(proto.floats)
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="replace") for text in proto.strings)
            case AttributeProto.TENSOR:
                return read_tensor(self.tensors(proto.t))
            case AttributeProto.GRAPH:
                return self.graph(proto.g, scope, depth + 1)
            case AttributeProto.TYPE_PROTO:
                return self.port("", proto.tp)
        kind = AttributeProto.AttributeType.Name(proto.type)
        raise UnsupportedError(f"{self.where}: attribute '{proto.name}' has the unsupported type {kind}")

    def constant(self, node: Node) -> np.ndarray:
        kinds = [name.removesuffix("s") for name in node.attributes]
        if len(kinds) == 1 and kinds[0] in _CONSTANT_TYPES:
            try:
                return np.asarray(next(iter(node.attributes.values())), dtype=_CONSTANT_TYPES[kinds[0]])
            except (TypeError, ValueError, OverflowError):
                pass
        raise PackageError(f"{self.where}: {node} needs one value attribute of its type, not {list(node.attributes)}")

    def port(self, name: str, declared: onnx.TypeProto) -> Port:
        if not declared.HasField("tensor_type"):
            return Port(name)
        tensor = declared.tensor_type
        dtype = element_type(tensor.elem_type, f"{self.where}: port '{name}'") if tensor.elem_type else None
        return Port(name, dtype, tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None)

    def ordered(self, nodes: list[Node]) -> tuple[Node, ...]:
        """The nodes in an order of execution, which is the file's wherever that is one."""
        producer = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
        waits_for = [{producer[name] for name in node.reads if name in producer} for node in nodes]
        users = defaultdict(list)
        for index, sources in enumerate(waits_for):
            for source in sources:
                users[source].append(index)
        ready, order = [index for index, sources in enumerate(waits_for) if not sources], []
        while ready:
            index = heapq.heappop(ready)
            order.append(nodes[index])
            for user in users[index]:
                waits_for[user].remove(index)
                if not waits_for[user]:
                    heapq.heappush(ready, user)
        for node, sources in zip(nodes, waits_for, strict=True):
            if sources:
                raise PackageError(f"{self.where}: {node} depends on a cycle of nodes")
        return tuple(order)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
