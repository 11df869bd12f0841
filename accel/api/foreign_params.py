"""Sampling options of vLLM and transformers that accel lacks: which ask for nothing, and what to use for the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from accel.errors import UnsupportedError

# Whatever their value, a finished result is the same.
_WITHOUT_EFFECT = ("output_kind", "skip_clone", "skip_reading_prefix_cache", "spaces_between_special_tokens")
_BEAMS = "use llm.beam_search"
_PROCESSORS = "use logit_bias, bad_words, allowed_token_ids or structured_outputs, or llm.sequence to sample yourself"
# The values that ask for nothing, and our alternative.
_OTHERS: dict[str, tuple[tuple[Any, ...], str]] = {
    "best_of": ((), "use n with logprobs=0, and take the highest cumulative_logprob"),
    "use_beam_search": ((False,), _BEAMS),
    "length_penalty": ((1,), _BEAMS),
    "early_stopping": ((False,), _BEAMS),
    "num_beams": ((1,), _BEAMS),
    "logits_processors": (([], ()), _PROCESSORS),
    "extra_args": (({},), _PROCESSORS),
    "flat_logprobs": ((False,), "logprobs gives a list with a dict for each token"),
    "guided_decoding": ((), "use structured_outputs"),
    "max_new_tokens": ((), "use max_tokens"),
    "min_new_tokens": ((), "use min_tokens"),
    "num_return_sequences": ((), "use n"),
    "do_sample": ((), "temperature=0 is greedy, and any other samples"),
}


def check_foreign(options: Mapping[str, Any], n: Any) -> None:
    """Refuses those of `options`, none of which is ours, that ask for something. `n` is the number of samples."""
    refused = []
    for name, value in sorted(options.items()):
        neutral, advice = _OTHERS.get(name, ((), ""))
        if name == "best_of":
            neutral = (n,)
        is_neutral = isinstance(value, int | float | list | tuple | dict) and value in neutral
        if not (value is None or is_neutral or name in _WITHOUT_EFFECT):
            refused.append(f"{name} ({advice})" if advice else name)
    if refused:
        raise UnsupportedError(f"SamplingParams has no option {', '.join(refused)}")
