"""Lays a program's matrices out for the native kernels, each in the narrowest type that holds its values exactly.

Most models are trained in 16 bits and exported in 32. Holding them in 16 halves what a decode step reads, and changes
no bit of a result, since the kernels widen to float32 before they multiply.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel.decoder.attention_call import DOMAIN
from accel.decoder.fuse import is_linear, linear
from accel.decoder.program import FLOAT, HALVES, Program, Weight
from accel.package.graph import Node
from accel.package.stored import blocks
from accel_kernels import panels

SCANNED = 1 << 18  # elements at a time; a matrix that needs float32 shows it in the first few


def is_packed(node: Node) -> bool:
    """Such a Linear or Embed has the (depth, width) of its matrix as the attribute `packed`."""
    return node.domain == DOMAIN and "packed" in node.attributes


def _reads_matrix(node: Node) -> bool:
    return node.domain == DOMAIN and node.op in ("Linear", "Embed")


def with_exact_types(program: Program) -> Program:
    """Finds the float32 matrices that 16 bits can hold. This reads them, as far as it takes to tell."""
    found = {}
    for name in dict.fromkeys(node.inputs[1] for node in program.nodes if _reads_matrix(node)):
        if (weight := program.weights[name]).stored == FLOAT:
            found[name] = replace(weight, stored=_exact_type(weight))
    return replace(program, weights=program.weights | found)


def _exact_type(matrix: Weight) -> np.dtype:
    matrix = matrix.transpose_of or matrix  # the order of the elements does not matter
    tensor = matrix.read() if matrix.tensor is None else matrix.tensor
    if not any(np.bitwise_or.reduce(block.view(np.uint32)) & 0xFFFF for block in blocks(tensor, SCANNED)):
        return np.dtype(jnp.bfloat16)
    with np.errstate(over="ignore"):
        first_few, everything = blocks(tensor, 64, stop=64), blocks(tensor, SCANNED)
        fits = all((block.astype(np.float16) == block).all() for block in chain(first_few, everything))
    return np.dtype(np.float16) if fits else FLOAT


def pack_matrices(program: Program) -> Program:
    """Linears, Embeds and block-quantised products come to read panels."""
    added: dict[str, Weight] = {}

    def add(name: str, like: Any, read: Callable[[], np.ndarray]) -> str:
        added[name] = Weight(like.shape, like.dtype, like.dtype, read)
        return name

    def floats(node: Node) -> Node:
        x, name, *rest = node.inputs
        matrix = program.weights[name]
        if not is_linear(node) and node.attributes["axis"] == 0:
            name, matrix = f"{name}/T", matrix.transposed()
        dtype = next((dtype for dtype in (matrix.dtype, matrix.stored) if dtype in HALVES), FLOAT)
        like = panels.packed_like(matrix.shape[0], matrix.shape[1], dtype)
        name = add(f"{name}/panels", like, lambda: panels.pack(matrix.read(), dtype))
        return replace(node, inputs=(x, name, *rest), attributes={**node.attributes, "packed": matrix.shape})

    def quantised(node: Node) -> Node:
        x, *names, groups, bias = (*node.inputs, "", "", "")[:6]
        depth, width, block_size = (node.attributes[key] for key in ("K", "N", "block_size"))
        if groups or not depth or not all(name in program.weights for name in names if name):
            return node
        bits, num_blocks = node.attributes.get("bits", 4), -(-depth // block_size)

        def read() -> np.ndarray:
            codes, scales, *zeros = (program.weights[name].read() for name in names if name)
            codes = codes.reshape(width, num_blocks, -1)
            return panels.pack_quantised(codes, scales, zeros[0] if zeros else None, bits)

        like = panels.quantised_like(num_blocks, width, bits, block_size, bool(names[2]))
        product = linear(node, (x, add(f"{'+'.join(names)}/panels", like, read), bias), node.outputs, (width,))
        attributes = {"packed": (depth, width), "codes": (bits, block_size)}
        return replace(product, attributes={**product.attributes, **attributes})

    def packed(node: Node) -> Node:
        return floats(node) if _reads_matrix(node) else quantised(node) if node.op == "MatMulNBits" else node

    return program.rewritten(list(map(packed, program.nodes)), added)
