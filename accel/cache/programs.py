"""Finds damaged files in JAX's compilation cache. JAX never replaces one, so it would warn and compile on every run."""

from __future__ import annotations

import importlib
import logging
import zlib
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from accel.cache.entries import PROGRAMS_RECORD, program_files
from accel.package.files import FileState

log = logging.getLogger(__name__)


def remove_damaged_programs(folder: Path) -> None:
    """Removes each program that does not decompress. One that has passed is not read again until its file changes."""
    codec, record = _codec(), folder / PROGRAMS_RECORD
    verified: set[str] = set()
    with suppress(OSError):
        verified = set(record.read_text(errors="replace").splitlines())

    whole, damaged = set(), 0
    for path in program_files(folder):
        with suppress(FileNotFoundError):  # another process has removed it
            line = f"{path.name} {codec.__name__} {tuple(FileState.of(path.stat()))}"
            if line in verified or _decompresses(codec, path.read_bytes()):
                whole.add(line)
            else:
                path.unlink()
                damaged += 1
    if damaged:
        log.warning("Removed %d damaged program(s) from %s; they are compiled again when needed", damaged, folder)
    if whole != verified:
        with suppress(OSError):  # a line that is lost or garbled only costs another check
            record.write_text("\n".join(sorted(whole)), errors="replace")


def _codec() -> ModuleType:
    """The module that JAX compresses programs with: the first of these that is installed."""
    for name in ("compression.zstd", "zstandard"):
        with suppress(ImportError):
            return importlib.import_module(name)
    return zlib


def _decompresses(codec: ModuleType, data: bytes) -> bool:
    try:
        return bool(codec.decompress(data))
    except getattr(codec, "ZstdError", zlib.error):
        return False
