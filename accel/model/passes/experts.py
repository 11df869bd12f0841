"""Turns `MoE` and `QMoE` into a router and grouped products."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from accel.model.nodes import EXPERT_GATING, GROUPED, QUANTISED_LINEAR, ROUTER, grouped, is_linear, make_node
from accel.model.probe.values import Traced
from accel.model.program import Program
from accel.model.weights import FLOAT, Weight
from accel.package.graph import Node
from accel.tracer.ops import experts

# For the first, last and third products: the inputs that hold the matrix, its bias, scales and zero points.
_PRODUCTS = {"MoE": ((2, 3), (4, 5), (6, 7)), "QMoE": ((2, 4, 3, 11), (5, 7, 6, 12), (8, 10, 9, 13))}
_ROUTER_WEIGHTS = 14


def lower_experts(program: Program) -> Program:
    added: dict[str, Weight] = {}
    shapes = dict(program.shapes)

    def lowered(node: Node) -> Iterator[Node]:
        if node.op not in _PRODUCTS or not set(filter(None, node.inputs[2:_ROUTER_WEIGHTS])) <= program.weights.keys():
            yield node
            return
        names, (output,), k = dict(enumerate(node.inputs)), node.outputs, node.attributes.get("k", 1)
        x, logits, mixing, result = names[0], names[1], names.get(_ROUTER_WEIGHTS, ""), shapes[output]
        ids, shares, gate, up, hidden = (f"{output}/{part}" for part in ("ids", "shares", "gate", "up", "hidden"))
        normalise = bool(node.attributes.get("normalize_routing_weights")) or (node.op == "QMoE" and not mixing)
        shapes.update({ids: Traced((k,), np.dtype(np.int32)), shares: Traced((k,), FLOAT)})
        yield make_node(ROUTER, node.name, (logits, mixing), (ids, shares), k=k, normalise=normalise)

        def product(places: tuple[int, ...], source: str, target: str, mix: str = "") -> Node:
            matrix, bias, scales, zeros = (*(names.get(place, "") for place in places), "", "")[:4]
            size, layout = program.weights[matrix].shape, {}
            if scales:
                bits = node.attributes.get("expert_weight_bits", 4)
                matrix, scales, zeros = _in_blocks(program, matrix, scales, zeros, bits, added)
                size = (*size[:2], size[2] * 8 // bits)
                layout["codes"] = bits, size[2] // added[matrix].shape[2]
            shapes[target] = result if mix else replace(result, shape=(k, size[1]))
            inputs = source, matrix, bias, ids, mix, scales, zeros
            return grouped(node.name, inputs, (target,), size, shapes[target].shape).with_attributes(**layout)

        first, last, third = _PRODUCTS[node.op]
        yield product(first, x, gate)
        if has_third := bool(names.get(third[0])):
            yield product(third, x, up)
        gating = experts.Gating(
            **{key: value for key, value in node.attributes.items() if key in experts.Gating._fields}
        )
        yield make_node(EXPERT_GATING, node.name, (gate, up if has_third else ""), (hidden,), gating=gating)
        yield (final := product(last, hidden, output, shares))
        shapes[hidden] = replace(result, shape=(k, final.attributes["depth"]))

    return program.rewritten([part for node in program.nodes for part in lowered(node)], added, shapes=shapes)


def _in_blocks(
    program: Program, codes: str, scales: str, zeros: str, bits: int, added: dict[str, Weight]
) -> tuple[str, ...]:
    """The names of a QMoE product's weights in the layout of `grouped_matmul`."""
    weights = program.weights
    blocks = experts.count_blocks(weights[codes].shape, weights[scales].shape, bits)
    added[f"{codes}/blocks"] = Weight.computed(experts.blocked_codes, weights[codes], blocks)
    added[f"{scales}/blocks"] = Weight.computed(experts.blocked_scales, weights[scales], blocks)
    if zeros:
        arguments = weights[zeros], weights[scales].shape, blocks, bits
        added[f"{zeros}/blocks"] = Weight.computed(experts.blocked_zeros, *arguments)
    return tuple(name and f"{name}/blocks" for name in (codes, scales, zeros))


def mark_routers(program: Program) -> Program:
    """Has the products that choose experts work in float32, since rounding them could change a token's route."""
    producers, routers = program.producers(), set()
    pending = [node.inputs[3] for node in program.nodes if node.kind == GROUPED]
    seen = set(pending)
    while pending:
        node = producers.get(pending.pop())
        if node and (is_linear(node) or node.kind == QUANTISED_LINEAR):
            routers.add(node)
        elif node and (node.kind == ROUTER or not node.domain):
            pending += set(node.reads) - seen
            seen.update(node.reads)
    return program.replacing({node: node.with_attributes(routes=True) for node in routers})
