"""Results, in vLLM's shapes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Logprob:
    """Of the model's own distribution, before penalties and temperature. The likeliest token has rank 1."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None  # its text after other text; part of a character shows as U+FFFD


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # a final stop token included
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: itself first, then the best alternatives
    finish_reason: str | None = None  # "stop", "length" or "error"
    stop_reason: int | str | None = None  # the stop string or id that ended it; None for the model's own EOS
    reasoning: str | None = field(default=None, kw_only=True)  # what a thinking model wrote before its answer
    tool_calls: list[dict[str, Any]] = field(default_factory=list, kw_only=True)  # in OpenAI's shape

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str  # the request's index in its call
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True
    error: str | None = None  # why it failed as it ran, or why a stream refused it; a refused one has no outputs
    prompt_logprobs: list[dict[int, Logprob] | None] | None = field(default=None, kw_only=True)  # the first is None


@dataclass(slots=True)
class Seq2SeqOutput(RequestOutput):
    """Of a model whose encoder reads the text. `prompt_token_ids` are the decoder's."""

    encoder_prompt: str | None = None
    encoder_prompt_token_ids: list[int] = field(default_factory=list)


def warn_of_errors(what: str, errors: Sequence[str | None]) -> None:
    """Logs one line for the items of a call that failed, since a caller may not look at each one's `error`."""
    failed = [index for index, error in enumerate(errors) if error]
    if failed:
        others = f" (and {len(failed) - 1:,} more)" if len(failed) > 1 else ""
        log.warning("%s %d%s: %s", what, failed[0], others, errors[failed[0]])
