"""Paths in a package. A package is untrusted data, so none of them may leave it."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from accel.errors import PackageError

_MAX_LISTED = 20_000  # a home folder given by mistake is not searched to its end


class FileChangedError(PackageError):
    """A model's file was written to after it had been opened, so what is still to be read would not match the rest."""

    @classmethod
    def of(cls, path: Path) -> FileChangedError:
        return cls(f"{path} changed after the model was opened; load the model again once the file is complete")


class FileState(NamedTuple):
    """What the file system says of a file. Any write changes it, even one that then puts the file's times back."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> FileState:
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def inside(root: Path, location: str, *, named_by: str, folder: Path | None = None) -> Path:
    """The path of `location`, which is relative to `folder` (by default `root`) and may not leave `root`."""
    root = Path(os.path.abspath(root))
    if not location or "\0" in location or PureWindowsPath(location).anchor:
        raise PackageError(f"{named_by}: {location!r} is not a path relative to the package")
    path = Path(os.path.abspath((folder or root) / location.replace("\\", "/")))
    target = Path(os.path.realpath(path))
    if not path.is_relative_to(root) or not any(target.is_relative_to(store) for store in _stores(root)):
        raise PackageError(f"{named_by}: {location!r} leads to {target}, outside the package folder {root}")
    return path


def list_files(top: Path, depth: int = 4) -> set[PurePosixPath]:
    """The files in `top` and up to `depth` levels of its visible subfolders, relative to it."""
    files: set[PurePosixPath] = set()
    for folder, subfolders, names in os.walk(top):
        relative = PurePosixPath(Path(folder).relative_to(top).as_posix())
        files.update(relative / name for name in names if not name.startswith("."))
        deeper = len(relative.parts) < depth and len(files) < _MAX_LISTED
        subfolders[:] = sorted(name for name in subfolders if deeper and not name.startswith("."))
    return files


def _stores(root: Path) -> list[Path]:
    """Where a package's files may really lie: a snapshot in the Hugging Face cache is made of links to blobs."""
    root = Path(os.path.realpath(root))
    for folder in root.parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            return [root, folder.parent / "blobs", folder.parent.parent / "blobs"]
    return [root]
