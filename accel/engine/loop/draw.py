"""From logits to the next token: logit processors, the sampler and the rest of each row's workflow."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import accel_kernels as kernels
from accel.engine.loop.logits import as_of_now
from accel.engine.loop.speech import apply_rules, no_speech_logprob
from accel.engine.loop.state import HEADER, NOT_FINITE, Log, Slots
from accel.engine.sizes import MAX_LOGPROBS
from accel.model import Model
from accel.model.ops.base import on_every_device
from accel.workflow.served import RowProgram, RowState
from accel.workflow.served.rows import Outcome


class Drawn(NamedTuple):
    """What became of each row of logits."""

    num_tokens: jax.Array  # of its request, before this one
    fed: jax.Array  # the token for the model's next call...
    goes_on: jax.Array  # ...if there is one
    failed: jax.Array
    constraint_state: jax.Array
    row: RowState
    log: Log


def draw(
    model: Model,
    program: RowProgram,
    processors: kernels.Processors,
    constraints: kernels.Constraints,
    slots: Slots,
    logits: jax.Array,
    picked: jax.Array,
) -> Drawn:
    """Hands row r's logits to slot `picked[r]`, unless that is -1."""

    def kernel(function: Any) -> Any:
        return on_every_device(partial(function, backend=model.backend), model.mesh)

    live = picked >= 0
    request = slots.request[picked]
    num_tokens = slots.num_tokens[picked]
    header = HEADER.unpack(request)
    prompts = prompts_of(slots.tokens[picked], header["prompt_len"])
    row = jax.tree.map(lambda x: x[picked], slots.row)

    speech = model.decoder.speech
    if speech is not None:
        silence = no_speech_logprob(speech, logits)
        logits = apply_rules(speech, header, slots.tokens[picked], num_tokens, logits)
    logits, raw = kernel(kernels.process_logits)(logits, picked, as_of_now(processors, slots), constraints)
    row, outcome = program.advance(kernel(_sample), live, request[:, HEADER.size :], prompts, row, logits)
    scores = kernel(partial(kernels.top_logprobs, most=MAX_LOGPROBS))(raw, outcome.token)
    if speech is not None:  # where a request has not asked for that alternative
        last = jnp.where(header["logprobs"] < MAX_LOGPROBS, silence, scores.logprobs[:, -1])
        scores = scores._replace(logprobs=scores.logprobs.at[:, -1].set(last))
    failed = slots.failed[picked] | _failed_draws(logits, outcome)
    goes_on = outcome.goes_on & (num_tokens < header["limit"]) & ~failed

    token = jnp.where(outcome.emits, outcome.token, -1)
    trips = jnp.where(goes_on, -1, row.trips)
    events = [jnp.where(live, slots.request_id[picked], -1), jnp.where(failed, NOT_FINITE, token), trips]
    words = scores.rank[:, None], scores.ids, lax.bitcast_convert_type(scores.logprobs, jnp.int32)
    state = constraint_after(constraints, header, slots.constraint_state[picked], num_tokens, outcome)
    log = Log(jnp.stack(events, -1), jnp.concatenate(words, -1))
    return Drawn(num_tokens, outcome.fed, goes_on, failed, state, row, log)


def commit(slots: Slots, drawn: Drawn, picked: jax.Array, row_of: jax.Array) -> Slots:
    """Slot `picked[r]` takes the results of row r. `row_of` is the inverse; both have -1 for none."""

    def update(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where((row_of >= 0).reshape(-1, *[1] * (old.ndim - 1)), new[row_of], old)

    fed_slot = jnp.where((picked >= 0) & drawn.goes_on, picked, len(row_of))
    return slots._replace(
        tokens=slots.tokens.at[fed_slot, drawn.num_tokens].set(drawn.fed, mode="drop"),
        num_tokens=update(drawn.num_tokens + drawn.goes_on, slots.num_tokens),
        done=update(~drawn.goes_on, slots.done),
        failed=update(drawn.failed, slots.failed),
        constraint_state=update(drawn.constraint_state, slots.constraint_state),
        row=jax.tree.map(update, drawn.row, slots.row),
    )


def prompts_of(tokens: jax.Array, prompt_lens: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(tokens.shape[1]) < prompt_lens[:, None], tokens, 0)


def constraint_after(
    constraints: kernels.Constraints,
    header: Mapping[str, jax.Array],
    state: jax.Array,
    num_tokens: jax.Array,
    outcome: Outcome,
) -> jax.Array:
    """The state after the token that follows `num_tokens`. Reasoning that has spent its budget must now end."""
    state = jnp.where(outcome.emits, constraints.after(header["constraint"], state, outcome.token), state)
    is_thinking = (state >= 0) & (state < header["thinking_states"])
    return jnp.where(is_thinking & (num_tokens + 1 >= header["thinking_end"]), header["thinking_states"], state)


def _sample(logits: jax.Array, *settings: jax.Array, backend: kernels.Backend) -> jax.Array:
    names = "temperature", "top_k", "top_p", "min_p", "seed", "counter"
    return kernels.sample(logits, **dict(zip(names, settings, strict=True)), backend=backend)


def _failed_draws(logits: jax.Array, outcome: Outcome) -> jax.Array:
    """(rows,) whether the logit of the token that was drawn is not finite.

    That needs no pass over the logits. A NaN before the head makes all of them NaN, and a sampler always draws a +inf.
    """
    token = jnp.where(outcome.emits, outcome.token, outcome.fed)
    logit = jnp.take_along_axis(logits, token[:, None], 1, mode="clip")[:, 0]
    return ~jnp.isfinite(logit) & (outcome.emits | outcome.goes_on)
