"""Tells a model's constants from its learned parameters. Both are initializers in ONNX, so their use must show it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set

import jax
import jax.numpy as jnp
import numpy as np

from accel.model.model import Model
from accel.model.nodes import is_attention, is_repeat
from accel.model.paged import PagedModel
from accel.model.probe.attention_call import MASKED, Operands
from accel.package import Decoder
from accel.package.graph import Graph, Node
from accel.tracer.analysis import sources

# The inputs that hold the cosines and sines of the operators that rotate.
_ROTARY_INPUTS = {
    ("", "RotaryEmbedding"): slice(1, 3),
    ("com.microsoft", "RotaryEmbedding"): slice(2, 4),
    ("com.microsoft", "MRotaryEmbedding"): slice(2, 4),
    ("com.microsoft", "GroupQueryAttention"): slice(7, 9),
}
_TAKE_A_SHAPE = frozenset({"Expand", "Reshape", "Tile", "CastLike"})  # only their first input gives them values


def constant_weights(decoder: Decoder, model: Model, weights: Mapping[str, jax.Array]) -> set[str]:
    """The names of the model's `weights` that no training would change.

    They are indices, masks, what is computed from no stored tensor, and the tables and frequencies that turn a position
    into a factor (rotary, ALiBi). A table whose rows are added to the tokens counts as learned.
    """
    graph = decoder.graph
    nodes = model.source.nodes if isinstance(model, PagedModel) else graph.nodes
    from_tokens = dependents(nodes, [decoder.tokens, *(port.input for port in decoder.carried)])
    lengths = [name for node in nodes if node.op in ("Position", "Shape", "Size") for name in node.outputs]
    from_positions = dependents(nodes, [*lengths, *(port.name for port in graph.inputs)]) - from_tokens

    flat = Graph(tuple(nodes), (), ())
    factors = [name for node in nodes for name in _position_factors(node, from_positions)]
    constants = sources(flat, factors)
    beside_positions = sources(flat, from_positions).intersection(weights)
    constants |= {name for name in beside_positions if _is_float(weights[name]) and weights[name].min() <= MASKED}
    constants |= {name for name, x in weights.items() if x.dtype == np.int32 and x.ndim <= 1}

    stored = [name for name, x in graph.initializers.items() if x.size > 1 and x.dtype not in (np.int64, np.bool_)]
    constants |= {name for node in graph.nodes for name in node.outputs} - dependents(graph.nodes, stored)

    constants.update(model.adapters.stacks if model.adapters else ())
    if isinstance(model, PagedModel):
        for node in filter(is_repeat, model.program.nodes):
            constants |= {stack for name, stack in node.attributes["loop"].stacked.items() if name in constants}
    return constants.intersection(weights)


def _is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def dependents(nodes: Iterable[Node], names: Iterable[str]) -> set[str]:
    """`names` and the values that are computed from their contents."""
    found = set(names)
    for node in nodes:
        operands = node.inputs[:1] if node.op in _TAKE_A_SHAPE else node.reads
        if node.op not in ("Shape", "Size") and not found.isdisjoint(operands):
            found.update(filter(None, node.outputs))
    return found


def _position_factors(node: Node, from_positions: Set[str]) -> Sequence[str]:
    """The values by which the node rotates or scales according to position."""
    if is_attention(node):
        operands = Operands(*node.inputs)
        return operands.cos, operands.sin
    if node.kind in _ROTARY_INPUTS:
        return node.inputs[_ROTARY_INPUTS[node.kind]]
    if node.op in ("Mul", "Cos", "Sin"):
        return [name for name in (*node.inputs, *node.outputs) if name in from_positions]
    return ()
