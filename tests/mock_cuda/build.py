"""Builds the mock once for each state of its sources, and lays it out as CUDA's libraries and tools."""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = HERE / "native"
COMPILER = "g++"
FLAGS = [
    *("-std=c++20", "-O2", "-march=x86-64-v3", "-fopenmp-simd", "-fPIC", "-fno-semantic-interposition"),
    *("-fno-strict-aliasing", "-fwrapv"),  # memory is read as any type, and integers wrap, as on a GPU
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),  # only an `fma` is fused
]
# One library answers to all of these names.
LIBRARIES = [
    "libcuda.so.1",
    "libcudart.so.13",
    "libcublas.so.13",
    "libcublasLt.so.13",
    "libcudnn.so.9",
    "libnvidia-ml.so.1",
]


def cache_root():
    """The mock's own cache. Its programs hold PTX in place of machine code, so no real GPU may ever load them."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "accel-mock-cuda"


def cuda_home():
    """The folder of the wheels that hold CUDA's headers and ptxas; None if they are not installed."""
    nvidia = importlib.util.find_spec("nvidia")
    for folder in nvidia.submodule_search_locations if nvidia else []:
        if Path(folder, "cu13/bin/ptxas").exists():
            return Path(folder, "cu13")
    return None


def libraries():
    """A folder with the mock under each name of LIBRARIES."""
    headers = [path.read_text() for path in sorted(SOURCES.rglob("*.h"))]
    units = {path: _digest(*FLAGS, *headers, path.read_text()) for path in sorted(SOURCES.rglob("*.cc"))}

    def link(folder):
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(_compile, units, units.values()))
        subprocess.run(
            [COMPILER, "-shared", "-Wl,-Bsymbolic,-z,defs", *objects, "-o", folder / LIBRARIES[0]], check=True
        )
        for name in LIBRARIES[1:]:
            (folder / name).symlink_to(LIBRARIES[0])

    return _cached(f"lib-{_digest(*LIBRARIES, *units.values())}", link)


def toolkit():
    """A folder that XLA takes for a CUDA toolkit. Its ptxas and nvlink pass PTX through."""
    assembler = HERE / "assembler.sh"

    def lay_out(folder):
        (folder / "nvvm").symlink_to(cuda_home() / "nvvm")
        (folder / "bin").mkdir()
        for name in ("ptxas", "nvlink"):
            shutil.copy(assembler, folder / "bin" / name)
            (folder / "bin" / name).chmod(0o755)

    return _cached(f"toolkit-{_digest(str(cuda_home()), assembler.read_text())}", lay_out)


def _compile(source, digest):
    def compile_into(folder):
        includes = ["-I", SOURCES, "-isystem", cuda_home() / "include"]
        subprocess.run([COMPILER, *FLAGS, *includes, "-c", source, "-o", folder / "unit.o"], check=True)

    return _cached(f"objects/{source.stem}-{digest}", compile_into) / "unit.o"


def _digest(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def _cached(name, fill):
    """The cache's folder `name`. If it is absent, one process has `fill` make its contents while any others wait."""
    folder = cache_root() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
                unfinished = Path(parent, "unfinished")
                unfinished.mkdir()
                fill(unfinished)
                unfinished.rename(folder)
    return folder
