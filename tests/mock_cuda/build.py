"""Builds the mock once for each state of its sources, and lays it out as CUDA's libraries and tools."""

import contextlib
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
FLAGS = ["-std=c++20", "-O2", "-march=x86-64-v3", "-fopenmp-simd", "-fno-strict-aliasing", "-fPIC"]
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
    files = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".cc", ".h"))
    folder = cache_root() / f"lib-{_digest(*FLAGS, *LIBRARIES, *(path.read_text() for path in files))}"
    with _lock():
        if not folder.exists():
            with _staged(folder) as stage:
                _compile([path for path in files if path.suffix == ".cc"], stage / LIBRARIES[0])
                for name in LIBRARIES[1:]:
                    (stage / name).symlink_to(LIBRARIES[0])
    return folder


def toolkit():
    """A folder that XLA takes for a CUDA toolkit. Its ptxas and nvlink pass PTX through."""
    assembler = HERE / "assembler.sh"
    folder = cache_root() / f"toolkit-{_digest(str(cuda_home()), assembler.read_text())}"
    with _lock():
        if not folder.exists():
            with _staged(folder) as stage:
                (stage / "nvvm").symlink_to(cuda_home() / "nvvm")
                (stage / "bin").mkdir()
                for name in ("ptxas", "nvlink"):
                    shutil.copy(assembler, stage / "bin" / name)
                    (stage / "bin" / name).chmod(0o755)
    return folder


def _compile(sources, library):
    includes = [f"-I{SOURCES}", "-isystem", cuda_home() / "include"]
    with tempfile.TemporaryDirectory() as objects, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:

        def compile_unit(source):
            output = Path(objects, f"{source.parent.name}-{source.stem}.o")
            subprocess.run([COMPILER, *FLAGS, *includes, "-c", source, "-o", output], check=True)
            return output

        outputs = list(pool.map(compile_unit, sources))
        subprocess.run([COMPILER, "-shared", "-Wl,-Bsymbolic", *outputs, "-o", library], check=True)


def _digest(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def _lock():
    cache_root().mkdir(parents=True, exist_ok=True)
    with open(cache_root() / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _staged(folder):
    """Yields an empty folder, which takes the name `folder` only if all goes well."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
        stage = Path(parent, "stage")
        stage.mkdir()
        yield stage
        stage.rename(folder)
