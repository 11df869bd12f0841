"""Writes a package: tensors streamed into a hidden folder, which takes its real name only when it is whole."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from accel.convert.builder import Built
from accel.convert.sources import Contents, read_source
from accel.convert.weights import FLOAT_TYPES, LazyTensor
from accel.errors import PackageError, RequestError

ALIGNMENT = 4096  # a page, as ONNX advises for tensors that are to be mapped


def convert(
    source: str | Path, out: str | Path, *, dtype: str = "auto", seed: int = 0, revision: str | None = None
) -> Path:
    """Writes an ONNX package to the folder `out`, which must be new or empty, and returns that folder.

    `source` is a safetensors checkpoint (a folder, or a hub id at `revision`), or a shape that is given random weights
    from `seed` (one of `shape_names()`, or a config JSON file). `dtype` "auto" gives a float32 graph whose matrices
    keep their own type on disk; "float32", "float16" and "bfloat16" give a graph wholly of that type.
    """
    if dtype != "auto" and dtype not in FLOAT_TYPES:
        raise RequestError(f"dtype is '{dtype}'; choose from auto, {', '.join(FLOAT_TYPES)}")
    out = new_folder(out)
    write_package(read_source(source, seed, revision), out, FLOAT_TYPES.get(dtype))
    return out


def new_folder(name: str | os.PathLike[str]) -> Path:
    """The path of a package that is to be written. Raises if that would replace anything."""
    out = Path(os.path.expanduser(name))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise RequestError(f"{out}: exists and is not an empty folder; remove it or choose another")
    return out


@contextmanager
def outline(shape: str) -> Iterator[Path]:
    """A temporary package of a named shape whose weights are a hole in a sparse file: enough to plan and compile."""
    with tempfile.TemporaryDirectory() as folder:
        write_package(read_source(shape, 0, None), Path(folder) / shape, None, hollow=True)
        yield Path(folder) / shape


def write_package(contents: Contents, out: Path, dtype: np.dtype | None, hollow: bool = False) -> None:
    graphs, files = contents.build(dtype)
    with staged(out) as folder:
        _write_weights(graphs, folder, hollow)
        # The graphs go last: what a killed process leaves behind cannot be loaded even under its hidden name.
        files |= {name: graph.model.SerializeToString() for name, graph in graphs.items()}
        for name, content in files.items():
            with durable(folder / name) as file:
                file.write(content)


def remove_unfinished(out: Path) -> None:
    """Clears away what killed conversions to `out` left. No other conversion to it may be running."""
    for folder in out.parent.glob(f".{out.name}.partial-*"):
        shutil.rmtree(folder, ignore_errors=True)


def data_file(graph: str) -> str:
    """The name of the file that has the weights of the file `graph`."""
    return f"{graph}.data"


def _write_weights(graphs: Mapping[str, Built], folder: Path, hollow: bool) -> None:
    """Writes one tensor at a time, and gives each graph the initializers that point to its own."""
    total = sum(tensor.nbytes for graph in graphs.values() for tensor in graph.weights.values())
    columns = TextColumn("Converting to ONNX"), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, disable=hollow) as progress:
        task = progress.add_task("", total=total)
        for graph, (model, weights) in graphs.items():
            with durable(folder / data_file(graph)) as file:
                for name, tensor in weights.items():
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    model.graph.initializer.append(_initializer(name, tensor, data_file(graph), file.tell()))
                    if hollow:
                        file.truncate(file.seek(tensor.nbytes, os.SEEK_CUR))
                    else:
                        file.write(tensor.load().view(np.uint8).data)
                    progress.advance(task, tensor.nbytes)


def _initializer(name: str, tensor: LazyTensor, location: str, offset: int) -> onnx.TensorProto:
    place = {"location": location, "offset": offset, "length": tensor.nbytes}
    return onnx.TensorProto(
        name=name,
        dims=tensor.shape,
        data_type=onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items()],
    )


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder to write in, which becomes `out` if the block ends well."""
    target = out.resolve()
    folder = target.with_name(f".{target.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        folder.mkdir(parents=True)
        yield folder
        if target.is_dir():
            target.rmdir()
        folder.rename(target)
    except OSError as error:
        raise PackageError(f"{out}: the package cannot be written: {error.strerror or error}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """A new file that is on the disk when the block ends, so that a power cut cannot leave a named, hollow package."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
