"""Checkpoints converted once and kept."""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from accel.cache import PACKAGE_RECORD, cache_folder, package_lock, size_bound, trim
from accel.convert.builder import FORMAT_VERSION, Built
from accel.convert.package import data_file, remove_unfinished, write_package
from accel.convert.recipe import GRAPH
from accel.convert.sources import Contents, read_checkpoint
from accel.convert.tokenizer import side_sources, text_sources
from accel.convert.weights import weight_files
from accel.errors import PackageError, UnsupportedError
from accel.package.files import FileState, list_files
from accel.package.onnx_file import load_graph, read_model
from accel.package.stored import read_tensor
from accel_kernels.native.in_use import mark_in_use

log = logging.getLogger(__name__)

_RECORD_VERSION = 1
# With the weights, these decide a package's name. To add one would orphan the packages that users have.
_NAMING_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)

_States = dict[str, FileState]


def cached_conversion(checkpoint_folder: str | Path) -> Path:
    """The package for a checkpoint, converted now if it is new, changed or damaged. Processes may race for it.

    The package stays in the cache for as long as this process runs.
    """
    checkpoint = Path(checkpoint_folder)
    sources = _source_states(checkpoint)
    out = cache_folder() / "packages" / _identity(checkpoint)
    if _is_as_recorded(out, sources):
        return out
    contents = read_checkpoint(checkpoint)
    try:
        lock = _acquire(out, checkpoint)
    except OSError as error:
        if _holds(out, contents):  # a cache that may be read but not written
            return out
        raise PackageError(f"{out.parent}: {error.strerror}; set ACCEL_CACHE to a folder that can be written") from None
    try:
        if not _is_as_recorded(out, sources):
            _renew(out, contents, sources)
    finally:
        lock.release()
    return out


def _acquire(out: Path, checkpoint: Path) -> BaseFileLock:
    lock = FileLock(package_lock(out))
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.warning("waiting for another process to finish converting %s", checkpoint)
        lock.acquire()
    return lock


def _renew(out: Path, contents: Contents, sources: _States) -> None:
    """Makes `out` the conversion of `contents`, unless it is that already, and records the state of the files."""
    checkpoint = contents.origin
    written = _package_states(out)
    try:
        if not _holds(out, contents):
            _convert(out, contents)
            written = _package_states(out)
    finally:  # a checkpoint that changes is also the cause of any error in reading it
        if _source_states(checkpoint) != sources:
            shutil.rmtree(out, ignore_errors=True)
            raise PackageError(f"{checkpoint} changed while it was being converted; run again when it is complete")
    with suppress(OSError):  # without its record, the package is compared again by the next run
        (out / PACKAGE_RECORD).write_bytes(_record(sources, written))
    mark_in_use(out / PACKAGE_RECORD)


def _convert(out: Path, contents: Contents) -> None:
    if out.exists():
        log.warning("%s is damaged or out of date; converting %s again", out, contents.origin)
    else:
        log.info("converting %s to %s", contents.origin, out)
    remove_unfinished(out)
    shutil.rmtree(out, ignore_errors=True)
    trim(cache_folder(), size_bound(), incoming=sum(tensor.nbytes for tensor in contents.weights.values()))
    write_package(contents, out, dtype=None)


def _is_as_recorded(out: Path, sources: _States) -> bool:
    """Whether neither the package nor its checkpoint has been touched since they were found to agree."""
    mark_in_use(out / PACKAGE_RECORD)
    try:
        return (out / PACKAGE_RECORD).read_bytes() == _record(sources, _package_states(out))
    except OSError:
        return False


def _holds(out: Path, contents: Contents) -> bool:
    """Whether `out` is what converting `contents` would write. This reads both whole."""
    if not os.path.isfile(out / GRAPH):
        return False
    graphs, texts = contents.build(None)
    if set(map(str, list_files(out))) != {*texts, *graphs, *map(data_file, graphs)}:
        return False
    try:
        if any((out / name).read_bytes() != text for name, text in texts.items()):
            return False
        return all(_holds_graph(out / name, graph) for name, graph in graphs.items())
    except (OSError, PackageError, UnsupportedError):
        return False


def _holds_graph(path: Path, graph: Built) -> bool:
    found = read_model(path)
    del found.graph.initializer[len(graph.model.graph.initializer) :]  # the streamed ones, which are compared below
    stored = load_graph(path).initializers
    return found == graph.model and all(
        name in stored and _same_bits(read_tensor(stored[name]), tensor.load())
        for name, tensor in graph.weights.items()
    )


def _same_bits(left: np.ndarray, right: np.ndarray) -> bool:
    return left.dtype == right.dtype and np.array_equal(left.view(np.uint8), right.view(np.uint8))


def _record(sources: _States, package: _States) -> bytes:
    return f"{_RECORD_VERSION} {hashlib.sha256(repr((sources, package)).encode()).hexdigest()}\n".encode()


def _source_states(checkpoint: Path) -> _States:
    return _states(checkpoint, [*weight_files(checkpoint), *side_sources(checkpoint), *text_sources(checkpoint)])


def _package_states(out: Path) -> _States:
    return _states(out, (out / name for name in sorted(list_files(out))))


def _states(folder: Path, paths: Iterable[Path]) -> _States:
    states = {}
    for path in paths:
        with suppress(FileNotFoundError):
            states[os.path.relpath(path, folder)] = FileState.of(path.stat())
    return states


def _identity(checkpoint: Path) -> str:
    """A name that changes with the converter and with the checkpoint. Hashing weights would take too long."""
    facts: list[object] = [FORMAT_VERSION]
    for path in [*weight_files(checkpoint), *(checkpoint / name for name in _NAMING_FILES)]:
        if path.is_file():
            status = path.stat()
            facts.append((path.name, str(path.resolve()), status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
