"""The options of vLLM's `SamplingParams` that accel lacks, and that ask for nothing at some values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# Whatever their value, a finished result is the same.
_WITHOUT_EFFECT = ("output_kind", "skip_clone", "skip_reading_prefix_cache", "spaces_between_special_tokens")
_USUAL_VALUES: dict[str, tuple[Any, ...]] = {
    "early_stopping": (False,),
    "extra_args": ({},),
    "flat_logprobs": (False,),
    "length_penalty": (1,),
    "logits_processors": ([], ()),
    "use_beam_search": (False,),
}


def asking(options: Mapping[str, Any], n: Any) -> list[str]:
    """Those of `options`, none of which is ours, that ask for something. `n` is the number of samples."""
    usual = _USUAL_VALUES | {"best_of": (n,)}
    return [
        name
        for name, value in options.items()
        if not (value is None or name in _WITHOUT_EFFECT or value in usual.get(name, ()))
    ]
