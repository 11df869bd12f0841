"""What there is to convert: a checkpoint, here or on the hub, or a shape that is given random weights."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from accel.convert.builder import Built
from accel.convert.config import Config, read_json
from accel.convert.encoders import ENCODER_FAMILIES, encoder_recipe
from accel.convert.families import language_fields, read_architecture
from accel.convert.manifest import MANIFEST, manifest_text
from accel.convert.recipe import GRAPH, Recipe, decoder_recipe
from accel.convert.tokenizer import byte_level_text_files, checkpoint_text_files, encoder_text_files, tokenizer_facts
from accel.convert.weights import FLOAT_TYPES, LazyTensor, Tensors, random_tensors
from accel.errors import PackageError, RequestError, UnsupportedError


@dataclass(frozen=True)
class Contents:
    origin: Path
    recipe: Recipe
    weights: dict[str, LazyTensor]
    text_files: dict[str, bytes]

    def build(self, dtype: np.dtype | None) -> tuple[dict[str, Built], dict[str, bytes]]:
        """The package's graphs and its other files, each by its name."""
        graphs = {name: build(Tensors(self.weights), dtype) for name, build in self.recipe.graphs.items()}
        tokenizer = tokenizer_facts(self.text_files, self.recipe.vocabulary, self.origin)
        manifest = manifest_text(self.recipe, graphs[GRAPH].model.graph, tokenizer)
        return graphs, {**self.text_files, MANIFEST: manifest.encode()}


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
    fields = language_fields(read_json(path))
    if _has_encoder(fields):
        recipe = encoder_recipe(Config(fields, path))
        return Contents(folder, recipe, recipe.checkpoint_weights(folder), encoder_text_files(folder, fields))
    recipe = decoder_recipe(read_architecture(fields, path, ENCODER_FAMILIES))
    return Contents(folder, recipe, recipe.checkpoint_weights(folder), checkpoint_text_files(folder, fields))


def _has_encoder(fields: dict[str, Any]) -> bool:
    return str(fields.get("model_type")) in ENCODER_FAMILIES


def _random_model(path: Path, seed: int) -> Contents:
    if seed < 0:
        raise RequestError(f"seed must not be negative, and it is {seed}")
    config = language_fields(read_json(path))
    if _has_encoder(config):
        raise UnsupportedError(f"{path}: only a decoder is given random weights; pass the checkpoint's folder")
    recipe = decoder_recipe(read_architecture(config, path))
    stored = str(config.get("dtype") or config.get("torch_dtype") or "float32")
    if stored not in FLOAT_TYPES:
        raise PackageError(f"{path}: dtype is '{stored}'; expected one of {', '.join(FLOAT_TYPES)}")
    weights = recipe.used_weights(random_tensors(FLOAT_TYPES[stored], seed))
    return Contents(path, recipe, weights, byte_level_text_files(recipe.vocabulary))


def _shape_files() -> dict[str, Path]:
    folder = Path(str(resources.files("accel.configs"))) / "models"
    return {path.stem: path for path in sorted(folder.glob("*.json"))}
