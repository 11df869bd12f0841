"""Keys for what a start may reuse. A wrong hit would give wrong tokens, so whatever might matter is in the key."""

from __future__ import annotations

import hashlib
import os
import platform
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

import accel_kernels
from accel_kernels import ptxas, settings
from accel_kernels.backend import gpu, on_cpu

LIBRARIES = "jax", "jaxlib", "numpy", "ml_dtypes", "onnx", "triton"
VARIABLES = "XLA_FLAGS", "TRITON_", "CXX", "LLVM_", "MLIR_", "DISABLE_", "NVIDIA_TF32", "PTXAS_"  # or how they begin
SOURCE_FOLDERS = Path(__file__).parents[1], Path(accel_kernels.__file__).parent
SOURCE_SUFFIXES = ".py", ".cc", ".h", ".json"
PROCESSOR_FACTS = "model name", "flags", "Features", "CPU implementer", "CPU part"


def source_digest() -> str:
    digest = hashlib.sha256()
    for top in SOURCE_FOLDERS:
        for folder, subfolders, names in os.walk(top):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(name for name in names if name.endswith(SOURCE_SUFFIXES)):
                with suppress(OSError):  # such as an editor's lock, which is a link to nowhere
                    digest.update(name.encode(errors="replace") + Path(folder, name).read_bytes())
    return digest.hexdigest()


IMPORTED_SOURCE = source_digest()  # a process goes on running this, whatever becomes of the files


def key_of(*parts: Any) -> str | None:
    """A digest of `parts` and of all that surrounds them. None where JAX's compilation cache has been disabled."""
    config = jax.config.values
    if not config["jax_enable_compilation_cache"]:
        return None
    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith(VARIABLES))
    everything = parts, IMPORTED_SOURCE, _versions(), _device(), variables, sorted(config.items()), settings.chosen()
    return hashlib.sha256(ascii(everything).encode()).hexdigest()


def _versions() -> dict[str, str]:
    found = {"python": sys.version}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _device() -> tuple[Any, ...]:
    devices = jax.local_devices()
    facts = [(device.id, device.device_kind) for device in devices], devices[0].client.platform_version, gpu()
    if on_cpu():
        return *facts, _processor()
    with suppress(ValueError):  # with no ptxas there are no Triton kernels
        return *facts, ptxas.find(target.arch).version if (target := gpu()) else None
    return facts


def _processor() -> list[str]:
    """XLA compiles for the processor at hand, and machines may share a cache. Off Linux, its name stands in."""
    try:
        with open("/proc/cpuinfo", errors="replace") as file:
            first = file.read(1 << 14).partition("\n\n")[0]
    except OSError:
        return [platform.node()]
    return [line for line in first.splitlines() if line.startswith(PROCESSOR_FACTS)]
