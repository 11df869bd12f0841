"""The `native` backend: C++ kernels for a CPU, built once for the processor at hand and called from inside XLA."""

import contextlib
import ctypes
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from accel_kernels.native.build import BuildError, load_library

log = logging.getLogger(__name__)

KERNELS = (
    "panel_matmul",
    "panel_matmul_int8",
    "panel_columns",
    "panel_grouped_matmul",
    "add_low_rank",
    "linear_attention",
    "causal_conv",
    "rope_append",
    "paged_attention",
    "packed_attention",
    "add_rms_norm",
    "add_layer_norm",
    "gated_activation",
    "sample",
    "zeros",
)
CGROUP = Path("/sys/fs/cgroup")
QUOTA_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")  # of cgroups 2 and 1
ABSENT = np.zeros(0, np.float32)  # what a kernel gets for an argument that is None


@functools.cache
def library() -> ctypes.CDLL:
    """Built, loaded and known to XLA."""
    threads = thread_count()
    loaded = load_library(threads)
    if (started := loaded.accel_start_threads(threads)) < threads:
        log.warning("The system allowed only %d of %d threads; ACCEL_NUM_THREADS asks for fewer", started, threads)
    for name in KERNELS:
        jax.ffi.register_ffi_target(f"accel_{name}", jax.ffi.pycapsule(loaded[f"accel_{name}"]), platform="cpu")
    return loaded


@functools.cache
def unavailable() -> str | None:
    """Why the kernels cannot run on this machine. None if they can, and are ready to."""
    try:
        library()
    except BuildError as error:
        return str(error)
    return None


def thread_count() -> int:
    """`$ACCEL_NUM_THREADS`, else the cores that this process may use, within its container's quota."""
    if chosen := os.environ.get("ACCEL_NUM_THREADS"):
        if not (chosen.isdecimal() and 1 <= int(chosen) <= 1024):
            raise ValueError(f"ACCEL_NUM_THREADS must be a whole number from 1 to 1024, not {chosen!r}")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = (int(word) for name in files for word in (CGROUP / name).read_text().split())
            cores = min(cores, -(-quota // period)) if quota > 0 else cores
    return cores


def call(
    kernel: str, results: Any, inputs: Sequence[Any], in_place: Mapping[int, int] | None = None, **settings: Any
) -> Any:
    """Runs a kernel. `in_place` maps the index of an input to that of the result which takes over its memory."""
    function = jax.ffi.ffi_call(
        f"accel_{kernel}", results, vmap_method="sequential", input_output_aliases=dict(in_place or {})
    )
    numbers = {name: np.float32(x) if isinstance(x, float) else np.int64(x or 0) for name, x in settings.items()}
    return function(*(ABSENT if value is None else value for value in inputs), **numbers)
