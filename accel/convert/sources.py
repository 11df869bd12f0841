"""What there is to convert: a checkpoint, here or on the hub, or a shape that is given random weights."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from accel.convert.architecture import Architecture
from accel.convert.config import read_json
from accel.convert.families import language_fields, read_architecture
from accel.convert.graph import used_tensors
from accel.convert.tokenizer import byte_level_text_files, checkpoint_text_files
from accel.convert.weights import FLOAT_TYPES, LazyTensor, checkpoint_tensors, random_tensors
from accel.errors import PackageError, RequestError, UnsupportedError


@dataclass(frozen=True)
class Contents:
    origin: Path
    architecture: Architecture
    weights: dict[str, LazyTensor]
    text_files: dict[str, bytes]


def shape_names() -> list[str]:
    """The model shapes that ship with accel."""
    return sorted(_shape_files())


def read_source(source: str | Path, seed: int, revision: str | None) -> Contents:
    """A path that exists comes first, then a shape's name, then a hub id."""
    path, shapes = Path(os.path.expanduser(source)), _shape_files()
    if path.exists() or str(source) in shapes:
        if revision is not None:
            raise RequestError(f"{source}: a revision applies only to a hub id")
        if path.is_dir() and (str(source) not in shapes or (path / "config.json").is_file()):
            return read_checkpoint(path)
        if path.is_file() and path.suffix != ".json":
            raise PackageError(f"{path}: pass the checkpoint's folder, or a config .json file for random weights")
        return _random_model(path if path.is_file() else shapes[str(source)], seed)
    if "/" not in str(source) or path.is_absolute():
        raise PackageError(f"{source}: not a folder, a file, a hub id (owner/name) or a shape ({', '.join(shapes)})")

    from accel.package import locate

    located = locate(str(source), revision=revision)
    if located.kind != "checkpoint":
        raise PackageError(f"{source}: is ONNX already, and runs without a conversion")
    return read_checkpoint(located.folder)


def read_checkpoint(folder: Path) -> Contents:
    path = folder / "config.json"
    if not path.is_file():
        raise PackageError(f"{folder}: has no config.json, so it is not a Hugging Face checkpoint")
    config = language_fields(read_json(path))
    architecture = read_architecture(config, path)
    tensors = checkpoint_tensors(folder, architecture)
    weights = used_tensors(architecture, tensors)
    if extra := sorted(set(tensors.present) - set(weights)):
        raise UnsupportedError(
            f"{folder}: the architecture in config.json has no place for {len(extra)} tensor(s), such as '{extra[0]}'"
        )
    return Contents(folder, architecture, weights, checkpoint_text_files(folder, config))


def _random_model(path: Path, seed: int) -> Contents:
    if seed < 0:
        raise RequestError(f"seed must not be negative, and it is {seed}")
    config = language_fields(read_json(path))
    architecture = read_architecture(config, path)
    stored = str(config.get("dtype") or config.get("torch_dtype") or "float32")
    if stored not in FLOAT_TYPES:
        raise PackageError(f"{path}: dtype is '{stored}'; expected one of {', '.join(FLOAT_TYPES)}")
    weights = used_tensors(architecture, random_tensors(FLOAT_TYPES[stored], seed))
    return Contents(path, architecture, weights, byte_level_text_files(architecture.vocabulary))


def _shape_files() -> dict[str, Path]:
    folder = Path(str(resources.files("accel.configs"))) / "models"
    return {path.stem: path for path in sorted(folder.glob("*.json"))}
