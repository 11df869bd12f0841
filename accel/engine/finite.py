"""Finds the requests for which the model's values are not finite, so that each fails alone.

Attention gives a later token a weight of zero, and zero times NaN is NaN. So one bad token can spoil the earlier tokens
of its chunk, whose pages then no longer hold what their keys promise. Such pages must not be shared.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from accel.decoder import Model
from accel.workflow.served.rows import Outcome


def failed_chunks(hidden: Any, counts: jax.Array) -> jax.Array:
    """(slots,) whether the trunk gave NaN or infinity for any of a slot's `counts` packed tokens."""
    values = [x for x in jax.tree.leaves(hidden) if jnp.issubdtype(x.dtype, jnp.floating)]
    bad_rows = jnp.any(jnp.stack([~jnp.isfinite(x).reshape(len(x), -1).all(-1) for x in values]), 0)
    ends, row = jnp.cumsum(counts)[:, None], jnp.arange(len(bad_rows))
    owned = (row >= ends - counts[:, None]) & (row < ends)
    return jnp.any(owned & bad_rows, -1)


def failed_draws(logits: jax.Array, outcome: Outcome) -> jax.Array:
    """(rows,) whether the logit of the token that was drawn is not finite.

    That needs no pass over the logits. A NaN before the head makes all of them NaN, and a sampler always draws a +inf.
    """
    token = jnp.where(outcome.emits, outcome.token, outcome.fed)
    logit = jnp.take_along_axis(logits, token[:, None], 1, mode="clip")[:, 0]
    return ~jnp.isfinite(logit) & (outcome.emits | outcome.goes_on)


def not_finite_message(model: Model) -> str:
    """The cause of such a failure, and what to try."""
    advice = {
        "float16": "float16 overflows easily, so try dtype='bfloat16' or 'float32'",
        "bfloat16": "try the wider dtype='float32', and check the weights",
    }.get(model.dtype.name, "no dtype is wider, so check the weights")
    return f"the model gave values that are not finite (NaN or infinity) in {model.dtype.name}; {advice}"
