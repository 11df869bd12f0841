"""The head of the report: what is installed and set. It imports none of it, so a broken package cannot stop it."""

import datetime
import importlib.metadata
import os
import platform
import re
import shlex
from collections.abc import Iterator

import accel

PACKAGES = re.compile(
    r"jax|jaxlib|jax-cuda.*|triton|onnx|numpy|ml-dtypes|nvidia-(cuda-nvcc|cuda-runtime|cublas|nccl)(-cu\d+)?"
)
VARIABLES = "ACCEL_", "CUDA_", "CXX", "JAX_", "LD_LIBRARY_PATH", "NCCL_", "TRITON_", "XLA_"


def describe_host() -> Iterator[str]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    yield f"accel {accel.__version__}, Python {platform.python_version()}, {datetime.date.today()}"
    yield f"host: {platform.platform()}, {os.cpu_count()} cores, {memory / 2**30:.1f} GiB"
    yield "packages: " + ", ".join(f"{name} {version}" for name, version in sorted(_versions().items()))
    yield "environment:"
    for name, value in sorted(os.environ.items()):
        if name.startswith(VARIABLES):
            yield f"  {name}={shlex.quote(value)}"


def _versions() -> dict[str, str]:
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        name = (distribution.name or "").lower().replace("_", "-")
        if PACKAGES.fullmatch(name):
            versions.setdefault(name, distribution.version)  # the first is the one that is imported
    return versions
