"""The forms of a prompt, under vLLM's names. Each is a plain dict."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

__all__ = ["ExplicitEncoderDecoderPrompt", "PromptType", "SingletonPrompt", "TextPrompt", "TokensPrompt"]


class _Media(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None  # such as {"image": picture}
    mm_processor_kwargs: Mapping[str, Any] | None


class TextPrompt(_Media):
    """A prompt that is still to be tokenized."""

    prompt: str


class TokensPrompt(_Media):
    """A prompt of token ids, which are used as given."""

    prompt_token_ids: list[int]
    token_type_ids: NotRequired[list[int]]  # for an encoder that scores a pair


SingletonPrompt = str | list[int] | TextPrompt | TokensPrompt


class ExplicitEncoderDecoderPrompt(TypedDict):
    """What an encoder-decoder reads, and how its answer begins."""

    encoder_prompt: SingletonPrompt
    decoder_prompt: SingletonPrompt | None  # None for the model's own start
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]


PromptType = SingletonPrompt | ExplicitEncoderDecoderPrompt
