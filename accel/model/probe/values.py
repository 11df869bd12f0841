"""What a probe knows about a graph value that it cannot compute: a traced tensor, a cache, attention scores."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from accel.errors import UnsupportedError
from accel.package.graph import Node
from accel.tracer import apply


class NotPageable(UnsupportedError):
    """The graph could not be shown to be a causal decoder whose tokens meet only in attention."""


@dataclass(frozen=True)
class Traced:
    """A tensor that the device computes. It depends on the tokens, or else only on weights and lengths."""

    shape: tuple[int, ...]
    dtype: np.dtype
    from_tokens: bool = True


class Expansion(NamedTuple):
    """What the keys or values of latent attention are made of."""

    matrix: str | None  # the value that multiplies...
    latent: Cache | None  # ...this cache
    rotary: Cache | None  # a cache that is taken as it is


@dataclass(frozen=True, eq=False)
class Cache:
    """A view of one state cell.

    `labels` says where each element came from: position * width + channel, where a position's `width` channels are
    numbered in the port's order. Layout operators move the labels, so no pattern is needed to see through them.
    Probes at long lengths carry none.
    """

    cell: str
    shape: tuple[int, ...]
    dtype: np.dtype
    width: int
    labels: np.ndarray | None
    axis: int | None  # the sequence axis, until a layout operator has touched the view
    scale: float = 1.0
    written: bool = False  # whether the chunk's own positions are in it
    new: str = ""  # the graph value that holds those positions...
    new_stride: int = 0  # ...and the distance in it, in elements, from one token to the next
    expansion: Expansion | None = None
    is_memory: bool = False  # an encoder has written all of it


@dataclass(frozen=True)
class State:
    """One cell of recurrent state, before or after its operator has run."""

    cell: str
    shape: tuple[int, ...]
    dtype: np.dtype
    updated: bool = False


@dataclass(frozen=True, eq=False)
class Scores:
    """Queries times a key cache, on its way through scaling, capping, masking and softmax."""

    query: str
    keys: Cache
    shape: tuple[int, ...]  # (..., chunk, keys)
    dtype: np.dtype
    scale: float
    softcap: float | None = None
    visible: np.ndarray | None = None
    hidden_at: float = -math.inf  # the highest score, or bias, that a key outside `visible` has been given
    bias: np.ndarray | None = None  # added to the visible scores
    sinks: str = ""  # the value that holds, for each head, one more score that no key has
    is_peak: bool = False  # only each query's highest score
    shifted: bool = False  # less that peak, which softmax alone cannot tell
    normalised: bool = False


def is_static(value: Any) -> bool:
    return all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value))


def fingerprint(value: Any) -> Hashable:
    """Equal for values, or attributes, that a trace cannot tell apart."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(fingerprint, value))
    return value


def signature(node: Node, inputs: Sequence[Any]) -> Hashable:
    """Equal for calls that trace alike. Layers repeat, so a model has only a few dozen."""
    attributes = tuple((name, fingerprint(value)) for name, value in sorted(node.attributes.items()))
    return node.op, node.domain, attributes, tuple(map(bool, node.outputs)), fingerprint(inputs)


def apply_to_reads(node: Node, reads: Sequence[Any]) -> list[Any]:
    """Runs a node on the values of `node.reads`."""
    scope = dict(zip(node.reads, reads, strict=True))
    return apply(node, [scope[name] if name else None for name in node.inputs], scope)


def trace_node(node: Node, reads: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The node's jaxpr, from the `Traced` leaves of `reads` to those of its outputs, and the outputs."""
    leaves, tree = jax.tree.flatten(list(reads))
    traced = [leaf for leaf in leaves if isinstance(leaf, Traced)]
    from_tokens = any(leaf.from_tokens for leaf in traced)
    outputs: list[Any] = []

    def describe(leaf: Any) -> Any:
        return leaf if isinstance(leaf, np.ndarray) else Traced(leaf.shape, np.dtype(leaf.dtype), from_tokens)

    def call(*arrays: jax.Array) -> list[jax.Array]:
        fill = iter(arrays)
        filled = [next(fill) if isinstance(leaf, Traced) else leaf for leaf in leaves]
        results = apply_to_reads(node, jax.tree.unflatten(tree, filled))
        outputs.extend(jax.tree.map(describe, results))
        return [leaf for leaf in jax.tree.leaves(results) if not isinstance(leaf, np.ndarray)]

    shapes = [jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in traced]
    return jax.make_jaxpr(call)(*shapes).jaxpr, outputs


def position_labels(shape: tuple[int, ...], axis: int) -> np.ndarray:
    """The labels of a cache as its port holds it."""
    rest = shape[:axis] + shape[axis + 1 :]
    return np.moveaxis(np.arange(math.prod(shape), dtype=np.int32).reshape(shape[axis], *rest), 0, axis)
