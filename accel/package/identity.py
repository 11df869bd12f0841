"""What makes two models the same: their graphs and weights, wherever and however they are stored."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from accel.errors import AccelError
from accel.package.graph import Graph
from accel.package.manifest import Onnx
from accel.package.package import Package

_CHUNK_BYTES = 1 << 26


def model_fingerprint(package: Package) -> str:
    """32 hex digits over the nodes and weights of the package's graphs. File names and the tokenizer are no part of it.

    Every byte counts, since a fine-tune may change a few rows of one table. The mapped weights are hashed in place and
    on all cores, which costs about as much as reading them.
    """
    parts: list[Any] = []
    for name, component in sorted(package.manifest.workflow.components.items()):
        if isinstance(component.implementation, Onnx):
            try:
                parts += _parts(package.graph(name))
            except AccelError:  # a graph that cannot be loaded takes part in no result
                parts.append(name.encode())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        large = {index: pool.submit(_digest, part) for index, part in enumerate(parts) if len(part) > 1 << 16}
        digests = [large[index].result() if index in large else _digest(part) for index, part in enumerate(parts)]
    return _digest(b"".join(digests)).hex()[:32]


def _digest(data: Any) -> bytes:
    return hashlib.sha256(data).digest()


def _parts(value: Any) -> Iterator[Any]:
    """Buffers that spell out a graph, or any attribute of its nodes."""
    if isinstance(value, Graph):
        ports = [[(port.name, str(port.dtype), port.shape) for port in side] for side in (value.inputs, value.outputs)]
        yield repr((ports, len(value.nodes), sorted(value.initializers))).encode()
        for node in value.nodes:
            names = sorted(node.attributes)
            yield repr((node.op, node.domain, node.opset, node.inputs, node.outputs, names)).encode()
            yield from _parts(tuple(node.attributes[name] for name in names))
        yield from _parts(tuple(value.initializers[name] for name in sorted(value.initializers)))
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype.name, value.shape)).encode()
        if value.dtype.hasobject:
            yield repr(value.tolist()).encode()
        else:
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            yield from (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
    elif isinstance(value, tuple) and any(isinstance(item, Graph | np.ndarray) for item in value):
        for item in value:
            yield from _parts(item)
    else:
        yield repr(value).encode()
