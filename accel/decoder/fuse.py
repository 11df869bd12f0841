"""Passes over a program that change its speed and not its meaning: fewer, larger products and fewer launches."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from accel.decoder.attention_call import DOMAIN, Operands, is_attention
from accel.decoder.program import FLOAT, HALVES, Program, Weight, joined
from accel.decoder.values import Traced
from accel.package.graph import Node

RMS_NORMS = frozenset({"RMSNormalization", "SimplifiedLayerNormalization"})


def is_linear(node: Node | None) -> bool:
    """A Linear reads (x, matrix, bias or "") and cuts its columns into one output for each of its `widths`."""
    return node is not None and node.domain == DOMAIN and node.op == "Linear"


def linear(like: Node, inputs: tuple[str, ...], outputs: tuple[str, ...], widths: tuple[int, ...]) -> Node:
    return Node("Linear", inputs, outputs, {"widths": widths}, DOMAIN, 1, like.name)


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
        return Node("Embed", (node.inputs[1], tied or node.inputs[0]), node.outputs, attributes, DOMAIN, 1, node.name)

    return _absorb_into_linears(program.rewritten(map(as_embed, nodes), added))


def _absorb_into_linears(program: Program) -> Program:
    """A bias or a split of the columns that follows a Linear becomes part of it."""
    readers, nodes, absorbed = program.readers(), [], set()
    for node in program.nodes:
        while is_linear(node) and len(node.outputs) == 1 and len(readers[node.outputs[0]]) == 1:
            (after,), (width,), rank = readers[node.outputs[0]], node.attributes["widths"], _rank(program, node)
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
    return program.rewritten((node for node in nodes if node not in absorbed), {})


def _rank(program: Program, node: Node) -> int:
    return len(program.shapes[node.outputs[0]].shape)


def merge_linears(program: Program) -> Program:
    """Linears that read one input become one product: Q, K and V; gate and up."""
    readers, siblings = program.readers(), defaultdict(list)
    for node in program.nodes:
        if is_linear(node) and len(readers[node.inputs[1]]) == 1:
            siblings[node.inputs[0], bool(node.inputs[2])].append(node)
    merged: dict[Node, Node | None] = {}
    added = {}
    for (x, biased), group in siblings.items():
        if len(group) == 1:
            continue
        widths = tuple(width for node in group for width in node.attributes["widths"])
        names = ["+".join(node.inputs[index] for node in group) for index in range(1, 2 + biased)]
        for index, name in enumerate(names, 1):
            parts = [program.weights[node.inputs[index]] for node in group]
            added[name] = joined(parts, np.concatenate, -1, (*parts[0].shape[:-1], sum(widths)))
        outputs = tuple(name for node in group for name in node.outputs)
        merged |= dict.fromkeys(group) | {group[0]: linear(group[0], (x, *names, "")[:3], outputs, widths)}
    return program.rewritten(filter(None, (merged.get(node, node) for node in program.nodes)), added)


def fuse_attention_inputs(program: Program) -> Program:
    """Hands attention what its append kernel can do itself: look through reshapes, norm Q and K, unpack QKV."""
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
        return replace(node, inputs=inputs, attributes={**node.attributes, "spec": spec})

    return program.rewritten((fuse(node) if is_attention(node) else node for node in program.nodes), {})


def pack_attention_inputs(program: Program) -> Program:
    """Where one Linear makes Q, K and V for one attention alone, the kernel reads its result unsplit."""
    producers, readers = program.producers(), program.readers()
    changed: dict[Node, Node] = {}
    shapes: dict[str, Any] = {}
    for node in filter(is_attention, program.nodes):
        qkv, spec, product = node.inputs[:3], node.attributes["spec"], producers.get(node.inputs[0])
        if product is None or not is_linear(product) or product.outputs != qkv or spec.head_dim != spec.v_head_dim:
            continue
        if all(readers[name] == [node] for name in qkv):
            packed, width, query = "+".join(qkv), sum(product.attributes["widths"]), program.shapes[qkv[0]]
            shapes[packed] = Traced((*query.shape[:-1], width), query.dtype)
            changed[product] = linear(product, product.inputs, (packed,), (width,))
            attributes = {**node.attributes, "spec": replace(spec, packed=True)}
            changed[node] = replace(node, inputs=(packed, "", "", *node.inputs[3:]), attributes=attributes)
    return program.rewritten((changed.get(node, node) for node in program.nodes), {}, shapes=program.shapes | shapes)
