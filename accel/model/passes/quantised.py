"""Restates 8-bit and bitsandbytes weights in the layout of `MatMulNBits`, whose kernels then multiply by them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from accel.model.nodes import QUANTISED_LINEAR, make_node
from accel.model.ops.base import Rewrite
from accel.model.program import Program
from accel.model.weights import FLOAT, Weight
from accel.package.graph import Node
from accel.tracer.ops.quantized import BNB4_TABLES

SMALLEST_BLOCK, LARGEST_BLOCK = 16, 128
MIDDLE = 128  # the unsigned code that a signed 0 becomes


def restate_quantised(program: Program) -> Program:
    producers = program.producers()
    rewrites = {node: _bitsandbytes(program, node) for node in program.nodes if node.op == "MatMulBnb4"}
    for node in program.nodes:
        if node.op == "MatMul" and (source := producers.get(node.inputs[1], node)).op == "DequantizeLinear":
            rewrites[node] = _eight_bit(program, node, source)
    return program.with_rewrites({node: rewrite for node, rewrite in rewrites.items() if rewrite})


def _eight_bit(program: Program, node: Node, dequantise: Node) -> Rewrite | None:
    """A product with a matrix that has one scale, or one for each column."""
    known: dict[str, Any] = program.constants | program.weights | {"": None}
    if not all(name in known for name in dequantise.inputs) or dequantise.inputs[0] not in program.weights:
        return None
    codes, scale, zero = (known[name] for name in (*dequantise.inputs, "")[:3])
    by_columns = dequantise.attributes.get("axis", 1) in (1, -1) and not dequantise.attributes.get("block_size")
    if codes.dtype not in (np.int8, np.uint8) or len(codes.shape) != 2 or not (by_columns or scale.shape in ((), (1,))):
        return None

    depth, width = codes.shape
    block_size = max(math.gcd(depth, LARGEST_BLOCK), SMALLEST_BLOCK)
    shape, offset = (width, math.ceil(depth / block_size)), MIDDLE * (codes.dtype == np.int8)
    parts = [Weight.made_by(_unsigned_rows, (*shape, block_size), np.uint8, codes, block_size)]
    parts.append(Weight.made_by(_for_each_block, shape, FLOAT, scale, 0, shape))
    if isinstance(zero, Weight) or offset + (0 if zero is None else zero.item()) != MIDDLE:
        parts.append(Weight.made_by(_for_each_block, shape, np.uint8, 0 if zero is None else zero, offset, shape))
    return _product(node, parts, K=depth, N=width, bits=8, block_size=block_size)


def _unsigned_rows(codes: np.ndarray, block_size: int) -> np.ndarray:
    unsigned = codes.view(np.uint8) ^ np.uint8(MIDDLE * (codes.dtype == np.int8))
    return np.pad(unsigned.T, ((0, 0), (0, -len(codes) % block_size))).reshape(codes.shape[1], -1, block_size)


def _for_each_block(values: Any, offset: int, shape: tuple[int, int]) -> np.ndarray:
    return np.broadcast_to(np.asarray(values, np.float32).reshape(-1, 1) + offset, shape)


def _bitsandbytes(program: Program, node: Node) -> Rewrite | None:
    """Its blocks may run on into the next row, so they are cut to a size that divides a row."""
    depth, width, size = (node.attributes[key] for key in ("K", "N", "block_size"))
    block_size = math.gcd(depth, size)
    if block_size < SMALLEST_BLOCK or not set(node.inputs[1:]) <= program.weights.keys():
        return None
    codes, scales = (program.weights[name] for name in node.inputs[1:])
    shape = width, depth // block_size
    parts = [
        Weight.made_by(_low_nibbles_first, (*shape, block_size // 2), np.uint8, codes, shape),
        Weight.made_by(_repeated, shape, FLOAT, scales, size // block_size, shape),
    ]
    return _product(
        node, parts, K=depth, N=width, block_size=block_size, table=BNB4_TABLES[node.attributes["quant_type"]]
    )


def _low_nibbles_first(codes: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return (codes << 4 | codes >> 4).reshape(*shape, -1)


def _repeated(scales: np.ndarray, times: int, shape: tuple[int, int]) -> np.ndarray:
    return scales.repeat(times)[: math.prod(shape)].reshape(shape)


def _product(node: Node, parts: list[Weight], **attributes: Any) -> Rewrite:
    weights = {
        f"{node.inputs[1]}/{name}": part for name, part in zip(("codes", "scales", "zeros"), parts, strict=False)
    }
    return make_node(QUANTISED_LINEAR, node.name, (node.inputs[0], *weights), node.outputs, **attributes), weights
