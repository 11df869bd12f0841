"""The device's side of scoring: a loop over planned steps, and the head on just the rows that are scored."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import accel_kernels as kernels
from accel.decoder import Model, Packed
from accel.engine.settings import ceil_div
from accel_kernels.backend import on_cpu

LOGIT_BYTES = 1 << 25  # of the rows whose logits exist at one time, where the head cannot be taken in tiles


class Steps(NamedTuple):
    """The work of one device call. Every array but `count` has a leading axis of steps."""

    count: Any
    packed: Packed
    copies: tuple[Any, ...]  # for each group, (slots, 2): the source and destination of a page; padded with -1


class Scored(NamedTuple):
    logprob: Any  # of the target
    argmax: Any


class Compared(NamedTuple):
    logprob: Any
    argmax: Any
    other_logprob: Any
    other_argmax: Any
    divergence: Any  # KL(other || first), in nats


def run_steps(model: Model, weights: Any, cache: Any, steps: Steps) -> tuple[Any, Any]:
    """-> the trunk's rows, step after step, and the new cache."""
    capacity, rows = steps.packed.tokens.shape

    def step(index: Any, cache: Any) -> tuple[Any, Any]:
        packed, copies = jax.tree.map(lambda x: x[index], (steps.packed, steps.copies))
        if copies:
            cache = tuple(map(_copy_pages, cache, copies))
        return trunk(weights, cache, packed)

    def turn(index: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        hidden, cache = step(index, carry[1])
        return jax.tree.map(
            partial(lax.dynamic_update_slice_in_dim, start_index=index * rows, axis=0), carry[0], hidden
        ), cache

    trunk = jax.jit(model.trunk)  # traced once, for the shapes and for the loop
    shapes, _ = jax.eval_shape(step, 0, cache)
    hidden = jax.tree.map(lambda x: jnp.zeros((capacity * rows, *x.shape[1:]), x.dtype), shapes)
    return lax.fori_loop(0, steps.count, turn, (hidden, cache))


def _copy_pages(pool: kernels.KVPool, copies: jax.Array) -> kernels.KVPool:
    """A few pages a turn. Each turn reads those of the next: to read and write in one operation would copy the pool."""
    together, (layers, pages) = 1 if on_cpu() else 32, pool.k.shape[:2]
    copies = jnp.pad(copies, ((0, 2 * together), (0, 0)), constant_values=-1)

    def places(turn: Any, side: int) -> tuple[jax.Array, jax.Array]:
        page = lax.dynamic_slice_in_dim(copies[:, side], turn * together, together)
        return jnp.arange(layers)[:, None], jnp.where(page < 0, pages, page)

    def read(turn: Any, halves: Any) -> Any:
        return [half.at[places(turn, 0)].get(mode="clip") for half in halves]

    def turn(index: jax.Array, carry: Any) -> Any:
        halves = [half.at[places(index, 1)].set(held, mode="drop") for half, held in zip(*carry, strict=True)]
        return halves, read(index + 1, halves)

    turns = ((copies[:, 0] >= 0).sum() + together - 1) // together
    (k, v), _ = lax.fori_loop(0, turns, turn, ([pool.k, pool.v], read(0, (pool.k, pool.v))))
    return replace(pool, k=k, v=v)


def score_rows(model: Model, weights: Any, hidden: Any, rows: jax.Array, targets: jax.Array) -> Scored:
    """Scores `targets[i]` after row `rows[i]` of the trunk, without the logits of all the rows at once."""
    tiled = model.mesh is None and hasattr(model, "head_product")  # XLA cannot partition the kernel
    if product := tiled and model.head_product(weights, _pick(hidden, rows)):  # type: ignore[attr-defined]
        x, matrix, bias = product
        result = kernels.token_logprobs(
            x.astype(matrix.dtype), matrix, targets, bias, vocabulary_axis=1, backend=model.backend
        )
        return Scored(result.logprob, result.argmax)

    def block(rows: jax.Array, targets: jax.Array) -> Scored:
        return _read(_log_softmax(model, weights, hidden, rows), targets)

    return _in_blocks(block, model.vocab_size, rows, targets)


def compare_rows(models: tuple[Model, Model], weights: Any, hidden: Any, rows: jax.Array, targets: jax.Array) -> Any:
    """As `score_rows`, for two models; `weights` and `hidden` are pairs too."""

    def block(rows: jax.Array, targets: jax.Array) -> Compared:
        own, other = map(partial(_log_softmax, rows=rows), models, weights, hidden)
        divergence = jnp.where(jnp.isneginf(other), 0, jnp.exp(other) * (other - own)).sum(-1)
        return Compared(*_read(own, targets), *_read(other, targets), jnp.maximum(divergence, 0))

    return _in_blocks(block, models[0].vocab_size, rows, targets)


def _pick(hidden: Any, rows: jax.Array) -> Any:
    return jax.tree.map(lambda x: x[rows], hidden)


def _log_softmax(model: Model, weights: Any, hidden: Any, rows: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(model.head(weights, _pick(hidden, rows)))


def _read(logprobs: jax.Array, targets: jax.Array) -> Scored:
    return Scored(jnp.take_along_axis(logprobs, targets[:, None], 1)[:, 0], lax.argmax(logprobs, 1, jnp.int32))


def _in_blocks(function: Any, vocab_size: int, rows: jax.Array, targets: jax.Array) -> Any:
    blocks = ceil_div(len(rows), max(LOGIT_BYTES // (4 * vocab_size), 1))
    padded = [jnp.pad(x, (0, -len(x) % blocks)).reshape(blocks, -1) for x in (rows, targets)]
    results = lax.map(jax.checkpoint(lambda pair: function(*pair)), padded)  # a gradient keeps no logits either
    return jax.tree.map(lambda x: x.reshape(-1)[: len(rows)], results)
