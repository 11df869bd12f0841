"""Removes entries from the cache: all of them, or the least recently used until it is within its bound."""

from __future__ import annotations

import logging
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from accel.cache.entries import PROGRAMS_RECORD, Entry, list_entries
from accel.errors import RequestError
from accel_kernels.native.in_use import claim

log = logging.getLogger(__name__)

DEFAULT_BOUND = "50GB"

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([KMGT])(I)?)?B?")


def size_bound() -> int:
    """`$ACCEL_CACHE_SIZE` in bytes."""
    text = os.environ.get("ACCEL_CACHE_SIZE") or DEFAULT_BOUND
    match = _SIZE.fullmatch(text.strip().upper())
    if match is None:
        raise RequestError(f"ACCEL_CACHE_SIZE must be a size such as 500MB, 20GB or 1TiB, not {text!r:.60}")
    number, prefix, is_binary = match.groups()
    power = "KMGT".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def trim(folder: Path, bound: int, incoming: int = 0) -> None:
    """Removes the least recently used entries until the rest fit `bound`, with `incoming` bytes more.

    What is larger than the bound by itself is removed first. While it is in use it does not count, since emptying the
    cache around it would gain nothing.
    """
    entries = list_entries(folder)
    removed = [entry for entry in entries if entry.nbytes > bound and _remove(entry)]
    entries = [entry for entry in entries if entry.nbytes <= bound]
    excess = sum(entry.nbytes for entry in entries) + (incoming if incoming <= bound else 0) - bound
    for entry in entries:
        if excess > 0 and _remove(entry):
            removed.append(entry)
            excess -= entry.nbytes
    if freed := sum(entry.nbytes for entry in removed):
        log.info("Removed %.1f MB from %s to keep it within ACCEL_CACHE_SIZE", freed / 1e6, folder)


def clear(folder: Path) -> tuple[list[Entry], list[Entry]]:
    """Removes every entry that no process is using. Returns those removed and those that stay."""
    removed: list[Entry] = []
    kept: list[Entry] = []
    for entry in list_entries(folder):
        (removed if _remove(entry) else kept).append(entry)
    with suppress(OSError):
        (folder / "compiled" / PROGRAMS_RECORD).unlink()
    return removed, kept


def _remove(entry: Entry) -> bool:
    """Removes the entry, unless it is in use or cannot be removed. Returns whether it is gone."""
    with claim(entry.locks) as is_free:
        if not is_free:
            return False
        for path in entry.paths:
            with suppress(OSError):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
    return not any(map(os.path.lexists, entry.paths))
