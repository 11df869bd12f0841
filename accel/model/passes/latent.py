"""Folds the expansion of a latent into the queries and the output, so that attention reads the latent itself."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from accel.model.nodes import grouped, is_attention
from accel.model.probe.attention_call import Operands
from accel.model.probe.latent import ROTARY
from accel.model.probe.values import NotPageable, Traced
from accel.model.program import Program
from accel.model.weights import Weight
from accel.package.graph import Node


def absorb_expansions(program: Program) -> Program:
    """Puts a product with a matrix for each head on either side of every latent attention call."""
    added: dict[str, Weight] = {}
    shapes, constants = dict(program.shapes), dict(program.constants)

    def absorbed(node: Node) -> Iterator[Node]:
        if not is_attention(node) or not (spec := node.attributes["spec"]).latent:
            yield node
            return
        operands, (output,) = Operands(*node.inputs), node.outputs
        if (matrix := program.weights.get(operands.expansion)) is None:
            raise NotPageable(f"{node}: its latent is expanded by '{operands.expansion}', which is not a plain weight")
        key_channels, value_channels = node.attributes["channels"]
        query, attended, heads, fold, unfold = (f"{output}/{x}" for x in ("query", "mean", "heads", "fold", "unfold"))
        constants[heads] = np.arange(spec.heads, dtype=np.int32)
        width, dim, value_dim = spec.head_dim + spec.v_head_dim, key_channels.shape[1], value_channels.shape[1]
        added[fold] = matrix.through(_key_matrices, (spec.heads, width, dim), key_channels, spec.head_dim)
        added[unfold] = matrix.through(_value_matrices, (spec.heads, value_dim, spec.v_head_dim), value_channels)
        shapes[query] = Traced((spec.heads, width), shapes[output].dtype)
        shapes[attended] = Traced((spec.heads, spec.v_head_dim), shapes[output].dtype)

        yield grouped(node.name, (operands.query, fold, "", heads), (query,), added[fold].shape, shapes[query].shape)
        inputs = tuple(operands._replace(query=query, expansion=""))
        yield replace(node, inputs=inputs, outputs=(attended,)).with_attributes(shape=shapes[attended].shape)
        yield grouped(node.name, (attended, unfold, "", heads), (output,), added[unfold].shape, shapes[output].shape)

    nodes = [part for node in program.nodes for part in absorbed(node)]
    return program.rewritten(nodes, added, shapes=shapes, constants=constants)


def _key_matrices(matrix: np.ndarray, channels: np.ndarray, rotary: int) -> np.ndarray:
    """(heads, rotary + latent, size): each channel of a key as a function of what the cache holds."""
    latent, columns = matrix.shape
    both = np.zeros((rotary + latent, columns + rotary), matrix.dtype)
    both[rotary:, :columns] = matrix
    both[:rotary, columns:] = np.eye(rotary)
    return both[:, np.where(channels < ROTARY, channels, channels - ROTARY + columns)].swapaxes(0, 1)


def _value_matrices(matrix: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """(heads, size, latent)"""
    return matrix.T[channels]
