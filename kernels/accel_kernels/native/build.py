"""Compiles the C++ kernels with the system's compiler, and keeps the library for later processes."""

import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax

log = logging.getLogger(__name__)

ROOT = Path(__file__).parents[1]
FLAGS = "-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fvisibility=hidden"
LINKING = "-shared", "-fPIC", "-pthread"


class BuildError(Exception):
    """The message is the reason, in one line."""


def cache_folder() -> Path:
    """`$ACCEL_CACHE`, else `$XDG_CACHE_HOME/accel`, else `~/.cache/accel`. It may not exist yet."""
    if folder := os.environ.get("ACCEL_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "accel"


def built_library() -> Path:
    """Named by all that decides its code, the processor included, so that unlike machines can share the folder."""
    if os.name != "posix":
        raise BuildError("they are written for Linux and macOS")
    command, headers = _command(), Path(jax.ffi.include_dir())
    kernels = sorted(ROOT.glob("*/*.cc"))
    identity = hashlib.sha256(repr((command, platform.libc_ver())).encode())
    identity.update(_compile(command, "", "-dM", "-E").encode())  # the compiler's version and the processor's features
    for path in (*kernels, *sorted(ROOT.glob("native/*.h")), headers / "xla/ffi/api/c_api.h"):
        identity.update(path.read_bytes())
    library = cache_folder() / "kernels" / f"{identity.hexdigest()[:24]}.so"
    if not library.is_file():
        log.info("Building the CPU kernels for this processor, once")
        source = "".join(f'#include "{path.relative_to(ROOT)}"\n' for path in kernels)
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            # Processes may race: each builds apart, and the rename is atomic.
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                _compile(command, source, *LINKING, f"-I{ROOT}", f"-I{headers}", "-o", f"{folder}/library.so")
                os.replace(f"{folder}/library.so", library)
        except OSError as error:
            raise BuildError(f"{library.parent}: {error.strerror}; set ACCEL_CACHE to a writable folder") from None
    return library


def _command() -> list[str]:
    """`$CXX` may carry flags, which come last and so win: CXX="g++ -march=haswell"."""
    compiler, *own = shlex.split(os.environ.get("CXX", "")) or [next(filter(shutil.which, ("c++", "g++", "clang++")), "")]
    if not shutil.which(compiler):
        missing = f"CXX names {compiler!r}, which is not a program" if compiler else "no C++ compiler was found"
        raise BuildError(f"{missing}; install g++ or clang++")
    if not any(flag.startswith(("-march", "-mcpu")) for flag in own):
        own.append("-march=native" if platform.machine() in ("x86_64", "amd64") else "-mcpu=native")
    return [compiler, *FLAGS, *own]


def _compile(command: list[str], source: str, *options: str) -> str:
    result = subprocess.run(
        [*command, *options, "-x", "c++", "-"], input=source, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        raise BuildError(f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[0])}")
    return result.stdout
