"""Finds experts that a graph spells in primitives, and turns them into grouped products.

One spelling gathers a matrix for each token. The other runs every expert on every token, and masks the results.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from accel.model.nodes import GROUPED, QUANTISED_LINEAR, grouped, is_linear
from accel.model.probe.values import Traced, fingerprint, signature
from accel.model.program import Program
from accel.model.weights import FLOAT, HALVES, Weight, joined
from accel.package.graph import Node

ELEMENTWISE = frozenset(
    """Add Sub Mul Div Neg Pow Exp Erf Tanh Sigmoid Relu Gelu FastGelu QuickGelu Swish Clip Min Max Cast
    Identity""".split()  # noqa: SIM905
)


def group_gathered_matrices(program: Program) -> Program:
    """`Gather(stack, ids) @ x`, on either side and with or without a transpose between."""
    producers, shapes, changed, added = program.producers(), program.shapes, {}, {}
    for node in (node for node in program.nodes if node.op == "MatMul"):
        for side in (0, 1):
            source, is_turned = producers.get(node.inputs[side], node), side == 1
            if source.op == "Transpose" and source.attributes.get("perm") == (0, 2, 1):
                source, is_turned = producers.get(source.inputs[0], node), not is_turned
            name, ids, x = source.inputs[0], source.inputs[-1], node.inputs[1 - side]
            stack = program.weights.get(name) if source.op in ("Gather", "GatherND") else None
            if stack is None or any(source.attributes.values()) or ids not in shapes or x not in shapes:
                continue
            k = math.prod(shapes[ids].shape)
            if stack.dtype not in (FLOAT, *HALVES) or shapes[source.outputs[0]].shape != (k, *stack.shape[1:]):
                continue
            if len(stack.shape) == 3 and is_turned:
                name, stack = f"{name}/T", _turned(stack)
            if len(stack.shape) == 3 and shapes[x].shape == (
                (k, 1, stack.shape[2]) if side else (k, stack.shape[2], 1)
            ):
                added[name] = stack
                result = shapes[node.outputs[0]].shape
                changed[node] = grouped(node.name, (x, name, "", ids), node.outputs, stack.shape, result)
    return program.replacing(changed, added)


def _turned(stack: Weight) -> Weight:
    groups, rows, columns = stack.shape
    return stack.through(np.swapaxes, (groups, columns, rows), 1, 2)


def group_masked_experts(program: Program) -> Program:
    """The sum over all e of `expert[e](x) * ReduceSum(shares * Cast(Equal(ids, e)))`."""
    readers, producers = program.readers(), program.producers()
    routers: dict[tuple[str, str], dict[int, tuple[Node, str]]] = defaultdict(dict)
    for node in (node for node in program.nodes if node.op == "Equal"):
        if term := _term(program, readers, node):
            ids, shares, expert, product, result = term
            routers[ids, shares][expert] = product, result

    order = {node: index for index, node in enumerate(program.nodes)}
    replaced: dict[Node, list[Node]] = {}
    added: dict[str, Weight] = {}
    shapes = dict(program.shapes)
    for (ids, shares), terms in routers.items():
        products, results = zip(*(terms[expert] for expert in sorted(terms)), strict=True)
        if sorted(terms) != list(range(len(terms))) or len({_sum_of(readers, node) for node in products}) > 1:
            continue
        if _choices(program, producers, ids) != len(terms) or len(terms) < 2:
            continue
        stacker, last = _Stacker(program, producers, ids), max(products, key=order.__getitem__)
        try:
            stacker.stacked(results)
        except _Unlike:
            continue
        final = stacker.nodes.pop()
        if final.kind != GROUPED or len(final.outputs) > 1:
            continue
        final = replace(final, inputs=(*final.inputs[:4], shares, *final.inputs[5:]), outputs=last.outputs)
        replaced |= {node: [] for node in products}
        replaced[last] = [*stacker.nodes, final.with_attributes(shape=shapes[last.outputs[0]].shape)]
        added |= stacker.weights
        shapes |= stacker.shapes
    return program.rewritten(_without_terms(program.nodes, replaced), added, shapes=shapes)


def _term(program: Program, readers: Mapping[str, list[Node]], equal: Node) -> tuple[str, str, int, Node, str] | None:
    """The ids, the shares and the expert of a mask, the node that applies it, and what that is applied to."""
    chain = [equal]
    for op in ("Cast", "Mul", "ReduceSum", "Mul"):
        following = readers[chain[-1].outputs[0]]
        if [node.op for node in following] != [op]:
            return None
        chain += following
    _, mask, weighted, share, product = (node.outputs[0] for node in chain)
    (ids, expert), shapes = sorted(equal.inputs, key=program.constants.__contains__), program.shapes
    shares, result = _other(chain[2], mask), _other(chain[4], share)
    if ids not in shapes or np.size(program.constants.get(expert, ())) != 1 or not {shares, result} <= shapes.keys():
        return None
    *rows, _ = shapes[ids].shape
    fits = shapes[shares].shape == shapes[weighted].shape == shapes[ids].shape and shapes[share].shape == (*rows, 1)
    if not fits or math.prod(rows) != 1 or shapes[result].shape != shapes[product].shape:
        return None
    return ids, shares, int(program.constants[expert].item()), chain[-1], result


def _other(node: Node, name: str) -> str:
    return node.inputs[1 - node.inputs.index(name)]


def _choices(program: Program, producers: Mapping[str, Node], ids: str) -> int | None:
    """How many experts `ids` were chosen from."""
    node = producers.get(ids)
    while node is not None and node.op in ("Cast", "Identity", "Reshape"):
        node = producers.get(node.inputs[0])
    return program.shapes[node.inputs[0]].shape[-1] if node is not None and node.op == "TopK" else None


def _sum_of(readers: Mapping[str, list[Node]], node: Node) -> Node:
    """The last of the additions that follow `node` and that nothing else looks into."""
    while [reader.op for reader in readers[node.outputs[0]]] == ["Add"]:
        (following,) = readers[node.outputs[0]]
        if len(set(following.inputs)) < 2:
            break
        node = following
    return node


def _without_terms(nodes: Sequence[Node], replaced: Mapping[Node, list[Node]]) -> list[Node]:
    """`nodes` with those `replaced`. A term that nothing replaces is left out of its sum."""
    kept, dropped = [], set[str]()
    for node in nodes:
        rest = tuple(name for name in node.inputs if name not in dropped)
        if node in replaced or rest == node.inputs:
            own = replaced.get(node, [node])
        else:
            own = [replace(node, op="Identity", inputs=rest)] if rest else []
        kept += own
        dropped.update(() if own else node.outputs)
    return kept


class _Unlike(Exception):
    """The experts differ in more than their matrices, or use an operator that cannot take k rows at once."""


class _Stacker:
    """Walks back through all the experts together, and writes each step once, over a token's k experts."""

    def __init__(self, program: Program, producers: Mapping[str, Node], ids: str) -> None:
        self.program, self.producers, self.ids = program, producers, ids
        self.nodes: list[Node] = []
        self.weights: dict[str, Weight] = {}
        self.shapes: dict[str, Traced] = {}

    def stacked(self, names: Sequence[str]) -> str:
        """One value for `names`, which are the same value of each expert."""
        program, name = self.program, f"{names[0]}/experts"
        if len({fingerprint(program.constants.get(each, each)) for each in names}) == 1:
            return names[0]
        nodes = [self.producers.get(each) for each in names]
        if len({node and self._form(node, each) for node, each in zip(nodes, names, strict=True)}) > 1 or not nodes[0]:
            raise _Unlike
        if name not in self.shapes:
            self._add(list(filter(None, nodes)))
        return name

    def _form(self, node: Node, output: str) -> tuple[object, ...]:
        weights = [(x.shape, x.dtype) if (x := self.program.weights.get(name)) else bool(name) for name in node.inputs]
        return signature(node, weights), node.outputs.index(output)

    def _add(self, nodes: list[Node]) -> None:
        node, shapes = nodes[0], self.program.shapes
        inputs = list(zip(*(each.inputs for each in nodes), strict=True))
        outputs = tuple(f"{name}/experts" for name in node.outputs)
        for name, old in zip(outputs, node.outputs, strict=True):
            if len(shape := shapes[old].shape) < 2 or math.prod(shape[:-1]) != 1:
                raise _Unlike
            self.shapes[name] = replace(shapes[old], shape=(*shape[:-2], shapes[self.ids].shape[-1], shape[-1]))

        if is_linear(node) or node.kind == QUANTISED_LINEAR:
            self.nodes.append(self._product(node, inputs, outputs))
        elif node.op in ELEMENTWISE or node.op == "Split" or self._cuts_the_last_axis(node):
            self.nodes.append(replace(node, inputs=tuple(map(self.stacked, inputs)), outputs=outputs))
        else:
            raise _Unlike

    def _cuts_the_last_axis(self, node: Node) -> bool:
        axes = self.program.constants.get(node.inputs[3]) if node.op == "Slice" and len(node.inputs) > 3 else None
        return axes is not None and axes.tolist() in ([-1], [len(self.program.shapes[node.outputs[0]].shape) - 1])

    def _product(self, node: Node, inputs: list[tuple[str, ...]], outputs: tuple[str, ...]) -> Node:
        x, stacks = self.stacked(inputs[0]), [self._stack(names) for names in inputs[1:]]
        if is_linear(node):
            (matrix, bias), scales, zeros, layout = stacks, "", "", {"widths": node.attributes["widths"]}
            self.weights[matrix] = _turned(self.weights[matrix])
            size = self.weights[matrix].shape
        else:
            matrix, scales, zeros, order, bias = (*stacks, "", "", "")[:5]
            size, bits = (len(inputs[0]), node.attributes["N"], node.attributes["K"]), node.attributes.get("bits", 4)
            layout = {"codes": (bits, node.attributes["block_size"])}
            if order or "table" in node.attributes:
                raise _Unlike
            for name in filter(None, (matrix, scales, zeros)):
                rest = (-1, node.attributes["block_size"] * bits // 8) if name == matrix else (-1,)
                self.weights[name] = Weight.computed(_reshaped, self.weights[name], (*size[:2], *rest))
        shape = *self.shapes[outputs[0]].shape[:-1], size[1]
        product = grouped(node.name, (x, matrix, bias, self.ids, "", scales, zeros), outputs, size, shape)
        return product.with_attributes(**layout)

    def _stack(self, names: Sequence[str]) -> str:
        if not names[0]:
            return ""
        if not set(names) <= self.program.weights.keys():
            raise _Unlike
        parts = [self.program.weights[name] for name in names]
        self.weights[f"{names[0]}/experts"] = joined("stack", parts, (len(parts), *parts[0].shape))
        return f"{names[0]}/experts"


def _reshaped(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return array.reshape(shape)
