"""Finds what accel wrote in the cache folder. The folder may hold other things, so entries are known by their form."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from accel.errors import RequestError
from accel_kernels.native import build

KINDS = {  # by subfolder
    "packages": "converted packages",
    "compiled": "compiled programs",
    "kernels": "CPU kernels",
    "plans": "plans and loops",
}
PACKAGE_RECORD = ".accel-verified"  # in a converted package: the state of its files when they were last found whole
PROGRAMS_RECORD = ".accel-verified"  # the same for all compiled programs

_PACKAGE = re.compile(r"[0-9a-f]{24}")
_PACKAGE_LEFTOVER = re.compile(r"\.([0-9a-f]{24})\.(lock|partial-[0-9a-f]{8})")
_PACKAGE_FILES = "model.onnx.data", "inference_metadata.yaml"
_PROGRAM = re.compile(r".+-[0-9a-f]{64}-cache")  # as JAX names them
_KERNELS = re.compile(r"([0-9a-f]{24})\.(so|sha256)")
_PLAN = re.compile(r"[0-9a-f]{64}\.(plan|partial-[0-9a-f]{8})")


@dataclass(frozen=True)
class Entry:
    """Files and folders that are kept or removed together."""

    kind: str
    paths: tuple[Path, ...]
    locks: tuple[Path, ...]  # a process that uses or writes the entry has locked one of these
    nbytes: int
    last_used: float  # seconds since 1970


def cache_folder() -> Path:
    """`$ACCEL_CACHE`, else `$XDG_CACHE_HOME/accel`, else `~/.cache/accel`. It may not exist yet."""
    try:
        return build.cache_folder()
    except RuntimeError:
        raise RequestError("there is no home folder for the cache; set ACCEL_CACHE to a folder for it") from None


def package_lock(package: Path) -> Path:
    """The file that is locked while a package is converted or verified."""
    return package.with_name(f".{package.name}.lock")


def list_entries(folder: Path) -> list[Entry]:
    """The entries of the cache in `folder`, least recently used first."""
    entries = [*_packages(folder / "packages"), *_programs(folder / "compiled"), *_kernels(folder / "kernels")]
    entries += _plans(folder / "plans")
    return sorted(entries, key=lambda entry: entry.last_used)


def program_files(folder: Path) -> list[Path]:
    return [path for path in _children(folder) if _PROGRAM.fullmatch(path.name)]


def _packages(folder: Path) -> Iterator[Entry]:
    parts: dict[str, list[Path]] = {}
    for path in _children(folder):
        if leftover := _PACKAGE_LEFTOVER.fullmatch(path.name):
            parts.setdefault(leftover[1], []).append(path)
        elif _PACKAGE.fullmatch(path.name) and _is_converted_package(path):
            parts.setdefault(path.name, []).insert(0, path)
    for name, paths in parts.items():
        record = folder / name / PACKAGE_RECORD
        last_used = _last_written([record, paths[0]])
        yield Entry("packages", tuple(paths), (package_lock(folder / name), record), _size(paths), last_used)


def _is_converted_package(folder: Path) -> bool:
    return os.path.isfile(folder / PACKAGE_RECORD) or all(os.path.isfile(folder / name) for name in _PACKAGE_FILES)


def _programs(folder: Path) -> Iterator[Entry]:
    """JAX reads a program whole and closes it, so none is ever in use. Only the file system knows when it was read."""
    for path in program_files(folder):
        for status in _statuses([path]):
            yield Entry("compiled", (path,), (), status.st_size, max(status.st_atime, status.st_mtime))


def _kernels(folder: Path) -> Iterator[Entry]:
    names = {match[1] for path in _children(folder) if (match := _KERNELS.fullmatch(path.name))}
    for name in sorted(names):
        library, digest = folder / f"{name}.so", folder / f"{name}.sha256"
        last_used = _last_written([library, digest])
        yield Entry("kernels", (library, digest), (digest,), _size([library, digest]), last_used)


def _plans(folder: Path) -> Iterator[Entry]:
    """One is read whole, and its time is set when it is used."""
    for path in _children(folder):
        for status in _statuses([path] if _PLAN.fullmatch(path.name) else []):
            yield Entry("plans", (path,), (), status.st_size, status.st_mtime)


def _children(folder: Path) -> list[Path]:
    """What a folder holds, less links, which accel never writes."""
    try:
        return [Path(child.path) for child in os.scandir(folder) if not child.is_symlink()]
    except OSError:
        return []


def _statuses(paths: list[Path]) -> list[os.stat_result]:
    """The status of each path that still exists: another process may be removing them."""
    found = []
    for path in paths:
        with suppress(OSError):
            found.append(path.lstat())
    return found


def _last_written(paths: list[Path]) -> float:
    return max((status.st_mtime for status in _statuses(paths)), default=0.0)


def _size(paths: list[Path]) -> int:
    files = [path for path in paths if not os.path.isdir(path)]
    files += [Path(folder, name) for path in paths for folder, _, names in os.walk(path) for name in names]
    return sum(status.st_size for status in _statuses(files))
