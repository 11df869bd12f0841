"""The tensors of a safetensors file, each read when it is asked for.

The library would map the file, and a truncation would then be a SIGBUS.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import ml_dtypes
import msgspec
import numpy as np

from accel.errors import PackageError, UnsupportedError
from accel.package.stored import DataFile, StoredTensor

_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "U8": np.uint8}
_LONGEST_HEADER = 100_000_000  # bytes, as the format has it


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[Annotated[int, msgspec.Meta(ge=0)], int]


def read_header(path: Path, wanted: Callable[[str], bool] = bool) -> dict[str, StoredTensor]:
    try:
        return _stored_tensors(DataFile(path), wanted)
    except (msgspec.DecodeError, ValueError, RecursionError, OSError) as error:
        raise PackageError(f"{path}: cut off, damaged or unreadable ({error}); fetch it again") from None


def _stored_tensors(file: DataFile, wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
    """The format is the header's length in 8 bytes, the header in JSON, and the data."""
    size = file.state.size
    length = int.from_bytes(file.read(0, min(8, size)).tobytes(), "little")
    if 8 + length > min(size, _LONGEST_HEADER):
        raise ValueError("its header is incomplete")
    header = msgspec.json.decode(file.read(8, length).data, type=dict[str, msgspec.Raw])
    tensors = {}
    for name, text in header.items():
        if name == "__metadata__" or not wanted(name):
            continue
        entry = msgspec.json.decode(text, type=_HeaderEntry)
        if entry.dtype not in _TYPES:
            raise UnsupportedError(f"{file.path}: '{name}' is {entry.dtype}; accel reads float32, float16 and bfloat16")
        dtype = np.dtype(_TYPES[entry.dtype])
        start, end = (8 + length + offset for offset in entry.data_offsets)
        if end > size or end - start != math.prod(entry.shape) * dtype.itemsize:
            raise ValueError(f"'{name}' is incomplete")
        tensors[name] = StoredTensor(entry.shape, dtype, 8 * dtype.itemsize, file, start)
    return tensors
