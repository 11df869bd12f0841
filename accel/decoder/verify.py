"""Compares a model's cached forward pass with one uncached pass of the graph as written."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from accel.decoder.model import Model, Packed
from accel.decoder.probe import length_inputs
from accel.package import Decoder
from accel.tracer import evaluate, split_weights

PAGE_SIZE, CHUNK, DECODED = 16, 16, 4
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
        expected = _uncached(decoder, tokens)
        found = _cached(model, tokens)[-len(expected) :]  # a graph may give the last position alone
    expected = expected[:, : model.vocab_size]
    types = [model.dtype, *(port.dtype for port in decoder.caches)]
    tolerance = max(TOLERANCES.get(dtype.name, 0.0) for dtype in types)
    error, same = np.abs(found - expected).max(), (found.argmax(-1) == expected.argmax(-1)).sum()
    return Verification(len(expected), float(error), tolerance * float(np.ptp(expected)), int(same))


def _uncached(decoder: Decoder, tokens: np.ndarray) -> np.ndarray:
    fixed = length_inputs(decoder, 0, len(tokens))
    fixed |= {port.input: np.zeros([size or 0 for size in port.shape], port.dtype) for port in decoder.caches}
    graph = decoder.graph.pruned([decoder.logits])
    run = jax.jit(lambda weights, ids: evaluate(graph, weights | fixed | {decoder.tokens: ids})[decoder.logits])
    logits = np.asarray(run(split_weights(graph), tokens[None]), np.float32)
    return logits.reshape(-1, logits.shape[-1])


def _cached(model: Model, tokens: np.ndarray) -> np.ndarray:
    pages, rows = -(-len(tokens) // PAGE_SIZE), min(CHUNK, model.max_chunk or CHUNK)
    tables = tuple(jnp.arange(pages, dtype=jnp.int32)[None, ::-1] for _ in model.groups)
    weights, cache = model.load_weights(), model.make_cache([pages] * len(model.groups), PAGE_SIZE, 1)

    @jax.jit
    def step(weights: dict[str, jax.Array], cache: object, packed: Packed) -> tuple[jax.Array, object]:
        hidden, cache = model.trunk(weights, cache, packed)
        return model.head(weights, hidden), cache

    logits, start = [], 0
    while start < len(tokens):
        count = int(np.clip(len(tokens) - DECODED - start, 1, rows))
        positions = np.minimum(start + np.arange(rows, dtype=np.int32), start + count - 1)
        lengths = jnp.array([count], jnp.int32), jnp.array([start], jnp.int32)
        found, cache = step(
            weights, cache, Packed(jnp.asarray(tokens[positions]), jnp.asarray(positions), *lengths, tables)
        )
        logits.append(np.asarray(found)[:count])
        start += count
    return np.concatenate(logits)
