"""Chooses how an encoder runs, and says why."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from accel.cache import keys
from accel.errors import PackageError
from accel.model.encoder import ports
from accel.model.encoder.attention import restate_attention
from accel.model.encoder.calls import Form
from accel.model.encoder.model import PACKED, WRITTEN, EncoderModel
from accel.model.encoder.passes import lower
from accel.model.encoder.probe import NotPackable, run_probe
from accel.model.encoder.tokens import one_token
from accel.model.nodes import PACKED_ATTENTION
from accel.model.probe.record import Probe
from accel.model.probe.run import TooLong, longest_accepted, refusal_as
from accel.model.probe.values import Traced
from accel.model.program import Program
from accel.model.saved import cached
from accel.model.weights import FLOAT, HALVES
from accel.package.graph import Graph, Port
from accel.tracer import OperandError, OperatorFault, check_supported, shape_deciding
from accel_kernels.backend import Backend, on_cpu, resolve

SHORT_LENGTHS = 5, 11  # of the probes, beside the longest
# The longest that is probed, and so packed. A probe holds the masks of all pairs of tokens, and any bias for each head.
LONGEST, LONGEST_WITH_BIAS = 8192, 2048
STRIDES = 1, 2, 4, 8  # from an input's frames to its tokens


def plan_encoder(
    graph: Graph,
    outputs: Mapping[str, int | None],
    *,
    max_len: int | None = None,
    backend: Backend = "xla",
    dtype: np.dtype | None = None,
    identity: str | None = None,
    example: ports.Inputs | None = None,
) -> EncoderModel:
    """The model that computes `outputs`, each given with its token axis, or None if it has one row for an item.

    `max_len` is the most tokens of a text; it is lowered to what the graph takes. Given an `identity`, which must
    differ whenever the graph does, the plan and its programs are kept for the next start. `example` is an item that is
    not text, for a graph that does not declare its shapes. No weight is loaded.
    """
    values = {name for node in graph.nodes for name in node.outputs}
    if missing := [name for name in outputs if name not in values]:
        raise PackageError(f"{graph.source}: nothing computes the output '{missing[0]}'")
    graph, backend = graph.pruned(outputs), resolve(backend)
    check_supported(graph)
    if dtype is None:
        dtype = FLOAT if on_cpu() else next((port.dtype for port in graph.outputs if port.dtype in HALVES), FLOAT)
    model = EncoderModel(graph=graph, outputs=dict(outputs), backend=backend, dtype=np.dtype(dtype))
    tokens = ports.token_port(graph)
    forms = [] if tokens else [model.form_of(ports.completed(graph, item, None)) for item in _examples(model, example)]

    def plan() -> EncoderModel:
        return _plan_text(model, tokens, max_len) if tokens else _plan_media(model, forms)

    key = identity and keys.key_of("encoder", identity, list(outputs.items()), max_len, backend, model.dtype, forms)
    with jax.enable_x64(False):
        return replace(cached(key, model.given, plan), key=key)


def _examples(model: EncoderModel, example: ports.Inputs | None) -> list[ports.Inputs]:
    """Items that the graph may take: the caller's, or ones of the declared shapes, with 1 for each open size.

    If only the outputs fix how long an item is, its last axis is tried at a few multiples of their tokens.
    """
    inputs = model.graph.inputs
    if example is not None:
        return [example]
    if any(not x.shape or (not ports.is_mask(x.name) and x.dtype and x.dtype.kind in "iu") for x in inputs):
        return []  # the values of integers may decide shapes
    last_sizes = [1]
    if not all(isinstance(port.shape[-1], int) for port in inputs if port.shape):
        output = model.graph.outputs[0]
        axis = model.outputs[output.name]
        count = output.shape[axis] if output.shape and axis is not None else None
        last_sizes = [count * stride for stride in STRIDES] if isinstance(count, int) else []

    def ones(port: Port, last: int) -> np.ndarray:
        defaults = (*[1] * (len(port.shape or ()) - 1), last)
        sizes = zip(port.shape or (), defaults, strict=True)
        return np.ones([size if isinstance(size, int) else default for size, default in sizes], port.dtype)

    return [{port.name: ones(port, last) for port in inputs} for last in last_sizes]


def _plan_media(model: EncoderModel, forms: list[Form]) -> EncoderModel:
    """Items that are not text are never padded, so they are packed if the kernel takes all their attention."""
    for form in forms:
        try:
            program, objections = model.plan_form(form)
        except (OperandError, OperatorFault):  # the graph does not take this made-up item
            continue
        path, reason = (WRITTEN, objections[0]) if objections else (PACKED, _reason(program, "no item is padded"))
        widths = _widths(model, program.constants | program.weights | program.shapes)
        return replace(model, path=path, reason=reason, widths=widths, programs={form: program})
    reason = "its items have no one shape, so each shape is compiled apart, with our kernels wherever they fit"
    return replace(model, reason=reason, widths=_declared_widths(model))


def _plan_text(model: EncoderModel, tokens: Port, max_len: int | None) -> EncoderModel:
    graph, memo = model.graph, dict[Hashable, Any]()
    fixed = ports.fixed_length(tokens)
    model = replace(model, widths=_widths(model, _probe_known(graph, fixed or SHORT_LENGTHS[0], memo).values))
    if fixed:
        reason = f"the graph takes only texts of {fixed} tokens"
        return replace(model, reason=reason, max_len=min(fixed, max_len or fixed))
    if deciding := sorted(shape_deciding(graph).intersection(port.name for port in ports.contents(graph))):
        return replace(model, reason=f"the values of '{deciding[0]}' decide a shape", max_len=max_len)

    short = _probe(graph, SHORT_LENGTHS[0], memo)
    objections = restate_attention(short)
    biases = [short.values[node.inputs[3]] for node in short.steps if node.kind == PACKED_ATTENTION]
    bound = LONGEST_WITH_BIAS if objections or any(len(bias) > 1 for bias in biases) else LONGEST
    tried = max(min(max_len or bound, bound), SHORT_LENGTHS[1])
    longest = _longest(graph, tried, memo)
    model = replace(model, max_len=min(longest, max_len or longest) if longest < tried else max_len)

    probes = [short]
    try:
        for length in sorted({min(SHORT_LENGTHS[1], longest), longest} - {short.chunk}):
            if not objections:
                probes.append(_probe(graph, length, memo))
                objections = restate_attention(probes[-1])
        if objections or len(probes) < 2:
            raise NotPackable(objections[0] if objections else "it takes only very short texts")
        one = one_token(graph, model.outputs, probes)
    except NotPackable as error:
        return replace(model, reason=str(error))
    program = lower(graph, one, [port.name for port in ports.contents(graph)], model.backend, model.dtype)
    reason = _reason(program, "tokens meet nowhere else")
    if model.max_len is None or model.max_len > longest:
        reason += f"; a text of over {longest} tokens runs as written"
    packed_len = min(longest, model.max_len or longest)
    return replace(model, path=PACKED, reason=reason, packed_len=packed_len, programs={None: program})


def _probe(graph: Graph, length: int, memo: dict[Hashable, Any]) -> Probe:
    """Runs a text whose ids and types are not known."""
    inputs: dict[str, Any] = ports.text_inputs(graph, np.zeros((1, length), np.int64))
    inputs |= {port.name: Traced((1, length), np.dtype(np.int32)) for port in ports.contents(graph)}
    return run_probe(graph, inputs, memo, length)


def _probe_known(graph: Graph, length: int, memo: dict[Hashable, Any]) -> Probe:
    """Runs a text of one ordinary id, so that positions which are counted from the ids are checked too."""
    return run_probe(graph, ports.text_inputs(graph, np.full((1, length), ports.ORDINARY_ID)), memo, length)


def _longest(graph: Graph, limit: int, memo: dict[Hashable, Any]) -> int:
    """The most tokens, up to `limit`, for which the graph's tables are long enough."""

    def attempt(length: int) -> None:
        with refusal_as(TooLong):
            _probe_known(graph, length, memo)

    return longest_accepted(attempt, SHORT_LENGTHS[0], limit, "")[0]


def _reason(program: Program, fact: str) -> str:
    count = sum(node.kind == PACKED_ATTENTION for node in program.nodes)
    return f"all {count} attention calls stay within an item, and {fact}"


def _widths(model: EncoderModel, values: Mapping[str, Any]) -> dict[str, int]:
    return {name: _width(values[name].shape, axis) for name, axis in model.outputs.items()}


def _declared_widths(model: EncoderModel) -> dict[str, int]:
    """Leaves out an output whose width the graph does not declare."""
    widths = {}
    for port in model.graph.outputs:
        sizes = [size if isinstance(size, int) else 0 for size in port.shape or ()]
        if sizes and (width := _width((1, *sizes[1:]), model.outputs[port.name])):
            widths[port.name] = width
    return widths


def _width(shape: tuple[int, ...], token_axis: int | None) -> int:
    rows = () if token_axis is None else (0, token_axis % len(shape))
    return math.prod(size for axis, size in enumerate(shape) if axis not in rows)
