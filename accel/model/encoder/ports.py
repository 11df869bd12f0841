"""The inputs of an encoder graph: which hold text, and what stands in for one that an item leaves out."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from accel.errors import RequestError
from accel.package.graph import Graph, Port

Inputs = Mapping[str, np.ndarray]  # of one item, as an unpadded batch of one

ORDINARY_ID = 3  # above the ids that tokenizers give to padding
MASK, TYPES, POSITIONS = "mask", "types", "positions"
# ONNX has no other way to say what an input means.
ROLES = {
    "attention_mask": MASK,
    "input_mask": MASK,
    "token_type_ids": TYPES,
    "segment_ids": TYPES,
    "position_ids": POSITIONS,
}


def token_port(graph: Graph) -> Port | None:
    """The input of (batch, tokens) ids, if the graph takes text and nothing else."""
    others = [port for port in graph.inputs if port.name not in ROLES]
    if len(others) != 1:
        return None
    (port,) = others
    is_ids = port.dtype is not None and port.dtype.kind in "iu" and len(port.shape or (None, None)) == 2
    return port if is_ids else None


def fixed_length(port: Port) -> int | None:
    """The number of tokens, if the graph takes just one."""
    size = port.shape[1] if port.shape else None
    return size if isinstance(size, int) else None


def has_mask(graph: Graph) -> bool:
    return any(ROLES.get(port.name) == MASK for port in graph.inputs)


def is_mask(name: str) -> bool:
    return name.endswith("mask")


def contents(graph: Graph) -> list[Port]:
    """The inputs of a text graph that do not follow from the length: its ids, and any token types."""
    return [port for port in graph.inputs if ROLES.get(port.name) not in (MASK, POSITIONS)]


def is_plain(text: Inputs) -> bool:
    """Whether a text's mask and positions, where it has them, are those that would stand in for them."""
    for name, array in text.items():
        role = ROLES.get(name)
        if role in (MASK, POSITIONS) and not (array == (1 if role == MASK else np.arange(np.size(array)))).all():
            return False
    return True


def text_inputs(graph: Graph, ids: np.ndarray) -> dict[str, np.ndarray]:
    """Every input of a text graph for (1, tokens) `ids` alone."""
    defaults = {MASK: np.ones_like(ids), TYPES: np.zeros_like(ids), POSITIONS: np.arange(ids.shape[1])[None]}
    return {port.name: np.asarray(defaults.get(ROLES.get(port.name, ""), ids), port.dtype) for port in graph.inputs}


def completed(graph: Graph, item: Inputs, max_len: int | None) -> dict[str, np.ndarray]:
    """The item with a value for every input of the graph, in that input's type. Raises if one does not fit."""
    inputs: dict[str, np.ndarray] = {}
    if (tokens := token_port(graph)) is not None and tokens.name in item:
        ids = np.asarray(item[tokens.name])
        check_text(graph, ids, max_len)
        inputs = text_inputs(graph, ids)
    for port in graph.inputs:
        if port.name in item:
            inputs[port.name] = np.asarray(item[port.name], port.dtype)
        elif port.name not in inputs:
            raise RequestError(f"{graph.source}: no value for the input '{port.name}'")
        if tokens is None:
            _check_shape(graph, port, inputs[port.name])
    if tokens is not None and len({array.shape for array in inputs.values()}) > 1:
        shapes = ", ".join(f"'{name}' {list(array.shape)}" for name, array in inputs.items())
        raise RequestError(f"{graph.source}: the inputs of one text differ in shape: {shapes}")
    return inputs


def check_text(graph: Graph, ids: np.ndarray, max_len: int | None) -> None:
    if ids.ndim != 2 or len(ids) != 1 or not ids.size:
        raise RequestError(f"{graph.source}: a text needs ids of shape [1, tokens], not {list(ids.shape)}")
    if max_len is not None and ids.size > max_len:
        raise RequestError(f"{graph.source}: a text has {ids.size} tokens, but the encoder takes at most {max_len}")


def _check_shape(graph: Graph, port: Port, array: np.ndarray) -> None:
    if port.shape is None:
        return
    sizes = zip(port.shape, array.shape, strict=False)
    if len(port.shape) != array.ndim or any(isinstance(wanted, int) and wanted != size for wanted, size in sizes):
        raise RequestError(
            f"{graph.source}: the input '{port.name}' takes the shape {list(port.shape)}, not {list(array.shape)}"
        )
