"""Tensor parallelism read off the program: each block fans out by columns and comes back by rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jax.sharding import PartitionSpec

from accel.decoder.attention_call import is_attention
from accel.decoder.fuse import is_linear, linear
from accel.decoder.program import Program, Weight
from accel.decoder.values import Traced
from accel.package.graph import Node

AXIS = "tensor"
BY_ROWS, BY_COLUMNS = PartitionSpec(AXIS, None), PartitionSpec(None, AXIS)


def separate_linears(program: Program) -> Program:
    """One product for each of Q, K, V, gate and up, so that an even cut of the columns gives a device whole heads."""
    producers, readers, shapes = program.producers(), program.readers(), dict(program.shapes)
    changed: dict[Node, Node] = {}
    for node in filter(is_attention, program.nodes):
        spec, packed = node.attributes["spec"], node.inputs[0]
        if spec.packed and is_linear(product := producers[packed]) and product.outputs == (packed,):
            if readers[packed] != [node]:
                continue
            names = tuple(f"{packed}/{part}" for part in "qkv")
            widths = tuple(heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads))
            whole = shapes[packed]
            shapes |= {name: Traced((*whole.shape[:-1], n), whole.dtype) for name, n in zip(names, widths, strict=True)}
            changed[product] = linear(product, product.inputs, names, widths)
            attributes = {**node.attributes, "spec": replace(spec, packed=False)}
            changed[node] = replace(node, inputs=(*names, *node.inputs[3:]), attributes=attributes)

    added: dict[str, Weight] = {}

    def columns(name: str, start: int, width: int) -> str:
        if not name:
            return name
        whole, part = program.weights[name], f"{name}[{start}:{start + width}]"
        shape = (*whole.shape[:-1], width)
        added[part] = Weight(shape, whole.dtype, whole.stored, lambda: whole.read()[..., start : start + width])
        return part

    def separate(node: Node) -> Iterator[Node]:
        if not is_linear(node) or len(node.outputs) == 1:
            yield node
            return
        widths = node.attributes["widths"]
        for output, end, width in zip(node.outputs, np.cumsum(widths).tolist(), widths, strict=True):
            parts = (columns(name, end - width, width) for name in node.inputs[1:])
            yield linear(node, (node.inputs[0], *parts), (output,), (width,))

    nodes = [part for node in program.nodes for part in separate(changed.get(node, node))]
    return program.rewritten(nodes, added, shapes=shapes)


def partition(program: Program, devices: int) -> dict[str, PartitionSpec]:
    """How to cut each large weight; the others are replicated. XLA inserts the one sum that each block needs."""
    specs: dict[str, PartitionSpec] = {}
    cut: set[str] = set()  # values whose channels are spread over the devices
    for node in program.nodes:
        if is_linear(node):
            rows, columns = program.weights[node.inputs[1]].shape
            if node.inputs[0] in cut and rows % devices == 0:
                specs[node.inputs[1]] = BY_ROWS
            elif columns % devices == 0:
                specs[node.inputs[1]] = BY_COLUMNS
                cut.update(node.outputs)
        elif is_attention(node) or not cut.isdisjoint(node.reads):
            cut.update(node.outputs)
    return specs
