"""The kinds of state that a request keeps on the device between two steps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from accel_kernels import Backend, KVPool, make_pool, ragged_batch, rope_append
from accel_kernels.backend import on_cpu
from accel_kernels.pool import lazy_zeros
from accel_kernels.ragged import owner, running_total

AXIS = "tensor"  # of the mesh, under tensor parallelism


class Store(Protocol):
    """One kind of state, for all requests. It is divided into units: pages, or rows."""

    can_share: ClassVar[bool]  # whether requests can hold a prefix in common

    @property
    def token_bytes(self) -> int:
        """What one more token of a request takes."""

    def allocate(self, units: int, page_size: int, backend: Backend, mesh: Mesh | None) -> Any:
        """Its arrays, as zeros."""


@dataclass(frozen=True)
class PagedKV:
    """The keys and values of a cache group: layers of one geometry, which share a pool and a block table."""

    cells: tuple[tuple[str, str], ...]  # the key and value cell of each layer
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: np.dtype  # in which keys and values are computed, read and saved
    window: int | None  # positions further back than this may be dropped
    narrow_dtype: np.dtype | None = None  # the 8-bit type in which the pages hold them, if not in that
    can_share: ClassVar[bool] = True

    @property
    def stored_dtype(self) -> np.dtype:
        return self.dtype if self.narrow_dtype is None else self.narrow_dtype

    @property
    def scales_each_token(self) -> bool:
        """int8 needs scales, and these need no calibration. fp8 has the range to do without."""
        return self.stored_dtype == np.int8

    @property
    def token_bytes(self) -> int:
        head_bytes = (self.head_dim + self.v_head_dim) * self.stored_dtype.itemsize + 8 * self.scales_each_token
        return len(self.cells) * self.kv_heads * head_bytes

    def allocate(self, units: int, page_size: int, backend: Backend, mesh: Mesh | None) -> KVPool:
        shape = len(self.cells), units, self.kv_heads, page_size, self.head_dim
        options: dict[str, Any] = {"v_head_dim": self.v_head_dim, "scales_each_token": self.scales_each_token}
        make = partial(make_pool, *shape, self.stored_dtype, **options, backend=backend)
        if mesh is None:
            return make()
        shardings = jax.tree.map(partial(NamedSharding, mesh), by_kv_heads(jax.eval_shape(make)))
        return jax.jit(make, out_shardings=shardings)()

    @staticmethod
    def copy(pool: KVPool, pairs: jax.Array) -> KVPool:
        """Copies pages in place. `pairs` is (n, 2): a source and a destination, padded with -1."""
        return pool.with_paged(_copy_units(pool.paged, pairs, per_turn=1 if on_cpu() else 32))


class Runs(NamedTuple):
    """Consecutive runs of an encoder's rows, and the pages of each. A run whose first page is -1 is not written."""

    counts: Any  # (runs,)
    table: Any  # (runs, columns)


@dataclass(frozen=True)
class CrossKV(PagedKV):
    """The keys and values that an encoder has made for the decoder's layers. They are written once, and only read."""

    def write(self, pool: KVPool, rows: Mapping[str, jax.Array], runs: Runs, backend: Backend) -> KVPool:
        """Writes `runs` of the (rows, channels) array that each cell has in `rows`."""
        count = len(rows[self.cells[0][0]])
        sizes: dict[str, Any] = {"num_tokens": count, "page_size": pool.page_size, "enabled": runs.table[:, 0] >= 0}
        batch = ragged_batch(runs.table, runs.counts, jnp.zeros_like(runs.counts), **sizes)
        for layer, cells in enumerate(self.cells):
            key, value = (rows[cell].astype(self.dtype).reshape(count, self.kv_heads, -1) for cell in cells)
            _, pool = rope_append(pool, batch, key, key, value, layer=layer, backend=backend)
        return pool


@dataclass(frozen=True)
class Features:
    """The embeddings that an encoder has made of images, in pages of rows."""

    width: int
    dtype: np.dtype
    can_share: ClassVar[bool] = True

    @property
    def token_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def allocate(self, units: int, page_size: int, backend: Backend, mesh: Mesh | None) -> jax.Array:
        return _zeros((units, page_size, self.width), self.dtype, backend, mesh)

    def write(self, pool: jax.Array, rows: Mapping[str, jax.Array], runs: Runs, backend: Backend) -> jax.Array:
        """As `CrossKV.write`, of the only array in `rows`."""
        (features,) = rows.values()
        ends, row = running_total(runs.counts), jnp.arange(len(features))
        run = owner(ends, row)
        column, offset = jnp.divmod(row - (ends - runs.counts)[run], pool.shape[1])
        pages = jnp.where((row < ends[-1]) & (runs.table[run, 0] >= 0), runs.table[run, column], len(pool))
        return pool.at[pages, offset].set(features.astype(self.dtype), mode="drop")


