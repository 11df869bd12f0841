"""Rewrites that restate what some exports spell in a way of their own. None copies a weight."""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from accel.package.flow import Flow
from accel.package.graph import Graph, Node
from accel.package.roles import is_float


def with_float_activations(graph: Graph) -> Graph:
    """`graph` with each dynamically quantised product as `MatMul(x, DequantizeLinear(weight))`.

    As exported, activations are rounded by the range of their whole tensor, so a token's result would depend on the
    other requests of its batch, and on the tokens after it.
    """
    flow = Flow(graph)
    found = {node: parts for node in graph.nodes if (parts := _dynamic_product(flow, node))}
    if not found:
        return graph
    nodes = []
    for node in graph.nodes:
        if node not in found:
            nodes.append(node)
            continue
        name, x, quantised, bias = found[node]
        (output,), matrix = node.outputs, f"{node.outputs[0]}/matrix"
        nodes.append(Node("DequantizeLinear", quantised, (matrix,), {"axis": 1, "output_dtype": TensorProto.FLOAT}))
        nodes.append(Node("MatMul", (x, matrix), (f"{output}/product" if bias else output,), name=name))
        nodes += [Node("Add", (f"{output}/product", bias), (output,))] if bias else []
    return _without_dead_nodes(graph, nodes)


def _dynamic_product(flow: Flow, node: Node) -> tuple[str, str, tuple[str, ...], str] | None:
    """The name, float input, (codes, scale, zero point) and bias of a dynamic product that ends in `node`."""

    def made_by(op: str, name: str) -> Node | None:
        return producer if (producer := flow.producer.get(name)) and producer.op == op else None

    if node.op == "DynamicQuantizeMatMul":
        x, codes, scale, zero, bias = (*node.inputs, "", "")[:5]
        product = node
    else:
        if node.op == "MatMulIntegerToFloat":
            rounded, codes, x_scale, scale, x_zero, zero, bias = (*node.inputs, "", "", "")[:7]
            product, scales = node, (x_scale, scale)
        else:
            sides = (node.inputs, node.inputs[::-1]) if node.op == "Mul" and len(node.inputs) == 2 else ()
            pairs = [(made_by("Cast", one), made_by("Mul", other)) for one, other in sides]
            cast, factor = next((pair for pair in pairs if all(pair)), (None, None))
            if not (cast and cast.inputs and factor and (integer := made_by("MatMulInteger", cast.inputs[0]))):
                return None
            rounded, codes, x_zero, zero = (*integer.inputs, "", "")[:4]
            product, scales, bias = integer, factor.inputs, ""  # type: ignore[assignment]
        rounding = made_by("DynamicQuantizeLinear", rounded)
        if rounding is None or rounding.outputs[2:] != (x_zero,) or rounding.outputs[1] not in scales:
            return None
        x, scale = rounding.inputs[0], scales[1 - scales.index(rounding.outputs[1])]
    stored = flow.graph.initializers
    if not all(name in stored for name in (codes, scale, zero) if name) or len(stored[codes].shape) != 2:
        return None
    return product.name, x, tuple(filter(None, (codes, scale, zero))), bias


def without_empty_adapters(graph: Graph) -> Graph:
    """`graph` without its LoRA branches of rank 0, which an export leaves as places for an adapter's factors."""
    flow = Flow(graph)

    def is_empty(name: str) -> bool:
        product = flow.producer.get(name)
        if not (product and product.op == "MatMul" and product.inputs):
            return False
        matrix = graph.initializers.get(product.inputs[-1])
        return matrix is not None and len(matrix.shape) == 2 and matrix.shape[0] == 0

    changed: dict[Node, Node | None] = {}
    for add in (node for node in graph.nodes if node.op == "Add" and len(node.inputs) == 2):
        for base, update in (add.inputs, add.inputs[::-1]):
            product = flow.producer.get(base)
            if is_empty(update) and product and product.outputs == (base,) and len(flow.users[base]) == 1:
                changed |= {product: replace(product, outputs=add.outputs), add: None}
    if not changed:
        return graph
    return _without_dead_nodes(graph, list(filter(None, (changed.get(node, node) for node in graph.nodes))))


def _without_dead_nodes(graph: Graph, nodes: list[Node]) -> Graph:
    live = replace(graph, nodes=tuple(nodes)).pruned(port.name for port in graph.outputs)
    return replace(live, inputs=graph.inputs)


def without_features(embedding: Graph) -> tuple[Graph, tuple[str, ...]]:
    """An embedding graph as it is for text, and the float inputs whose rows it would put among the tokens'.

    A graph that does anything else with them is returned as it is.
    """
    inputs = tuple(port.name for port in embedding.inputs if is_float(port))
    features = set(inputs)  # and what is computed from them

    def for_text(node: Node) -> Node:
        choices = {"Where": node.inputs[1:], "ScatterND": node.inputs[::2], "ScatterElements": node.inputs[::2]}
        others = [name for name in choices.get(node.op, ()) if name not in features]
        if len(others) == 1 and len(choices[node.op]) == 2:
            return Node("Identity", (others[0],), node.outputs, opset=node.opset, name=node.name)
        if node.op != "Shape" and not features.isdisjoint(node.reads):
            features.update(node.outputs)
        return node

    text = replace(embedding, nodes=tuple(map(for_text, embedding.nodes))).pruned(x.name for x in embedding.outputs)
    return (text, inputs) if inputs and not any(map(is_float, text.inputs)) else (embedding, ())
