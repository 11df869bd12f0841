"""A sequence as a safetensors file. Keys and values are dense, so the file is the same for every page size."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from accel.engine.pages import first_visible
from accel.engine.planned.histories import History
from accel.engine.planned.transfer import Dense
from accel.errors import RequestError, UnsupportedError
from accel.media.item import Item
from accel.model import Model
from accel.package.encoder import MAIN_INPUTS

FORMAT = "accel.sequence"
VERSION, WITH_MEMORY = "1", "2"  # the second only adds the input of an encoder


def by_cell(model: Model, dense: Dense) -> dict[str, np.ndarray]:
    pairs = zip(model.recurrent, dense[len(model.groups) :], strict=True)
    states = {cell: layers[layer] for store, (layers,) in pairs for layer, cell in enumerate(store.cells)}
    return states | {
        cell: half[layer]
        for group, halves in zip(model.groups, dense, strict=False)
        for layer, cells in enumerate(group.cells)
        for cell, half in zip(cells, halves, strict=True)
    }


def save(path: Path, model: Model, fingerprint: str, history: History, dense: Dense) -> None:
    """Replaces `path` in one step: a reader finds the old file or the new one, whole."""
    tensors = {f"cache.{cell}": array for cell, array in by_cell(model, dense).items()}
    tensors["tokens"] = history.tokens.clip(-1)
    if history.embeddings:
        tensors["embeddings"] = np.stack(history.embeddings)
    if history.logits is not None:
        tensors["logits"] = history.logits
    metadata = {"format": FORMAT, "version": VERSION, "model": fingerprint, "dtype": model.dtype.name}
    if history.memory is not None:
        tensors |= {f"memory.{name}": np.ascontiguousarray(array) for name, array in history.memory.load().items()}
        metadata["version"] = WITH_MEMORY
    data = safetensors.numpy.save(tensors, metadata | {"sha256": _checksum(tensors)})
    partial = path.parent / f".{path.name}.{secrets.token_hex(4)}"
    try:
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise RequestError(f"{path}: cannot be written: {error.strerror}") from None


def load(path: Path, model: Model, fingerprint: str) -> tuple[History, Dense]:
    """An uncached history and its keys and values, checked against `model`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_metadata(path, metadata, model, fingerprint)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise RequestError(f"{path}: cannot be read as a saved sequence: {error}") from None
    if metadata.get("sha256") != _checksum(tensors):
        raise RequestError(f"{path} is damaged: its tensors do not match their checksum")

    def tensor(name: str, dtype: np.dtype | type, *shape: int) -> np.ndarray:
        if name not in tensors or (tensors[name].dtype, tensors[name].shape) != (np.dtype(dtype), shape):
            raise RequestError(f"{path} is damaged: it has no {np.dtype(dtype).name}{list(shape)} tensor '{name}'")
        return tensors[name]

    length = np.size(tensors.get("tokens", ()))
    tokens = tensor("tokens", np.int32, length)
    if ((tokens < -1) | (tokens >= model.vocab_size)).any():
        raise RequestError(f"{path} is damaged: it has a token id outside the vocabulary of {model.vocab_size}")
    count = int(np.count_nonzero(tokens < 0))
    embeddings = tuple(tensor("embeddings", np.float32, count, model.embedding_size())) if count else ()
    logits = tensor("logits", np.float32, model.vocab_size) if "logits" in tensors else None
    dense = []
    for group in model.groups:
        shape = group.kv_heads, length - first_visible(group.window, length - 1)
        halves = zip(zip(*group.cells, strict=True), (group.head_dim, group.v_head_dim), strict=True)
        dense.append(
            [np.stack([tensor(f"cache.{cell}", group.dtype, *shape, size) for cell in cells]) for cells, size in halves]
        )
    ports = {port.cell: port.shape[1:] for port in model.decoder.states}
    for store in model.recurrent:
        dense.append([np.stack([tensor(f"cache.{cell}", np.float32, *ports[cell]) for cell in store.cells])])
    tokens = np.where(tokens < 0, -np.cumsum(tokens < 0, dtype=np.int32), tokens)
    memory = _memory(path, model, tensors) if model.cross_attends else None
    return History(tokens, embeddings, logits=logits, memory=memory), dense


def _memory(path: Path, model: Model, tensors: Mapping[str, np.ndarray]) -> Item:
    encoder = model.decoder.encoder
    assert encoder is not None
    name = MAIN_INPUTS[encoder.kind]
    array = tensors.get(f"memory.{name}")
    if array is None or array.shape[:1] != (1,) or array.ndim != (2 if encoder.kind == "text" else 3):
        raise RequestError(f"{path} is damaged: it has no tensor 'memory.{name}' for the encoder")
    rows = encoder.rows or array.shape[1]
    if encoder.kind == "text" and rows > model.max_len:
        raise RequestError(f"{path} has a memory of {rows} tokens, but max_model_len is {model.max_len}")
    return Item.of(rows, **{name: array})


def _check_metadata(path: Path, metadata: Mapping[str, str], model: Model, fingerprint: str) -> None:
    if metadata.get("format") != FORMAT:
        raise RequestError(f"{path} is a safetensors file, but not a saved sequence")
    if metadata.get("version") not in (VERSION, WITH_MEMORY):
        raise UnsupportedError(
            f"{path} has format version {metadata.get('version')}, and this accel reads {VERSION} and {WITH_MEMORY}"
        )
    if metadata.get("model") != fingerprint:
        raise RequestError(f"{path} was saved from another model: {metadata.get('model')}, and this is {fingerprint}")
    if metadata.get("dtype") != model.dtype.name:
        raise RequestError(f"{path} was saved with dtype {metadata.get('dtype')}, and this LLM has {model.dtype.name}")


def _checksum(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
