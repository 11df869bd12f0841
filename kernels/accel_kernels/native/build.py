"""Compiles the C++ kernels with the system's compiler, and keeps the library for later processes."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from accel_kernels.native.in_use import mark_in_use

log = logging.getLogger(__name__)

ROOT = Path(__file__).parents[1]
FLAGS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-fPIC", "-pthread", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
)
FROM_INPUT = "-x", "c++", "-"


class BuildError(Exception):
    """The message is the reason, in one line."""


def cache_folder() -> Path:
    """`$ACCEL_CACHE`, else `$XDG_CACHE_HOME/accel`, else `~/.cache/accel`. It may not exist yet."""
    if folder := os.environ.get("ACCEL_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "accel"


def load_library(jobs: int) -> ctypes.CDLL:
    """Builds it first, with up to `jobs` compilers at once, unless it is in the cache."""
    if os.name != "posix":
        raise BuildError("they need Linux or macOS")
    command, headers = _command(), Path(jax.ffi.include_dir())
    try:
        name = _identity(command, headers)
    except OSError as error:
        raise BuildError(f"{error.filename}: {error.strerror}") from None
    try:
        library = cache_folder() / "kernels" / f"{name}.so"
    except RuntimeError:
        raise BuildError("there is no home folder to keep them in; set ACCEL_CACHE") from None
    digest = library.with_suffix(".sha256")
    try:
        mark_in_use(digest)
        if not _is_whole(library, digest):
            library.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # processes may race; a rename is atomic
                if library.exists():
                    log.warning("%s is damaged; building the C++ kernels again", library)
                else:
                    log.info("Building the C++ kernels for this processor; later runs reuse them")
                built = _build([*command, f"-I{ROOT}", f"-I{headers}"], Path(folder), jobs)
                digest.write_bytes(_digest(built))
                mark_in_use(digest)
                os.replace(built, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        cause = f"{library.parent}: {error.strerror}" if error.strerror else error
        raise BuildError(f"{cause}; set ACCEL_CACHE to a folder that can be written and run from") from None


def _identity(command: list[str], headers: Path) -> str:
    """Of all that decides the library's code, so that machines with unlike processors can share a cache."""
    identity = hashlib.sha256(repr((command, platform.libc_ver())).encode())
    identity.update(_run(command, "-dM", "-E", *FROM_INPUT).encode())  # its version, and the processor's features
    for path in (*_sources(), *sorted(ROOT.glob("native/*.h")), headers / "xla/ffi/api/c_api.h"):
        identity.update(path.read_bytes())
    return identity.hexdigest()[:24]


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _is_whole(library: Path, digest: Path) -> bool:
    """Loading a library that was cut short would crash the process."""
    return library.is_file() and digest.is_file() and digest.read_bytes() == _digest(library)


def _sources() -> list[Path]:
    return sorted(ROOT.glob("*/*.cc"), key=lambda path: (-path.stat().st_size, path))


def _build(command: list[str], folder: Path, jobs: int) -> Path:
    """Each job takes several files as one, since the headers are a good part of the work."""
    sources = _sources()

    def part(index: int) -> str:
        source = "".join(f'#include "{path.relative_to(ROOT)}"\n' for path in sources[index::jobs])
        _run(command, "-c", "-o", output := f"{folder}/{index}.o", *FROM_INPUT, source=source)
        return output

    with ThreadPoolExecutor(jobs) as pool:
        _run(command, "-shared", "-o", f"{folder}/library.so", *pool.map(part, range(min(jobs, len(sources)))))
    return folder / "library.so"


def _command() -> list[str]:
    """`$CXX` may carry flags, which come last and so win: CXX="g++ -march=haswell"."""
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(f"CXX cannot be read: {error}") from None
    compiler, *own = chosen or [next(filter(shutil.which, ("c++", "g++", "clang++")), "")]
    if not shutil.which(compiler):
        missing = f"CXX names {compiler!r}, which is not a program" if compiler else "no C++ compiler was found"
        raise BuildError(f"{missing}; install g++ or clang++")
    if not any(flag.startswith(("-march", "-mcpu")) for flag in own):
        own.append("-march=native" if platform.machine() in ("x86_64", "amd64") else "-mcpu=native")
    return [compiler, *FLAGS, *own]


def _run(command: list[str], *options: str, source: str = "") -> str:
    result = subprocess.run([*command, *options], input=source, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        raise BuildError(f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[0])}")
    return result.stdout
