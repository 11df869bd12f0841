"""The adapters that are traced into the program. Values go in and out under the names of the contract's bindings."""

from __future__ import annotations

from collections.abc import Mapping
from time import perf_counter_ns
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from accel.errors import PackageError, UnsupportedError
from accel.tracer.values import Array, Value
from accel.workflow.literal.cells import describe
from accel.workflow.literal.effects import Check

GRAMMAR = "onnx-genai.grammar-guidance"
TELEMETRY = "onnx-genai.telemetry"


def grammar(action: Any, inputs: Mapping[str, Array], check: Check) -> dict[str, Array]:
    """Walks tokens through `transition_table[state, token]`, where a negative entry forbids the token."""
    if action not in ("clone", "lookahead", "commit"):
        raise UnsupportedError(f"the grammar adapter has no action '{action}'")
    arguments = _bound(inputs, "state", "tokens", "valid_length", "transition_table")
    state, tokens, wanted, table = (jnp.asarray(x, jnp.int64) for x in arguments)
    if (state.ndim, tokens.ndim, table.ndim) != (1, 2, 2) or not state.shape == wanted.shape == tokens.shape[:1]:
        found = ", ".join(map(describe, arguments))
        raise PackageError(f"the grammar adapter takes [rows], [rows, n], [rows] and [states, vocabulary]; got {found}")
    (states, vocabulary), width = table.shape, tokens.shape[1]
    if not table.size:
        raise PackageError(f"the grammar's transition_table is empty: {describe(table)}")
    wanted = jnp.zeros_like(wanted) if action == "clone" else wanted
    check((wanted < 0) | (wanted > width), "valid_length is {found}, and there are {limit} tokens", wanted, width)

    def walk(column: Array, walked: tuple[Array, Array]) -> tuple[Array, Array]:
        state, consumed = walked
        token = tokens[:, column]
        target = jnp.where((token >= 0) & (token < vocabulary), table[state, token], -1)
        moves = (consumed == column) & (column < wanted) & (target >= 0) & (state >= 0) & (state < states)
        return jnp.where(moves, target, state), consumed + moves

    consumed = jnp.zeros_like(wanted)
    if width:
        state, consumed = lax.fori_loop(0, width, walk, (state, consumed))
    check((state < 0) | (state >= states), "the grammar is in state {found}, and has {limit} states", state, states)
    if action == "commit":
        message = "the grammar forbids the token at position {found} of row {limit}"
        check(consumed < wanted, message, consumed, np.arange(len(state)))
    allowed = table[state] >= 0
    forced = allowed.sum(axis=1) == 1
    return {
        "next_state": state,
        "consumed_length": consumed,
        "logits_mask": allowed,
        "forced_tokens": jnp.where(forced, allowed.argmax(axis=1), 0)[:, None],
        "forced_length": forced.astype(jnp.int64),
    }


def telemetry(action: Any, inputs: Mapping[str, Array], scope: dict[str, Value]) -> dict[str, Array]:
    """Reads the host's clock. The reading waits for the values in `scope`, and their later uses wait for it."""
    if action not in ("start", "elapsed"):
        raise UnsupportedError(f"the telemetry adapter has no action '{action}'")
    traced = lax.optimization_barrier({name: x for name, x in scope.items() if isinstance(x, jax.Array)})
    samples = [x.ravel()[:1] for x in traced.values()]
    # Two words, because the thread that runs a callback has 64-bit types switched off.
    words = io_callback(_clock, jax.ShapeDtypeStruct((2,), jnp.uint32), *samples, ordered=True)
    words, traced = lax.optimization_barrier((words, traced))
    scope.update(traced)
    now = words[0].astype(jnp.int64) << 32 | words[1].astype(jnp.int64)
    if action == "start":
        return {"timestamp": now}
    (start,) = _bound(inputs, "timestamp")
    if start.size != 1:
        raise PackageError(f"a timestamp is one integer, not {describe(start)}")
    return {"duration_ms": jnp.maximum(now - start.reshape(()), 0).astype(jnp.float32) / 1e6}


def _clock(*_: Array) -> np.ndarray:
    return np.array(divmod(perf_counter_ns(), 2**32), np.uint32)


def _bound(inputs: Mapping[str, Array], *names: str) -> list[Array]:
    if missing := [name for name in names if name not in inputs]:
        raise PackageError(f"the adapter's contract binds no input to '{missing[0]}'")
    return [inputs[name] for name in names]
