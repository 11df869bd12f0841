"""Reading a package's files. A package is untrusted: its paths stay inside it and its documents are bounded."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath

from accel.errors import PackageError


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


def _stores(root: Path) -> list[Path]:
    """Where a package's files may really lie: a snapshot in the Hugging Face cache is made of links to blobs."""
    root = Path(os.path.realpath(root))
    for folder in root.parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            return [root, folder.parent / "blobs", folder.parent.parent / "blobs"]
    return [root]
