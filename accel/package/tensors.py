"""ONNX tensors as NumPy arrays. External data is mapped, so weights are read from disk when they are first used."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from accel.errors import PackageError, UnsupportedError
from accel.package.files import inside

# Types that ONNX packs several to a byte and NumPy holds one to a byte: the only ones that have to be copied.
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


def element_type(code: int, where: str) -> np.dtype:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise UnsupportedError(f"{where} has the unknown element type {code}") from None


def external_location(tensor: TensorProto) -> str | None:
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def page_releaser(arrays: Iterable[object]) -> Callable[[], None]:
    """A function that takes the files behind `arrays` out of the process's memory. They are read again on demand."""
    files = set()
    for owner in arrays:
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            files.add(owner)

    def release() -> None:
        for file in files:
            file.madvise(mmap.MADV_DONTNEED)

    return release


class TensorReader:
    """Reads the tensors of one model, mapping each of its data files once."""

    def __init__(self, source: str, folder: Path | None, root: Path | None) -> None:
        self._source, self._folder, self._root = source, folder, root or folder
        self._files: dict[str, mmap.mmap | bytes] = {}

    def __call__(self, tensor: TensorProto) -> np.ndarray:
        where = f"{self._source}: tensor '{tensor.name}'"
        dtype, shape = element_type(tensor.data_type, where), tuple(tensor.dims)
        if any(size < 0 for size in shape):
            raise PackageError(f"{where} has the negative shape {list(shape)}")
        location = external_location(tensor)
        try:
            array = onnx.numpy_helper.to_array(tensor) if location is None else self._view(tensor, location, where)
        except (ValueError, TypeError, OverflowError) as error:
            raise PackageError(f"{where} does not hold {dtype}{list(shape)}: {error}") from None
        array.flags.writeable = False
        return array

    def _view(self, tensor: TensorProto, location: str, where: str) -> np.ndarray:
        dtype, shape = element_type(tensor.data_type, where), tuple(tensor.dims)
        bits = _PACKED_BITS.get(TensorProto.DataType.Name(tensor.data_type), 8 * dtype.itemsize)
        size = -(-math.prod(shape) * bits // 8)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        if offset < 0 or length < size:
            raise ValueError(f"that takes {size} bytes, and its external data is {length} bytes at offset {offset}")
        data = self._mapped(location, where)
        if offset + size > len(data):
            raise PackageError(
                f"{where} ends at byte {offset + size} of {location}, which has only {len(data)} bytes; "
                "the file is cut off, so download or convert it again"
            )
        if bits < 8:
            packed = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data[offset : offset + size])
            return onnx.numpy_helper.to_array(packed)
        return np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)

    def _mapped(self, location: str, where: str) -> mmap.mmap | bytes:
        if location not in self._files:
            if self._root is None:
                raise PackageError(f"{where} is stored in {location!r}, and the model's folder is not known")
            path = inside(self._root, location, named_by=where, folder=self._folder)
            try:
                if not path.is_file():
                    raise PackageError(f"{where} is stored in {path}, which is missing")
                with path.open("rb") as file:
                    empty = path.stat().st_size == 0  # which cannot be mapped
                    self._files[location] = b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise PackageError(f"{where} is stored in {path}, which cannot be read: {error.strerror}") from None
        return self._files[location]
