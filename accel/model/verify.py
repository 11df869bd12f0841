"""Compares a model's cached forward pass with one uncached pass of the graph as written."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel.model.dense import DenseModel
from accel.model.model import Batch, Model
from accel.model.probe.run import length_inputs, memory_mask, memory_rows
from accel.model.stores import CrossKV, Runs
from accel.package import Decoder
from accel.tracer import evaluate, load_weights, split_weights

PAGE_SIZE, CHUNK, DECODED, MEMORY_ROWS = 16, 16, 4, 21
# Largest error allowed, as a share of the logits' range, by the narrowest type on either side.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Verification:
    tokens: int
    max_logit_error: float
    allowed_error: float
    same_argmax: int

    @property
    def passed(self) -> bool:
        return self.max_logit_error <= self.allowed_error


def verify(decoder: Decoder, model: Model, length: int) -> Verification:
    """Runs `length` seeded tokens as prompt chunks and then as decode steps."""
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=min(length, model.max_len), dtype=np.int32)
    with jax.enable_x64(False):
        memory = _made_up_memory(decoder)
        expected, found = _uncached(decoder, tokens, memory), _cached(model, tokens, memory)
        # A graph may give the last position alone.
        result = _compare(decoder, model, found[-len(expected) :], expected[:, : model.vocab_size])
        if result.passed or not decoder.memory:
            return result
        expected = _one_by_one(decoder, tokens[:DECODED], memory)  # as a graph with no causal mask must be run
    return _compare(decoder, model, found[:DECODED], expected[:, : model.vocab_size])


def verify_padding(model: DenseModel) -> Verification:
    """One step deep into the context, over a made-up cache, against the graph given that cache with no padding.

    A short run cannot show a mask that counts from the cache's first index, as one in chunks of many tokens does.
    """
    decoder, random = model.decoder, np.random.default_rng(0)
    past = min(model.max_len * 5 // 8 | 1, model.max_len - 1)
    exact, padded = {}, {}
    for port in decoder.caches:
        axis, capacity = port.sequence_axis, port.shape[port.sequence_axis]
        shape = [size or past for size in port.shape]
        # Noise alone averages out over many keys. A drift along the sequence makes it matter which are seen.
        first, last = random.standard_normal((2, *shape[:axis], *shape[axis + 1 :]), np.float32)
        cache = np.linspace(first, last, shape[axis], axis=axis) + random.standard_normal(shape, np.float32) / 2
        exact[port.input] = cache = cache.astype(port.dtype)
        padding = [(0, 0)] * cache.ndim
        if capacity is None:
            padding[axis] = (model.max_len - 1 - past, 0) if model.left_padded else (0, model.max_len - past)
        padded[port.cell] = np.pad(cache, padding)[None]
    for state in decoder.states:
        exact[state.input] = np.zeros(state.shape, state.dtype)
        padded[state.cell] = exact[state.input][None]

    @jax.jit
    def both(weights: dict[str, jax.Array], exact: Any, padded: Any, batch: Batch) -> tuple[jax.Array, Any]:
        inputs = weights | exact | length_inputs(decoder, past, 1) | {decoder.tokens: batch.tokens[None]}
        return model.trunk(weights, (padded,), batch)[0], evaluate(decoder.graph, inputs)[decoder.logits]

    one, position = jnp.ones(1, jnp.int32), jnp.full(1, past, jnp.int32)
    with jax.enable_x64(False):
        logits = both(model.load_weights(), exact, padded, Batch(one, position, one, position, ()))
    return _compare(decoder, model, *(np.asarray(x, np.float32).reshape(1, -1) for x in logits))


def _compare(decoder: Decoder, model: Model, found: np.ndarray, expected: np.ndarray) -> Verification:
    types = [model.dtype, *(port.dtype for port in decoder.carried)]
    tolerance = max(TOLERANCES.get(dtype.name, 0.0) for dtype in types)
    error, same = np.abs(found - expected).max(), (found.argmax(-1) == expected.argmax(-1)).sum()
    return Verification(len(expected), float(error), tolerance * float(np.ptp(expected)), int(same))


def _made_up_memory(decoder: Decoder) -> dict[str, np.ndarray]:
    """Noise for each input that an encoder would give, and their mask."""
    rows, noise = memory_rows(decoder, MEMORY_ROWS), np.random.default_rng(0).standard_normal
    memory = {port.input: noise([size or rows for size in port.shape]).astype(port.dtype) for port in decoder.memory}
    return memory | memory_mask(decoder, rows)


def _uncached(decoder: Decoder, tokens: np.ndarray, memory: dict[str, np.ndarray]) -> np.ndarray:
    fixed = length_inputs(decoder, 0, len(tokens)) | memory
    fixed |= {port.input: np.zeros([size or 0 for size in port.shape], port.dtype) for port in decoder.carried}
    graph = decoder.graph.pruned([decoder.logits])
    run = jax.jit(lambda weights, ids: evaluate(graph, weights | fixed | {decoder.tokens: ids})[decoder.logits])
    logits = np.asarray(run(load_weights(split_weights(graph)), tokens[None]), np.float32)
    return logits.reshape(-1, logits.shape[-1])


def _one_by_one(decoder: Decoder, tokens: np.ndarray, memory: dict[str, np.ndarray]) -> np.ndarray:
    graph = decoder.graph.pruned([decoder.logits, *(port.output for port in decoder.carried)])
    weights, logits = load_weights(split_weights(graph)), []
    past = {port.input: np.zeros([size or 0 for size in port.shape], port.dtype) for port in decoder.carried}
    for index, token in enumerate(tokens):
        fixed = length_inputs(decoder, index, 1) | memory
        run = jax.jit(lambda values, fixed=fixed: evaluate(graph, values | fixed))
        outputs = run(weights | past | {decoder.tokens: token.reshape(1, 1)})
        past = {port.input: outputs[port.output] for port in decoder.carried}
        logits.append(np.asarray(outputs[decoder.logits], np.float32).reshape(-1))
    return np.stack(logits)


def _cached(model: Model, tokens: np.ndarray, memory: dict[str, np.ndarray]) -> np.ndarray:
    pages = math.ceil(len(tokens) / PAGE_SIZE)
    rows = min(CHUNK, model.max_chunk or CHUNK)
    tables = tuple(jnp.arange(pages, dtype=jnp.int32)[None, ::-1] for _ in model.groups)
    weights, cache = model.load_weights(), model.make_cache([pages] * len(model.groups), PAGE_SIZE, 1)
    written = None
    if isinstance(model.memory, CrossKV):
        pool, written = _in_pages(model, model.memory, memory)
        cache = *cache[:-1], pool

    @jax.jit
    def step(weights: dict[str, jax.Array], cache: object, batch: Batch) -> tuple[jax.Array, object]:
        hidden, cache = model.trunk(weights, cache, batch)
        return model.head(weights, hidden), cache

    logits, start = [], 0
    while start < len(tokens):
        count = int(np.clip(len(tokens) - DECODED - start, 1, rows))
        positions = np.minimum(start + np.arange(rows, dtype=np.int32), start + count - 1)
        counts, cached = np.array([[count], [start]], np.int32)
        found, cache = step(weights, cache, Batch(tokens[positions], positions, counts, cached, tables, memory=written))
        logits.append(np.asarray(found)[:count])
        start += count
    return np.concatenate(logits)


def _in_pages(model: Model, store: CrossKV, memory: dict[str, np.ndarray]) -> tuple[Any, tuple[Any, Any]]:
    """A pool that holds `memory`, and `Batch.memory` for it."""
    by_rows = {port.cell: np.moveaxis(memory[port.input], port.sequence_axis, 0) for port in model.decoder.memory}
    rows = len(by_rows[store.cells[0][0]])
    pages = math.ceil(rows / PAGE_SIZE)
    runs = Runs(jnp.array([rows]), jnp.arange(pages)[None])
    pool = store.allocate(pages, PAGE_SIZE, model.backend, None)
    return store.write(pool, jax.tree.map(jnp.asarray, by_rows), runs, model.backend), (runs.table, runs.counts)
