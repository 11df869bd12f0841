"""Gets the compiled loop: from the cache if an earlier start kept it, else by tracing and compiling."""

from __future__ import annotations

import logging
import pickle
import secrets
from collections.abc import Callable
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


def prepare_loop(key: str | None, model: Model, lower: Callable[..., Any], captures: bool) -> Callable[[], Any]:
    """Does what must happen on this thread, and returns the rest as a function that gives the compiled loop.

    That gives None if the cache's entry proves unusable, and has then removed it.
    """
    if key is None or captures or model.backend == "interpret":  # such a program is not whole outside its process
        return partial(compile_loop, lower(), captures)
    if (saved := plans.recall(key)) is None:
        # A CPU program that came from JAX's cache is saved without its machine code. A new name is never found there.
        name = f"loop_{secrets.token_hex(8)}" if on_cpu() else "loop"
        with plans.noting_warnings() as warnings:
            return partial(_compile_and_keep, key, lower(name), warnings)
    if model.backend == "triton":
        ptxas.select(target().arch)  # as tracing a kernel does
    devices = [jax.device_put(0).device] if model.mesh is None else list(model.mesh.devices.flat)
    return partial(_load, key, saved, devices)


def _compile_and_keep(key: str, lowered: Any, warnings: list[str]) -> Any:
    compiled = lowered.compile()
    try:
        plans.keep(key, pickle.dumps(serialize_executable.serialize(compiled)), warnings)
    except (ValueError, RuntimeError) as error:
        log.warning("The next start will trace the model again, since JAX cannot save its loop: %s", error)
    return compiled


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
