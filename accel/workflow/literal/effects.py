"""What running steps does besides assigning values: it emits, counts loop trips and may fault.

Each block of steps gives its own `Effects`, starting from nothing, and the block around it takes them in. So a loop
learns the shapes of its buffers from one trace of its body.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accel.tracer.values import Array, along

Check = Callable[..., None]  # (bad, message, found=0, limit=0): a fault if any of `bad` is true


@dataclass(frozen=True)
class Fault:
    """A way in which a run can fail. `{found}` and `{limit}` in the message are filled in at run time."""

    message: str
    full_loop: str | None = None  # not the package's fault: this loop's buffers were too small


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Log:
    """The firings of one `emit` step. An append has a slot for each; other modes keep the latest of each row."""

    values: Array  # (slots, *shape)
    times: Array  # (slots, rows): the order among all emits, from 1; 0 where nothing was emitted
    lengths: Array  # (slots, rows): the valid_length, or -1
    extents: Array  # (slots, rows): the length of `moving_axis`
    appends: bool = field(metadata={"static": True})
    row_axis: int | None = field(metadata={"static": True})  # None: the value is emitted whole, as one row
    moving_axis: int | None = field(metadata={"static": True})

    def then(self, later: Log, turn: Array) -> Log:
        """With the firings of the `turn`-th run of the block that gave `later`."""
        if self.appends:
            start = turn * len(later.times)
            return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 0), self, later)
        fired = later.times > 0
        rows = fired[0, 0] if self.row_axis is None else along(fired[0], self.row_axis + 1, self.values.ndim)
        return replace(
            self,
            values=jnp.where(rows, later.values, self.values),
            times=jnp.where(fired, later.times, self.times),
            lengths=jnp.where(fired, later.lengths, self.lengths),
            extents=jnp.where(fired, later.extents, self.extents),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Effects:
    fault: Array  # (3,): the first fault's number (from 1; 0 for none), found, limit
    clock: Array  # how many emit steps have run
    logs: dict[str, Log] = field(default_factory=dict)  # by the path of the emit step
    trips: dict[str, Array] = field(default_factory=dict)  # by the path of the loop

    @staticmethod
    def nothing() -> Effects:
        return Effects(jnp.zeros(3, jnp.int64), jnp.zeros((), jnp.int64))

    @property
    def failed(self) -> Array:
        return self.fault[0] != 0

    def blank(self, turns: int = 1) -> Effects:
        """No effects, with room for `turns` runs of the block whose effects have these shapes."""

        def zeros(like: Any, turns: int = 1) -> Any:
            return jax.tree.map(lambda x: jnp.zeros((x.shape[0] * turns, *x.shape[1:]), x.dtype), like)

        return replace(
            Effects.nothing(),
            logs={path: zeros(log, turns if log.appends else 1) for path, log in self.logs.items()},
            trips={path: jnp.zeros((), jnp.int64) for path in self.trips},
        )

    def then(self, later: Effects, turn: Array = 0) -> Effects:
        logs = dict(self.logs)
        for path, log in later.logs.items():
            log = replace(log, times=jnp.where(log.times > 0, log.times + self.clock, 0))
            logs[path] = logs[path].then(log, turn) if path in logs else log
        return Effects(
            fault=jnp.where(self.failed, self.fault, later.fault),
            clock=self.clock + later.clock,
            logs=logs,
            trips=self.trips | {path: self.trips.get(path, 0) + count for path, count in later.trips.items()},
        )

    def failing(self, bad: Array, number: int, found: Array, limit: Array) -> Effects:
        """With the fault `number` if any of `bad` is true, and the `found` and `limit` of the first that is."""
        bad, found, limit = (x.ravel() for x in jnp.broadcast_arrays(bad, found, limit))
        first = jnp.argmax(bad)
        fault = jnp.array([number, found[first].astype(jnp.int64), limit[first].astype(jnp.int64)], jnp.int64)
        return replace(self, fault=jnp.where(bad.any() & ~self.failed, fault, self.fault))
