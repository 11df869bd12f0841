"""Loads the weights of `accel.functional` back into an `LLM`, and saves them as a package."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel.api.runtime import Runtime
from accel.api.sequences import drop_store
from accel.convert.copy import copy_package
from accel.convert.package import new_folder
from accel.errors import RequestError
from accel.model import Model
from accel.model.unfold import edited_values


def load_weights(runtime: Runtime, weights: Any) -> None:
    """Checks all of `weights`, and then has the engine use copies of them."""
    runtime.need_decoder_only("load_weights")
    with runtime.turn():
        model = runtime.engine.model
        edited = model.with_edits(_checked(model.without_panels(), weights))
        drop_store(runtime, "load_weights")
        runtime.engine.replace_model(edited)
        runtime.forget("plain_engine", "runner")
        runtime.engine.claim_weights()


def save(runtime: Runtime, folder: str | os.PathLike[str]) -> Path:
    """Writes the package with the weights that the engine has now."""
    runtime.need_decoder_only("save")
    out = new_folder(folder)
    with runtime.turn():
        model = runtime.engine.model
    by_file: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, array in edited_values(model).items():
        source, own_name = _place(runtime, name)
        by_file[source][own_name] = array
    copy_package(runtime.package, by_file, out)
    return out


def _place(runtime: Runtime, value: str) -> tuple[str, str]:
    """The file that holds a value of the decoder, and its name there. An embedding may be a graph apart."""
    component, _, name = value.partition("/")
    package, source = runtime.package, runtime.decoder.graph.source
    if name and component in package.manifest.workflow.components and package.graph(component).source != source:
        return package.graph(component).source, name
    return source, value


def _checked(model: Model, weights: Any) -> dict[str, np.ndarray]:
    if not isinstance(weights, Mapping):
        raise RequestError(
            f"weights must be a dict such as accel.functional(llm).weights, not {type(weights).__name__}"
        )
    shapes = model.weight_shapes()
    for name in model.adapters.stacks if model.adapters else ():
        shapes.pop(name, None)
    for name in weights:
        if name not in shapes:
            raise RequestError(f"the model has no weight {name!r:.120}; accel.functional(llm).weights has their names")
    return {name: _copy(name, array, shapes[name]) for name, array in weights.items()}


def _copy(name: str, given: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
    """The array on the host, where the caller can neither change nor donate it."""
    expected = f"weight '{name}' must be {like.dtype}{list(like.shape)}"
    if not isinstance(given, np.ndarray | jax.Array) or isinstance(given, jax.core.Tracer):
        raise RequestError(f"{expected}, and is a {type(given).__name__}")
    if (given.shape, given.dtype) != (like.shape, like.dtype):
        raise RequestError(f"{expected}, and is {given.dtype}{list(given.shape)}")
    array = np.array(given)
    if jnp.issubdtype(array.dtype, jnp.floating) and not np.isfinite(array).all():
        raise RequestError(f"weight '{name}' has values that are not finite")
    return array
