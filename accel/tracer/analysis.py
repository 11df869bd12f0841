"""What can be told about a graph before it is traced."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np
from onnx import TensorProto

from accel.errors import PackageError, UnsupportedError
from accel.package.graph import Graph, Node
from accel.package.stored import Tensor, read_tensor
from accel.tracer.interpreter import ARITHMETIC, static_inputs
from accel.tracer.registry import OPERATORS, find
from accel.tracer.values import fits_32_bits

_Key = TypeVar("_Key")

_LARGEST_CONSTANT = 16  # elements; anything larger is a weight

_INT64, _WIDE, _LARGE = "int64", "uint64 or float64", "may hold a constant beyond 32 bits"
_CODE_TRAITS = {TensorProto.INT64: [_INT64], TensorProto.UINT64: [_WIDE], TensorProto.DOUBLE: [_WIDE]}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_MAKE_BOOL = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN"}
_MAKE_INT64 = {"ArgMax", "ArgMin", "TopK", "NonZero", "SequenceLength"}
_READ_SHAPES = {"Shape", "Size"}


def check_supported(graph: Graph) -> None:
    """Raises one error that lists every operator, attribute and input of `graph` that cannot be traced.

    Also refuses a node that is wired to an input or a weight of the wrong rank, where the graph declares that much.
    """
    found: dict[str, list[Node]] = defaultdict(list)
    for node in _nodes(graph):
        for objection in _objections(node):
            found[objection].append(node)
    texts = [port.name for port in (*graph.inputs, *graph.outputs) if port.dtype == np.object_]
    texts += [name for name, array in graph.initializers.items() if array.dtype == np.object_]
    if found or texts:
        lines = [
            f"\n  {objection}: {nodes[0]}" + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
            for objection, nodes in found.items()
        ]
        lines += [f"\n  the string tensor '{name}'" for name in texts]
        raise UnsupportedError(f"{graph.source or 'the graph'} uses what accel does not support:{''.join(lines)}")
    shapes = {port.name: port.shape for port in graph.inputs if port.shape}
    shapes |= {name: array.shape for name, array in graph.initializers.items()}
    for node in _nodes(graph):
        try:
            if operator := find(node):
                operator.check_ranks(node, shapes)
        except PackageError as error:
            raise PackageError(f"{graph.source or 'the graph'}: {node}: {error}") from None


def needs_64_bits(graph: Graph) -> bool:
    """Whether 32-bit values on the device could change the results.

    Plain int64 ids, lengths and positions do not, and nor does anything that folds in NumPy.
    """
    traits: dict[str, set[str]] = defaultdict(set)  # of each value, erring on the side of too many
    run_time = set(split_weights(graph))
    for part in _graphs(graph):
        run_time.update(port.name for port in part.inputs)
        traits.update({port.name: _traits(port.dtype) for port in part.inputs})
        traits.update({name: _traits(array.dtype, array) for name, array in part.initializers.items()})
    for node in _nodes(graph):
        static = static_inputs(node)
        operands = _operands(replace(node, inputs=tuple(x for i, x in enumerate(node.inputs) if i not in static)))
        operands += tuple(port.name for subgraph in _subgraphs(node) for port in subgraph.outputs)
        taken = set[str]().union(*(traits[name] for name in operands))
        given = _result_traits(node, taken, traits)
        traits.update(dict.fromkeys(filter(None, node.outputs), given))
        if run_time.isdisjoint(operands):
            continue
        run_time.update(node.outputs)
        if _WIDE in taken | given or (node.op.startswith("Bit") and _INT64 in taken):
            return True
        if _LARGE in taken and (node.op in ARITHMETIC or node.op == "Cast"):
            return True
    return any(traits[port.name] & {_WIDE, _LARGE} for port in graph.outputs)


def _traits(dtype: np.dtype | None, array: Tensor | None = None) -> set[str]:
    if dtype is None or dtype.itemsize != 8:
        return set()
    if dtype != np.int64:
        return {_WIDE}
    return {_INT64} if array is None or fits_32_bits(read_tensor(array)) else {_INT64, _LARGE}


def _result_traits(node: Node, taken: set[str], traits: Mapping[str, set[str]]) -> set[str]:
    if node.op in _MAKE_BOOL:
        return set()
    if node.op in _READ_SHAPES:
        return {_INT64}
    if node.op == "ConstantOfShape" and isinstance(fill := node.attributes.get("value"), np.ndarray):
        return _traits(fill.dtype, fill)
    codes = [node.attributes[name] for name in _TYPE_ATTRIBUTES if name in node.attributes]
    if codes or node.op == "CastLike":
        types = set(_CODE_TRAITS.get(codes[0], ())) if codes else traits[node.inputs[-1]] - {_LARGE}
        return types | (taken & {_LARGE} if _INT64 in types else set())
    given = taken | {_INT64} if node.op in _MAKE_INT64 else taken
    return given - {_LARGE} if node.op in ("Min", "Max", "Clip") else given  # a bound that is never reached


def _operands(node: Node) -> tuple[str, ...]:
    """The values whose contents, and not merely whose shapes or types, the node reads."""
    return () if node.op in _READ_SHAPES else node.inputs[:1] if node.op == "CastLike" else node.reads


def shape_deciding(graph: Graph) -> set[str]:
    """The values whose contents reach a static input."""
    return sources(graph, (node.inputs[position] for node in _nodes(graph) for position in static_inputs(node)))


def sources(graph: Graph, names: Iterable[str]) -> set[str]:
    """`names` and the values from whose contents they are computed."""
    needed = set(names)
    for node in reversed(list(_nodes(graph))):
        if not needed.isdisjoint(node.outputs):
            needed.update(_operands(node))
    return needed


def split_weights(graph: Graph) -> dict[str, Tensor]:
    """The initializers to pass as arguments. Small ones, masks, indices and shapes are left to fold."""
    static = shape_deciding(graph)
    return {
        name: array
        for name, array in graph.initializers.items()
        if array.size > _LARGEST_CONSTANT and array.dtype not in (np.bool_, np.int64, np.uint64) and name not in static
    }


def load_weights(weights: Mapping[_Key, Tensor]) -> dict[_Key, jax.Array]:
    """The weights on the device, one at a time, so that the host never holds more than one."""
    return {key: jax.block_until_ready(jax.device_put(read_tensor(tensor))) for key, tensor in weights.items()}


def _objections(node: Node) -> Iterator[str]:
    if operator := find(node):
        yield from (f"{objection} of {node.op}" for objection in operator.objections(node))
    elif versions := OPERATORS.get((node.domain, node.op)):
        yield f"operator {node.op} before opset {versions[-1].since}"
    else:
        yield f"operator {node.op}"


def _subgraphs(node: Node) -> list[Graph]:
    return [value for value in node.attributes.values() if isinstance(value, Graph)]


def _nodes(graph: Graph) -> Iterator[Node]:
    """Every node, with those of a subgraph just before the node that owns it."""
    for node in graph.nodes:
        for subgraph in _subgraphs(node):
            yield from _nodes(subgraph)
        yield node


def _graphs(graph: Graph) -> list[Graph]:
    return [graph, *(subgraph for node in _nodes(graph) for subgraph in _subgraphs(node))]
