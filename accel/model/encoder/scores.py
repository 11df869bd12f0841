"""What a graph does to attention's scores before the softmax, as a factor and a bias by head and distance."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from accel.model.encoder.probe import NotPackable, from_tokens, scalar
from accel.model.probe.attention_call import MASKED
from accel.model.probe.record import Probe
from accel.package.graph import Node
from accel.tracer.values import is_float

HIDDEN = -1e30  # the bias of a key that a query does not see


class Scores(NamedTuple):
    """`scale` times the product of queries and keys, plus `bias`."""

    product: Node
    scale: float
    bias: np.ndarray  # (all leading axes of the scores, or 1; 2 * tokens - 1), by query minus key


def read_scores(probe: Probe, name: str, tables: dict[Hashable, Any]) -> Scores:
    """Follows the input of a softmax back to a product. `tables` keeps what `by_distance` has found."""
    node, shape = probe.producers.get(name), probe.values[name].shape
    if node is None or len(shape) < 2 or shape[-1] != shape[-2]:
        raise NotPackable(f"the scores '{name}' are not those of every token with every other")
    moving = [read for read in node.inputs if read and from_tokens(probe.values[read])]
    if node.op == "MatMul" and len(moving) == 2:
        return Scores(node, 1.0, np.zeros((1, 2 * shape[-1] - 1), np.float32))
    if len(moving) != 1:
        raise NotPackable(f"{node} gives attention a mask or a bias that depends on the item's contents")
    (source,) = moving
    if not only_moves(probe, node) and probe.values[source].shape != shape:
        raise NotPackable(f"{node} changes the shape of attention's scores")
    scores = read_scores(probe, source, tables)
    other = next((read for read in node.inputs[::-1] if read != source), "")
    factor = scalar(probe, other)

    if only_moves(probe, node):
        return scores
    if factor and factor > 0 and (node.op == "Mul" or (node.op == "Div" and source == node.inputs[0])):
        factor = factor if node.op == "Mul" else 1 / factor
        return Scores(scores.product, scores.scale * factor, np.maximum(scores.bias * factor, HIDDEN))
    if node.op == "Add":
        return scores._replace(bias=scores.bias + as_bias(by_distance(probe, node, other, shape, tables)))
    if node.op == "Max" and len(node.inputs) == 2 and factor is not None and factor <= HIDDEN:
        return scores
    if node.op == "Where" and source != node.inputs[0] and factor is not None and factor <= MASKED:
        condition = by_distance(probe, node, node.inputs[0], shape, tables)
        return scores._replace(bias=scores.bias + as_bias(condition if source == node.inputs[1] else ~condition))
    raise NotPackable(f"{node} does more to attention's scores than scale them, mask them or add a bias")


def only_moves(probe: Probe, node: Node) -> bool:
    """Whether the node leaves scores or their softmax as they are, but for the type or the leading axes."""
    if node.op not in ("Cast", "Identity", "Reshape"):
        return False
    before, after = probe.values[node.inputs[0]], probe.values[node.outputs[0]]
    return is_float(after.dtype) and before.shape[-2:] == after.shape[-2:]


def by_distance(probe: Probe, node: Node, name: str, shape: tuple[int, ...], tables: dict[Hashable, Any]) -> np.ndarray:
    """A mask or a bias for scores of `shape`, in the form of `Scores.bias` and its own type."""
    if from_tokens(probe.values[name]):
        raise NotPackable(f"{node} gives attention a mask or a bias that depends on the item's contents")
    if (name, shape) not in tables:
        value = probe.known(name, node)
        if value.ndim and value.shape[-1] not in (1, shape[-1]):
            raise NotPackable(f"{node} has a mask for only some of the keys")
        square = np.broadcast_to(value, (*value.shape[:-2], *shape[-2:]))
        table = None
        if np.array_equal(square[..., 1:, 1:], square[..., :-1, :-1]):
            table = np.concatenate([square[..., 0, :0:-1], square[..., :, 0]], axis=-1)
            table = table if table[..., 0].size == 1 else np.broadcast_to(table, (*shape[:-2], table.shape[-1]))
        tables[name, shape] = None if table is None else table.reshape(-1, table.shape[-1])
    if tables[name, shape] is None:
        raise NotPackable(f"{node} gives attention a mask or a bias that is not a function of the distance")
    return tables[name, shape]


def as_bias(table: np.ndarray) -> np.ndarray:
    """A boolean or additive table as finite float32."""
    if table.dtype == np.bool_:
        return np.where(table, np.float32(0), np.float32(HIDDEN))
    return np.maximum(table.astype(np.float32), HIDDEN)


def for_kernel(node: Node, bias: np.ndarray, heads: int) -> np.ndarray:
    """The bias as `packed_attention` takes it, cut off where it stops changing."""
    reach = bias.shape[1] // 2
    if not np.isfinite(bias).all() or (bias[:, reach] <= MASKED).any():
        raise NotPackable(f"{node} hides a token from itself")
    if len(bias) > heads and not (bias.reshape(-1, heads, bias.shape[1]) == bias[:heads]).all():
        raise NotPackable(f"{node} has another bias for each of an item's sequences")
    changes = np.flatnonzero((bias[:, 1:] != bias[:, :-1]).any(axis=0))
    kept = max(reach - changes[0], changes[-1] + 1 - reach) if changes.size else 0
    return np.ascontiguousarray(bias[:heads, reach - kept : reach + kept + 1], np.float32)
