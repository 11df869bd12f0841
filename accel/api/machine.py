"""What accel does about the machine that it finds itself on."""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import logging
import math
import os
import platform
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from accel import cache
from accel.errors import RequestError

log = logging.getLogger(__name__)

NVIDIA_DEVICES = "/dev/nvidia0", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"


def keep_compiled_programs() -> None:
    """Points JAX's persistent compilation cache at ours, unless the caller has set or disabled it."""
    bound = cache.size_bound()
    chosen = jax.config.values["jax_compilation_cache_dir"]
    is_enabled = jax.config.values["jax_enable_compilation_cache"]
    try:
        root = cache.cache_folder()
        _trim_at_exit(root, bound)
        folder = root / "compiled"
        if not is_enabled or (chosen and chosen != str(folder)):
            return
        folder.mkdir(parents=True, exist_ok=True)
        cache.remove_damaged_programs(folder)
    except (OSError, RequestError) as error:
        if is_enabled and not chosen:
            log.warning("Compiled programs will not be kept: %s", error)
        return
    if chosen:
        return
    if not os.access(folder, os.W_OK):
        log.warning("New compiled programs will not be kept: %s cannot be written", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)  # or JAX would warn of each
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX decides once, at its first compilation, whether it has a cache


@functools.cache
def _trim_at_exit(root: Path, bound: int) -> None:
    """By then the process has written its programs, and has marked what it uses."""
    atexit.register(cache.trim, root, bound)


def _cpu_was_chosen() -> bool:
    return bool(jax.config.values["jax_platforms"]) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def warn_of_unused_gpu() -> None:
    if not _cpu_was_chosen() and any(Path(path).exists() for path in NVIDIA_DEVICES) and jax.default_backend() == "cpu":
        log.warning(
            "This machine has an NVIDIA GPU, but the installed JAX runs on the CPU only. "
            'To use the GPU, install the cuda extra: run  pip install ".[cuda]"  in the accel checkout.'
        )


def release_memory() -> None:
    """Returns freed memory to the system. glibc would keep that of a model's weights, which lies in its heaps."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
