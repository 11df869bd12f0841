"""The one-token program of a decoder, valid at every position, read off a few probes and checked against more."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from accel.errors import RequestError
from accel.model.nodes import POSITION, is_attention, is_cross_attention, is_recurrent, make_node
from accel.model.probe.bias import with_biases
from accel.model.probe.lookups import table_lookups
from accel.model.probe.mixing import CHUNK, Mixes, across, follow
from accel.model.probe.record import Probe
from accel.model.probe.run import TooLong, longest_accepted, refusal_as, run_probe
from accel.model.probe.values import NotPageable, Traced, apply_to_reads, is_static, signature, trace_node
from accel.package import Decoder
from accel.package.graph import Node, live_nodes
from accel.tracer import static_inputs

PASTS = 2, 5  # two short lengths; what differs between them depends on the length
# These mix only the last axis of the inputs at these places, but loop or sort where a jaxpr is hard to follow.
ROW_WISE = {"MatMulNBits": (0,), "MoE": (0, 1), "QMoE": (0, 1, 14)}
AXIS_AWARE = frozenset({"Trilu", "EyeLike"})  # treat each row differently without reading another


@dataclass(frozen=True)
class Tape:
    """Nodes that compute one token's logits from its id, its position and the caches."""

    nodes: tuple[Node, ...]
    constants: dict[str, Any]
    shapes: dict[str, Any]  # every other value, as `Traced` leaves
    tokens: str
    logits: str
    activations: tuple[str, ...]
    limit: int  # the tape is the graph at positions below this
    limit_reason: str


@dataclass
class _Reading:
    """The probes that a tape is read from, and how each value that they folded in NumPy enters it."""

    one: Probe
    other: Probe
    chunk: Probe
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    offsets: dict[str, int] = field(default_factory=dict)  # values that equal the position plus a number
    staged: set[str] = field(default_factory=set)  # values that the tape computes from those
    tried: set[str] = field(default_factory=set)  # values that `_resolve` has seen, so that none is tried twice


