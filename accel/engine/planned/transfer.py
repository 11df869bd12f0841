"""Moves one sequence's keys and values between its pages and dense arrays on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax import lax

from accel.engine.compile import jit
from accel_kernels import KVPool

Dense = Sequence[Sequence[np.ndarray]]  # for each group, keys and values: (layers, kv_heads, positions, head size)


def read_pages(pool: KVPool, table: np.ndarray, start: int, end: int) -> list[np.ndarray]:
    """The keys and the values of the positions from `start` to `end`."""
    column, offset = divmod(start, pool.page_size)
    halves = []
    for array in (pool.k, pool.v):
        paged = np.asarray(_read(array, _rounded_up(table[column:]))).view(pool.dtype).swapaxes(1, 2)
        dense = paged.reshape(*paged.shape[:2], -1, paged.shape[-1])
        halves.append(dense[:, :, offset : offset + end - start].copy())
    return halves


def write_pages(pool: KVPool, table: np.ndarray, start: int, halves: Sequence[np.ndarray]) -> KVPool:
    """The inverse of `read_pages`. The rest of those pages is zeroed."""
    column, offset = divmod(start, pool.page_size)
    pages = _rounded_up(table[column:])
    written = []
    for array, dense in zip((pool.k, pool.v), halves, strict=True):
        layers, heads, length, size = dense.shape
        whole = np.zeros((layers, heads, len(pages) * pool.page_size, size), array.dtype)
        whole[:, :, offset : offset + length] = dense.view(array.dtype)
        paged = whole.reshape(layers, heads, len(pages), -1, size).swapaxes(1, 2)
        written.append(_write(array, paged, pages, np.int32(len(table) - column)))
    return replace(pool, k=written[0], v=written[1])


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
