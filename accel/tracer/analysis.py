"""What can be told about a graph before it is traced."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from onnx import TensorProto

from accel.errors import PackageError, UnsupportedError
from accel.package.graph import Graph, Node
from accel.tracer.interpreter import static_inputs
from accel.tracer.registry import OPERATORS, find
from accel.tracer.values import fits_32_bits

_LARGEST_CONSTANT = 16  # elements; anything larger is a weight

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_MAKE_INT64 = {"Shape", "Size", "ArgMax", "ArgMin", "TopK", "NonZero", "SequenceLength", "ConstantOfShape"}
_BIT_OPERATORS = {"BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitCast"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Sum", "MatMul", "CumSum", "ReduceSum", "ReduceProd", "Cast"}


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
    """Whether 32-bit values on the device could change the results. Plain int64 ids, lengths and positions do not."""
    wide = (np.dtype(np.uint64), np.dtype(np.float64))
    int64: set[str] = set()  # values that may be int64
    large: set[str] = set()  # values that may hold a constant beyond 32 bits
    for part in _graphs(graph):
        types = [(port.name, port.dtype) for port in (*part.inputs, *part.outputs) if port.dtype is not None]
        types += [(name, array.dtype) for name, array in part.initializers.items()]
        if any(dtype in wide for _, dtype in types):
            return True
        int64.update(name for name, dtype in types if dtype == np.int64)
        large.update(name for name, array in part.initializers.items() if not fits_32_bits(array))
    for node in _nodes(graph):
        named = {node.attributes[name] for name in _TYPE_ATTRIBUTES if name in node.attributes}
        tensors = [value for value in node.attributes.values() if isinstance(value, np.ndarray)]
        if named & {TensorProto.UINT64, TensorProto.DOUBLE} or any(array.dtype in wide for array in tensors):
            return True
        static = static_inputs(node)
        operands = {name for position, name in enumerate(node.inputs) if position not in static}
        if (node.op in _BIT_OPERATORS and operands & int64) or (node.op in _ARITHMETIC and operands & large):
            return True
        if node.op in _COMPARISONS:
            continue
        if TensorProto.INT64 in named or node.op in _MAKE_INT64 or (not named and int64.intersection(node.reads)):
            int64.update(node.outputs)
        bounds = node.op in ("Min", "Max", "Clip", "Shape", "Size")
        if (operands & large and not bounds) or not all(map(fits_32_bits, tensors)):
            large.update(node.outputs)
    return False


def shape_deciding(graph: Graph) -> set[str]:
    """The values whose contents reach a static input."""
    return sources(graph, (node.inputs[position] for node in _nodes(graph) for position in static_inputs(node)))


def sources(graph: Graph, names: Iterable[str]) -> set[str]:
    """`names` and the values whose contents, and not merely whose shapes or types, they are computed from."""
    needed = set(names)
    for node in reversed(list(_nodes(graph))):
        if node.op not in ("Shape", "Size") and not needed.isdisjoint(node.outputs):
            needed.update(node.inputs[:1] if node.op == "CastLike" else node.reads)
    return needed


def split_weights(graph: Graph) -> dict[str, np.ndarray]:
    """The initializers to pass as arguments. Small ones, masks, indices and shapes are left to fold."""
    static = shape_deciding(graph)
    return {
        name: array
        for name, array in graph.initializers.items()
        if array.size > _LARGEST_CONSTANT and array.dtype not in (np.bool_, np.int64, np.uint64) and name not in static
    }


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
