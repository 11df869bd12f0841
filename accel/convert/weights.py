"""Weights under their Hugging Face names, read from safetensors or drawn from a seed, one tensor at a time."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from accel.convert.architecture import HEAD, Names
from accel.convert.config import read_json
from accel.errors import PackageError, UnsupportedError
from accel.package.layout import SHARD_INDEX, SINGLE_WEIGHTS
from accel.package.safetensors_file import read_header
from accel.package.stored import StoredTensor

FLOAT32, BYTE = np.dtype(np.float32), np.dtype(np.uint8)
FLOAT_TYPES = {"float32": FLOAT32, "float16": np.dtype(np.float16), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
# Constants that some versions of transformers saved among the weights.
_BUFFERS = "rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".position_ids", ".token_type_ids", "coder.version"


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]

    @classmethod
    def of(cls, values: np.ndarray) -> LazyTensor:
        return cls(values.shape, FLOAT32, lambda: values.astype(FLOAT32))

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> LazyTensor:
        """`function` of each element, in float32."""
        return LazyTensor(self.shape, FLOAT32, lambda: function(self.load().astype(FLOAT32)))

    def reshaped(self, *shape: int) -> LazyTensor:
        return LazyTensor(shape, self.dtype, lambda: self.load().reshape(shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Tensors:
    """Hands out tensors by name and shape, and records which were asked for."""

    present: Mapping[str, LazyTensor]
    origin: Path = Path()
    draw: Callable[[str, tuple[int, ...]], LazyTensor] | None = None  # makes those that are not present
    taken: dict[str, LazyTensor] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.present

    def own_or_shared(self, own: str, shared: str) -> str:
        """`own` if that module has a weight of its own, else `shared`."""
        return own if f"{own}.weight" in self else shared

    def take(self, name: str, *shape: int, is_codes: bool = False) -> LazyTensor:
        tensor = self.draw(name, shape) if self.draw else self.present.get(name)
        if tensor is None:
            raise PackageError(f"{self.origin}: config.json calls for the tensor '{name}', which the checkpoint lacks")
        if tensor.shape != shape:
            raise PackageError(f"{self.origin}: '{name}' has shape {tensor.shape}, and config.json implies {shape}")
        if is_codes != (tensor.dtype == BYTE):
            expected = "bytes" if is_codes else ", ".join(FLOAT_TYPES)
            raise UnsupportedError(f"{self.origin}: '{name}' is {tensor.dtype}; accel converts {expected}")
        self.taken[name] = tensor
        return tensor


def checkpoint_tensors(folder: Path) -> dict[str, LazyTensor]:
    """The weights of a checkpoint, under the names that it gives them."""
    stored: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        stored |= read_header(path, lambda name: not name.endswith(_BUFFERS))
    return {name: LazyTensor(x.shape, x.dtype, partial(_read_tensor, stored, name)) for name, x in stored.items()}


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


def _read_tensor(tensors: dict[str, StoredTensor], name: str) -> np.ndarray:
    return tensors[name].read()


def random_tensors(dtype: np.dtype, seed: int) -> Tensors:
    """Weights under which activations stay near 1, attention is uneven and logits have a deviation of about 4."""
    return Tensors({}, draw=lambda name, shape: LazyTensor(shape, dtype, partial(_draw, name, shape, dtype, seed)))


def _draw(name: str, shape: tuple[int, ...], dtype: np.dtype, seed: int) -> np.ndarray:
    if len(shape) == 1 or name.endswith("_bias"):
        mean, deviation = float(name.endswith(".weight")), 0.1
    else:
        gain = 4 if name in (f"{Names().embedding}.weight", HEAD) else 2 if "q_proj" in name else 1
        mean, deviation = 0.0, gain / math.sqrt(shape[-1])
    width = deviation * math.sqrt(12)  # uniform, which is several times faster to draw than normal
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    flat = np.empty(math.prod(shape), dtype)
    for block in np.array_split(flat, 1 + flat.size // 2**18):
        block[:] = generator.random(block.size, np.float32) * width + (mean - width / 2)
    return flat.reshape(shape)


def joined(parts: Mapping[str, LazyTensor], dtype: np.dtype, transposed: bool = False) -> LazyTensor:
    """`parts` one below the other, in `dtype`."""
    shapes = [part.shape for part in parts.values()]
    shape = (sum(rows for rows, *_ in shapes), *shapes[0][1:])

    def load() -> np.ndarray:
        whole = np.empty(shape, dtype, order="F" if transposed else "C")
        row = 0
        for name, part in parts.items():
            source = part.load()
            rows = 128 if source.ndim < 3 else 1  # in bands, so that a transposition stays in the CPU's cache
            for start in range(0, len(source), rows):
                band = _rounded(name, source[start : start + rows], dtype)
                whole[row : row + len(band)] = band
                row += len(band)
        return whole.T if transposed else whole

    return LazyTensor(shape[::-1] if transposed else shape, dtype, load)


def _rounded(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype == dtype:
        return values
    values = values.astype(np.float32, copy=False)
    if dtype == np.float16 and (largest := np.abs(values).max()) > np.finfo(np.float16).max:
        raise UnsupportedError(f"'{name}' holds {largest:.3g}, which overflows float16; choose another dtype")
    return values.astype(dtype, copy=False)
