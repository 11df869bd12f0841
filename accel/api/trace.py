"""An ONNX file as a pure JAX function."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel.errors import RequestError
from accel.package.graph import Graph, Port
from accel.package.onnx_file import load_graph
from accel.tracer import check_supported, evaluate, load_weights, needs_64_bits, shape_deciding, split_weights
from accel.tracer.values import convert, describe, fits_32_bits, is_float, narrow

_log = logging.getLogger(__name__)

_Arrays = Mapping[str, Any]


def trace(path: str | os.PathLike[str]) -> tuple[Callable[[_Arrays, _Arrays], dict[str, Any]], dict[str, jax.Array]]:
    """Returns `fn` and `weights`, such that `fn(weights, {input: array})` is `{output: array}`.

    `fn` works under `jax.jit`, `jax.vmap` and `jax.grad`. An input that decides a shape cannot be an argument of the
    jitted function; close over it. `fn` enables 64-bit types for itself where the graph or a NumPy input needs them.
    Otherwise int64 is int32 on the device, as everywhere in JAX.
    """
    graph = load_graph(Path(path))
    check_supported(graph)
    wide, static, stored = needs_64_bits(graph), shape_deciding(graph), split_weights(graph)
    names = frozenset(stored)

    def fn(weights: _Arrays, inputs: _Arrays) -> dict[str, Any]:
        _check_names(graph, "inputs", inputs, {port.name for port in graph.inputs})
        _check_names(graph, "weights", weights, names)
        values = {port.name: _checked(graph, port, inputs[port.name], port.name in static) for port in graph.inputs}
        if wide:
            _report_narrowed(graph, {**weights, **values})
        large = any(isinstance(x, np.ndarray) and not fits_32_bits(x) for x in jax.tree.leaves(values))
        with _x64(wide or large or any(x.dtype.itemsize == 8 for x in jax.tree.leaves(values) if _is_jax(x))):
            for port in graph.inputs:
                if port.dtype is not None and values[port.name] is not None:
                    values[port.name] = convert(values[port.name], port.dtype)
            outputs = evaluate(graph, {**weights, **values})
            return jax.tree.map(_to_jax, outputs)

    with _x64(wide):
        return fn, load_weights(stored)


def _x64(enable: bool) -> AbstractContextManager:
    return jax.enable_x64(True) if enable else nullcontext()


def _to_jax(value: Any) -> jax.Array:
    if _is_jax(value):
        return value
    with _x64(not fits_32_bits(value)):
        return jnp.asarray(narrow(value))


def _is_jax(value: Any) -> bool:
    return isinstance(value, jax.Array)


def _check_names(graph: Graph, kind: str, given: _Arrays, expected: set[str] | frozenset[str]) -> None:
    if not isinstance(given, Mapping):
        raise RequestError(f"{graph.source}: the {kind} must be a mapping from names to arrays")
    faults = {"missing": expected - given.keys(), "unknown": given.keys() - expected}
    if found := [f"{fault} {kind}: {', '.join(sorted(map(str, names)))}" for fault, names in faults.items() if names]:
        raise RequestError(f"{graph.source}: {'; '.join(found)}")


def _checked(graph: Graph, port: Port, value: Any, decides_shape: bool) -> Any:
    """`value` as an array that suits `port`, in NumPy if a shape depends on it and it is at hand."""
    if port.dtype is None:  # a sequence or an optional
        return value
    where = f"{graph.source}: input '{port.name}'"
    if not _is_jax(value) or (decides_shape and not isinstance(value, jax.core.Tracer)):
        try:
            value = np.asarray(value)
        except (ValueError, TypeError) as error:
            raise RequestError(f"{where} is not an array: {error}") from error
    if value.size and (value.dtype.kind in "OSUc" or (is_float(value.dtype) and not is_float(port.dtype))):
        raise RequestError(f"{where} must be {port.dtype}, not {value.dtype}")
    if not _is_jax(value) and port.dtype.kind in "iu" and (value.astype(port.dtype) != value).any():
        raise RequestError(f"{where} has values that do not fit {port.dtype}")
    if port.shape is not None and (
        len(port.shape) != value.ndim
        or any(isinstance(want, int) and 0 < want != size for want, size in zip(port.shape, value.shape, strict=True))
    ):
        raise RequestError(f"{where} must have the shape {list(port.shape)}, but is {describe(value)}")
    return value


def _report_narrowed(graph: Graph, values: _Arrays) -> None:
    """A caller's `jit` cuts 64-bit NumPy arguments before we see them; all that is left to do is to say so."""
    declared = {port.name: port.dtype for port in graph.inputs} | {k: x.dtype for k, x in graph.initializers.items()}
    cut = [
        name
        for name, value in values.items()
        if isinstance(value, jax.core.Tracer)
        and (dtype := declared[name]) is not None
        and value.dtype == jax.dtypes.canonicalize_dtype(dtype) != dtype
    ]
    if cut:
        _log.warning(
            "%s computes in 64 bits, but %s arrived in 32; call it inside `with jax.enable_x64(True)` to keep all bits",
            graph.source,
            ", ".join(f"'{name}'" for name in cut),
        )
