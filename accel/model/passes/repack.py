"""Turns 4-bit products into Linears over repacked weights, which are then merged and sharded like any other."""

from __future__ import annotations

import math

import jax
import numpy as np

from accel.model.nodes import QUANTISED_LINEAR, linear
from accel.model.ops.base import Rewrite
from accel.model.passes.fuse import absorb_into_linears
from accel.model.program import Program
from accel.model.weights import Weight
from accel.package.graph import Node
from accel_kernels import Int4Layout
from accel_kernels.int4.layout import PLANE, STRIP


def repack_quantised(program: Program, dtype: np.dtype) -> Program:
    """Rewrites each product that `matmul_int4` can take, for activations of the 16-bit `dtype`."""
    nodes = [node for node in program.nodes if node.kind == QUANTISED_LINEAR and _can_repack(program, node)]
    return absorb_into_linears(program.with_rewrites({node: _repacked(program, node, dtype) for node in nodes}))


def _can_repack(program: Program, node: Node) -> bool:
    _, codes, scales, zero_points, order, bias = (*node.inputs, "", "", "")[:6]
    if order or not all(name in program.weights for name in (codes, scales, zero_points, bias) if name):
        return False
    has_whole_zeros = not zero_points or program.weights[zero_points].dtype == np.uint8
    depth, width, block_size = (node.attributes[key] for key in ("K", "N", "block_size"))
    fits = depth > 0 and width % STRIP == 0 and block_size >= PLANE
    is_plain = node.attributes.keys().isdisjoint({"table", "routes"})
    return is_plain and node.attributes.get("bits", 4) == 4 and has_whole_zeros and fits


def _repacked(program: Program, node: Node, dtype: np.dtype) -> Rewrite:
    x, *names, _, bias = (*node.inputs, "", "", "")[:6]
    depth, width, block_size = (node.attributes[key] for key in ("K", "N", "block_size"))
    codes, scales, zero_points = map(program.weights.get, names)
    assert codes is not None
    layout = Int4Layout(block_size, zero_points is not None)
    shape = width, math.ceil(depth / block_size), block_size // 2
    result = jax.ShapeDtypeStruct(layout.shape(depth, width), np.uint16)
    matrix = Weight.like(result, "int4", codes.then("reshape", shape, shape), scales, zero_points, depth, dtype)
    name = f"{'+'.join(names)}/int4"
    product = linear(node, (x, name, bias), node.outputs, (width,))
    return product.with_attributes(int4=layout, depth=depth), {name: matrix}
