"""The inputs and outputs of a workflow as files."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np

from accel.errors import RequestError
from accel.workflow.result import Outputs


def read_inputs(path: Path) -> dict[str, Any]:
    """An .npz archive, or a JSON object of numbers, nested lists, `{dtype, shape, data}` tensors and `{file}`s."""
    try:
        if path.suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                return dict(archive)
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise RequestError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise RequestError(f"{path}: not valid {'.npz' if path.suffix == '.npz' else 'JSON'}: {error}") from None
    if not isinstance(document, dict):
        raise RequestError(f"{path}: must hold an object from input names to values")
    return {name: _tensor(value, path, name) if isinstance(value, dict) else value for name, value in document.items()}


def outputs_as_json(outputs: Outputs) -> str:
    """Each tensor as `{dtype, shape, data}`, and an output that came row by row as `{rows: [...]}`."""

    def encode(value: Any) -> Any:
        if isinstance(value, list):
            return {"rows": [None if row is None else encode(row) for row in value]}
        return {"dtype": value.dtype.name, "shape": list(value.shape), "data": np.asarray(value).ravel().tolist()}

    return json.dumps({"outputs": {name: encode(x) for name, x in outputs.items()}, "loop_trips": outputs.loop_trips})


def _tensor(fields: dict[str, Any], path: Path, name: str) -> np.ndarray:
    try:
        if fields.keys() == {"file"}:
            return np.fromfile(path.parent / fields["file"], np.uint8)
        if fields.keys() != {"dtype", "shape", "data"}:
            raise ValueError("an object has either the fields dtype, shape and data, or the field file")
        array = np.array(fields["data"], fields["dtype"])
        if array.dtype.kind in "biu" and not np.array_equal(array.astype(object), np.array(fields["data"], object)):
            raise ValueError(f"the data is not all {array.dtype}")
        return array.reshape(fields["shape"])
    except (OSError, ValueError, TypeError, OverflowError) as error:
        raise RequestError(f"{path}: '{name}': {error}") from None
