"""How the engine's programs are compiled. Each of them goes through `jit`."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from accel.model import Model

log = logging.getLogger(__name__)

CACHE_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
# XLA counts a donated pool twice, concludes that memory is short, and computes values again to save a few bytes.
NO_REMATERIALIZATION = {"xla_disable_hlo_passes": "rematerialization"}
# XLA's own products would split a decode step's sums, and spend a launch on joining each.
CUBLAS = {"xla_gpu_enable_triton_gemm": False}
# The only sort is that of a rare page collection. CUB's would need a GPU to be compiled.
OWN_SORT = {"xla_gpu_enable_cub_radix_sort": False}
# Puts the loops, and not only their bodies, into one CUDA graph.
WHOLE_LOOP = {
    "xla_gpu_enable_command_buffer": "FUSION,DYNAMIC_SLICE_FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
}


def compiler_options(model: Model, capture_loop: bool = False) -> dict[str, Any]:
    """XLA's options for a program that runs `model`."""
    options: dict[str, Any] = dict(NO_REMATERIALIZATION)
    if model.backend == "triton":
        options |= OWN_SORT
    if model.backend == "triton" and not model.deterministic:
        options |= CUBLAS
    if capture_loop:
        options |= WHOLE_LOOP
    return options


def jit(function: Callable[..., Any], options: Mapping[str, Any] = NO_REMATERIALIZATION, **settings: Any) -> Any:
    """`jax.jit`, with `compiler_options` for a program that runs a model."""
    return jax.jit(function, compiler_options=dict(options), **settings)


def is_donated(arrays: Any) -> bool:
    return any(array.is_deleted() for array in jax.tree.leaves(arrays))


def compile_loop(lowered: Any, capture_loop: bool) -> Any:
    """Compiles the loop. JAX 0.10 loads a captured loop from its cache as a plain one, so there it is not stored."""
    if not capture_loop or jax.__version_info__ >= (0, 11):
        return lowered.compile()
    log.warning("With JAX %s, capture_loop compiles at every start; 0.11 and later keep the program", jax.__version__)
    threshold = jax.config.values[CACHE_THRESHOLD]
    jax.config.update(CACHE_THRESHOLD, math.inf)
    try:
        return lowered.compile()
    finally:
        jax.config.update(CACHE_THRESHOLD, threshold)
