"""Gets the compiled loop: from the cache if an earlier start kept it, else by tracing and compiling."""

from __future__ import annotations

import logging
import pickle
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
from jax.experimental import serialize_executable

from accel.cache import plans
from accel.engine.compile import compile_loop
from accel.model import Model
from accel_kernels import ptxas
from accel_kernels.backend import on_cpu, target

log = logging.getLogger(__name__)

CACHE_HIT = "/jax/compilation_cache/cache_hits"
# JAX would save a CPU program from its own cache without the machine code. This entry has the next start compile it,
# so a start whose entries do not last, as in a container, still gains from JAX's cache.
NEEDS_COMPILING = b""


def prepare_loop(key: str | None, model: Model, lower: Callable[..., Any], captures: bool) -> Callable[[], Any]:
    """Does what must happen on this thread, and returns the rest as a function that gives the compiled loop.

    That gives None if the cache's entry proves unusable, and has then removed it.
    """
    if key is None or captures or model.backend == "interpret":  # such a program is not whole outside its process
        return partial(compile_loop, lower(), captures)
    if not (saved := plans.recall(key)):
        name = f"loop_{secrets.token_hex(8)}" if saved == NEEDS_COMPILING else "loop"  # JAX's cache lacks a new name
        with plans.noting_warnings() as warnings:
            return partial(_compile_and_keep, key, lower(name), warnings)
    if model.backend == "triton":
        ptxas.select(target().arch)  # as tracing a kernel does
    devices = [jax.device_put(0).device] if model.mesh is None else list(model.mesh.devices.flat)
    return partial(_load, key, saved, devices)


def _compile_and_keep(key: str, lowered: Any, warnings: list[str]) -> Any:
    with _jax_events() as events:
        compiled = lowered.compile()
    if CACHE_HIT in events and on_cpu():
        plans.keep(key, NEEDS_COMPILING, [])
        return compiled
    try:
        plans.keep(key, pickle.dumps(serialize_executable.serialize(compiled)), warnings)
    except (ValueError, RuntimeError) as error:
        log.warning("The next start will trace the model again, since JAX cannot save its loop: %s", error)
    return compiled


@contextmanager
def _jax_events() -> Iterator[set[str]]:
    events: set[str] = set()

    def listen(event: str, **_: Any) -> None:
        events.add(event)

    jax.monitoring.register_event_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_listener(listen)


def _load(key: str, saved: bytes, devices: list[Any]) -> Any:
    try:
        program, inputs, outputs = pickle.loads(saved)
        return serialize_executable.deserialize_and_load(
            program, inputs, outputs, backend=devices[0].client, execution_devices=devices
        )
    except (ValueError, RuntimeError) as error:
        log.warning("The loop in the cache cannot be loaded, so it is compiled again: %s", error)
        plans.forget(key)
        return None
