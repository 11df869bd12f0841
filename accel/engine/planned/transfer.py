"""Moves one sequence's keys, values and states between the device and dense arrays on the host."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from accel.engine.compile import jit
from accel_kernels import KVPool
from accel_kernels.pool import scale_of, to_stored

# For each group, keys and values: (layers, kv_heads, positions, head size). Then for each recurrent store, its layers.
Dense = Sequence[Sequence[np.ndarray]]


def read_pages(pool: KVPool, table: np.ndarray, start: int, end: int, dtype: np.dtype) -> list[np.ndarray]:
    """The keys and the values of the positions from `start` to `end`, as numbers of type `dtype`."""
    column, offset = divmod(start, pool.page_size)
    arrays = []
    for array in pool.paged:
        paged = np.asarray(_read(array, _rounded_up(table[column:]))).swapaxes(1, 2)
        dense = paged.reshape(*paged.shape[:2], -1, *paged.shape[4:])
        arrays.append(dense[:, :, offset : offset + end - start])
    halves = [half.view(pool.dtype) for half in arrays[:2]]
    if pool.scales_each_token:
        halves = [half * scales[..., None] for half, scales in zip(halves, arrays[2:], strict=True)]
    return [half.astype(dtype, order="C") for half in halves]


def write_pages(pool: KVPool, table: np.ndarray, start: int, halves: Sequence[np.ndarray]) -> KVPool:
    """The inverse of `read_pages`. The rest of those pages is zeroed."""
    column, offset = divmod(start, pool.page_size)
    pages = _rounded_up(table[column:])
    written = []
    for array, dense in zip(pool.paged, _as_stored(pool, halves), strict=True):
        layers, heads, length, *size = dense.shape
        whole = np.zeros((layers, heads, len(pages) * pool.page_size, *size), array.dtype)
        whole[:, :, offset : offset + length] = dense.view(array.dtype)
        paged = whole.reshape(layers, heads, len(pages), -1, *size).swapaxes(1, 2)
        written.append(_write(array, paged, pages, np.int32(len(table) - column)))
    return pool.with_paged(written)


def read_state(states: jax.Array, table: np.ndarray) -> np.ndarray:
    """Each layer's state as the graph's port has it, which for a convolution is channels first. Zeros for no row."""
    own = (
        np.asarray(_read(states, table))[:, 0] if len(table) else np.zeros((len(states), *states.shape[2:]), np.float32)
    )
    return np.ascontiguousarray(own.swapaxes(1, 2) if own.ndim == 3 else own)


def write_state(states: jax.Array, table: np.ndarray, own: np.ndarray) -> jax.Array:
    """The inverse of `read_state`."""
    own = own.swapaxes(1, 2) if own.ndim == 3 else own
    return _write(states, own[:, None], np.resize(table, 1), np.int32(len(table)))


def _as_stored(pool: KVPool, halves: Sequence[Any]) -> Sequence[np.ndarray]:
    """Keys and values as entries for each of `pool.paged`. The engine's fp8 pools have a scale of 1."""
    if pool.dtype.itemsize > 1:
        return halves
    own = [scale_of(half) for half in halves] if pool.scales_each_token else []
    scales: list[Any] = [scale[..., None] for scale in own] or [np.float32(1)] * 2
    stored = [to_stored(half, scale, pool.k.dtype) for half, scale in zip(halves, scales, strict=True)]
    return jax.device_get(stored + own)


def _rounded_up(pages: np.ndarray) -> np.ndarray:
    """Pads to a power of two, so that few lengths are compiled."""
    return np.pad(pages, (0, (1 << max(len(pages) - 1, 0).bit_length()) - len(pages)))


@jit
def _read(array: jax.Array, pages: jax.Array) -> jax.Array:
    return array[:, pages]


@partial(jit, donate_argnums=0)
def _write(array: jax.Array, paged: jax.Array, pages: jax.Array, count: jax.Array) -> jax.Array:
    def write(i: jax.Array, array: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(array, paged[:, i], pages[i], 1)

    return lax.fori_loop(0, count, write, array)
