"""ONNX tensors as NumPy arrays. Weights in external data stay on disk until they are needed."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from accel.errors import PackageError, UnsupportedError
from accel.package.files import inside
from accel.package.stored import DataFile, StoredTensor, Tensor

FOLD_LIMIT = 1024  # elements; planning never reads a larger tensor, unless it is a mask or holds indices

# Types that ONNX packs several to a byte and NumPy holds one to a byte.
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


def is_weight(tensor: Tensor) -> bool:
    """Whether a model can be planned without the tensor's values."""
    return tensor.size > FOLD_LIMIT and tensor.dtype not in (np.bool_, np.int32, np.int64)


def element_type(code: int, where: str) -> np.dtype:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise UnsupportedError(f"{where} has the unknown element type {code}") from None


def external_location(tensor: TensorProto) -> str | None:
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


class TensorReader:
    """Reads the tensors of one model, opening each of its data files once."""

    def __init__(self, source: str, folder: Path | None, root: Path | None) -> None:
        self._source, self._folder, self._root = source, folder, root or folder
        self.files: dict[str, DataFile] = {}

    def __call__(self, tensor: TensorProto) -> Tensor:
        """An array, or for a weight in external data, its place in the file."""
        where = f"{self._source}: tensor '{tensor.name}'"
        dtype, shape = element_type(tensor.data_type, where), tuple(tensor.dims)
        if any(size < 0 for size in shape):
            raise PackageError(f"{where} has the negative shape {list(shape)}")
        location = external_location(tensor)
        try:
            if location is None:
                array = onnx.numpy_helper.to_array(tensor)
                array.flags.writeable = False
                return array
            stored = self._stored(tensor, location, where)
            return stored if is_weight(stored) else stored.read()
        except (ValueError, TypeError, OverflowError) as error:
            raise PackageError(f"{where} does not hold {dtype}{list(shape)}: {error}") from None

    def _stored(self, tensor: TensorProto, location: str, where: str) -> StoredTensor:
        dtype, shape = element_type(tensor.data_type, where), tuple(tensor.dims)
        if dtype.hasobject:
            raise ValueError("strings cannot be external data")
        bits = _PACKED_BITS.get(TensorProto.DataType.Name(tensor.data_type), 8 * dtype.itemsize)
        size = -(-math.prod(shape) * bits // 8)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        if offset < 0 or length < size:
            raise ValueError(f"that takes {size} bytes, and its external data is {length} bytes at offset {offset}")
        file = self._opened(location, where)
        if offset + size > file.state.size:
            raise PackageError(
                f"{where} ends at byte {offset + size} of {location}, which has only {file.state.size} bytes; "
                "the file is cut off, so download or convert it again"
            )
        return StoredTensor(shape, dtype, bits, file, offset)

    def _opened(self, location: str, where: str) -> DataFile:
        if location not in self.files:
            if self._root is None:
                raise PackageError(f"{where} is stored in {location!r}, and the model's folder is not known")
            path = inside(self._root, location, named_by=where, folder=self._folder)
            try:
                if not path.is_file():
                    raise PackageError(f"{where} is stored in {path}, which is missing")
                self.files[location] = DataFile(path)
            except OSError as error:
                raise PackageError(f"{where} is stored in {path}, which cannot be read: {error.strerror}") from None
        return self.files[location]
