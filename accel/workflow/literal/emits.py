"""`emit` in two halves: the program logs each firing, and the host replays the logs into outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel.errors import PackageError
from accel.package.manifest import Emit, Workflow, walk
from accel.tracer.values import Array, Value, axis_of
from accel.workflow.literal.cells import per_row
from accel.workflow.literal.effects import Check, Log
from accel.workflow.literal.growing import Growing, on_device


def emit_steps(workflow: Workflow) -> dict[str, Emit]:
    return {path: step for path, step in walk(workflow.steps) if isinstance(step, Emit)}


def row_axes(workflow: Workflow) -> dict[str, int]:
    """The outputs that come back row by row, each with its axis of rows."""
    guarded = (step.output for step in emit_steps(workflow).values() if step.when or step.valid_length)
    layouts = {name: workflow.outputs[name].contract.batch_layout for name in guarded}
    return {name: layout.axis for name, layout in layouts.items() if layout.axis is not None}


def log_emit(step: Emit, value: Value, when: Array, valid_length: Array, row_axis: int | None, check: Check) -> Log:
    """One firing. `when` and `valid_length` are None if the step has none."""
    moving_axis, buffer = (value.axis, value.buffer) if isinstance(value, Growing) else (None, on_device(value))
    rows = 1 if row_axis is None else value.shape[row_axis]
    if rows is None:
        raise PackageError(f"'{step.value}' changes along its axis of rows")
    if not value.ndim and (step.mode == "append" or valid_length is not None):
        raise PackageError(f"'{step.value}' is a scalar, so it has no axis to append to or to cut")
    fired = jnp.ones(rows, bool) if when is None else per_row(when, rows, f"when ('{step.when}')")
    lengths = jnp.full(rows, -1, jnp.int64)
    if valid_length is not None:
        lengths = per_row(valid_length, rows, f"valid_length ('{step.valid_length}')").astype(jnp.int64)
        axis = _axis(step, value.ndim)
        size = value.length if axis == moving_axis else value.shape[axis]
        message = f"valid_length is {{found}}, and '{step.value}' has {{limit}} entries"
        check(fired & ((lengths < 0) | (lengths > size)), message, lengths, size)
    return Log(
        values=buffer[None],
        times=fired.astype(jnp.int64)[None],
        lengths=lengths[None],
        extents=jnp.full((1, rows), 0 if moving_axis is None else value.length, jnp.int64),
        appends=step.mode == "append",
        row_axis=row_axis,
        moving_axis=moving_axis,
    )


def replay(workflow: Workflow, logs: Mapping[str, Log]) -> dict[str, Any]:
    """The outputs, from logs that have been fetched to the host."""
    steps, outputs = emit_steps(workflow), {}
    for name in workflow.outputs:
        sites = [(steps[path], log) for path, log in logs.items() if steps[path].output == name]
        if not any(log.times.any() for _, log in sites):
            continue
        counts = {log.times.shape[1] for _, log in sites}
        if len(counts) > 1:
            raise PackageError(f"the emits to '{name}' disagree on the number of rows: {sorted(counts)}")
        rows = [_replay_row(name, sites, row) for row in range(counts.pop())]
        outputs[name] = rows[0] if sites[0][1].row_axis is None else rows
    return outputs


def _replay_row(name: str, sites: list[tuple[Emit, Log]], row: int) -> np.ndarray | None:
    firings = [
        (log.times[slot, row], slot, step, log) for step, log in sites for slot in log.times[:, row].nonzero()[0]
    ]
    pieces: list[np.ndarray] = []
    axis = 0  # along which `pieces` are still to be joined
    for _, slot, step, log in sorted(firings, key=lambda firing: firing[0]):
        piece = log.values[slot, ...]
        if log.row_axis is not None:
            piece = _cut(piece, log.row_axis, row, row + 1)
        if log.moving_axis is not None:
            piece = _cut(piece, log.moving_axis, 0, log.extents[slot, row])
        if log.lengths[slot, row] >= 0:
            piece = _cut(piece, _axis(step, piece.ndim), 0, log.lengths[slot, row])
        if not log.appends:
            pieces = []
        elif axis != _axis(step, piece.ndim):
            pieces, axis = pieces and [_joined(name, pieces, axis)], _axis(step, piece.ndim)
        pieces.append(piece)
    return _joined(name, pieces, axis) if pieces else None


def _joined(name: str, pieces: list[np.ndarray], axis: int) -> np.ndarray:
    try:
        return np.concatenate(pieces, axis) if len(pieces) > 1 else pieces[0].copy()
    except ValueError:
        shapes = sorted({piece.shape for piece in pieces})
        raise PackageError(f"the emits to '{name}' cannot be joined along axis {axis}: shapes {shapes}") from None


def _axis(step: Emit, rank: int) -> int:
    return axis_of(-1 if step.axis is None else step.axis, rank)


def _cut(array: np.ndarray, axis: int, start: int, stop: int) -> np.ndarray:
    return array[(slice(None),) * axis + (slice(start, stop),)]
