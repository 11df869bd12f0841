"""Chooses how a decoder runs, and says why."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from accel.cache import keys
from accel.errors import RequestError, UnsupportedError
from accel.model.dense import DenseModel, build_dense
from accel.model.model import Model
from accel.model.paged import PagedModel, build_paged
from accel.model.probe.run import longest_accepted, run_as_written
from accel.model.probe.tape import read_tape
from accel.model.probe.values import NotPageable
from accel.model.saved import cached_plan
from accel.model.stores import AXIS
from accel.model.verify import verify, verify_padding
from accel.package import Decoder
from accel.tracer import OperandError, check_supported, needs_64_bits
from accel_kernels.backend import Backend

log = logging.getLogger(__name__)

UNDECLARED_LIMIT = 32_768
UNDECLARED_MEMORY_LIMIT = 1024  # of an encoder-decoder, whose graphs may form a bias for every pair of positions
DENSE_LIMIT = 2048  # every step of the dense path costs its whole capacity
DENSE_CHECK = 24  # tokens


def plan_model(
    decoder: Decoder,
    declared_len: int | None,
    *,
    max_len: int | None = None,
    backend: Backend = "xla",
    dtype: np.dtype | None = None,
    cache_dtype: np.dtype | None = None,
    devices: int = 1,
    deterministic: bool = False,
    dense: bool = True,
    identity: str | None = None,
    lora: tuple[int, int] | None = None,
) -> Model:
    """The paged model of a decoder if it has one, else the dense one, or without `dense` an error.

    `declared_len` is the package's context limit, and `max_len` the caller's. Given an `identity`, which must
    differ whenever the decoder does, a paged model is kept for the next start. `lora` is (slots, rank).
    """
    graph = decoder.graph
    check_supported(graph)
    if needs_64_bits(graph):
        log.info("%s: 64-bit values in the decoder are computed in 32 bits", graph.source)
    limit, reason = declared_len, "the package declares it"
    if limit is None:
        undeclared = UNDECLARED_MEMORY_LIMIT if decoder.memory else UNDECLARED_LIMIT
        limit, reason = max_len or undeclared, "the package declares no limit"
    if max_len is not None and max_len < limit:
        limit, reason = max_len, "max_model_len sets it"
    if decoder.memory and devices > 1:
        raise UnsupportedError("an encoder-decoder needs tensor_parallel_size=1: its encoder's memory is not sharded")
    wanted, mesh = limit, _mesh(devices)

    def paged() -> PagedModel:
        return build_paged(decoder, read_tape(decoder, wanted, reason), backend, dtype, mesh, deterministic, lora)

    key = identity and keys.key_of("plan", identity, limit, reason, backend, dtype, devices, deterministic, lora)
    model: Model
    with jax.enable_x64(False):
        try:
            model = cached_plan(key, decoder, mesh, paged).with_cache_dtype(cache_dtype)
        except NotPageable as error:
            if cache_dtype is not None:
                raise RequestError(f"kv_cache_dtype needs pages, and {graph.source} has none: {error}") from None
            if lora is not None:
                raise RequestError(
                    f"enable_lora needs the served path, and {graph.source} is not on it: {error}"
                ) from None
            if not dense or decoder.memory:
                raise UnsupportedError(f"its decoder cannot be paged: {error}") from None
            if max_len is None and limit > DENSE_LIMIT:
                limit, reason = DENSE_LIMIT, "the dense path's default; max_model_len raises it"
            model = _dense(decoder, backend, limit, reason, str(error))
            if mesh is not None or dtype not in (None, model.dtype):
                raise UnsupportedError(
                    f"{graph.source} takes the dense path, which runs on one device in the graph's own type: {error}"
                ) from None
            log.warning("%s takes the slow dense path: %s", graph.source, error)
    model = replace(model, key=key)
    if uneven := [group.kv_heads for group in model.groups if group.kv_heads % devices]:
        raise RequestError(f"tensor_parallel_size {devices} does not divide the model's {uneven[0]} KV heads")
    if max_len is not None and max_len > model.max_len:
        raise RequestError(f"max_model_len is {max_len}, but the limit is {model.max_len}: {model.max_len_reason}")
    if model.max_len < wanted:
        log.warning("%s: max_model_len is lowered to %d: %s", graph.source, model.max_len, model.max_len_reason)
    return model


def _mesh(devices: int) -> jax.sharding.Mesh | None:
    if devices > jax.local_device_count():
        raise RequestError(f"tensor_parallel_size is {devices}, but JAX has {jax.local_device_count()} device(s)")
    return None if devices == 1 else jax.sharding.Mesh(np.array(jax.local_devices()[:devices]), (AXIS,))


def _dense(decoder: Decoder, backend: Backend, limit: int, limit_reason: str, reason: str) -> DenseModel:
    """The first cache layout under which the graph agrees with its own uncached pass."""
    for port in decoder.caches:
        if (capacity := port.shape[port.sequence_axis]) is not None and capacity < limit:
            limit, limit_reason = capacity, f"cache '{port.input}' holds {capacity} positions"
    memo: dict[Hashable, Any] = {}

    def attempt(length: int) -> None:
        run_as_written(decoder, length - 1, memo)

    limit, limit_reason = longest_accepted(attempt, DENSE_CHECK, limit, limit_reason)
    failures = []
    for left_padded in (True, False):
        try:
            model = build_dense(decoder, left_padded, backend, limit, limit_reason, reason)
            if not decoder.caches:  # nothing is padded, and the graph may take no more than a token
                return model
            result, other = verify(decoder, model, DENSE_CHECK), "without"
            if result.passed:
                result, other = verify_padding(model), "with no padding"
        except (UnsupportedError, OperandError) as error:  # the graph does not take this layout
            failures.append(str(error))
            continue
        if result.passed:
            return model
        failures.insert(0, f"its logits with a fixed cache differ from those {other} by {result.max_logit_error:.3g}")
    raise UnsupportedError(
        f"{decoder.graph.source} cannot generate. It cannot be paged: {reason}. Nor can it run dense: {failures[0]}"
    )
