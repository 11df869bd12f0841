"""One abstract run of a decoder graph: `chunk` new tokens after `past` cached ones.

Everything that depends only on lengths (masks, positions, shapes) is computed in NumPy. What depends on the tokens or
on large weights is recorded, and the operators that touch a cache collapse into attention calls.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from accel.errors import UnsupportedError
from accel.model.probe import fused_attention, recurrence, spelled_attention
from accel.model.probe.record import Probe
from accel.model.probe.values import (
    Cache,
    NotPageable,
    Scores,
    State,
    Traced,
    apply_to_reads,
    is_static,
    position_labels,
)
from accel.package import CachePort, Decoder
from accel.package.graph import Graph, Node
from accel.package.splice import renamed
from accel.package.tensors import is_weight
from accel.tracer import OperandError

LABEL_LIMIT = 16  # positions; a probe with a longer past follows the caches' shapes alone


class TooLong(NotPageable):
    """The graph does not hold at the length that was tried. Only this makes the length search go lower."""


@contextmanager
def refusal_as(kind: type[NotPageable]) -> Iterator[None]:
    """Raises `kind` where the graph refuses a probe or the probe the graph. A fault or a damaged file passes."""
    try:
        yield
    except (UnsupportedError, OperandError) as error:
        raise kind(str(error)) from error


def for_ports(decoder: Decoder, mask: Any, positions: Any, write_indices: Any, kv_lengths: Any) -> dict[str, Any]:
    """Every input but tokens and caches: those of the arguments that the graph has a port for, and its constants."""
    ports = {port.name: port for port in decoder.graph.inputs}
    names = decoder.mask, decoder.positions, decoder.write_indices, decoder.kv_lengths
    inputs: dict[str, Any] = dict(decoder.constants)
    for name, value in zip(names, (mask, positions, write_indices, kv_lengths), strict=True):
        if name in ports:
            shape, dtype = ports[name].shape, ports[name].dtype
            value = value[0] if shape is not None and len(shape) < value.ndim else value
            if name == decoder.positions and len(shape or ()) == 3:  # text has the same position on every axis
                value = value[None].repeat(shape[0] if shape and isinstance(shape[0], int) else 3, 0)
            inputs[name] = value.astype(dtype if is_static(value) else jax.dtypes.canonicalize_dtype(dtype))
    return inputs


def length_inputs(decoder: Decoder, past: int, chunk: int) -> dict[str, Any]:
    """`for_ports` of one unpadded sequence."""
    total = past + chunk
    return for_ports(decoder, np.ones((1, total)), np.arange(past, total)[None], np.array([past]), np.array([total]))


def run_probe(decoder: Decoder, past: int, chunk: int, memo: dict[Hashable, Any]) -> Probe:
    probe = Probe(past, chunk, memo, length_inputs(decoder, past, chunk), has_memory=bool(decoder.memory))
    # The memory's length differs between probes, so that nothing that depends on it can pass for a constant.
    probe.values |= _memory_inputs(decoder, memory_rows(decoder, 7 + 2 * (past % 2)), memo)
    probe.values[decoder.tokens] = Traced((1, chunk), np.dtype(np.int32))
    for port in decoder.caches:
        capacity = port.shape[port.sequence_axis]
        if capacity is not None and past + chunk > capacity:
            raise NotPageable(f"cache '{port.input}' holds {capacity} positions")
        shape = tuple(past if size is None else size for size in port.shape)
        probe.values[port.input] = _cache(port, shape, memo, labelled=past <= LABEL_LIMIT)
    probe.values.update({port.input: State(port.cell, port.shape, port.dtype) for port in decoder.states})

    _run(probe, decoder.graph)
    for port in decoder.caches:
        present = probe.values.get(port.output)
        if not isinstance(present, Cache) or present.cell != port.cell or present.axis is None or present.scale != 1:
            raise NotPageable(f"output '{port.output}' is not cache '{port.input}' with the new tokens appended")
        if port.cell not in probe.appended or not present.written:
            raise NotPageable(f"no attention appends to and reads cache '{port.input}'")
        if present.new != probe.appended[port.cell]:
            raise NotPageable(f"output '{port.output}' keeps '{present.new}', which is not what attention reads")
    for state in decoder.states:
        if probe.values.get(state.output) != State(state.cell, state.shape, state.dtype, updated=True):
            raise NotPageable(f"output '{state.output}' is not the state '{state.input}' after the new tokens")
    if not isinstance(probe.values[decoder.logits], Traced):
        raise NotPageable(f"output '{decoder.logits}' does not depend on the tokens")
    return probe


def _cache(port: CachePort, shape: tuple[int, ...], memo: dict[Hashable, Any], labelled: bool = True) -> Cache:
    axis = port.sequence_axis
    if labelled and (shape, axis) not in memo:
        memo[shape, axis] = position_labels(shape, axis)
    width = math.prod(shape[:axis] + shape[axis + 1 :])
    return Cache(port.cell, shape, port.dtype, width, memo[shape, axis] if labelled else None, axis)


def _memory_inputs(decoder: Decoder, rows: int, memo: dict[Hashable, Any]) -> dict[str, Any]:
    inputs = memory_mask(decoder, rows)
    for port in decoder.memory:
        cache = _cache(port, tuple(size or rows for size in port.shape), memo)
        inputs[port.input] = replace(cache, written=bool(port.output), is_memory=True)
    return inputs


def memory_rows(decoder: Decoder, wanted: int) -> int:
    """`wanted`, unless the graph fixes the length of the encoder's memory."""
    return next((size for port in decoder.memory if (size := port.shape[port.sequence_axis])), wanted)


