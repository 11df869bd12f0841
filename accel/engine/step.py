"""One forward pass. Every driver calls the model through `run_model`."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from accel.model import Batch, Model
from accel_kernels.ragged import running_total


class StepOutput(NamedTuple):
    cache: Any
    hidden: Any  # the trunk's rows, for a head that runs later
    logits: Any  # of the batch's `logit_rows`, if it has any
    named: Any  # the model's named outputs, by name
    failed: Any  # (slots,) whether a slot's pages may hold values that are not finite


def run_model(model: Model, weights: Any, cache: Any, batch: Batch, decoding: bool = False) -> StepOutput:
    """Runs the trunk on a batch, and the head on its `logit_rows`. `decoding` promises one token a slot at most."""
    hidden, cache = model.trunk(weights, cache, batch, decoding)
    failed = jnp.zeros(len(batch.counts), bool)
    if model.can_share and not decoding:  # otherwise the logits tell all
        failed = _failed_chunks(hidden, batch.counts)
    logits = None
    if batch.logit_rows is not None:
        logits = model.head(weights, pick_rows(hidden, batch.logit_rows), batch.num_logits)
    return StepOutput(cache, hidden, logits, model.named_outputs(weights, hidden), failed)


def pick_rows(hidden: Any, rows: jax.Array) -> Any:
    return jax.tree.map(lambda x: x[rows], hidden)


def _failed_chunks(hidden: Any, counts: jax.Array) -> jax.Array:
    """(slots,) whether the trunk gave NaN or infinity for any of a slot's tokens.

    Attention gives a later token a weight of zero, and zero times NaN is NaN. So one bad token can spoil the earlier
    tokens of its chunk, whose pages then no longer hold what their keys promise. Such pages must not be shared.
    """
    values = [x for x in jax.tree.leaves(hidden) if jnp.issubdtype(x.dtype, jnp.floating)]
    bad_rows = jnp.any(jnp.stack([~jnp.isfinite(x).reshape(len(x), -1).all(-1) for x in values]), 0)
    ends = running_total(counts)[:, None]
    row = jnp.arange(len(bad_rows))
    owned = (row >= ends - counts[:, None]) & (row < ends)
    return jnp.any(owned & bad_rows, -1)


def not_finite_message(model: Model) -> str:
    """The cause of such a failure, and what to try."""
    advice = {
        "float16": "float16 overflows easily, so try dtype='bfloat16' or 'float32'",
        "bfloat16": "try the wider dtype='float32', and check the weights",
    }.get(model.dtype.name, "no dtype is wider, so check the weights")
    return f"the model gave values that are not finite (NaN or infinity) in {model.dtype.name}; {advice}"
