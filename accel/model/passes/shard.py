"""Tensor parallelism read off the program: each block fans out by columns and comes back by rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jax.sharding import PartitionSpec

from accel.model.nodes import is_attention, is_linear, linear
from accel.model.ops import batched_op
from accel.model.probe.values import Traced
from accel.model.program import Program
from accel.model.weights import Weight
from accel.package.graph import Node
from accel_kernels.int4.layout import STRIP


def separate_linears(program: Program) -> Program:
    """One product for each of Q, K, V, gate and up, so that an even cut of the columns gives a device whole heads."""
    producers, readers, shapes = program.producers(), program.readers(), dict(program.shapes)
    changed: dict[Node, Node] = {}
    for node in filter(is_attention, program.nodes):
        spec, fused = node.attributes["spec"], node.inputs[0]
        product = producers.get(fused, node)
        widths = tuple(heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads))
        if "int4" in product.attributes and any(width % STRIP for width in widths):
            continue  # a repacked matrix can be cut only between its strips
        if spec.fused_qkv and is_linear(product) and product.outputs == (fused,) and readers[fused] == [node]:
            names = tuple(f"{fused}/{part}" for part in "qkv")
            for name, width in zip(names, widths, strict=True):
                shapes[name] = Traced((*shapes[fused].shape[:-1], width), shapes[fused].dtype)
            changed[product] = linear(product, product.inputs, names, widths)
            call = replace(node, inputs=(*names, *node.inputs[3:]))
            changed[node] = call.with_attributes(spec=replace(spec, fused_qkv=False))

    added: dict[str, Weight] = {}

    def columns(name: str, start: int, width: int, total: int) -> str:
        if not name:
            return name
        whole, part = program.weights[name], f"{name}[{start}:{start + width}]"
        each = whole.shape[-1] // total  # a repacked matrix has several elements for a column
        added[part] = whole.then("columns", (*whole.shape[:-1], each * width), each * start, each * (start + width))
        return part

    def separate(node: Node) -> Iterator[Node]:
        if not is_linear(node) or len(node.outputs) == 1:
            yield node
            return
        widths = node.attributes["widths"]
        for output, end, width in zip(node.outputs, np.cumsum(widths).tolist(), widths, strict=True):
            parts = (columns(name, end - width, width, sum(widths)) for name in node.inputs[1:])
            yield linear(node, (node.inputs[0], *parts), (output,), (width,))

    nodes = [part for node in program.nodes for part in separate(changed.get(node, node))]
    return program.rewritten(nodes, added, shapes=shapes)


def partition(program: Program, devices: int) -> dict[str, PartitionSpec]:
    """How to cut each large weight; the others are replicated. XLA inserts the one sum that each block needs."""
    specs: dict[str, PartitionSpec] = {}
    sharded: set[str] = set()  # values whose channels are spread over the devices
    for node in program.nodes:
        is_sharded = not sharded.isdisjoint(node.reads)
        if rule := batched_op(node).partition:
            own, is_sharded = rule(node, program.weights, sharded, devices)
            specs |= own
        if is_sharded:
            sharded.update(node.outputs)
    return specs
