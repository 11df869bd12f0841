"""Which `ptxas` turns the kernels' PTX into machine code.

XLA assembles its own kernels with the ptxas of `CUDA_ROOT` or of the `nvidia-cuda-nvcc` wheel. For a Triton kernel,
jaxlib looks in neither: it takes `./bin/ptxas`, else the first on `PATH`, else a toolkit's. `select` makes them agree.
"""

import atexit
import functools
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

_OLDEST_RELEASE = {87: (12, 8), 88: (12, 9), 90: (13, 0)}  # of CUDA, that reads each version of PTX
_WHEELS = ("nvidia/cu13", "nvidia/cuda_nvcc")  # for CUDA 13 and 12
_TOOLKITS = ("/usr/local/cuda", "/opt/cuda")


class Ptxas(NamedTuple):
    path: Path
    version: tuple[int, ...]  # (13, 0, 88)

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))

    def __str__(self) -> str:
        return f"ptxas {self.release} at {self.path}"


def ptx_version(arch: int) -> int:
    """The oldest version of PTX that will do for a compute capability, so that the most assemblers accept it."""
    return {103: 88, 110: 90, 121: 88}.get(arch, 87)


def find(arch: int = 80) -> Ptxas:
    """The ptxas that assembles the kernels for compute capability `arch`. Needs no GPU, and changes nothing.

    It is the first that is new enough of: `CUDA_ROOT`'s, the wheel's, those on `PATH`, and an installed toolkit's.

    Raises:
        ValueError: there is none. The message names what was found, and the cure.
    """
    oldest = _OLDEST_RELEASE[ptx_version(arch)]
    needed = f"the Triton kernels need the ptxas of CUDA {oldest[0]}.{oldest[1]} or later"

    if local := _probe(Path("bin/ptxas").absolute()):
        if local.version < oldest:
            raise ValueError(f"{needed}, and JAX takes {local} before any other; work in another folder")
        return local

    too_old: list[Ptxas] = []
    for candidate in filter(None, map(_probe, _candidates())):
        if candidate.version >= oldest:
            if too_old:
                _log_once(f"{too_old[0]} is too old for the Triton kernels; using {candidate}")
            return candidate
        too_old.append(candidate)
    found = f"{too_old[0]} is too old" if too_old else "none was found"
    raise ValueError(
        f"{needed}, and {found}; run `pip install --upgrade nvidia-cuda-nvcc` (nvidia-cuda-nvcc-cu12 for CUDA 12), "
        "or set CUDA_ROOT to a newer toolkit"
    )


def select(arch: int) -> Ptxas:
    """Makes jaxlib use `find(arch)`, by putting it first on this process's `PATH` if it is not there already."""
    chosen = find(arch)
    first = shutil.which("ptxas")
    if first is None or not chosen.path.samefile(first):
        # A folder with one link: the assembler's own folder would also hide the user's nvcc from other libraries.
        folder = tempfile.mkdtemp(prefix="accel-ptxas-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        Path(folder, "ptxas").symlink_to(chosen.path)
        os.environ["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])
    return chosen


def _candidates() -> list[Path]:
    folders = []
    if root := os.environ.get("CUDA_ROOT"):
        folders.append(Path(root, "bin"))
    folders += [Path(packages, wheel, "bin") for wheel in _WHEELS for packages in sys.path]
    folders += map(Path, os.get_exec_path())
    folders += [Path(toolkit, "bin") for toolkit in (os.environ.get("CUDA_HOME"), *_TOOLKITS) if toolkit]
    return [folder.absolute() / "ptxas" for folder in folders]


@functools.cache
def _probe(path: Path) -> Ptxas | None:
    """The assembler at `path`; None if nothing there runs and states a version."""
    try:
        answer = subprocess.run([path, "--version"], capture_output=True, text=True) if path.exists() else None
    except OSError:
        return None
    version = re.search(r"\bV(\d+)\.(\d+)\.(\d+)\b", answer.stdout) if answer else None
    return Ptxas(path, tuple(map(int, version.groups()))) if version else None


@functools.cache
def _log_once(message: str) -> None:
    log.warning(message)
