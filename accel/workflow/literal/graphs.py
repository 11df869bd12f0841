"""One call of an ONNX component. Unlike a plain trace it takes growing tensors, and faults on an index out of range."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from accel.errors import PackageError, UnsupportedError
from accel.package.graph import Graph, Node
from accel.tracer import apply
from accel.tracer.values import Value, at_hand, known
from accel.workflow.literal.cells import check_type
from accel.workflow.literal.effects import Check
from accel.workflow.literal.growing import ALLOWED_USES, Growing, apply_growing

# The operators whose second input indexes one axis of their first, and the attribute that says which.
_INDEXED_AXIS = {
    "Gather": "axis",
    "GatherElements": "axis",
    "ScatterElements": "axis",
    "GatherBlockQuantized": "gather_axis",
}


def call_graph(graph: Graph, values: Mapping[str, Value], check: Check) -> dict[str, Value]:
    """The outputs of `graph`. `values` holds its inputs and weights."""
    scope = {name: at_hand(value) for name, value in {**graph.initializers, **values}.items()}
    for port in graph.inputs:
        check_type(scope[port.name], port.dtype, port.shape, f"the input '{port.name}' of {graph.source}")
    for node in graph.nodes:
        inputs = [scope[name] if name else None for name in node.inputs]
        try:
            outputs = apply_growing(node, inputs)
        except (ValueError, UnsupportedError) as error:
            kind = UnsupportedError if isinstance(error, UnsupportedError) else PackageError
            raise kind(f"{node}: {error}") from None
        if outputs is None:
            if moving := [name for name in node.reads if isinstance(scope[name], Growing)]:
                raise UnsupportedError(
                    f"{node}: the length of axis {scope[moving[0]].axis} of '{moving[0]}' is known only at run time; "
                    f"such a tensor may pass only through {ALLOWED_USES}"
                )
            outputs = apply(node, inputs, scope)
        _check_indices(node, inputs, outputs, check)
        scope.update(zip(node.outputs, outputs, strict=False))
    for port in graph.outputs:
        if scope[port.name] is None or isinstance(scope[port.name], list):
            raise UnsupportedError(f"the output '{port.name}' of {graph.source} is a sequence or empty, not a tensor")
    return {port.name: scope[port.name] for port in graph.outputs}


def _check_indices(node: Node, inputs: Sequence[Value], outputs: Sequence[Value], check: Check) -> None:
    """XLA clamps or drops where an ONNX runtime fails. Indices that are known were checked while tracing."""
    if node.op in _INDEXED_AXIS and not known(indices := inputs[1]):
        size, indices = inputs[0].shape[node.attributes.get(_INDEXED_AXIS[node.op], 0)], indices.astype(jnp.int64)
        message = f"{node}: index {{found}} is out of range for an axis of size {{limit}}"
        check((indices < -size) | (indices >= size), message, indices, size)
    elif node.op == "TensorScatter" and node.attributes.get("mode") != "circular":
        if (starts := [*inputs, None][2]) is not None:
            size, count = (x.shape[node.attributes.get("axis", -2)] for x in inputs[:2])
            message = f"{node}: {count} row(s) at index {{found}} do not fit a cache of {{limit}}"
            check((starts < 0) | (starts + count > size), message, starts, size)
    elif node.op == "GroupQueryAttention":
        lengths, present = inputs[5] + 1, [*outputs, None][1]
        if present is not None and not node.attributes.get("sliding_window_cache"):
            size = present.length if isinstance(present, Growing) else present.shape[2]
            check(lengths > size, f"{node}: {{found}} positions do not fit a cache of {{limit}}", lengths, size)
        table, _, positions = [*inputs, None, None, None][7:10]
        if table is not None and node.attributes.get("do_rotary"):
            last = lengths - 1 if positions is None else positions
            message = f"{node}: position {{found}} is beyond the {{limit}} rows of the rotary tables"
            check(last >= len(table), message, last, len(table))
