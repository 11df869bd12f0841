"""What the slots' requests ask of the logit processors, in the form that the kernels take."""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax

from accel.engine.loop.state import Slots
from accel.engine.sizes import MAX_LOGIT_BIAS
from accel_kernels import Processors


def processors_of(slots: Slots) -> Processors:
    """Called once a round. A step changes only what `as_of_now` brings up to date."""
    header = slots.header
    is_given = jnp.arange(MAX_LOGIT_BIAS) < header["bias_len"][:, None]
    return Processors(
        tokens=slots.tokens[:, :0],
        lengths=slots.num_tokens,
        prompt_lengths=header["prompt_len"],
        repetition_penalty=header["repetition_penalty"],
        presence_penalty=header["presence_penalty"],
        frequency_penalty=header["frequency_penalty"],
        bias_ids=jnp.where(is_given, slots.bias[..., 0], -1),
        bias=lax.bitcast_convert_type(slots.bias[..., 1], jnp.float32),
        min_tokens=header["min_tokens"],
        stop_ids=header["stop_ids"],
        automaton=header["constraint"],
        state=slots.constraint_state,
        alternatives=header["logprobs"],
    )


def as_of_now(processors: Processors, slots: Slots) -> Processors:
    return processors._replace(tokens=slots.tokens, lengths=slots.num_tokens, state=slots.constraint_state)
