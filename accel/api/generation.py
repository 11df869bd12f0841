"""From prompts and their settings to results: checks them, runs their requests, and gathers the samples."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from accel.api.completion import Completion
from accel.api.outputs import CompletionOutput, RequestOutput, Seq2SeqOutput, warn_of_errors
from accel.api.params import SamplingParams, from_config
from accel.api.progress import progress_bar
from accel.api.prompt_logprobs import PromptScores, ScoredRuns, check_prompt_logprobs
from accel.api.prompts import Parts, each_prompt, parts_of
from accel.api.requests import Prompt
from accel.api.runtime import Runtime
from accel.engine import Request, run_requests
from accel.errors import AccelError, RequestError, naming
from accel.package.adapters import Adapter

REFUSAL_BACKLOG = 1024


class _Checked(NamedTuple):
    index: int  # type: ignore[assignment]
    text: str | None
    prompt: Prompt
    params: SamplingParams
    max_tokens: int
    adapter: Adapter | None


@dataclass(frozen=True)
class Generation:
    """What `LLM.generate`, `chat` and `stream` do once they have the engine's turn."""

    runtime: Runtime
    seeds: random.Random  # for requests that bring none

    def generate(
        self, prompts: list[Parts], params: Any, loras: Any, use_tqdm: bool, add_special_tokens: bool
    ) -> list[RequestOutput]:
        params = from_config(self.runtime.package.generation) if params is None else params
        if not isinstance(params, Sequence):
            self.runtime.maker.check_params(params)
        elif len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(params)} sampling_params")
        adapters = self._adapter_of_each(loras, len(prompts))
        plain = ((index, parts.content) for index, parts in enumerate(prompts) if not parts.media)
        texts = {index: content for index, content in plain if isinstance(content, str) and content}
        encoded = {}
        if texts:
            tokenizer = self.runtime.maker.need_tokenizer("text")
            ids = tokenizer.encode_batch([texts.get(i, "") for i in range(len(prompts))], add_special_tokens)
            encoded = {index: ids[index] for index in texts}
        checked = []
        for index, parts in enumerate(prompts):
            with naming(f"prompt {index}"):
                own = params[index] if isinstance(params, Sequence) else params
                if own is not params:
                    self.runtime.maker.check_params(own)
                tokenized = parts._replace(content=encoded.pop(index, parts.content))
                prompt = self._read(tokenized, own, add_special_tokens)
                checked.append(self._check(index, parts.content, prompt, own, adapters[index]))
        checked.sort(key=lambda request: request.adapter.digest if request.adapter else b"")  # each is loaded once
        results = sorted(self._results(checked, len(checked), use_tqdm), key=lambda result: int(result.request_id))
        warn_of_errors("prompt", [result.error for result in results])
        return results

    def stream(
        self, prompts: Iterable[Any], sampling_params: SamplingParams | None, use_tqdm: bool
    ) -> Iterator[RequestOutput]:
        self.runtime.settle_pages()
        default = sampling_params or from_config(self.runtime.package.generation)
        source = enumerate(self.runtime.engine.turn.outside(each_prompt(prompts)))
        refused = deque[RequestOutput]()

        def checked() -> Iterator[_Checked]:
            for index, item in source:
                has_params = isinstance(item, tuple) and len(item) in (2, 3) and isinstance(item[1], SamplingParams)
                given: tuple[Any, ...] = item if has_params else (item, default)
                prompt, params, lora = given[0], given[1], given[2] if len(given) == 3 else None
                try:
                    self.runtime.maker.check_params(params)
                    parts, adapter = parts_of(prompt), self.runtime.adapters.adapter(lora)
                    request = self._check(index, parts.content, self._read(parts, params), replace(params), adapter)
                except AccelError as error:
                    text = prompt if isinstance(prompt, str) else None
                    refused.append(RequestOutput(str(index), text, [], [], error=str(error)))
                    if len(refused) == REFUSAL_BACKLOG:
                        return
                else:
                    yield request
            exhausted.append(True)

        exhausted: list[bool] = []
        while not exhausted:
            for result in self._results(checked(), None, use_tqdm):
                while refused:
                    yield refused.popleft()
                yield result
            while refused:
                yield refused.popleft()

    def _adapter_of_each(self, loras: Any, count: int) -> list[Adapter | None]:
        if not isinstance(loras, list | tuple):
            return [self.runtime.adapters.adapter(loras)] * count
        if len(loras) != count:
            raise RequestError(f"there are {count} prompts but {len(loras)} lora_request entries")
        distinct = {repr(lora): lora for lora in loras}
        adapters = {key: self.runtime.adapters.adapter(lora) for key, lora in distinct.items()}
        return [adapters[repr(lora)] for lora in loras]

    def _read(self, parts: Parts, params: SamplingParams, add_special_tokens: bool = True) -> Prompt:
        reader = self.runtime.prompts
        parts = reader.truncated(parts, self.runtime.maker.kept_tokens(params), add_special_tokens)
        return reader.read(parts, add_special_tokens)

    def _check(
        self, index: int, content: Any, prompt: Prompt, params: SamplingParams, adapter: Adapter | None
    ) -> _Checked:
        check_prompt_logprobs(self.runtime, prompt, params, adapter)
        self.runtime.maker.check_speech(prompt.ids, params)
        text = content if isinstance(content, str) else None
        return _Checked(index, text, prompt, params, self.runtime.maker.max_tokens(len(prompt.ids), params), adapter)

    def _results(self, checked: Iterable[_Checked], total: int | None, use_tqdm: bool) -> Iterator[RequestOutput]:
        def requests(run: Iterable[tuple[_Checked, PromptScores]]) -> Iterator[Request]:
            for (index, text, (ids, media, source_ids), params, max_tokens, adapter), scores in run:
                outputs = [CompletionOutput(sample) for sample in range(params.n)]
                result = RequestOutput(str(index), text, ids.tolist(), outputs)
                if source_ids is not None:
                    result = Seq2SeqOutput(str(index), text, ids.tolist(), outputs, encoder_prompt=text)
                    result.encoder_prompt_token_ids = source_ids.tolist()
                result.prompt_logprobs, result.error = scores
                seed = self.seeds.getrandbits(63) if params.seed is None else int(params.seed)
                samples = self.runtime.maker.requests(ids, params, max_tokens, seed, adapter, media)
                for sample, request in enumerate(samples):
                    request.owner = Completion(result, sample, params, max_tokens, self.runtime.maker)
                    yield request

        runs = (run_requests(self.runtime.engine, requests(run)) for run in ScoredRuns(self.runtime, checked))
        with progress_bar(self.runtime.engine, total, use_tqdm and total != 0) as advance:
            for update in chain.from_iterable(runs):
                completion: Completion = update.request.owner
                finished = completion.add(update, self.runtime.engine.model)
                if finished:
                    self.runtime.engine.abort_request(update.request)
                    finished = all(output.finished() for output in completion.result.outputs)
                advance(finished)
                if finished:
                    yield completion.result