@refusal_as(NotPageable)
def read_tape(decoder: Decoder, limit: int, limit_reason: str, activations: tuple[str, ...] = ()) -> Tape:
    """Raises `NotPageable` with the reason. The tape's limit is below `limit` if the graph changes before it."""
    memo: dict[Hashable, Any] = {}
    one, other = (run_probe(decoder, past, 1, memo) for past in PASTS)
    if lookups := table_lookups(one, other):
        memo.update(lookups.items())
        one, other = (run_probe(decoder, past, 1, memo) for past in PASTS)
    reading = _Reading(one, other, run_probe(decoder, PASTS[0], CHUNK, memo))
    for probe in (other, reading.chunk):
        _check_steps(one, probe)
    for name in activations:
        if not isinstance(value := one.values.get(name), Traced) or not value.from_tokens:
            what = "is no value of the graph" if value is None else "is not a tensor that is computed for each token"
            raise RequestError(f"activation '{name}' {what}")
    wanted = [decoder.logits, *activations, *one.key_counts, *one.updated.values()]
    for node in live_nodes(one.steps, wanted)[0]:
        for name in node.reads:
            if not _resolve(reading, name):
                raise NotPageable(f"{node}: input '{name}' depends on the length, not on the token's position")
        reading.nodes.append(node)
    reading.nodes = list(live_nodes(reading.nodes, wanted)[0])
    _check_tokens_apart(reading, decoder)

    def agreeing(past: int, chunk: int = 1) -> Probe:
        probe = run_probe(decoder, past, chunk, memo)
        _check_agreement(reading, probe)
        return probe

    def attempt(length: int) -> None:
        with refusal_as(TooLong):
            accepted.append(agreeing(length - 1))

    # The longest length at which the graph is still this tape: position tables end, and LongRoPE switches them.
    accepted, shortest = [other], PASTS[1] + 1
    limit, limit_reason = longest_accepted(attempt, shortest, limit, limit_reason)
    longest, low = accepted[-1], max(limit, shortest)

    windows = {name: int(counts[0]) for name, counts in longest.key_counts.items() if counts[0] <= longest.past}
    edges = {0, low // 2, low - CHUNK, *(min(max(window - 2, 0), low - CHUNK) for window in windows.values())}
    probes = one, other, reading.chunk, agreeing(0), *(agreeing(past, CHUNK) for past in sorted(edges))
    for probe in probes:
        _check_windows(probe, windows)

    windowed = [_with_window(node, windows.get(node.outputs[0])) for node in reading.nodes]
    nodes, tables = with_biases(windowed, longest, probes)
    reading.constants |= tables
    computed = [decoder.tokens, *(name for node in nodes for name in node.outputs if name)]
    shapes = {name: _abstract(one.values[name]) for name in computed if name not in reading.constants}
    return Tape(nodes, reading.constants, shapes, decoder.tokens, decoder.logits, activations, limit, limit_reason)


def _joins_tokens(node: Node) -> bool:
    return is_attention(node) or is_cross_attention(node) or is_recurrent(node)


def _abstract(value: Any) -> Any:
    return jax.tree.map(lambda x: x if isinstance(x, Traced) else Traced(x.shape, x.dtype, from_tokens=False), value)


def _equal(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(_equal, left, right))
    return isinstance(right, np.ndarray) and left.shape == right.shape and left.tobytes() == right.tobytes()


def _is_position(probe: Probe, name: str, offset: int) -> bool:
    value = probe.values.get(name)
    if not isinstance(value, np.ndarray) or not value.size:
        return False
    is_repeated = value.ndim == 3 and value.shape[1:] == (1, probe.chunk)  # once for each axis of a position
    rows = value.reshape(len(value) if is_repeated else 1, -1)
    return rows.shape[1] == probe.chunk and bool((rows == probe.positions + offset).all())


def _resolve(reading: _Reading, name: str) -> bool:
    """Makes a value available to the tape: as a constant, or as a function of the position. Never frozen."""
    value = reading.one.values[name]
    if name in reading.constants or name in reading.staged:
        return True
    if name in reading.one.initializers:
        reading.constants[name] = reading.one.initializers[name]
        return True
    if not is_static(value):
        return True
    if name in reading.tried:
        return False
    reading.tried.add(name)
    if _equal(value, reading.other.values[name]):
        # Two short lengths say nothing of a step function such as position // 16, so compute it if that can be done.
        per_token = isinstance(value, np.ndarray) and np.shape(reading.chunk.values.get(name, value)) != value.shape
        if not (per_token and _stage(reading, name)):
            reading.constants[name] = value
        return True
    if not isinstance(value, np.ndarray) or value.shape != reading.other.values[name].shape:
        return False
    if _stage(reading, name):
        return True
    offset = int(value.flat[0]) - reading.one.past if value.size and np.isfinite(value).all() else 0
    if not all(_is_position(probe, name, offset) for probe in (reading.one, reading.other, reading.chunk)):
        return False
    reading.nodes.append(make_node(POSITION, "", (), (name,), offset=offset, shape=value.shape, dtype=value.dtype))
    reading.offsets[name] = offset
    reading.staged.add(name)
    return True


def _stage(reading: _Reading, name: str) -> bool:
    """Puts the value's node on the tape, if it computes the value from positions."""
    node = reading.one.producers.get(name)
    if node is None or _depends_on_length(reading, node) or not all(_resolve(reading, read) for read in node.reads):
        return False
    if reading.staged.isdisjoint(node.reads):
        return False
    reading.nodes.append(node)
    reading.staged.update(node.outputs)
    return True


def _depends_on_length(reading: _Reading, node: Node) -> bool:
    """Whether the node reads a shape, or one of its inputs decides a shape and differs between lengths."""
    if node.op in ("Shape", "Size"):
        return True
    names = [node.inputs[index] for index in static_inputs(node)]
    return not all(_equal(reading.one.values[name], reading.other.values[name]) for name in names)


def _check_steps(expected: Probe, probe: Probe) -> None:
    def identity(node: Node) -> Any:
        return (node.inputs, *map(node.attributes.get, ("spec", "cells", "cell"))) if _joins_tokens(node) else node

    for ours, theirs in zip(expected.steps, probe.steps, strict=False):
        if identity(ours) != identity(theirs):
            raise NotPageable(f"the graph changes at {ours} for {probe.chunk} new token(s) after {probe.past}")
    if len(expected.steps) != len(probe.steps):
        raise NotPageable(f"the graph takes another branch for {probe.chunk} new token(s) after {probe.past}")


def _check_agreement(reading: _Reading, probe: Probe) -> None:
    expected = reading.one if probe.chunk == 1 else reading.chunk
    _check_steps(expected, probe)
    for node in reading.nodes:
        for name in (*node.reads, *filter(None, node.outputs)):
            value, found = expected.values[name], probe.values.get(name)
            if name in reading.offsets:
                same = _is_position(probe, name, reading.offsets[name])
            elif name in reading.constants and is_static(value):
                same = _equal(value, found)
            else:
                same = _abstract(value) == _abstract(found)
            if not same:
                raise NotPageable(f"value '{name}' of {node} changes at length {probe.past + probe.chunk}")
            if name in reading.staged and expected.producers.get(name) is not probe.producers.get(name):
                raise NotPageable(f"value '{name}' comes from another branch at length {probe.past + probe.chunk}")
        if node.op == "Gather" and node.inputs[1] in reading.staged and not is_static(probe.values[node.inputs[0]]):
            _check_rows(node, probe, node.inputs[0], node.inputs[1], node.attributes.get("axis", 0))
        elif node.op in ("RotaryEmbedding", "MRotaryEmbedding") and len(node.inputs) == 4 and node.inputs[3]:
            table, index = (2, 1) if node.domain else (1, 3)
            _check_rows(node, probe, node.inputs[table], node.inputs[index], 0)


def _check_rows(node: Node, probe: Probe, table: str, index: str, axis: int) -> None:
    """Raises past a table's end, which so becomes the length limit. The device would clamp the index."""
    rows, indices = probe.values[table].shape[axis], probe.values[index]
    if is_static(indices) and indices.size and indices.max() >= rows:
        raise NotPageable(f"{node}: table '{table}' has {rows} positions")


def _check_windows(probe: Probe, windows: dict[str, int]) -> None:
    for name, counts in probe.key_counts.items():
        if (counts != np.minimum(probe.positions + 1, windows.get(name, math.inf))).any():
            raise NotPageable(f"the mask of the attention behind '{name}' is not one window at every length")


def _with_window(node: Node, window: int | None) -> Node:
    if not is_attention(node) or window is None:
        return node
    spec = node.attributes["spec"]
    return node.with_attributes(spec=replace(spec, window=min(window, spec.window or window)))


def _check_tokens_apart(reading: _Reading, decoder: Decoder) -> None:
    """Follows the token axis through the tape at a chunk of several tokens, since one alone cannot show mixing."""
    values, memo = reading.chunk.values, reading.chunk.memo
    strides: dict[str, list[int | None]] = {decoder.tokens: [1]}  # one for each traced leaf
    calls = {node.outputs[0]: node for node in reading.chunk.steps if _joins_tokens(node)}
    last_call = max(index for index, node in enumerate(reading.nodes) if _joins_tokens(node))

    for index, node in enumerate(reading.nodes):
        if node.kind == POSITION:
            strides[node.outputs[0]] = [1]
            continue
        _check_constants(reading, node)
        if _joins_tokens(node):
            *expected, result = calls[node.outputs[0]].attributes["strides"]
            for name, stride in zip(node.inputs, expected, strict=True):
                if name and strides.get(name, [None]) != [stride]:
                    raise NotPageable(f"{node}: input '{name}' does not hold one row for each token")
            strides[node.outputs[0]] = [result]
            continue

        reads = [values[name] if name in reading.constants else _abstract(values[name]) for name in node.reads]
        incoming = [
            stride for name, read in zip(node.reads, reads, strict=True) for stride in _leaves(strides, name, read)
        ]
        if not any(incoming):
            strides.update(_repeated(reading, node))
            continue
        if index > last_call and _takes_last_token(node, reads, incoming[0]):
            continue
        key = "strides", signature(node, reads), tuple(incoming)
        if key not in memo:
            memo[key] = _follow_node(node, reads, incoming)
        strides.update(zip(node.outputs, memo[key], strict=False))


def _repeated(reading: _Reading, node: Node) -> dict[str, list[int | None]]:
    """The token axis of a node that reads no token. It may grow with the chunk only by repeating its input."""

    def shapes(names: Iterable[str]) -> list[Any]:
        return [[_abstract(probe.values.get(name)) for name in names] for probe in (reading.one, reading.chunk)]

    (one, chunk), reads = shapes(node.outputs), shapes(node.reads)
    if one == chunk or reads[0] != reads[1]:  # an input that has grown is a repeated constant
        return {}
    if node.op in ("Expand", "Tile"):
        short, long = one[0].shape, chunk[0].shape
        for axis in range(len(short)):
            if long == (*short[:axis], CHUNK * short[axis], *short[axis + 1 :]):
                return {node.outputs[0]: [math.prod(short[axis:])]}
    raise NotPageable(f"{node} depends on how many tokens are run at once")


def _leaves(strides: dict[str, list[int | None]], name: str, value: Any) -> Iterable[int | None]:
    return strides.get(name) or [None for leaf in jax.tree.leaves(value) if isinstance(leaf, Traced)]


def _follow_node(node: Node, reads: list[Any], incoming: list[int | None]) -> list[list[int | None]]:
    jaxpr, outputs = trace_node(node, reads)
    try:
        if node.op in AXIS_AWARE:
            raise Mixes(node.op)
        if node.op in ROW_WISE and (rows := _rows_apart(node, reads, incoming)):
            return [[rows * outputs[0].shape[-1]]]
        if node.op == "ScatterElements":  # as a router does with its weights; the jaxpr spells out every coordinate
            traced = iter(incoming)
            strides = [next(traced) if isinstance(read, Traced) else None for read in reads]
            return [[across(node.attributes.get("axis", 0), [x.shape for x in reads], strides, outputs[0].shape)]]
        found = iter(follow(jaxpr, incoming))
    except Mixes as primitive:
        raise NotPageable(f"{node} may mix the tokens of a sequence outside attention ({primitive})") from None
    return [[next(found) for leaf in jax.tree.leaves(output) if isinstance(leaf, Traced)] for output in outputs]


def _rows_apart(node: Node, reads: list[Any], incoming: list[int | None]) -> int | None:
    """The rows from one token to the next, if those agree in a row-wise node's inputs, and no other has tokens."""
    traced = [(name, read) for name, read in zip(node.reads, reads, strict=True) if isinstance(read, Traced)]
    rows = {name: stride / read.shape[-1] for (name, read), stride in zip(traced, incoming, strict=True) if stride}
    wanted = {name for place, name in enumerate(node.inputs) if name and place in ROW_WISE[node.op]}
    count, *others = set(rows.values())
    return int(count) if rows.keys() == wanted and not others and count.is_integer() else None


def _check_constants(reading: _Reading, node: Node) -> None:
    """Data that is constant for one token must be that same constant for each token of a chunk."""
    shaping = () if is_attention(node) or is_cross_attention(node) else static_inputs(node)
    for index, name in enumerate(node.inputs):
        if index in shaping or name not in reading.constants or name in reading.one.initializers:
            continue
        for one, chunk in zip(
            *map(jax.tree.leaves, (reading.constants[name], reading.chunk.values[name])), strict=True
        ):
            fits = one.ndim == chunk.ndim and all(a in (1, b) for a, b in zip(one.shape, chunk.shape, strict=True))
            if not fits or not _equal(np.broadcast_to(one, chunk.shape), chunk):
                raise NotPageable(f"{node}: input '{name}' depends on how many tokens are run at once")


def _takes_last_token(node: Node, reads: list[Any], stride: int | None) -> bool:
    """Whether the node keeps only the last token, as a graph may after its last attention."""
    if node.op not in ("Slice", "Gather") or not stride or not is_static(reads[1:]):
        return False
    owners = (np.arange(math.prod(reads[0].shape)) // stride % CHUNK).reshape(reads[0].shape)
    return bool((apply_to_reads(node, [owners, *reads[1:]])[0] == CHUNK - 1).all())
