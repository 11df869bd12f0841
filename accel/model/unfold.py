"""Undoes the recipes of weights, to find the values of the graph that a caller's edits have changed."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from accel.errors import UnsupportedError, naming
from accel.model.constants import dependents
from accel.model.model import Model
from accel.model.paged import PagedModel
from accel.model.weights import Origin, Weight
from accel.package.graph import live_nodes

Part = tuple[Origin, Weight, np.ndarray | None]  # a value of the graph, its recipe, and its new array if it has one


def edited_values(model: Model) -> dict[str, np.ndarray]:
    """The values that the decoder's graph must store to compute as the model does, each in its type there.

    One may be a node's output, such as a matrix behind a Cast, which the new array then replaces.
    """
    if not isinstance(model, PagedModel):
        return dict(model.edits)  # it runs the graph as written
    parts: list[Part] = []
    for name, weight, array in _whole_matrices(model):
        with naming(f"weight '{name}'"):
            parts += _unfold(weight, array)

    changed = {origin.name: array for origin, _, array in parts if array is not None}
    graph = model.decoder.graph
    stale = dependents(graph.nodes, changed)
    _, upstream = live_nodes(graph.nodes, changed)
    if any(port.name in upstream for port in graph.inputs):
        raise UnsupportedError("a changed weight takes its shape from the graph's inputs, so it cannot be saved")

    values = {}
    for origin, weight, array in parts:
        if origin.name in changed and (array is None or not np.array_equal(array, changed[origin.name])):
            raise UnsupportedError(f"the graph holds '{origin.name}' once, and its uses now have different values")
        if origin.name in stale:  # an unchanged one would otherwise follow the value that it is computed from
            values[origin.name] = _in_graph_type(weight.read() if array is None else array, origin)
    return values


def _whole_matrices(model: PagedModel) -> Iterator[tuple[str, Weight, np.ndarray | None]]:
    """Each weight with its edit. Those that are columns of one matrix, as on several devices, are joined again."""
    wholes: dict[Weight, tuple[str, np.ndarray]] = {}
    for name, weight in model.source.weights.items():
        if weight.step != "columns":
            yield name, weight, model.edits.get(name)
        elif name in model.edits:
            whole, start, stop = weight.arguments
            if whole not in wholes:
                wholes[whole] = name, np.array(whole.read(), weight.dtype)
            wholes[whole][1][..., start:stop] = model.edits[name]
    yield from ((name, whole, array) for whole, (name, array) in wholes.items())


def _unfold(weight: Weight, array: np.ndarray | None) -> Iterator[Part]:
    """The values that `weight` is made of, each with its share of `array` unless that is as the file has it."""
    sources = [x for x in weight.arguments if isinstance(x, Weight)]
    shares = None if array is None or weight.origin else _shares(weight, sources, array)
    if shares is not None:
        for source, share in zip(sources, shares, strict=True):
            yield from _unfold(source, share)
        return
    is_changed = array is not None and not np.array_equal(np.asarray(weight.read(), array.dtype), array)
    if weight.origin:
        yield weight.origin, weight, array if is_changed else None
    elif is_changed:
        raise UnsupportedError("it is repacked or multiplied out when the model loads, so a change cannot be saved")
    else:
        for source in sources:
            yield from _unfold(source, None)


def _shares(weight: Weight, sources: list[Weight], array: np.ndarray) -> list[np.ndarray] | None:
    """The inverse of the recipe's last step, if that only moves elements."""
    if weight.step == "concatenate":
        return np.split(array, np.cumsum([source.shape[-1] for source in sources[:-1]]), -1)
    if weight.step == "stack":
        return list(array)
    if weight.step == "transpose":
        return [array.T]
    if weight.step == "function" and weight.arguments[0] is np.swapaxes:
        return [array.swapaxes(*weight.arguments[2:])]
    return None


def _in_graph_type(array: np.ndarray, origin: Origin) -> np.ndarray:
    with np.errstate(over="ignore"):
        stored = array.astype(origin.dtype, copy=False)
    if stored is not array and not np.array_equal(np.isinf(stored), np.isinf(array)):
        raise UnsupportedError(f"'{origin.name}' now overflows {origin.dtype}, which is its type in the graph")
    return stored
