"""What accel does about the machine that it finds itself on."""

from __future__ import annotations

import logging
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from accel.convert import cache_folder

log = logging.getLogger(__name__)

NVIDIA_DEVICES = "/dev/nvidia0", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"


def keep_compiled_programs() -> None:
    """Points JAX's persistent compilation cache at ours, unless the caller has set or disabled it."""
    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / "compiled"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning("Compiled programs will not be kept: %s", error)
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX decides once, at its first compilation, whether it has a cache


def _cpu_was_chosen() -> bool:
    return bool(jax.config.values["jax_platforms"]) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def warn_of_unused_gpu() -> None:
    if not _cpu_was_chosen() and any(Path(path).exists() for path in NVIDIA_DEVICES) and jax.default_backend() == "cpu":
        log.warning(
            "This machine has an NVIDIA GPU, but the installed JAX runs on the CPU only. "
            'To use the GPU, install the cuda extra: run  pip install ".[cuda]"  in the accel checkout.'
        )
