"""Recognises the token, position, mask and logits ports of a decoder by what the graph does with them.

A name counts only between ports that the structure cannot tell apart.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from accel.errors import UnsupportedError
from accel.package.flow import LAYOUT, Edges, Flow
from accel.package.graph import Port

_FEWEST_POSITIONS = 8  # a shorter table is of segments or modalities
_LOOKUPS = {"Gather": (1,), "GatherElements": (1,), "GatherBlockQuantized": (1,)}
_AS_INDEX: Edges = {**LAYOUT, "Add": None, "Clip": (0,), "Max": None, "Min": None, "Where": (1, 2)}
_AS_ANGLE: Edges = {**LAYOUT, **dict.fromkeys(("Mul", "Div", "MatMul", "Einsum", "Concat"))}
_AS_FLAG: Edges = {**LAYOUT, "Mul": None, "Add": None, "Gather": (0,), "GatherND": (0,), "Concat": None}
_COUNTS = {"ReduceSum": (0,), "CumSum": (0,)}
_MASKS = {"Sub": (1,), "Equal": (0, 1), "Where": (0,), "Not": (0,), "And": (0, 1), "MultiHeadAttention": (4,)}
_ROTATIONS = {"RotaryEmbedding": (1, 3), "GroupQueryAttention": (9,), "MRotaryEmbedding": (1,)}


def is_integer(port: Port) -> bool:
    return port.dtype is not None and port.dtype.kind in "iu"


def is_float(port: Port) -> bool:
    return port.dtype is not None and "float" in port.dtype.name


def has_rank(port: Port, *ranks: int) -> bool:
    return port.shape is None or len(port.shape) in ranks


def is_embedding(port: Port) -> bool:
    return is_float(port) and len(port.shape or ()) == 3


def find_logits(flow: Flow, outputs: Sequence[Port]) -> Port | None:
    tables = {shape[0] for node in flow.graph.nodes if node.op in _LOOKUPS and (shape := _table(flow, node.inputs))}
    candidates = [port for port in outputs if is_float(port) and has_rank(port, 2, 3)]
    return _one(flow, "logits", candidates, lambda port: _last_size(flow, port) in tables, _named("logit"))


def find_tokens(flow: Flow, inputs: Sequence[Port], logits: Port) -> Port | None:
    """The integer input that indexes a table with a row for each logit."""
    integers = [port for port in inputs if is_integer(port) and has_rank(port, 2)]
    indices = [port for port in integers if _table_rows(flow, port)]
    vocabulary = _last_size(flow, logits)

    def feeds_rotary(port: Port) -> bool:
        return flow.feeds(port.name, {"RotaryEmbedding": (1, 2, 3)}, {**_AS_INDEX, "Gather": (1,)})

    return _one(
        flow,
        "token ids",
        indices or [port for port in integers if _named("input_ids", "tokens")(port)],
        lambda port: not feeds_rotary(port),
        lambda port: vocabulary is not None and vocabulary in _table_rows(flow, port),
        lambda port: not _named("pos", "mask", "type")(port),
    )


def find_positions(flow: Flow, inputs: Sequence[Port], tokens: Port) -> Port | None:
    def is_position(port: Port) -> bool:
        if _is_unread(flow, port):
            return _named("pos")(port) or (_as_long(port, tokens) and not _named("mask", "type")(port))
        return not flow.feeds(port.name, _COUNTS) and (
            any(rows is None or rows >= _FEWEST_POSITIONS for rows in _table_rows(flow, port))
            or flow.feeds(port.name, _ROTATIONS, _AS_INDEX)
            or flow.feeds(port.name, {"Cos": (0,), "Sin": (0,)}, _AS_ANGLE)
        )

    candidates = [port for port in inputs if is_integer(port) and has_rank(port, 2, 3) and is_position(port)]
    # Token types may index the token table, just as learned positions index theirs: only the name tells them apart.
    return _one(flow, "positions", [port for port in candidates if not _named("type")(port)], _named("pos"))


def find_mask(flow: Flow, inputs: Sequence[Port], tokens: Port) -> Port | None:
    def is_mask(port: Port) -> bool:
        if _is_unread(flow, port):
            return _named("mask")(port) or not _as_long(port, tokens)
        return port.dtype == np.bool_ or flow.feeds(port.name, _COUNTS | _MASKS | {"Attention": (3,)}, _AS_FLAG)

    candidates = [port for port in inputs if has_rank(port, 2) and is_mask(port)]
    return _one(flow, "attention mask", candidates, lambda port: not _as_long(port, tokens), _named("mask"))


def find_row_input(flow: Flow, inputs: Sequence[Port], role: str, op: str, index: int) -> Port | None:
    """The input of one integer a row that becomes input `index` of `op`."""
    rows = [port for port in inputs if is_integer(port) and has_rank(port, 1)]
    return _one(flow, role, [port for port in rows if flow.feeds(port.name, {op: (index,)})])


def counts_last_positions(flow: Flow, port: Port) -> bool:
    """Whether `port` is the n of `hidden[:, -n:]`, for which 0 keeps every position."""
    if not is_integer(port) or port.shape not in ((), (1,)):
        return False
    negated = (
        node.outputs[0]
        for node, index in flow.uses(port.name)
        if node.op == "Neg"
        or (node.op == "Mul" and np.all(np.asarray(flow.graph.initializers.get(node.inputs[index - 1], 0)) == -1))
    )
    return any(flow.feeds(name, {"Slice": (1,)}) for name in negated)


def _one(flow: Flow, role: str, candidates: list[Port], *tests: Callable[[Port], bool]) -> Port | None:
    """Narrows `candidates` by each test in turn, skipping a test that none of them passes."""
    for test in tests:
        candidates = [port for port in candidates if test(port)] or candidates
    if len(candidates) > 1:
        names = ", ".join(f"'{port.name}'" for port in candidates)
        raise UnsupportedError(f"{flow.graph.source}: any of {names} could be the {role}; name it in a manifest")
    return candidates[0] if candidates else None


def _named(*words: str) -> Callable[[Port], bool]:
    return lambda port: any(word in port.name.lower() for word in words)


def _is_unread(flow: Flow, port: Port) -> bool:
    """Whether the graph looks at no more than the port's shape."""
    return next(flow.descendants(port.name), None) is None


def _as_long(port: Port, tokens: Port) -> bool:
    return port.shape is not None and tokens.shape is not None and port.shape[1:] == tokens.shape[1:]


def _table_rows(flow: Flow, port: Port) -> list[int | None]:
    """The height of each table that `port` indexes."""
    lookups = (node for node, index in flow.uses(port.name, _AS_INDEX) if index in _LOOKUPS.get(node.op, ()))
    return [shape[0] if (shape := _table(flow, node.inputs)) else None for node in lookups]


def _table(flow: Flow, lookup_inputs: Sequence[str]) -> tuple[int, ...] | None:
    shape = flow.weight_shape(lookup_inputs[0]) if lookup_inputs else None
    return shape if shape and len(shape) > 1 else None


def _last_size(flow: Flow, port: Port) -> int | None:
    return port.shape[-1] if port.shape and isinstance(port.shape[-1], int) else flow.width(port.name)
