"""Chooses how an encoder runs, and says why."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import jax
import numpy as np

from accel.cache import keys
from accel.errors import PackageError, UnsupportedError
from accel.model.encoder import ports
from accel.model.encoder.model import EncoderModel
from accel.model.encoder.written import WrittenEncoder, as_rows, weight_shapes
from accel.model.probe.run import TooLong, longest_accepted, refusal_as
from accel.package.graph import Graph, Port
from accel.tracer import check_supported, evaluate, shape_deciding
from accel.tracer.values import narrow
from accel_kernels import Backend

SAMPLE_TOKENS = 3


def plan_encoder(
    graph: Graph,
    outputs: Mapping[str, int | None],
    *,
    max_len: int | None = None,
    backend: Backend = "xla",
    dtype: np.dtype | None = None,
    identity: str | None = None,
) -> EncoderModel:
    """The model that computes `outputs`, each given with its token axis, or None if it has one row for an item.

    `max_len` is the most tokens of a text; it is lowered to what the graph takes. Given an `identity`, which must
    differ whenever the graph does, the plan and its programs are kept for the next start. No weight is loaded.
    """
    values = {name for node in graph.nodes for name in node.outputs}
    if missing := [name for name in outputs if name not in values]:
        raise PackageError(f"{graph.source}: nothing computes the output '{missing[0]}'")
    graph = graph.pruned(outputs)
    check_supported(graph)
    key = identity and keys.key_of("encoder", identity, sorted(outputs.items()), max_len, backend, dtype)
    with jax.enable_x64(False):
        return WrittenEncoder(
            graph=graph,
            outputs=dict(outputs),
            widths=_widths(graph, outputs),
            reason="packing is not tried",
            max_len=_longest_text(graph, max_len),
            backend=backend,
            dtype=np.dtype(dtype or graph.outputs[0].dtype or np.float32),
            key=key,
        )


def _output_shapes(graph: Graph, inputs: Mapping[str, np.ndarray]) -> dict[str, jax.ShapeDtypeStruct]:
    known = {name: inputs[name] for name in shape_deciding(graph).intersection(inputs)}
    run_time = {name: narrow(array) for name, array in inputs.items() if name not in known}
    return jax.eval_shape(lambda values: evaluate(graph, values | known), weight_shapes(graph) | run_time)


def _longest_text(graph: Graph, limit: int | None) -> int | None:
    """The most tokens, up to `limit`, for which the graph's tables are long enough."""
    tokens = ports.token_port(graph)
    if tokens is None:
        return None
    if fixed := ports.fixed_length(tokens):
        return min(fixed, limit or fixed)

    def attempt(length: int) -> None:
        with refusal_as(TooLong):
            _output_shapes(graph, ports.text_inputs(graph, np.zeros((1, length), np.int64)))

    return limit and longest_accepted(attempt, 1, limit, "")[0]


def _widths(graph: Graph, outputs: Mapping[str, int | None]) -> dict[str, int]:
    """The width of each output: as the graph declares it, or else as it comes out for a made-up item."""
    declared = {port.name: _declared_width(port, outputs[port.name]) for port in graph.outputs}
    if all(declared.values()):
        return declared
    shapes = _output_shapes(graph, _sample(graph))
    return {name: jax.eval_shape(partial(as_rows, token_axis=outputs[name]), x).shape[1] for name, x in shapes.items()}


def _declared_width(port: Port, token_axis: int | None) -> int:
    """0 if the graph does not say."""
    if not port.shape:
        return 0
    rows = (0, (token_axis or 0) % len(port.shape))
    return math.prod(size if isinstance(size, int) else 0 for axis, size in enumerate(port.shape) if axis not in rows)


def _sample(graph: Graph) -> dict[str, np.ndarray]:
    if tokens := ports.token_port(graph):
        return ports.text_inputs(graph, np.zeros((1, ports.fixed_length(tokens) or SAMPLE_TOKENS), np.int64))
    sample = {}
    for port in graph.inputs:
        if port.shape is None or not isinstance(port.shape[-1], int):
            raise UnsupportedError(
                f"{graph.source} declares neither its outputs' widths nor the shape of '{port.name}'"
            )
        sample[port.name] = np.ones([size if isinstance(size, int) else 1 for size in port.shape], port.dtype)
    return sample
