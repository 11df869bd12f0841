"""State cells as the carry of a loop: their room, their recurrences, and rows that have stopped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel.errors import PackageError
from accel.package.manifest import Cell
from accel.tracer.values import Array, Value, along, known
from accel.workflow.literal.effects import Check
from accel.workflow.literal.growing import Growing, growing, on_device


def describe(value: Any) -> str:
    """`float32[2, ?]`, for a value or for anything else with a dtype and a shape."""
    sizes = ", ".join("?" if size is None else str(size) for size in value.shape)
    return f"{value.dtype}[{sizes}]"


def check_type(value: Value, dtype: np.dtype | None, shape: Sequence[int | str | None] | None, what: str) -> None:
    """Holds a value to the dtype, rank and fixed sizes that are declared for it."""
    if value is None:
        return
    fits = shape is None or (
        len(shape) == value.ndim
        and all(
            not isinstance(want, int) or have in (want, None) for want, have in zip(shape, value.shape, strict=True)
        )
    )
    if not fits or (dtype is not None and dtype != value.dtype):
        declared = f"{dtype or ''}{'' if shape is None else list(shape)}".replace("'", "")
        raise PackageError(f"{what} is declared as {declared}, but gets {describe(value)}")


def per_row(guard: Array, rows: int, what: str) -> Array:
    """A tensor of one element, or of one for each request, as one for each of `rows`."""
    if guard.size != rows and (not guard.size or rows % guard.size):
        raise PackageError(f"{what} has {guard.size} elements for {rows} row(s)")
    return jnp.repeat(guard.ravel(), rows // guard.size) if guard.size != rows else jnp.ravel(guard)


def with_room(cell: Cell, old: Value, new: Value, trips: int, maximum: Value) -> Growing | None:
    """`old` in a buffer that lasts `trips`, if it needs one: if a trip, which makes `new` of it, changes its length."""
    axis = cell.recurrence.axis
    if cell.recurrence.kind == "invariant" or axis is None or new.ndim != old.ndim:
        return None
    if new.shape[axis] == old.shape[axis] and not isinstance(old, Growing):
        return None
    old = growing(old, axis)
    step = (new.buffer if isinstance(new, Growing) else new).shape[axis] - old.capacity
    capacity = old.capacity + trips * max(step, 1)
    if maximum is not None and known(maximum):
        capacity = min(capacity, int(maximum.max()))
    return old.resized(max(capacity, old.capacity))


def commit(
    name: str, cell: Cell, old: Value, new: Value, live: Array, read: Callable[[str], Array], check: Check
) -> Value:
    """What the cell holds after a trip that began with the rows `live`. It has the form of `old`."""
    recurrence, what = cell.recurrence, f"the {cell.recurrence.kind} cell '{name}'"
    axis = None if recurrence.kind == "invariant" else recurrence.axis
    free = {axis, *(value.axis for value in (old, new) if isinstance(value, Growing))}
    sizes = [[size for i, size in enumerate(value.shape) if i not in free] for value in (old, new)]
    if (old.dtype, old.ndim, sizes[0]) != (new.dtype, new.ndim, sizes[1]):
        raise PackageError(f"{what} changes from {describe(old)} to {describe(new)}")

    for moving in free - {None}:
        before, after = (value.length if value.shape[moving] is None else value.shape[moving] for value in (old, new))
        if moving != axis:
            check(after != before, f"{what} changes from {{limit}} to {{found}} along axis {moving}", after, before)
            continue
        if recurrence.kind == "growing" and recurrence.increment is not None:
            grown, increment = after - before, read(recurrence.increment)
            check(increment != grown, f"{what} grows by {{found}}, and its increment is {{limit}}", grown, increment)
        if recurrence.max is not None:
            maximum = read(recurrence.max)
            message = f"{what} reaches a length of {{found}}, and its max ('{recurrence.max}') is {{limit}}"
            check(maximum < after, message, after, maximum)

    if isinstance(old, Growing):
        new = growing(new, old.axis).resized(old.capacity)
    elif isinstance(new, Growing):
        new = new.resized(old.shape[new.axis]).buffer
    if live.size == 1 or cell.service_group is not None:
        return on_device(new)
    row_axis = cell.contract.batch_layout.axis
    if row_axis is None:
        check(~live.all(), f"'{name}' is shared by all rows, so it cannot be carried on after some have stopped")
        return on_device(new)
    if (rows := old.shape[row_axis]) is None:
        raise PackageError(f"{what} changes along its axis of rows")
    takes = along(per_row(live, rows, f"continue_when, for {what},"), row_axis, old.ndim)
    if isinstance(old, Growing):  # a stopped row keeps its old part and gets the new tail
        return replace(new, buffer=jnp.where(takes | ~old.valid(), new.buffer, old.buffer))
    return jnp.where(takes, new, old)
