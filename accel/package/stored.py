"""Tensors that stay in their file until they are needed, and are then those of the file that was opened.

Files are read, never mapped: a mapping would show a later write in the weights, and a truncation would be a SIGBUS.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from accel.errors import PackageError
from accel.package.files import FileChangedError, FileState

_ALIGNMENT = 64  # bytes; on a CPU, JAX adopts a buffer that is so aligned instead of copying it


class DataFile:
    """An open file that gives the bytes it had when it was opened, or raises `FileChangedError`."""

    def __init__(self, path: Path, expected: FileState | None = None) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._status = os.fstat(self._file.fileno())
        self.state = FileState.of(self._status)
        if expected not in (None, self.state):
            raise FileChangedError.of(path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved recipe names the file and its state, and holds none of its bytes."""
        return DataFile, (self.path, self.state)

    def read(self, offset: int, size: int) -> np.ndarray:
        """`size` bytes in memory of their own."""
        padded = np.empty(size + _ALIGNMENT, np.uint8)
        start = -padded.ctypes.data % _ALIGNMENT
        data = padded[start : start + size]
        with self._lock:
            try:
                is_whole = self._fill(data, offset) and self._is_unchanged()
            except OSError as error:
                raise PackageError(f"{self.path} cannot be read: {error.strerror}") from None
        if not is_whole:
            raise FileChangedError.of(self.path)
        return data

    def _fill(self, data: np.ndarray, offset: int) -> bool:
        self._file.seek(offset)
        rest = data.data
        while rest and (count := self._file.readinto(rest)):
            rest = rest[count:]
        return not rest

    def _is_unchanged(self) -> bool:
        """Asked after a read, since a write sets the file's times before it changes a byte."""
        old, new = self._status, os.fstat(self._file.fileno())
        if (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
            return False
        if new.st_nlink != old.st_nlink:  # deleted, linked or replaced by a rename, which leaves the contents alone
            self._status = new
        return new.st_ctime_ns == self._status.st_ctime_ns


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor in a data file. `read` gives a copy that the caller owns; `np.asarray` reads once and keeps that."""

    shape: tuple[int, ...]
    dtype: np.dtype
    bits: int  # of an element in the file, where the narrowest types are packed several to a byte
    file: DataFile
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> np.ndarray:
        data = self.file.read(self.offset, -(-self.size * self.bits // 8))
        if self.bits < 8:
            code = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
            packed = onnx.TensorProto(data_type=code, dims=self.shape, raw_data=data.tobytes())
            array = onnx.numpy_helper.to_array(packed)
        else:
            array = data.view(self.dtype).reshape(self.shape)
        array.flags.writeable = False
        return array

    @cached_property
    def _kept(self) -> np.ndarray:
        return self.read()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._kept, dtype, copy=copy)


Tensor = np.ndarray | StoredTensor


def read_tensor(tensor: Tensor) -> np.ndarray:
    """The tensor's values. Those of a stored one take memory only for as long as the caller holds them."""
    return tensor.read() if isinstance(tensor, StoredTensor) else tensor


def blocks(tensor: Tensor, length: int, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
    """The elements from `start` to `stop` in row-major order, `length` at a time. Each block is read when asked for."""
    stop = tensor.size if stop is None else min(stop, tensor.size)
    bounds = [(first, min(first + length, stop)) for first in range(start, stop, length)]
    if isinstance(tensor, StoredTensor) and tensor.bits >= 8:
        width = tensor.dtype.itemsize
        for first, last in bounds:
            yield tensor.file.read(tensor.offset + first * width, (last - first) * width).view(tensor.dtype)
    else:
        values = read_tensor(tensor).ravel()
        yield from (values[first:last] for first, last in bounds)
