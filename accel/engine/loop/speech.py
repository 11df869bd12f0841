"""The rules for a speech model's logits: its opening tokens, the ones that it may not write, and timestamps.

Each rule follows from the request's own tokens, so it keeps no state, and holds after preemption or a wrong guess.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from accel.engine.loop.state import ANY_LANGUAGE
from accel.package.speech import SpeechTokens


def apply_rules(
    speech: SpeechTokens, header: Mapping[str, jax.Array], tokens: jax.Array, length: jax.Array, logits: jax.Array
) -> jax.Array:
    """`logits` with -inf for what may not follow the first `length` of each row's `tokens`."""
    ids = np.arange(logits.shape[1], dtype=np.int32)

    def among(listed: Iterable[int]) -> np.ndarray:
        return np.isin(ids, list(listed))

    opening = header["opening"]
    made = (length - header["prompt_len"])[:, None]
    written = made - (opening != -1).sum(1, keepdims=True)  # negative while the opening lasts
    forced = jnp.take_along_axis(opening, made, 1, mode="clip")
    is_opening = jnp.where(forced == ANY_LANGUAGE, among(speech.languages.values()), ids == forced)

    is_timed = (header["timestamps"][:, None] > 0) & (written >= 0)
    banned = among(speech.suppressed) | (among(speech.suppressed_at_first) & (written == 0))
    banned |= is_timed & _out_of_order(speech, ids, tokens, length[:, None], written)
    logits = jnp.where(jnp.where(written < 0, is_opening, ~banned), logits, -jnp.inf)

    first = speech.no_timestamps + 1
    others, times = logits[:, :first], logits[:, first:]
    is_time = jax.nn.logsumexp(times, 1, keepdims=True) > others.max(1, keepdims=True, initial=-jnp.inf)
    return jnp.where(is_timed & is_time & (ids < first), -jnp.inf, logits)


def _out_of_order(
    speech: SpeechTokens, ids: np.ndarray, tokens: jax.Array, length: jax.Array, written: jax.Array
) -> jax.Array:
    """What would break the form (timestamp, text, timestamp)..., in which time never goes back."""
    first = speech.no_timestamps + 1
    last, before = (jnp.take_along_axis(tokens, length - back, 1, mode="clip") for back in (1, 2))
    follows_time = (written >= 1) & (last >= first)
    has_closed = follows_time & (written >= 2) & (before < first)
    place = jnp.arange(tokens.shape[1])
    latest = jnp.where((place >= length - written) & (place < length), tokens, 0).max(1, keepdims=True)

    is_time = ids >= first
    too_late = ids > first + (len(ids) if speech.latest_first_timestamp is None else speech.latest_first_timestamp)
    banned = (ids == speech.no_timestamps) | ((written == 0) & (~is_time | too_late))
    banned |= jnp.where(has_closed, ids < speech.end, follows_time & is_time)
    return banned | (is_time & (ids < latest + ~has_closed))


def no_speech_logprob(speech: SpeechTokens, logits: jax.Array) -> jax.Array:
    """(rows,) from the logits before any rule. It means something only after the start token."""
    return logits[:, speech.no_speech] - jax.nn.logsumexp(logits, 1)
