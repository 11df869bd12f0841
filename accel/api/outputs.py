"""Results, in vLLM's shapes."""

from __future__ import annotations

from dataclasses import dataclass, field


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
    finish_reason: str | None = None  # "stop" or "length"
    stop_reason: int | str | None = None  # the stop string or id that ended it; None for the model's own EOS

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str  # the request's index in its call
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True
    error: str | None = None  # why a request of a stream was refused; it then has no outputs
