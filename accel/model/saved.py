"""A paged model as bytes. What the opened package already holds, such as weights inside the graph, is only named."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from jax.sharding import Mesh

from accel.cache import plans
from accel.model.paged import PagedModel
from accel.package import Decoder

_Plan = TypeVar("_Plan")


def cached_plan(key: str | None, decoder: Decoder, mesh: Mesh | None, make: Callable[[], PagedModel]) -> PagedModel:
    """The model that `make` gave in an earlier start with this key, or else gives now."""
    given = [decoder, decoder.graph, mesh, *(tensor for _, tensor in sorted(decoder.graph.initializers.items()))]
    return cached(key, given, make)


def cached(key: str | None, given: list[Any], make: Callable[[], _Plan]) -> _Plan:
    """As `cached_plan`, for any plan. `given` are the objects that every start has, which are not stored."""
    if (saved := plans.recall(key)) is not None:
        return _loads(saved, given)
    with plans.noting_warnings() as warnings:
        model = make()
    if key is not None:
        plans.keep(key, _dumps(model, given), warnings)
    return model


def _dumps(model: Any, given: list[Any]) -> bytes:
    places = {id(value): index for index, value in enumerate(given) if value is not None}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.get(id(value))

    file = io.BytesIO()
    Pickler(file).dump(model)
    return file.getvalue()


def _loads(saved: bytes, given: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return given[index]

    return Unpickler(io.BytesIO(saved)).load()
