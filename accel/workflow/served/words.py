"""Tensors of any type as int32 words.

The engine's carry and queue are 32-bit whatever a workflow declares, and a request's inputs are one row that a step
fetches with one gather. 64-bit values are whole only inside the scope that runs the workflow's graphs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Field = tuple[tuple[int, ...], np.dtype]


def _storage(dtype: np.dtype) -> np.dtype:
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def word_count(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return math.prod(shape) * _storage(dtype).itemsize // 4


def to_words(x: Any) -> jax.Array:
    return lax.bitcast_convert_type(jnp.asarray(x, _storage(x.dtype)), jnp.int32).reshape(-1)


def from_words(words: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Leading axes of `words` are kept."""
    words = words.reshape(*words.shape[:-1], *shape, *([2] if dtype.itemsize == 8 else []))
    return lax.bitcast_convert_type(words, _storage(dtype)).astype(dtype)


@dataclass(frozen=True)
class Layout:
    """Named tensors laid end to end."""

    fields: Mapping[str, Field]

    @cached_property
    def _record(self) -> np.dtype:
        return np.dtype([(name, _storage(dtype), shape) for name, (shape, dtype) in self.fields.items()])

    @property
    def size(self) -> int:
        return self._record.itemsize // 4

    def offset(self, name: str) -> int:
        return self._record.fields[name][1] // 4  # type: ignore[index]

    def pack(self, values: Mapping[str, Any]) -> np.ndarray:
        """Scalars fill their whole field."""
        return np.array([tuple(values[name] for name in self.fields)], self._record).view(np.int32)

    def view(self, words: np.ndarray) -> dict[str, np.ndarray]:
        """As `unpack`, on the host. Narrow types stay as wide as a word."""
        records = words.view(self._record)[..., 0]
        return {name: records[name] for name in self.fields}

    def unpack(self, words: jax.Array) -> dict[str, jax.Array]:
        values, start = {}, 0
        for name, field in self.fields.items():
            values[name] = from_words(words[..., start : (start := start + word_count(*field))], *field)
        return values
