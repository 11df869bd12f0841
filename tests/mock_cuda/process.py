"""The environment in which a process sees the mock as its GPU."""

import importlib.util
import os
import platform
import shutil
from pathlib import Path

from tests.mock_cuda import build

# Memory of the card that each compute capability is modelled on: T4, A100, A10, L40S, H100.
CARDS_MIB = {75: 14_930, 80: 81_153, 86: 22_503, 89: 45_458, 90: 81_079}


def missing():
    """What this machine lacks to run the mock; None if nothing."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the mock GPU needs Linux on x86-64"
    if not shutil.which(build.COMPILER):
        return f"the mock GPU needs {build.COMPILER}"
    if not build.cuda_home() or not importlib.util.find_spec("jax_cuda13_plugin"):
        return "the mock GPU needs the packages jax-cuda13-plugin and nvidia-cuda-nvcc"
    return None


def unavailable():
    """A reason to skip a test that needs the mock, or None. In CI there is no such reason, so it raises."""
    reason = missing()
    if reason and os.environ.get("CI") == "true":
        raise RuntimeError(reason)
    return reason


def environment(*, arch=90, memory_mib=None, skip_over=None, reverse=False, pool=True, trace=None, cache=None):
    """This process's environment, changed so that a child and its children run on the mock. Builds it if need be.

    A process that has a fault or a race says so on stderr, and exits with a status other than 0.

    Args:
        arch: the compute capability, one of CARDS_MIB.
        skip_over: work of more threads than this is counted and not done, so a pool of real size costs nothing.
        reverse: runs blocks, warps and independent graph nodes last to first.
        pool: False gives each array its own allocation, so that an access past its end is a fault.
        trace: a file that gets a line for each launch, copy and wait.
        cache: the folder for converted packages and compiled programs.
    """
    toolkit = build.toolkit()
    settings = {
        "ARCH": arch,
        "MEMORY_MIB": memory_mib or CARDS_MIB[arch],
        "SKIP_OVER": skip_over,
        "REVERSE": int(reverse),
        "TRACE": trace and Path(trace).resolve(),
        "HOME": build.cuda_home(),
        "LIBRARIES": " ".join(build.LIBRARIES),
    }
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MOCK_CUDA_")}
    variables |= {f"MOCK_CUDA_{name}": str(value) for name, value in settings.items() if value is not None}
    variables |= {
        "ACCEL_EMULATED_GPU": "1",
        "ACCEL_CACHE": str(Path(cache or build.cache_root() / "accel").resolve()),
        "CUDA_ROOT": str(toolkit),
        "PATH": _first(toolkit / "bin", "PATH"),
        "LD_LIBRARY_PATH": _first(build.libraries(), "LD_LIBRARY_PATH"),
        "PYTHONPATH": _first(build.HERE / "startup", "PYTHONPATH"),
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        # Autotuning would run every candidate, and then choose by made-up times.
        "XLA_FLAGS": " ".join(["--xla_gpu_autotune_level=0", *_gpu_flags()]),
    }
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)  # accel then keeps compiled programs in ACCEL_CACHE
    if not pool:
        variables["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
    return variables


def _first(folder, variable):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _gpu_flags():
    """The caller's XLA flags, less the one with which the CPU's tests turn LLVM's optimiser off for every device."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    return [flag for flag in flags if not flag.startswith("--xla_backend_optimization_level")]
