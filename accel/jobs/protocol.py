"""The request fields of OpenAI's API and of vLLM's extension of it that accel does not act on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"

# Whatever their value, these leave the answer as it is.
_WITHOUT_EFFECT = {
    *("model", "user", "metadata", "safety_identifier", "request_id", "store"),  # labels and logging
    *("service_tier", "priority", "prediction"),  # how soon it comes
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt"),
    *("parallel_tool_calls", "stream_options"),  # of `tools` and `stream`, which are refused themselves
}
# Not implemented, each with the values that ask for nothing. Null never asks for anything.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "verbosity": ("medium",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "detokenize": (True,),
    "documents": ([],),
    "include_reasoning": (True,),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "vllm_xargs": ({},),
}


def what_is_asked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `given` that ask for something."""
    neutral = _NEUTRAL | {"best_of": (1, given.get("n"))}
    return {
        name: value
        for name, value in given.items()
        if name not in _WITHOUT_EFFECT and value not in neutral.get(name, ())
    }
