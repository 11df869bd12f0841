"""The device's part of a call on sequences: a packed step, and copying, reading and writing whole pages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from accel.decoder import Model, Packed
from accel.decoder.attention_call import DOMAIN
from accel.decoder.paged import PagedModel
from accel.engine.compile import NO_REMATERIALIZATION, jit
from accel.engine.finite import failed_chunks
from accel.engine.sequences_plan import Chunk, History
from accel.engine.settings import Sizes
from accel.errors import UnsupportedError
from accel_kernels import KVPool

KEEP_IDS = frozenset({"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast"})


def embedding_size(model: Model) -> int:
    """The width of the table whose rows a caller may replace. Raises unless token ids serve that one lookup alone."""
    if not isinstance(model, PagedModel):
        raise UnsupportedError("a model on the dense path takes no embeddings")
    readers, ids = model.program.readers(), model.program.tokens
    while len(readers[ids]) == 1:
        (node,) = readers[ids]
        if node.domain == DOMAIN and node.op == "Embed" and node.attributes["of_tokens"]:
            return model.program.shapes[node.outputs[0]].shape[-1]
        if node.op not in KEEP_IDS or model.program.shapes[node.outputs[0]].dtype.kind != "i":
            break
        ids = node.outputs[0]
    raise UnsupportedError(
        "embeddings can stand in only for one lookup in a table of floats, and this model's token ids are read by "
        + " and ".join(map(str, readers[ids]))
    )


class Forward:
    """One model's packed step. It is compiled for each token budget at its first use."""

    def __init__(self, model: PagedModel, weights: Any, sizes: Sizes, cache: Any) -> None:
        def sequence_step(weights: Any, cache: Any, packed: Packed, last_rows: jax.Array) -> Any:
            with jax.named_scope("model"):
                hidden, cache = model.trunk(weights, cache, packed)
                logits = model.head(weights, jax.tree.map(lambda x: x[last_rows], hidden))
                return cache, logits, model.activations(weights, hidden), failed_chunks(hidden, packed.counts)

        shardings = model.mesh and (jax.tree.map(lambda x: x.sharding, cache), None, None, None)
        self._step = jit(model, sequence_step, donate_argnums=1, out_shardings=shardings)
        self._weights, self._sizes = weights, sizes

    def __call__(self, cache: Any, rows: Sequence[History], chunks: Sequence[Chunk]) -> Any:
        """-> the new cache, each chunk's last logits, every token's activations, and whether each chunk failed."""
        packed = _pack(self._sizes, rows, chunks)
        last_rows = np.cumsum(packed.counts, dtype=np.int32)[: len(packed.tokens)] - 1
        return self._step(self._weights, cache, packed, last_rows)


def _pack(sizes: Sizes, rows: Sequence[History], chunks: Sequence[Chunk]) -> Any:
    total = sum(chunk.end - chunk.start for chunk in chunks)
    budget = next(budget for budget in sizes.budgets if budget >= total)
    tokens, positions = np.zeros((2, budget), np.int32)
    counts, cached = np.zeros((2, sizes.slots), np.int32)
    tables = np.full((len(sizes.pages), sizes.slots, sizes.columns), -1, np.int32)
    embeddings, first = None, 0
    for slot, (row, start, end, own_tables) in enumerate(chunks):
        ids, span = rows[row].tokens[start:end], slice(first, first + end - start)
        tokens[span], positions[span], counts[slot], cached[slot] = ids.clip(-1), range(start, end), end - start, start
        for table, own in zip(tables, own_tables, strict=True):
            table[slot, : len(own)] = own
        for offset in np.flatnonzero(ids < 0):
            vector = rows[row].embeddings[-1 - ids[offset]]
            embeddings = np.zeros((budget, len(vector)), np.float32) if embeddings is None else embeddings
            embeddings[first + offset] = vector
        first = span.stop
    return Packed(tokens, positions, counts, cached, tuple(tables), embeddings)  # type: ignore[arg-type]


def copy_pages(pool: KVPool, pairs: np.ndarray, most: int) -> KVPool:
    """Copies up to `most` (source, target) pairs in place."""
    if not len(pairs):
        return pool
    pairs, count = np.pad(pairs, ((0, most - len(pairs)), (0, 0))), np.int32(len(pairs))
    return replace(pool, k=_copy(pool.k, pairs, count), v=_copy(pool.v, pairs, count))


def read_pages(pool: KVPool, pages: np.ndarray, start: int, end: int) -> list[np.ndarray]:
    """Keys and values, each (layers, kv_heads, end - start, head size), at those positions of the run of `pages`."""
    halves = []
    for array in (pool.k, pool.v):
        paged = np.asarray(_read(array, _rounded_up(pages))).view(pool.dtype).swapaxes(1, 2)
        halves.append(paged.reshape(*paged.shape[:2], -1, paged.shape[-1])[:, :, start:end].copy())
    return halves


def write_pages(pool: KVPool, pages: np.ndarray, start: int, halves: Sequence[np.ndarray]) -> KVPool:
    """The inverse of `read_pages`. The rest of those pages is zeroed."""
    padded, written = _rounded_up(pages), []
    for array, dense in zip((pool.k, pool.v), halves, strict=True):
        layers, heads, length, size = dense.shape
        whole = np.zeros((layers, heads, len(padded) * pool.page_size, size), array.dtype)
        whole[:, :, start : start + length] = dense.view(array.dtype)
        paged = whole.reshape(layers, heads, len(padded), -1, size).swapaxes(1, 2)
        written.append(_write(array, paged, padded, np.int32(len(pages))))
    return replace(pool, k=written[0], v=written[1])


def _rounded_up(pages: np.ndarray) -> np.ndarray:
    """Padded to a power of two, so that few lengths are compiled."""
    return np.pad(pages, (0, (1 << max(len(pages) - 1, 0).bit_length()) - len(pages)))


@partial(jax.jit, compiler_options=NO_REMATERIALIZATION)
def _read(array: jax.Array, pages: jax.Array) -> jax.Array:
    return array[:, pages]


@partial(jax.jit, donate_argnums=0, compiler_options=NO_REMATERIALIZATION)
def _write(array: jax.Array, paged: jax.Array, pages: jax.Array, count: jax.Array) -> jax.Array:
    def write(i: jax.Array, array: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(array, paged[:, i], pages[i], 1)

    return lax.fori_loop(0, count, write, array)


@partial(jax.jit, donate_argnums=0, compiler_options=NO_REMATERIALIZATION)
def _copy(array: jax.Array, pairs: jax.Array, count: jax.Array) -> jax.Array:
    # Each page is read a turn before it is written: a read and a write in one turn would have XLA copy the pool.
    def copy(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        array = lax.dynamic_update_index_in_dim(*carry, pairs[i, 1], 1)
        return array, array[:, pairs[i + 1, 0]]

    return lax.fori_loop(0, count, copy, (array, array[:, pairs[0, 0]]))[0]
