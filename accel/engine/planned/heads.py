"""Heads for scoring. They take rows of the trunk, and never hold the logits of all those rows at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import accel_kernels as kernels
from accel.engine.sizes import MAX_LOGPROBS, ceil_div
from accel.engine.step import pick_rows
from accel.model import Model

LOGIT_BYTES = 1 << 25  # of the rows whose logits exist at one time, where the head cannot be taken in tiles


class Scored(NamedTuple):
    logprob: Any  # of the target
    argmax: Any


class Compared(NamedTuple):
    logprob: Any
    argmax: Any
    other_logprob: Any
    other_argmax: Any
    divergence: Any  # KL(other || first), in nats


def score_rows(model: Model, weights: Any, hidden: Any, targets: jax.Array) -> Scored:
    """Scores `targets[i]` after row i of `hidden`."""
    product = model.head_product(weights, hidden) if model.mesh is None else None  # XLA cannot partition the kernel
    if product is not None:
        x, matrix, bias = product
        x = x.astype(matrix.dtype)
        result = kernels.token_logprobs(x, matrix, targets, bias, vocabulary_axis=1, backend=model.backend)
        return Scored(result.logprob, result.argmax)

    def block(hidden: Any, targets: jax.Array) -> Scored:
        return _read(jax.nn.log_softmax(model.head(weights, hidden)), targets)

    return _in_blocks(block, model.vocab_size, hidden, targets)


def choice_rows(model: Model, weights: Any, hidden: Any, targets: jax.Array) -> jax.Array:
    """The log-probability of each of `targets`, which has equally many for each row of `hidden`, row after row."""
    targets = targets.reshape(len(jax.tree.leaves(hidden)[0]), -1)
    product = model.head_product(weights, hidden) if model.mesh is None else None
    if product is not None:
        x, matrix, bias = product
        x = x.astype(matrix.dtype)
        first = kernels.token_logprobs(x, matrix, targets[:, 0], bias, vocabulary_axis=1, backend=model.backend)
        logits = (x.astype(jnp.float32).T[:, :, None] * matrix[:, targets]).sum(0)
        logits += 0 if bias is None else bias[targets]
        return (logits - first.logsumexp[:, None]).reshape(-1)

    def block(hidden: Any, targets: jax.Array) -> jax.Array:
        return jnp.take_along_axis(jax.nn.log_softmax(model.head(weights, hidden)), targets, 1)

    return _in_blocks(block, model.vocab_size, hidden, targets).reshape(-1)


def rank_rows(model: Model, weights: Any, hidden: Any, targets: jax.Array) -> kernels.TopLogprobs:
    """The log-probability and rank of `targets[i]` after row i, and the likeliest tokens there."""

    def block(hidden: Any, targets: jax.Array) -> kernels.TopLogprobs:
        logprobs = jax.nn.log_softmax(model.head(weights, hidden))
        chosen = jnp.take_along_axis(logprobs, targets[:, None], 1)
        best, ids = lax.top_k(logprobs, min(MAX_LOGPROBS, model.vocab_size))
        rank = 1 + (logprobs > chosen).sum(1, dtype=jnp.int32)
        return kernels.TopLogprobs(rank, ids, jnp.concatenate([chosen, best], 1))

    return _in_blocks(block, model.vocab_size, hidden, targets)


def compare_rows(models: tuple[Model, Model], weights: Any, hidden: Any, targets: jax.Array) -> Compared:
    """As `score_rows`, for two models; `weights` and `hidden` are pairs too."""

    def block(hidden: Any, targets: jax.Array) -> Compared:
        own, other = (jax.nn.log_softmax(models[i].head(weights[i], hidden[i])) for i in range(2))
        divergence = jnp.where(jnp.isneginf(other), 0, jnp.exp(other) * (other - own)).sum(-1)
        return Compared(*_read(own, targets), *_read(other, targets), jnp.maximum(divergence, 0))

    return _in_blocks(block, models[0].vocab_size, hidden, targets)


def _read(logprobs: jax.Array, targets: jax.Array) -> Scored:
    return Scored(jnp.take_along_axis(logprobs, targets[:, None], 1)[:, 0], lax.argmax(logprobs, 1, jnp.int32))


def _in_blocks(function: Callable[[Any, jax.Array], Any], vocab_size: int, hidden: Any, targets: jax.Array) -> Any:
    count = len(targets)
    blocks = ceil_div(count, max(LOGIT_BYTES // (4 * vocab_size), 1))
    rows = jnp.pad(jnp.arange(count), (0, -count % blocks)).reshape(blocks, -1)
    block = jax.checkpoint(lambda rows: function(pick_rows(hidden, rows), targets[rows]))  # a gradient keeps no logits
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], lax.map(block, rows))
