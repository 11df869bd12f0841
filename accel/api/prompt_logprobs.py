"""`SamplingParams.prompt_logprobs`. The host planner scores the prompts, and hands their pages on to the loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from accel.api.outputs import Logprob
from accel.api.params import SamplingParams
from accel.api.requests import Prompt
from accel.api.runtime import Runtime
from accel.engine import Stats
from accel.engine.planned.scoring import rank_spans
from accel.engine.planned.tree import Span
from accel.engine.sizes import MAX_LOGPROBS, ceil_div
from accel.engine.step import not_finite_message
from accel.errors import RequestError, UnsupportedError
from accel.package.adapters import Adapter
from accel_kernels import TopLogprobs

WINDOW_TOKENS = 1 << 17  # of the prompts that are scored together; each token will be a dict of Python objects


class Asking(Protocol):
    @property
    def prompt(self) -> Prompt: ...

    @property
    def params(self) -> SamplingParams: ...


T = TypeVar("T", bound=Asking)


class PromptScores(NamedTuple):
    logprobs: list[dict[int, Logprob] | None] | None = None
    error: str | None = None


def check_prompt_logprobs(runtime: Runtime, prompt: Prompt, params: SamplingParams, adapter: Adapter | None) -> None:
    if params.prompt_logprobs is None:
        return
    runtime.need_decoder_only("prompt_logprobs")
    if params.prompt_logprobs > (most := min(MAX_LOGPROBS, runtime.engine.model.vocab_size)):
        raise RequestError(f"{params.prompt_logprobs} prompt_logprobs were asked for, and the most is {most}")
    if prompt.media:
        raise UnsupportedError("prompt_logprobs cannot be given for a prompt with images")
    if adapter is not None:
        raise UnsupportedError("prompt_logprobs cannot be given with a lora_request")


class ScoredRuns(Generic[T]):
    """Cuts requests into runs for the loop, and pairs each with its prompt's scores. Finish a run before the next.

    A run ends with one window of scored prompts, so that no later window takes their pages before they are used.
    Requests of which none asks for scores are one run, and are not read ahead.
    """

    def __init__(self, runtime: Runtime, requests: Iterable[T]) -> None:
        self._runtime, self._source = runtime, iter(requests)
        self._next: T | None = None  # read, but too much for the last window
        self._stats = Stats()  # of the scoring, and of the finished runs

    def __iter__(self) -> Iterator[Iterator[tuple[T, PromptScores]]]:
        while True:
            yield self._run()
            if self._stats.steps or self._next is not None:
                self._stats.add(self._runtime.engine.stats)
                self._runtime.engine.stats = self._stats
            if self._next is None:
                return

    def _run(self) -> Iterator[tuple[T, PromptScores]]:
        while (request := self._take()) is not None:
            if request.params.prompt_logprobs is not None:
                yield from self._scored(self._window(request))
                return
            yield request, PromptScores()

    def _take(self) -> T | None:
        request, self._next = self._next, None
        return next(self._source, None) if request is None else request

    def _window(self, first: T) -> list[T]:
        """Requests whose prompts fit in half the pool, which leaves the rest for their outputs."""
        engine = self._runtime.engine
        size = engine.sizes.page_size
        free = [pages - pinned for pages, pinned in zip(engine.sizes.pages, engine.pinned, strict=False)]
        pages_left = min([WINDOW_TOKENS // size, *(pages // 2 for pages in free)])
        pages_left -= ceil_div(len(first.prompt.ids), size)
        window = [first]
        for request in self._source:
            pages_left -= ceil_div(len(request.prompt.ids), size)
            if pages_left < 0 or request.prompt.media:  # which may hold megabytes
                self._next = request
                break
            window.append(request)
        return window

    def _scored(self, window: Sequence[T]) -> Iterator[tuple[T, PromptScores]]:
        runtime = self._runtime
        prompts = [request.prompt.ids for request in window if request.params.prompt_logprobs is not None]
        spans = [Span(ids, 1) for ids in prompts if len(ids) > 1]
        ranked = TopLogprobs(np.empty(0), np.empty((0, 0)), np.empty((0, 1)))
        if spans:
            ranked = rank_spans(runtime.runner, spans, runtime.maker.shares_prefixes)
            own = runtime.engine.stats
            self._stats.add(Stats(own.calls, own.steps, own.computed_rows, own.live_rows, busy_slots=own.busy_slots))
        end = 0
        for request in window:
            if request.params.prompt_logprobs is None:
                yield request, PromptScores()
                continue
            rows = slice(end, end + len(request.prompt.ids) - 1)
            end = rows.stop
            yield request, _as_scores(runtime, request, TopLogprobs(*(column[rows] for column in ranked)))


def _as_scores(runtime: Runtime, request: Asking, ranked: TopLogprobs) -> PromptScores:
    """Nothing for the first token; for each other, itself and then the likeliest in its place."""
    if np.isnan(ranked.logprobs[:, 0]).any():
        return PromptScores(error=not_finite_message(runtime.engine.model))
    count = request.params.prompt_logprobs or 0
    ids = np.concatenate([request.prompt.ids[1:, None], ranked.ids[:, :count].astype(np.int32)], 1)
    texts: dict[int, str] = {}
    if request.params.detokenize and (tokenizer := runtime.maker.tokenizer) is not None:
        texts = {token: tokenizer.token_bytes(token).decode(errors="replace") for token in np.unique(ids).tolist()}
    logprobs: list[dict[int, Logprob] | None] = [None]
    for tokens, values, rank in zip(ids.tolist(), ranked.logprobs.tolist(), ranked.rank.tolist(), strict=True):
        entries = zip(tokens, values, [rank, *range(1, count + 1)], strict=False)
        logprobs.append({token: Logprob(value, place, texts.get(token)) for token, value, place in entries})
    return PromptScores(logprobs)
