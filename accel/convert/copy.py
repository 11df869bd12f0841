"""Writes a copy of an opened package, in which some values of its graphs are replaced by new arrays."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np
import onnx

from accel.convert.package import ALIGNMENT, data_file, durable, staged
from accel.errors import UnsupportedError
from accel.package import Package, layout
from accel.package.configs import genai_graphs
from accel.package.files import FileChangedError, FileState, inside, list_files
from accel.package.graph import Graph
from accel.package.manifest import Adapter, Onnx
from accel.package.onnx_file import all_tensors, read_model
from accel.package.side_files import SIDE_FILES
from accel.package.stored import StoredTensor
from accel.package.tensors import FOLD_LIMIT, TensorReader, external_location

Values = Mapping[str, np.ndarray]


def copy_package(package: Package, values: Mapping[str, Values], out: Path) -> None:
    """Writes the files that the package uses to the new folder `out`. `values` are by a graph's `source`."""
    with staged(out) as folder:
        for name, path in _other_files(package).items():
            with path.open("rb") as source, durable(inside(folder, name, named_by=str(package.root))) as file:
                shutil.copyfileobj(source, file)
        for graph in package_graphs(package):
            target = folder / Path(graph.source).relative_to(package.root)
            _copy_graph(graph, values.get(graph.source, {}), package.source.top or package.root, target)


def package_graphs(package: Package) -> list[Graph]:
    """The graphs of its components, and those beside them."""
    parts = {name: part.implementation for name, part in package.manifest.workflow.components.items()}
    names = [name for name, x in parts.items() if isinstance(x, Onnx) and (package.root / x.artifact).is_file()]
    return list(dict.fromkeys([*map(package.graph, names), *map(package.companion, package.companions)]))


def _other_files(package: Package) -> dict[str, Path]:
    """All but the graphs and their weights, by their names in the copy. Files from a parent folder move into it."""
    usual = "config.json", "generation_config.json", *SIDE_FILES, *layout.TOKENIZER_FILES
    files = {name: path for name in usual if (path := package.configs.find(name))}
    if text := package.text_folder:
        files |= {str(name): text / name for name in layout.tokenizer_files(list_files(text, 1), PurePosixPath())}

    manifest, config = package.source.manifest, package.root / layout.GENAI_CONFIG
    if manifest and package.manifest.source == str(manifest):
        files[manifest.name if manifest.name in layout.MANIFESTS else layout.MANIFESTS[0]] = manifest
    graphs = {Path(graph.source) for graph in package_graphs(package)}
    if config.is_file() and package.root / genai_graphs(config)[0] in graphs:
        files[config.name] = config

    parts = (part.implementation for part in package.manifest.workflow.components.values())
    named = [part.artifact for part in parts if isinstance(part, Adapter) and part.artifact]
    named += [artifact.location for artifact in package.manifest.package.tokenizer.artifacts]
    paths = {name: inside(package.root, name, named_by=package.manifest.source) for name in named}
    return files | {name: path for name, path in paths.items() if path.is_file()}


def _copy_graph(graph: Graph, values: Values, root: Path, out: Path) -> None:
    """Writes the graph's file, and one data file beside it, a tensor at a time."""
    path = Path(graph.source)
    model, reader = read_model(path), TensorReader(graph.source, path.parent, root)
    _remove_values(model.graph, values.keys(), graph.source)
    location = data_file(out.name)
    with durable(out.with_name(location)) as file:
        for tensor in all_tensors(model):
            if external_location(tensor) is not None:
                _append(tensor, _stored_bytes(reader(tensor)), file, location)
        for name, array in values.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            if array.size > FOLD_LIMIT:  # onnxruntime's shape inference reads no external data
                _append(model.graph.initializer[-1], model.graph.initializer[-1].raw_data, file, location)
    states = FileState.of(path.stat()), *(file.state for file in reader.files.values())
    if not set(states) <= set(graph.files):
        raise FileChangedError.of(path)
    with durable(out) as file:
        onnx.save_model(model, file, "textproto" if out.suffix == ".textproto" else "protobuf")


def _stored_bytes(tensor: np.ndarray | StoredTensor) -> bytes:
    if isinstance(tensor, StoredTensor):
        return tensor.file.read(tensor.offset, -(-tensor.size * tensor.bits // 8)).tobytes()
    return onnx.numpy_helper.from_array(tensor).raw_data


def _append(tensor: onnx.TensorProto, data: bytes, file: BinaryIO, location: str) -> None:
    """Writes `data` at the end of the data file, and points `tensor` to it."""
    file.write(bytes(-file.tell() % ALIGNMENT))
    place = {"location": location, "offset": file.tell(), "length": len(data)}
    file.write(data)
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.extend(onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items())


def _remove_values(graph: onnx.GraphProto, names: Iterable[str], source: str) -> None:
    """Takes out the initializers and nodes that give these values, and whatever only they needed."""
    removed = set(names)
    present = {tensor.name for tensor in graph.initializer} | {name for node in graph.node for name in node.output}
    for name in sorted(removed - present):
        raise UnsupportedError(f"{source}: a change to '{name}' cannot be saved: it lies in a branch or a function")
    if not removed:
        return
    for node in graph.node:
        node.output[:] = [f"{name}/replaced" if name in removed else name for name in node.output]
    needed = _needed(graph)
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
    unused = {tensor.name for tensor in graph.initializer} - needed
    _delete(graph.initializer, unused | removed)
    _delete(graph.input, unused)  # an older graph lists its initializers among its inputs


def _delete(entries: Any, names: set[str]) -> None:
    for index in reversed(range(len(entries))):
        if entries[index].name in names:
            del entries[index]


def _needed(graph: onnx.GraphProto) -> set[str]:
    """The values that the graph's outputs depend on. Its nodes may be in any order."""
    producers = {name: node for node in graph.node for name in node.output}
    needed, waiting = set(), [port.name for port in graph.output]
    while waiting:
        name = waiting.pop()
        if name and name not in needed:
            needed.add(name)
            waiting += _reads(producers[name]) if name in producers else ()
    return needed


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and every name that its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        yield from (port.name for port in attribute.g.output)
        yield from itertools.chain.from_iterable(map(_reads, attribute.g.node))
