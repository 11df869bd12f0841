"""Latent attention: a graph that caches a narrow latent and a rotary key, and expands the whole past on every call.

The product of a cache and a matrix is a cache too, whose labels name a position and a column of the matrix. Once the
labels reach attention they show which column, or which rotary channel, each channel of each head is.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from accel.model.probe.record import Probe
from accel.model.probe.values import Cache, Expansion, NotPageable, Traced, apply_to_reads, position_labels
from accel.package.graph import Node

WIDTH = 1 << 20  # labels of one position
ROTARY = WIDTH // 2  # the first of those that stand for the rotary key
FILLER = -1  # the label of what a graph scatters into


def expand(probe: Probe, node: Node, latent: Cache) -> Cache | None:
    """`latent @ matrix`, if that takes each position by itself."""
    matrix = probe.values[node.inputs[1]]
    if len(matrix.shape) != 2 or getattr(matrix, "from_tokens", False) or not isinstance(matrix, Traced | np.ndarray):
        return None
    *rows, extent, width = latent.shape
    if latent.expansion or not latent.written or latent.scale != 1 or (math.prod(rows), width) != (1, latent.width):
        return None
    shape, labels = (*rows, extent, matrix.shape[1]), None
    if latent.labels is not None:
        if not np.array_equal(latent.labels, position_labels(latent.shape, len(rows))) or shape[-1] > ROTARY:
            return None
        labels = np.add.outer(np.arange(extent) * WIDTH, np.arange(shape[-1])).astype(np.int32).reshape(shape)
    expansion = Expansion(node.inputs[1], latent, None)
    return replace(latent, shape=shape, width=WIDTH, labels=labels, axis=None, expansion=expansion)


def rearrange(probe: Probe, node: Node, inputs: list[Any]) -> list[Cache] | None:
    """The outputs of a Split, Concat or ScatterND that takes heads apart or joins them to the rotary key."""
    data = {"Split": (0,), "ScatterND": (0, 2)}.get(node.op, range(len(inputs)))
    parts = {node.inputs[index]: _as_expanded(inputs[index]) for index in data if isinstance(inputs[index], Cache)}
    fillers = {node.inputs[index] for index in data} - parts.keys()
    if node.attributes.get("reduction", "none") != "none" or any(x.scale != 1 or not x.written for x in parts.values()):
        return None
    first, *_ = parts.values()
    expansion = Expansion(*map(_only, zip(*(part.expansion or () for part in parts.values()), strict=True)))

    def reads(stand_in: Any) -> list[Any]:
        return [stand_in(name) if name in {*parts, *fillers} else probe.known(name, node) for name in node.reads]

    def labels_of(name: str) -> Any:
        return parts[name].labels if name in parts else np.full(probe.values[name].shape, FILLER, np.int32)

    if first.labels is None:
        results = probe.infer(node, reads(lambda name: Traced(probe.values[name].shape, first.dtype)))
        return [replace(first, shape=x.shape, expansion=expansion) for x in results]
    results = apply_to_reads(node, reads(labels_of))
    return [replace(first, shape=x.shape, labels=x, expansion=expansion) for x in results]


def _as_expanded(cache: Cache) -> Cache:
    if cache.expansion:
        return cache
    labels = None if cache.labels is None else cache.labels // cache.width * WIDTH + ROTARY + cache.labels % cache.width
    return replace(cache, width=WIDTH, labels=labels, axis=None, expansion=Expansion(None, None, cache))


def _only(values: tuple[Any, ...]) -> Any:
    """The one matrix or cache among the parts that have any."""
    found = {(x.cell, x.new) if isinstance(x, Cache) else x: x for x in values if x is not None}
    if len(found) > 1:
        raise NotPageable("attention reads a cache that is joined from more than one latent and one rotary key")
    return next(iter(found.values()), None)


def absorb(node: Node, keys: Cache, values: Cache, heads: int) -> tuple[str, Cache, Cache, Any]:
    """The matrix, the rotary and latent caches, and for keys and values the (heads, size) labels of one position."""
    if keys.expansion is None or values.expansion is None:
        raise NotPageable(f"{node} expands a latent for only one of its keys and values")
    matrix, latent, rotary = map(_only, zip(keys.expansion, values.expansion, strict=True))
    if not (matrix and rotary) or values.expansion.rotary:
        raise NotPageable(f"{node} does not read keys made of a latent and a rotary key, and values of that latent")

    def channels(labels: np.ndarray) -> np.ndarray:
        labels = labels.reshape(-1, *labels.shape[-2:])
        own = labels - np.arange(labels.shape[1])[:, None] * WIDTH
        if len(own) != heads or own.min() < 0 or own.max() >= WIDTH or (own != own[:, :1]).any():
            raise NotPageable(f"{node} reads the expansion of cache '{latent.cell}' out of order")
        return own[:, 0]

    has_labels = keys.labels is not None and values.labels is not None
    return matrix, rotary, latent, (channels(keys.labels), channels(values.labels)) if has_labels else None  # type: ignore[arg-type]
