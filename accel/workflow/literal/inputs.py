"""Two services to callers: a single pass needs only its tokens, and padded prompts are run without their padding."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from accel.errors import AccelError, RequestError
from accel.package import Package, bind_inputs, find_decoder
from accel.package.manifest import Contract, Invoke, Manifest, Workflow, walk
from accel.workflow.literal.emits import row_axes
from accel.workflow.literal.plan import Plan
from accel.workflow.result import Outputs

log = logging.getLogger(__name__)

Values = Mapping[str, np.ndarray]


def bind(package: Package, plan: Plan, supplied: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The value of every input. Without a loop, what only a serving runtime would supply may be left out."""
    manifest, workflow = package.manifest, plan.workflow
    if plan.loops:
        return bind_inputs(manifest, supplied)
    if serving := workflow.serving:
        manifest = _with_optional(manifest, {serving.active, serving.done, serving.accepted_len} - plan.read)
    given = bind_inputs(_with_optional(manifest, workflow.inputs), supplied)
    if all(name in given for name, declared in manifest.workflow.inputs.items() if declared.required):
        return given
    return bind_inputs(manifest, {**supplied, **_first_pass(package, given)})


def _with_optional(manifest: Manifest, names: Collection[str | None]) -> Manifest:
    inputs = {
        name: replace(x, required=x.required and name not in names) for name, x in manifest.workflow.inputs.items()
    }
    return manifest.with_workflow(replace(manifest.workflow, inputs=inputs))


def _first_pass(package: Package, given: Values) -> dict[str, np.ndarray]:
    """Empty caches, a full mask and positions from 0, for a decoder that has been given tokens and no past."""
    try:
        decoder = find_decoder(package)
    except AccelError:  # then the missing inputs are simply reported
        return {}
    workflow = package.manifest.workflow
    steps = (step for _, step in walk(workflow.steps) if isinstance(step, Invoke))
    values = {
        port: name
        for step in steps
        if step.component in (decoder.component, decoder.embedding)
        for port, name in step.inputs.items()
    }
    tokens = given.get(values.get(decoder.tokens, ""))
    if tokens is None or tokens.ndim != 2 or any(values.get(cache.input) in given for cache in decoder.carried):
        return {}
    rows, width = tokens.shape
    ports: dict[str | None, Any] = {
        decoder.mask: np.ones((rows, width), int),
        decoder.positions: np.tile(np.arange(width), (rows, 1)),
        decoder.write_indices: np.zeros(rows, int),
        decoder.kv_lengths: np.full(rows, width),
        **{cache.input: np.zeros((rows, *(size or 0 for size in cache.shape[1:]))) for cache in decoder.carried},
    }
    for port in decoder.graph.inputs:
        if port.name == decoder.positions and len(port.shape or ()) == 3:
            ports[port.name] = np.tile(ports[port.name], (3, 1, 1))
    ports.update(decoder.constants.items())
    return {
        name: ports[port].astype(workflow.inputs[name].contract.numpy_dtype)
        for port, name in values.items()
        if port in ports and name in workflow.inputs and name not in given
    }


def unpadded_runs(plan: Plan, values: Values, run: Callable[[Values], Outputs]) -> Outputs:
    """`run(values)`; or if some prompts are padded, a run for each length of prompt, joined.

    The usual policy graphs take the next token from the last column of logits, which in a short row is padding.
    """
    workflow = plan.workflow
    prompts = [name for name in workflow.inputs_with_role("prompt_tokens") if name in values]
    counts = [name for name, x in workflow.inputs.items() if x.source.name == "prompt_lengths" and name in values]
    if len(prompts) != 1 or len(counts) != 1 or not plan.loops or not _rows_are_separable(workflow):
        return run(values)
    tokens, stated, shape = values[prompts[0]], values[counts[0]], workflow.inputs[prompts[0]].contract.shape or ()
    if len(shape) != 2 or not isinstance(symbol := shape[1], str) or stated.shape != tokens.shape[:1]:
        return run(values)
    rows, width = tokens.shape
    if (stated > width).any():
        raise RequestError(f"'{counts[0]}' holds {stated.max()}, and '{prompts[0]}' is only {width} wide")
    lengths = np.where(stated > 0, stated, width)
    if (lengths == width).all():
        return run(values)

    log.info("The prompts are padded, so each of their %d lengths is run by itself", len(set(lengths)))
    joined = Outputs(loop_trips=[0] * len(plan.loops))
    for length in np.unique(lengths):
        chosen = np.flatnonzero(lengths == length)
        part = {
            name: _part(array, workflow.inputs[name].contract, chosen, symbol, length)
            if name in workflow.inputs
            else array
            for name, array in values.items()
        }
        outputs = run(part)
        for name, pieces in outputs.items():
            for row, piece in zip(chosen, pieces, strict=True):
                joined.setdefault(name, [None] * rows)[row] = piece
        joined.loop_trips = list(map(max, joined.loop_trips, outputs.loop_trips))
    return joined


def _rows_are_separable(workflow: Workflow) -> bool:
    """Whether the workflow is served row by row, and every output comes back so."""
    declared = [x.contract for x in workflow.inputs.values()] + [x.contract for x in workflow.outputs.values()]
    aligned = all(contract.batch_layout.kind in ("shared", "request_aligned") for contract in declared)
    return workflow.serving is not None and aligned and row_axes(workflow).keys() == workflow.outputs.keys()


def _part(array: np.ndarray, contract: Contract, rows: np.ndarray, symbol: str, length: int) -> np.ndarray:
    """`array` for some `rows`, and cut to `length` wherever it is as wide as the prompts."""
    array = array[(..., *(slice(length if size == symbol else None) for size in contract.shape or ()))]
    return array if contract.batch_layout.axis is None else array.take(rows, contract.batch_layout.axis)
