"""From what a user calls the model to files on this machine."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal

from accel.errors import PackageError, RequestError
from accel.package import hub, layout
from accel.package.files import list_files

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    """A located model: an ONNX package to open, or a safetensors checkpoint to convert."""

    kind: Literal["package", "checkpoint"]
    folder: Path
    graph: Path | None = None  # the chosen graph, unless a manifest or genai_config.json names it
    manifest: Path | None = None
    top: Path | None = None  # the folder or snapshot that the user named, which holds `folder`
    others: tuple[str, ...] = ()  # the other models there, as values of `file`
    repo: str | None = None  # the hub id, if it came from the hub
    files: frozenset[PurePosixPath] = field(default=frozenset(), repr=False)  # all in `top`, or in the repository


def locate(model: str | os.PathLike[str], *, file: str | None = None, revision: str | None = None) -> Source:
    """Finds `model`: a folder, an ONNX file, a manifest or a hub id. `file` picks a graph or a subfolder in it."""
    if not os.fspath(model):
        raise PackageError("the model is an empty string; give a folder, an .onnx file or a Hugging Face id")
    path, repo = Path(os.path.abspath(os.path.expanduser(model))), None
    if os.path.exists(path):
        if revision is not None:
            raise RequestError(f"revision='{revision}' is for a hub id, and {model} is a local path")
        if path.is_dir():
            top, files = path, list_files(path)
        elif file is None:
            top, file, files = path.parent, path.name, list_files(path.parent, depth=0) | {PurePosixPath(path.name)}
        else:
            raise RequestError(f"file='{file}' picks from a folder or a hub id, and {model} is a file")
        choice = layout.choose(files, file, str(top))
    elif isinstance(model, str) and _is_hub_id(model):
        repo = model
        top, choice, files = hub.fetch(repo, file, revision)
    else:
        raise PackageError(f"{model}: no such file or folder")
    others = tuple(name for name in layout.variants(files) if name != str(choice.graph or choice.folder))
    graph, manifest = (None if part is None else top / part for part in (choice.graph, choice.manifest))
    return Source(choice.kind, top / choice.folder, graph, manifest, top, others, repo, frozenset(files))


def locate_tokenizer(tokenizer: str | os.PathLike[str]) -> Path:
    """Finds `tokenizer`: a file, a folder or a hub id."""
    path = Path(os.path.expanduser(tokenizer))
    if os.fspath(tokenizer) and os.path.exists(path):
        return path
    if not _is_hub_id(os.fspath(tokenizer)):
        raise PackageError(f"'{tokenizer}': no such file or folder")
    return hub.fetch_tokenizer(os.fspath(tokenizer))


def _is_hub_id(name: str) -> bool:
    suffixes = (*layout.GRAPH_SUFFIXES, *layout.MANIFEST_SUFFIXES, ".json", ".safetensors")
    return _HUB_ID.fullmatch(name) is not None and not name.endswith(suffixes)