def memory_mask(decoder: Decoder, rows: int) -> dict[str, Any]:
    """The input that hides none of the memory's rows, if the graph has one."""
    masks = (port for port in decoder.graph.inputs if port.name == decoder.memory_mask)
    return {port.name: np.ones((1, rows), port.dtype) for port in masks}


def run_as_written(decoder: Decoder, past: int, memo: dict[Hashable, Any]) -> None:
    """Raises `TooLong` if one token cannot follow `past` others, as when a table ends. Caches are plain tensors."""
    probe = Probe(past, 1, memo, length_inputs(decoder, past, 1))
    probe.values[decoder.tokens] = Traced((1, 1), np.dtype(np.int32))
    for port in decoder.carried:
        probe.values[port.input] = Traced(tuple(size or past for size in port.shape), port.dtype)
    with refusal_as(TooLong):
        _run(probe, decoder.graph)


def longest_accepted(attempt: Callable[[int], object], low: int, limit: int, reason: str) -> tuple[int, str]:
    """The greatest length from `low` to `limit` for which `attempt` raises no `TooLong`, and why it ends there."""
    length = high = limit
    while low < high:
        try:
            attempt(length)
            low = length
        except TooLong as error:
            high, reason = length - 1, str(error)
        length = (low + high + 1) // 2
    return min(limit, low), reason


def _run(probe: Probe, graph: Graph) -> None:
    probe.initializers.update(graph.initializers)
    for name, array in graph.initializers.items():
        probe.values[name] = Traced(array.shape, array.dtype, from_tokens=False) if is_weight(array) else array
    for node in graph.nodes:
        reads = [probe.values[name] for name in node.reads]
        if node in probe.memo:
            _run(probe, probe.memo[node])
            continue
        if node.op == "If" and is_static(reads[0]):
            branch = "then_branch" if reads[0].item() else "else_branch"
            if (node, branch) not in probe.memo:
                probe.memo[node, branch] = _inlined(node, node.attributes[branch])
            _run(probe, probe.memo[node, branch])
            continue
        for name, value in zip(node.outputs, _step(probe, node, reads), strict=False):
            if name:
                probe.values[name] = value
                probe.producers.setdefault(name, node)


def _step(probe: Probe, node: Node, reads: list[Any]) -> list[Any]:
    leaves = jax.tree.leaves(reads)
    if all(isinstance(leaf, np.ndarray) for leaf in leaves):
        return apply_to_reads(node, reads)
    if node.op in ("Shape", "Size"):
        return apply_to_reads(node, [np.broadcast_to(np.int8(0), reads[0].shape)])
    if any(isinstance(leaf, Cache | Scores) for leaf in leaves):
        return fused_attention.FORMS.get(node.kind, spelled_attention.step)(probe, node)
    if any(isinstance(leaf, State) for leaf in leaves):
        return recurrence.step(probe, node)
    outputs = probe.infer(node, reads)
    if not is_static(outputs):
        probe.steps.append(node)
    return outputs


def _inlined(node: Node, branch: Graph) -> Graph:
    """A branch of an `If`, under names that cannot clash with those of another, ending in the node's outputs."""
    prefix = next(filter(None, node.outputs))
    own = {*branch.initializers, *(name for inner in branch.nodes for name in inner.outputs if name)}
    branch = renamed(branch, lambda name: f"{prefix}/{name}" if name in own else name)

    def nodes() -> Iterator[Node]:
        yield from branch.nodes
        for port, name in zip(branch.outputs, node.outputs, strict=True):
            yield Node("Identity", (port.name,), (name,), name=node.name)

    return replace(branch, nodes=tuple(nodes()))
