"""Weights under their Hugging Face names, read from safetensors or drawn from a seed, one tensor at a time."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import ml_dtypes
import msgspec
import numpy as np

from accel.convert.architecture import EMBEDDING, HEAD, Architecture, read_json
from accel.errors import PackageError, UnsupportedError
from accel.package.layout import SHARD_INDEX, SINGLE_WEIGHTS
from accel.package.stored import DataFile, StoredTensor

FLOAT_TYPES = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
_SAFETENSORS_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LONGEST_HEADER = 100_000_000  # bytes, as the format has it


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def checkpoint_weights(folder: Path, architecture: Architecture) -> dict[str, LazyTensor]:
    """The tensors of a checkpoint, checked against its config. A head that is the embedding is left out."""
    tensors: dict[str, LazyTensor] = {}
    for path in weight_files(folder):
        tensors |= _read_header(path)

    expected = architecture.tensor_shapes()
    if architecture.tied and HEAD in tensors:
        head = tensors.pop(HEAD)
        embedding = tensors.setdefault(EMBEDDING, head)
        if not np.array_equal(head.load(), embedding.load()):  # as in transformers, the weights overrule the flag
            tensors[HEAD], expected[HEAD] = head, expected[EMBEDDING]
    for name, shape in expected.items():
        if name not in tensors:
            raise PackageError(f"{folder}: config.json calls for the tensor '{name}', which the checkpoint lacks")
        if (found := tensors[name].shape) != shape:
            raise PackageError(f"{folder}: '{name}' has shape {found}, and config.json implies {shape}")
    if extra := sorted(set(tensors) - set(expected)):
        raise UnsupportedError(
            f"{folder}: the architecture in config.json has no place for {len(extra)} tensor(s), such as '{extra[0]}'"
        )
    return tensors


def weight_files(folder: Path) -> list[Path]:
    if (single := folder / SINGLE_WEIGHTS).is_file():
        return [single]
    if (index := folder / SHARD_INDEX).is_file():
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise PackageError(f"{index}: weight_map must map tensor names to file names")
        paths = [folder / name for name in sorted(set(shards.values()))]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise PackageError(f"{index}: lists {', '.join(missing)}, which the folder lacks")
        return paths
    if paths := sorted(folder.glob("*.safetensors")):
        return paths
    hint = "; save its .bin files as safetensors first" if any(folder.glob("pytorch_model*.bin")) else ""
    raise PackageError(f"{folder}: has no .safetensors file{hint}")


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[Annotated[int, msgspec.Meta(ge=0)], int]


def _read_header(path: Path) -> dict[str, LazyTensor]:
    """The tensors of a safetensors file. The library would map the file, and a truncation would then be a SIGBUS."""
    try:
        stored = _stored_tensors(DataFile(path))
    except (msgspec.DecodeError, ValueError, RecursionError, OSError) as error:
        raise PackageError(f"{path}: cut off, damaged or unreadable ({error}); fetch it again") from None
    return {name: LazyTensor(x.shape, x.dtype, partial(_read_tensor, stored, name)) for name, x in stored.items()}


def _stored_tensors(file: DataFile) -> dict[str, StoredTensor]:
    """The format is the header's length in 8 bytes, the header in JSON, and the data."""
    size = file.state.size
    length = int.from_bytes(file.read(0, min(8, size)).tobytes(), "little")
    if 8 + length > min(size, _LONGEST_HEADER):
        raise ValueError("its header is incomplete")
    header = msgspec.json.decode(file.read(8, length).data, type=dict[str, msgspec.Raw])
    tensors = {}
    for name, text in header.items():
        if name == "__metadata__" or name.endswith("rotary_emb.inv_freq"):  # a buffer that old transformers saved
            continue
        entry = msgspec.json.decode(text, type=_HeaderEntry)
        if entry.dtype not in _SAFETENSORS_TYPES:
            raise UnsupportedError(f"{file.path}: '{name}' is {entry.dtype}; accel converts {', '.join(FLOAT_TYPES)}")
        dtype = FLOAT_TYPES[_SAFETENSORS_TYPES[entry.dtype]]
        start, end = (8 + length + offset for offset in entry.data_offsets)
        if end > size or end - start != math.prod(entry.shape) * dtype.itemsize:
            raise ValueError(f"'{name}' is incomplete")
        tensors[name] = StoredTensor(entry.shape, dtype, 8 * dtype.itemsize, file, start)
    return tensors


def _read_tensor(tensors: dict[str, StoredTensor], name: str) -> np.ndarray:
    return tensors[name].read()


def random_weights(architecture: Architecture, dtype: np.dtype, seed: int) -> dict[str, LazyTensor]:
    """Weights under which activations stay near 1, attention is uneven and logits have a deviation of about 4."""
    return {
        name: LazyTensor(shape, dtype, partial(_draw, name, shape, dtype, seed))
        for name, shape in architecture.tensor_shapes().items()
    }


def _draw(name: str, shape: tuple[int, ...], dtype: np.dtype, seed: int) -> np.ndarray:
    if len(shape) == 1:
        mean, deviation = float(name.endswith(".weight")), 0.1
    else:
        gain = 4 if name in (EMBEDDING, HEAD) else 2 if "q_proj" in name else 1
        mean, deviation = 0.0, gain / math.sqrt(shape[1])
    width = deviation * math.sqrt(12)  # uniform, which is several times faster to draw than normal
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    flat = np.empty(math.prod(shape), dtype)
    for block in np.array_split(flat, 1 + flat.size // 2**18):
        block[:] = generator.random(block.size, np.float32) * width + (mean - width / 2)
    return flat.reshape(shape)
