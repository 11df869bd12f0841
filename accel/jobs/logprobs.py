"""Log-probabilities in the two shapes of OpenAI's responses."""

from __future__ import annotations

import codecs
from functools import cache
from typing import Any

from accel.api.outputs import CompletionOutput, Logprob
from accel.api.params import SamplingParams
from accel.text import Tokenizer

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_CONTINUATION_BYTES = range(0x80, 0xC0)  # those that go on with a character in UTF-8


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._is_special = cache(self._is_left_out_of_text)

    def for_chat(self, output: CompletionOutput, params: SamplingParams) -> dict[str, Any] | None:
        """An entry for each token. The `bytes` of the entries, joined, spell the message."""
        if output.logprobs is None:
            return None

        def entry(token: int, logprob: Logprob) -> dict[str, Any]:
            data = self._bytes_in_text(token, params)
            return {"token": logprob.decoded_token or "", "logprob": _finite(logprob), "bytes": list(data) or None}

        content = []
        for token, step in zip(output.token_ids, output.logprobs, strict=True):
            alternatives = [entry(*other) for other in _likeliest_first(step)[: params.logprobs]]
            content.append({**entry(token, step[token]), "top_logprobs": alternatives})
        return {"content": content, "refusal": None}

    def for_completion(self, output: CompletionOutput, params: SamplingParams) -> dict[str, Any] | None:
        """Parallel lists. The alternatives include the chosen token, and of those with one text the likeliest stays."""
        if output.logprobs is None:
            return None
        steps = list(zip(output.token_ids, output.logprobs, strict=True))
        return {
            "tokens": [self._spelling(token) for token, _ in steps],
            "token_logprobs": [_finite(step[token]) for token, step in steps],
            "text_offset": _offsets([self._bytes_in_text(token, params) for token, _ in steps], output.text),
            "top_logprobs": [
                {self._spelling(token): _finite(logprob) for token, logprob in reversed(_likeliest_first(step))}
                for _, step in steps
            ],
        }

    def _spelling(self, token: int) -> str:
        r"""A token's text. Part of a character is written as `bytes:\xe2\x80`, which keeps such tokens apart."""
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _bytes(self, token: int) -> bytes:
        return b"" if self._tokenizer is None else self._tokenizer.token_bytes(token)

    def _bytes_in_text(self, token: int, params: SamplingParams) -> bytes:
        return b"" if params.skip_special_tokens and self._is_special(token) else self._bytes(token)

    def _is_left_out_of_text(self, token: int) -> bool:
        tokenizer = self._tokenizer
        return tokenizer is not None and tokenizer.decode(token, skip_special_tokens=True) != tokenizer.decode(token)


def for_prompt(steps: list[dict[int, Logprob] | None]) -> list[Any]:
    """vLLM's `prompt_logprobs`: null for the first token, and for each other its id and the alternatives'."""

    def entry(logprob: Logprob) -> dict[str, Any]:
        return {"logprob": _finite(logprob), "rank": logprob.rank, "decoded_token": logprob.decoded_token}

    return [step and {str(token): entry(logprob) for token, logprob in step.items()} for step in steps]


def _offsets(pieces: list[bytes], text: str) -> list[int]:
    """The character of `text` in which each piece begins. One that a stop cut off begins at the end."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offsets, position = [], 0
    whole = b"".join(pieces).decode(errors="replace")
    if whole.startswith(" ") and not whole.startswith(text):  # a decoder may strip the space that opens a document
        position = -1
    for piece in pieces:
        if piece and piece[0] not in _CONTINUATION_BYTES:
            position += len(decoder.decode(b"", final=True))  # a character that was left unfinished
        offsets.append(min(max(position, 0), len(text)))
        position += len(decoder.decode(piece))
    return offsets


def _likeliest_first(step: dict[int, Logprob]) -> list[tuple[int, Logprob]]:
    return sorted(step.items(), key=lambda item: -item[1].logprob)


def _finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _LEAST_LOGPROB)
