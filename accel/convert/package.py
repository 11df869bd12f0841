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

from accel.convert.graph import build_model
from accel.convert.manifest import manifest_text
from accel.convert.sources import Contents, read_source
from accel.convert.tokenizer import tokenizer_facts
from accel.convert.weights import FLOAT_TYPES, LazyTensor
from accel.errors import PackageError, RequestError

GRAPH = "model.onnx"
_DATA = "model.onnx.data"
_MANIFEST = "inference_metadata.yaml"
_ALIGNMENT = 4096  # a page, as ONNX advises for tensors that are to be mapped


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
    out = Path(os.path.expanduser(out))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise RequestError(f"{out}: exists and is not an empty folder; remove it or choose another")
    write_package(read_source(source, seed, revision), out, FLOAT_TYPES.get(dtype))
    return out


@contextmanager
def outline(shape: str) -> Iterator[Path]:
    """A temporary package of a named shape whose weights are a hole in a sparse file: enough to plan and compile."""
    with tempfile.TemporaryDirectory() as folder:
        write_package(read_source(shape, 0, None), Path(folder) / shape, None, hollow=True)
        yield Path(folder) / shape


def write_package(contents: Contents, out: Path, dtype: np.dtype | None, hollow: bool = False) -> None:
    architecture = contents.architecture
    model, tensors = build_model(architecture, contents.weights, dtype)
    tokenizer = tokenizer_facts(contents.text_files, architecture.vocabulary, contents.origin)
    manifest = manifest_text(architecture, model.graph, GRAPH, tokenizer)
    try:
        with _staged(out.resolve()) as folder:
            with _durable(folder / _DATA) as file:
                model.graph.initializer.extend(_stream(tensors, file, hollow))
            # The graph goes last: what a killed process leaves behind cannot be loaded even under its hidden name.
            files = {**contents.text_files, _MANIFEST: manifest.encode(), GRAPH: model.SerializeToString()}
            for name, content in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                with _durable(folder / name) as file:
                    file.write(content)
    except OSError as error:
        raise PackageError(f"{out}: the package cannot be written: {error.strerror or error}") from None


def remove_unfinished(out: Path) -> None:
    """Clears away what killed conversions to `out` left. No other conversion to it may be running."""
    for folder in out.parent.glob(f".{out.name}.partial-*"):
        shutil.rmtree(folder, ignore_errors=True)


def _stream(tensors: Mapping[str, LazyTensor], file: BinaryIO, hollow: bool) -> list[onnx.TensorProto]:
    """Writes one tensor at a time, and returns the initializers that point to them."""
    initializers = []
    console = Console(stderr=True)
    columns = TextColumn("Converting to ONNX"), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, redirect_stdout=False, disable=hollow) as progress:
        task = progress.add_task("", total=sum(tensor.nbytes for tensor in tensors.values()))
        for name, tensor in tensors.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": _DATA, "offset": file.tell(), "length": tensor.nbytes}
            initializers.append(
                onnx.TensorProto(
                    name=name,
                    dims=tensor.shape,
                    data_type=onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype),
                    data_location=onnx.TensorProto.EXTERNAL,
                    external_data=[onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items()],
                )
            )
            if hollow:
                file.truncate(file.seek(tensor.nbytes, os.SEEK_CUR))
            else:
                file.write(tensor.load().view(np.uint8).data)
            progress.advance(task, tensor.nbytes)
    return initializers


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    folder = out.with_name(f".{out.name}.partial-{uuid.uuid4().hex[:8]}")
    folder.mkdir(parents=True)
    try:
        yield folder
        if out.is_dir():
            out.rmdir()
        folder.rename(out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    """A new file that is on the disk when the block ends, so that a power cut cannot leave a named, hollow package."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
