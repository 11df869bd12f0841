"""What makes two models the same: their graphs and weights, wherever and however they are stored."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from accel.errors import AccelError
from accel.package.decoder import Decoder
from accel.package.files import FileChangedError
from accel.package.graph import Graph
from accel.package.manifest import Onnx
from accel.package.package import Package
from accel.package.stored import StoredTensor, blocks

_CHUNK_BYTES = 1 << 26  # of a tensor, for each digest; saved sequences and resumed jobs depend on this
_BLOCK_BYTES = 1 << 20  # read at a time


class ModelIdentity(NamedTuple):
    """What a job has seen of its model, for each of its workers to check what it loads."""

    fingerprint: str
    files: str  # a digest of the files' sizes, times and inodes: if that is the same, so is the fingerprint


def model_identity(package: Package) -> ModelIdentity:
    return ModelIdentity(model_fingerprint(package), _files_digest(package))


def check_same_model(package: Package, expected: ModelIdentity) -> None:
    """Raises unless `package` is the expected model. Its weights are hashed only if its files are not the same ones."""
    if _files_digest(package) != expected.files and model_fingerprint(package) != expected.fingerprint:
        raise FileChangedError(f"{package.root}: the model's graph or weights changed while the job was starting")


def model_fingerprint(package: Package, edits: Mapping[str, np.ndarray] | None = None) -> str:
    """32 hex digits over the nodes and weights of the package's graphs. File names and the tokenizer are no part of it.

    Every byte counts, since a fine-tune may change a few rows of one table. The weights are hashed a block at a time
    and on all cores, which costs about as much as reading them. `edits` are arrays that stand in for some.
    """
    parts = [part for graph in _graphs(package) for part in ([graph] if isinstance(graph, bytes) else _parts(graph))]
    parts += [part for edit in sorted((edits or {}).items()) for part in _parts(edit)]
    return _fingerprint(parts)


def graph_fingerprint(graph: Graph) -> str:
    """As `model_fingerprint`, of one graph."""
    return _fingerprint(list(_parts(graph)))


def _fingerprint(parts: list[Any]) -> str:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        large = {index: pool.submit(_digest, part) for index, part in enumerate(parts) if not isinstance(part, bytes)}
        digests = [large[index].result() if index in large else _digest([part]) for index, part in enumerate(parts)]
    return _digest(digests).hex()[:32]


def opened_identity(package: Package, decoder: Decoder) -> str:
    """Differs whenever the decoder or its workflow may: with any file, and with what the manifest or configs say."""
    ports = replace(decoder, graph=Graph((), (), ()))
    described = str(package.root.absolute()), _files_digest(package), package.manifest, package.max_model_len, ports
    return hashlib.sha256(ascii(described).encode()).hexdigest()


def _files_digest(package: Package) -> str:
    states = [graph.files for graph in _graphs(package) if isinstance(graph, Graph)]
    return hashlib.sha256(repr(states).encode()).hexdigest()


def _graphs(package: Package) -> Iterator[Graph | bytes]:
    """Each component's graph, or its name if that cannot be loaded: such a graph takes part in no result."""
    for name, component in sorted(package.manifest.workflow.components.items()):
        if isinstance(component.implementation, Onnx):
            try:
                yield package.graph(name)
            except FileChangedError:
                raise
            except AccelError:
                yield name.encode()
    # Not an image encoder: sequences and jobs of text alone have been stored under fingerprints that lack it.
    yield from (package.companion(part) for part in ("encoder", "first_call") if part in package.companions)


def _digest(buffers: Iterable[Any]) -> bytes:
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    return digest.digest()


def _parts(value: Any) -> Iterator[Any]:
    """What spells out a graph, or any attribute of its nodes. Each part is bytes, or an iterator over buffers."""
    if isinstance(value, Graph):
        ports = [[(port.name, str(port.dtype), port.shape) for port in side] for side in (value.inputs, value.outputs)]
        yield repr((ports, len(value.nodes), sorted(value.initializers))).encode()
        for node in value.nodes:
            names = sorted(node.attributes)
            yield repr((node.op, node.domain, node.opset, node.inputs, node.outputs, names)).encode()
            yield from _parts(tuple(node.attributes[name] for name in names))
        yield from _parts(tuple(value.initializers[name] for name in sorted(value.initializers)))
    elif isinstance(value, np.ndarray | StoredTensor):
        yield repr((value.dtype.name, value.shape)).encode()
        if value.dtype.hasobject:
            yield repr(np.asarray(value).tolist()).encode()
        else:
            chunk, block = _CHUNK_BYTES // value.dtype.itemsize, _BLOCK_BYTES // value.dtype.itemsize
            for start in range(0, value.size, chunk):
                yield (part.view(np.uint8) for part in blocks(value, block, start, start + chunk))
    elif isinstance(value, tuple) and any(isinstance(item, Graph | np.ndarray | StoredTensor) for item in value):
        for item in value:
            yield from _parts(item)
    else:
        yield repr(value).encode()
