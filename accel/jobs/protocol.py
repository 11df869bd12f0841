"""The URLs of OpenAI's API and of vLLM's extension of it, and the request fields that accel does not act on."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from accel.errors import UnsupportedError

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
TRANSCRIPTION_URL, TRANSLATION_URL = "/v1/audio/transcriptions", "/v1/audio/translations"
EMBEDDING_URL, CLASSIFY_URL = "/v1/embeddings", "/classify"
RERANK_URLS = "/rerank", "/v1/rerank", "/v2/rerank"
SCORE_URLS = "/score", "/v1/score"
URLS = (
    *(CHAT_URL, COMPLETION_URL, TRANSCRIPTION_URL, TRANSLATION_URL),
    *(EMBEDDING_URL, CLASSIFY_URL, *RERANK_URLS, *SCORE_URLS),
)

# Whatever their value, these leave the answer as it is.
_WITHOUT_EFFECT = {
    *("model", "user", "metadata", "safety_identifier", "request_id", "store"),  # labels and logging
    *("service_tier", "priority", "prediction"),  # how soon it comes
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt"),
    *("parallel_tool_calls", "stream_options"),  # without `tools` or `stream`
}
# The values of a field that ask for nothing, whether or not it is implemented. Nor does null.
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
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "vllm_xargs": ({},),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "return_documents": (True,),
    "include": ([],),
    "timestamp_granularities": ([], ["segment"]),
    "timestamp_granularities[]": ([], ["segment"]),
}


def what_is_asked(given: Mapping[str, Any], implemented: Collection[str]) -> dict[str, Any]:
    """The fields of `given` that ask for something. One that is not `implemented` is refused."""
    neutral = _NEUTRAL | {"best_of": (1, given.get("n"))}
    asked = {
        name: _integer_if_whole(value)
        for name, value in given.items()
        if name not in _WITHOUT_EFFECT and value not in neutral.get(name, ())
    }
    if unknown := [name for name in asked if name not in implemented]:
        raise UnsupportedError(f"the request field {', '.join(sorted(unknown)):.200} is not implemented")
    return asked


def _integer_if_whole(value: Any) -> Any:
    """16.0 is 16: pandas turns a column of integers with gaps into floats."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value
