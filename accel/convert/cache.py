"""Checkpoints converted once and kept."""

from __future__ import annotations

import hashlib
import logging
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from accel.convert.graph import FORMAT_VERSION
from accel.convert.package import GRAPH, remove_unfinished, write_package
from accel.convert.sources import read_checkpoint
from accel.convert.tokenizer import TEXT_FILES
from accel.convert.weights import weight_files
from accel.errors import PackageError
from accel_kernels.native.build import cache_folder

log = logging.getLogger(__name__)


def cached_conversion(checkpoint_folder: str | Path) -> Path:
    """The package for a checkpoint, converted now if it is new or has changed. Processes may race for it."""
    checkpoint = Path(checkpoint_folder)
    out = cache_folder() / "packages" / _identity(checkpoint)
    if (out / GRAPH).is_file():
        return out
    contents = read_checkpoint(checkpoint)
    lock = FileLock(out.with_name(f".{out.name}.lock"))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            log.warning("waiting for another process to finish converting %s", checkpoint)
            lock.acquire()
    except OSError as error:
        raise PackageError(f"{out.parent}: {error.strerror}; set ACCEL_CACHE to a folder that can be written") from None
    try:
        if not (out / GRAPH).is_file():
            log.info("converting %s to %s", checkpoint, out)
            remove_unfinished(out)
            shutil.rmtree(out, ignore_errors=True)
            write_package(contents, out, dtype=None)
    finally:
        lock.release()
    return out


def _identity(checkpoint: Path) -> str:
    """A name that changes with the converter and with any file that it reads. Hashing weights would take too long."""
    facts: list[object] = [FORMAT_VERSION]
    for path in [*weight_files(checkpoint), *(checkpoint / name for name in ("config.json", *TEXT_FILES))]:
        if path.is_file():
            status = path.stat()
            facts.append((path.name, str(path.resolve()), status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
