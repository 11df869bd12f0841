"""Finds a program's products, and makes them fewer and larger."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from accel.model.nodes import EMBED, is_attention, is_linear, linear, make_node
from accel.model.ops import batched_op
from accel.model.probe.attention_call import Operands
from accel.model.probe.values import Traced
from accel.model.program import Program
from accel.model.weights import FLOAT, HALVES, Weight, joined
from accel.package.graph import Node

RMS_NORMS = frozenset({"RMSNormalization", "SimplifiedLayerNormalization"})


def find_matrices(program: Program) -> Program:
    """Products with a weight become Linears over (in, out) matrices; row lookups become Embeds on the same arrays."""
    added: dict[str, Weight] = {}

    def as_linear(node: Node) -> Node:
        matrix = program.weights.get(node.inputs[1]) if node.op in ("MatMul", "Gemm") else None
        if matrix is None or len(matrix.shape) != 2 or matrix.dtype not in (FLOAT, *HALVES):
            return node
        x, name, bias = (*node.inputs, "")[:3]
        settings = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0} | dict(node.attributes)
        if settings["transB"]:
            name, matrix = f"{name}/T", matrix.transposed()
        plain_bias = not bias or (bias in program.weights and program.weights[bias].shape == matrix.shape[1:])
        if (settings["alpha"], settings["beta"], settings["transA"]) != (1, 1, 0) or not plain_bias:
            return node
        added[name] = matrix
        return linear(node, (x, name, bias), node.outputs, matrix.shape[1:])

    nodes = [as_linear(node) for node in program.nodes]
    by_transpose = {matrix.transpose_of: name for name, matrix in added.items()}
    names = {matrix: name for name, matrix in added.items()}

    first_lookup = iter([True])  # the token embedding, which a caller's own embeddings may replace

    def as_embed(node: Node) -> Node:
        table = program.weights.get(node.inputs[0]) if node.op == "Gather" else None
        ids = program.shapes.get(node.inputs[1]) if table else None
        if table is None or len(table.shape) != 2 or table.dtype not in (FLOAT, *HALVES) or ids is None:
            return node
        if node.attributes.get("axis", 0) != 0 or not ids.from_tokens:
            return node
        tied = by_transpose.get(table) or (table.transpose_of and names.get(table.transpose_of))
        attributes = {"axis": 1 if tied else 0, "dtype": table.dtype, "of_tokens": next(first_lookup, False)}
        return make_node(EMBED, node.name, (node.inputs[1], tied or node.inputs[0]), node.outputs, **attributes)

    return absorb_into_linears(program.rewritten(map(as_embed, nodes), added))


def absorb_into_linears(program: Program) -> Program:
    """A bias or a split of the columns that follows a Linear becomes part of it."""
    readers, nodes, absorbed = program.readers(), [], set()
    for node in program.nodes:
        while is_linear(node) and len(node.outputs) == 1 and len(readers[node.outputs[0]]) == 1:
            (after,) = readers[node.outputs[0]]
            (width,) = node.attributes["widths"]
            rank = len(program.shapes[node.outputs[0]].shape)
            bias = next((name for name in after.inputs if name in program.weights), "")
            if after.op == "Add" and bias and not node.inputs[2] and program.weights[bias].shape == (width,):
                node = linear(node, (*node.inputs[:2], bias), after.outputs, (width,))
            elif after.op == "Split" and all(after.outputs) and after.attributes.get("axis", 0) % rank == rank - 1:
                widths = tuple(program.shapes[name].shape[-1] for name in after.outputs)
                node = linear(node, node.inputs, after.outputs, widths)
            else:
                break
            absorbed.add(after)
        nodes.append(node)
    return program.rewritten(node for node in nodes if node not in absorbed)


def merge_linears(program: Program) -> Program:
    """Linears that read one input become one product: Q, K and V; gate and up."""
    readers, siblings = program.readers(), defaultdict(list)
    for node in program.nodes:
        if is_linear(node) and len(readers[node.inputs[1]]) == 1 and not node.attributes.get("routes"):
            siblings[node.inputs[0], bool(node.inputs[2]), node.attributes.get("int4")].append(node)
    merged: dict[Node, Node | None] = {}
    added = {}
    for (x, biased, _), group in siblings.items():
        if len(group) == 1:
            continue
        widths = tuple(width for node in group for width in node.attributes["widths"])
        names = ["+".join(node.inputs[index] for node in group) for index in range(1, 2 + biased)]
        for index, name in enumerate(names, 1):
            parts = [program.weights[node.inputs[index]] for node in group]
            added[name] = joined("concatenate", parts, (*parts[0].shape[:-1], sum(x.shape[-1] for x in parts)))
        outputs = tuple(name for node in group for name in node.outputs)
        merged |= dict.fromkeys(group)
        whole = replace(group[0], name="+".join(node.name for node in group))
        merged[group[0]] = linear(whole, (x, *names, "")[:3], outputs, widths)
    return program.replacing(merged, added)


def fuse_attention_inputs(program: Program) -> Program:
    """Hands attention what its append kernel can do itself: look through reshapes, and norm Q and K."""
    producers = program.producers()

    def source(name: str) -> str:
        while (node := producers.get(name)) and node.op in ("Reshape", "Identity") and node.inputs[0] in program.shapes:
            name = node.inputs[0]
        return name

    def head_norm(name: str, dim: int) -> Node | None:
        node = producers.get(source(name))
        if node is None or node.op not in RMS_NORMS or node.inputs[1] not in program.weights:
            return None
        shape = program.shapes[node.outputs[0]].shape
        per_head = shape[-1] == dim and node.attributes.get("axis", -1) in (-1, len(shape) - 1)
        return node if per_head and program.weights[node.inputs[1]].shape == (dim,) else None

    def fuse(node: Node) -> Node:
        operands, spec = Operands(*node.inputs), node.attributes["spec"]
        if operands.key and not (operands.query_norm or operands.key_norm):
            query, key = (head_norm(name, spec.head_dim) for name in operands[:2])
            epsilons = {norm.attributes.get("epsilon", 1e-5) for norm in (query, key) if norm}
            if query and key and len(epsilons) == 1:
                (q, q_norm), (k, k_norm) = query.inputs, key.inputs
                operands = operands._replace(query=q, key=k, query_norm=q_norm, key_norm=k_norm)
                spec = replace(spec, norm_eps=epsilons.pop())
        inputs = (*map(source, operands[:3]), *operands[3:])
        return replace(node, inputs=inputs).with_attributes(spec=spec)

    return program.replacing({node: fuse(node) for node in filter(is_attention, program.nodes)})


def fuse_qkv(program: Program) -> Program:
    """Has attention read Q, K and V unsplit, where one Linear makes them for it alone."""
    producers, readers = program.producers(), program.readers()
    changed, shapes = {}, dict(program.shapes)
    for node in filter(is_attention, program.nodes):
        qkv, spec = node.inputs[:3], node.attributes["spec"]
        product = producers.get(qkv[0], node)
        if not is_linear(product) or product.outputs != qkv or spec.head_dim != spec.v_head_dim:
            continue
        if all(readers[name] == [node] for name in qkv):
            fused = "+".join(qkv)
            width = sum(product.attributes["widths"])
            shapes[fused] = Traced((*shapes[qkv[0]].shape[:-1], width), shapes[qkv[0]].dtype)
            changed[product] = linear(product, product.inputs, (fused,), (width,))
            call = replace(node, inputs=(fused, "", "", *node.inputs[3:]))
            changed[node] = call.with_attributes(spec=replace(spec, fused_qkv=True))
    return program.replacing(changed, shapes=shapes)


def in_panels(program: Program) -> Program:
    """Lays the matrices out for the native kernels."""
    rules = {node: batched_op(node).to_panels for node in program.nodes}
    return program.with_rewrites({node: rule(node, program.weights) for node, rule in rules.items() if rule})