@dataclass(frozen=True)
class RecurrentState:
    """The float32 states of recurrent layers of one shape: first the saved states, then a row for each slot.

    Every token overwrites a state, so a request can go on from a prefix only where a copy of it was saved.
    """

    cells: tuple[str, ...]  # of each layer
    shape: tuple[int, ...]  # (heads, key size, value size), or for a convolution (tokens, channels)
    can_share: ClassVar[bool] = True
    token_bytes: ClassVar[int] = 0

    @property
    def row_bytes(self) -> int:
        return 4 * len(self.cells) * math.prod(self.shape)

    def allocate(self, units: int, page_size: int, backend: Backend, mesh: Mesh | None) -> jax.Array:
        return _zeros((len(self.cells), units, *self.shape), np.dtype(np.float32), backend, mesh)

    @staticmethod
    def copy(states: jax.Array, pairs: jax.Array) -> jax.Array:
        """As `PagedKV.copy`, for rows."""
        return _copy_units([states], pairs, per_turn=1)[0]


def _zeros(shape: tuple[int, ...], dtype: np.dtype, backend: Backend, mesh: Mesh | None) -> jax.Array:
    """An array that is whole on every device."""
    make = partial(lazy_zeros, shape, dtype.name, backend if mesh is None else "xla")
    return make() if mesh is None else jax.jit(make, out_shardings=NamedSharding(mesh, PartitionSpec()))()


def _copy_units(arrays: Sequence[jax.Array], pairs: jax.Array, per_turn: int) -> list[jax.Array]:
    """Each turn writes a few units and reads the next few, since one operation that did both would copy them all."""
    layers, count = arrays[0].shape[:2]
    sources, destinations = jnp.pad(pairs, ((0, 2 * per_turn), (0, 0)), constant_values=-1).T

    def places(units: jax.Array, turn: Any) -> tuple[jax.Array, jax.Array]:
        units = lax.dynamic_slice_in_dim(units, turn * per_turn, per_turn)
        return jnp.arange(layers)[:, None], jnp.where(units < 0, count, units)

    def read(turn: Any, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [array.at[places(sources, turn)].get(mode="clip") for array in arrays]

    def write(turn: jax.Array, carry: Any) -> Any:
        target = places(destinations, turn)
        arrays = [array.at[target].set(units, mode="drop") for array, units in zip(*carry, strict=True)]
        return arrays, read(turn + 1, arrays)

    turns = ((sources >= 0).sum() + per_turn - 1) // per_turn
    return lax.fori_loop(0, turns, write, (list(arrays), read(0, arrays)))[0]


def by_kv_heads(pool: KVPool) -> Any:
    """How each array of a pool is sharded. Scales for each channel have no axis of pages before their heads."""
    return jax.tree.map(lambda x: PartitionSpec(None, AXIS) if x.ndim == 3 else PartitionSpec(None, None, AXIS), pool)


@dataclass(frozen=True)
class SlotStore:
    """State of a fixed size, in a row for each slot. Every token overwrites it, so it cannot be shared or rewound."""

    cells: dict[str, jax.ShapeDtypeStruct]  # of one slot
    token_bytes: int = 0  # of the part that is reserved for each position
    can_share: ClassVar[bool] = False

    @property
    def slot_bytes(self) -> int:
        return sum(math.prod(cell.shape) * cell.dtype.itemsize for cell in self.cells.values())

    def allocate(self, units: int, page_size: int, backend: Backend, mesh: Mesh | None) -> dict[str, jax.Array]:
        return {name: jnp.zeros((units, *cell.shape), cell.dtype) for name, cell in self.cells.items()}

    @staticmethod
    def read(rows: Any, cached: jax.Array) -> Any:
        """Each slot's state, or zeros for a new request: what the last one left may be NaN, which no mask hides."""
        return jax.tree.map(lambda row: jax.vmap(jnp.where)(cached > 0, row, jnp.zeros_like(row)), rows)

    @staticmethod
    def write(rows: Any, updated: Any, counts: jax.Array) -> Any:
        """Keeps the new state of the slots that had a token in the step."""
        return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(counts > 0, new, old), updated, rows)
