"""`Pooler`: `embed`, `classify` and `rerank` for a model that is an encoder alone. See docs/embeddings.md."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track

from accel.api.outputs import warn_of_errors
from accel.api.pooling.heads import is_encoder_only
from accel.api.pooling.params import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingParams,
    PoolingRequest,
    PoolingRequestOutput,
    ScoringOutput,
    Task,
)
from accel.api.pooling.plan import PoolingPlan, plan_pooling
from accel.api.pooling.prompts import Prompt, Tokenized, Tokens
from accel.api.prompts import as_batch
from accel.engine.pooling import LEAST_NORM, Pooled, PoolingRunner
from accel.engine.turns import Turn
from accel.errors import AccelError, RequestError, naming
from accel.options import EngineOptions, refuse_options
from accel.package import Package
from accel.text import Tokenizer

__all__ = ["Pooler", "is_encoder_only", "load_pooler"]

# A window is the requests that are tokenized and packed together. Two are held at a time.
WINDOW_REQUESTS, WINDOW_CHARACTERS = 1024, 1 << 21


class _Checked(NamedTuple):
    task: Task
    prompts: tuple[Prompt, ...]  # two for a cosine
    dimensions: int
    use_activation: bool


_Window = list[tuple[int, _Checked | AccelError]]
_Tokenized = dict[Prompt, Tokenized | AccelError]


def load_pooler(
    package: Package,
    options: EngineOptions,
    tokenizer: str | os.PathLike[str] | None = None,
    pooler_config: Any = None,
) -> Pooler:
    """Plans the model. Its weights are read by `claim_weights`, or else by the first request."""
    return Pooler(plan_pooling(package, options, tokenizer, pooler_config))


class Pooler:
    """What stands behind an `LLM` whose model has no decoder. Threads take turns, a window at a time."""

    def __init__(self, plan: PoolingPlan) -> None:
        self.plan, self.package, self.options, self.model = plan, plan.package, plan.options, plan.model
        self.tokenizer: Tokenizer | None = plan.prompter.tokenizer
        self.max_model_len = plan.prompter.max_len
        self.turn = Turn()

    @cached_property
    def _runner(self) -> PoolingRunner:
        return PoolingRunner(self.model, self.plan.head, self.options)

    def claim_weights(self) -> PoolingRunner:
        with self.turn:
            return self._runner

    def close(self) -> None:
        self.turn.close()
        vars(self).pop("_runner", None)

    def describe(self) -> dict[str, Any]:
        """What would run and how, for `accel inspect`."""
        return self.plan.describe()

    def embed(self, prompts: Any, **settings: Any) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """An embedding for each prompt, in order."""
        return self._run("embed", [(prompt, None) for prompt in as_batch(prompts)], **settings)

    def classify(self, prompts: Any, **settings: Any) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """The score of every label for each prompt, in order. A prompt may be a pair of texts."""
        return self._run("classify", [(prompt, None) for prompt in as_batch(prompts)], **settings)

    def rerank(self, query: Any, documents: Any, **settings: Any) -> list[PoolingRequestOutput[ScoringOutput]]:
        """A score for each document, in order, against one query or against one each."""
        queries, documents = as_batch(query), as_batch(documents)
        if len(queries) == 1:
            queries *= len(documents)
        if len(queries) != len(documents):
            raise RequestError(
                f"there are {len(queries)} queries for {len(documents)} documents; give one, or one each"
            )
        return self._run("rerank", list(zip(queries, documents, strict=True)), **settings)

    def stream(self, requests: Iterable[PoolingRequest]) -> Iterator[PoolingRequestOutput[Any]]:
        """A result for each request, in order and in bounded memory. One that cannot run has `error`.

        Requests are read up to two windows ahead, so their source must not wait for results.
        """
        return self._results(map(self._checked_or_error, requests), strict=False)

    def _run(
        self,
        task: Task,
        pairs: list[tuple[Any, Any]],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **unknown: Any,
    ) -> list[PoolingRequestOutput[Any]]:
        refuse_options(task, unknown)
        self.plan.check_task(task)
        self.plan.prompter.tokenization(tokenization_kwargs, truncate_prompt_tokens)
        if truncate_prompt_tokens is not None:
            tokenization_kwargs = {**(tokenization_kwargs or {}), "truncate_prompt_tokens": truncate_prompt_tokens}
        each: Sequence[Any] = (
            pooling_params if isinstance(pooling_params, list | tuple) else [pooling_params] * len(pairs)
        )
        if len(each) != len(pairs):
            raise RequestError(f"there are {len(pairs)} prompts but {len(each)} pooling_params")

        def checked() -> Iterator[_Checked]:
            for index, ((prompt, document), params) in enumerate(zip(pairs, each, strict=True)):
                with naming(_place(task, index)):
                    request = self._check(PoolingRequest(task, prompt, document, params, tokenization_kwargs))
                yield request

        if len(pairs) > WINDOW_REQUESTS:
            for _ in checked():  # so that a malformed prompt late in a long list costs no work
                pass
        stream, console = self._results(checked(), strict=True), Console(stderr=True)
        if use_tqdm and console.is_terminal:
            stream = iter(track(stream, task, len(pairs), console=console, transient=True))
        results = list(stream)
        warn_of_errors("prompt", [result.error for result in results])
        return results

    def _checked_or_error(self, request: PoolingRequest) -> _Checked | AccelError:
        try:
            return self._check(request)
        except AccelError as error:
            return error

    def _check(self, request: PoolingRequest) -> _Checked:
        plan, prompter = self.plan, self.plan.prompter
        plan.check_task(request.task)
        params = PoolingParams() if request.params is None else request.params
        dimensions, use_activation = plan.vector_settings(params)
        tokenization = prompter.tokenization(request.tokenization_kwargs, params.truncate_prompt_tokens)
        contents = [request.prompt, request.document] if request.task == "rerank" else [request.prompt]
        if request.task == "rerank" and plan.is_classifier:
            contents = [tuple(map(_text_of_pair, contents))]
        prompts = tuple(prompter.check(content, tokenization) for content in contents)
        if not plan.is_classifier and any(not isinstance(prompt.content, str | Tokens) for prompt in prompts):
            raise RequestError("an embedding model takes one text for a prompt, and this is a pair")
        return _Checked(request.task, prompts, dimensions, use_activation)

    def _results(self, checked: Iterable[_Checked | AccelError], strict: bool) -> Iterator[PoolingRequestOutput[Any]]:
        """Runs each window while the next is tokenized. With `strict`, a prompt that cannot run raises."""
        waiting: list[tuple[_Window, Future[_Tokenized]]] = []
        with ThreadPoolExecutor(1, "accel-tokenizer") as tokenizing:
            for window in _windows(checked):
                prompts = [prompt for _, one in window if isinstance(one, _Checked) for prompt in one.prompts]
                waiting.append((window, tokenizing.submit(self.plan.prompter.tokenize, prompts)))
                if len(waiting) > 1:
                    yield from self._run_window(*waiting.pop(0), strict)
            for window, tokenized in waiting:
                yield from self._run_window(window, tokenized, strict)

    def _run_window(
        self, window: _Window, future: Future[_Tokenized], strict: bool
    ) -> Iterator[PoolingRequestOutput[Any]]:
        tokenized = future.result()
        texts: dict[tuple[Prompt, int, bool], Pooled] = {}  # a query that many documents share runs once
        errors: dict[int, AccelError] = {}
        for index, request in window:
            if isinstance(request, AccelError):
                errors[index] = request
                continue
            for prompt in request.prompts:
                found = tokenized[prompt]
                if isinstance(found, Tokenized):
                    settings = request.dimensions, request.use_activation
                    texts[prompt, *settings] = Pooled(found.inputs, len(found.ids), *settings)
                elif strict:
                    raise type(found)(f"{_place(request.task, index)}: {found}")
                else:
                    errors.setdefault(index, found)
        keys = list(texts)
        with self.turn:
            vectors = {keys[index]: vector for index, vector in self._runner.run(list(texts.values()))}
        for index, request in window:
            if index in errors or isinstance(request, AccelError):
                yield PoolingRequestOutput(str(index), None, [], error=str(errors[index]))
                continue
            parts = [tokenized[prompt] for prompt in request.prompts]
            ids = [token for part in parts if isinstance(part, Tokenized) for token in part.ids.tolist()]
            own = [vectors[prompt, request.dimensions, request.use_activation] for prompt in request.prompts]
            yield _result(index, request.task, own, ids)


def _result(index: int, task: Task, vectors: list[np.ndarray], ids: list[int]) -> PoolingRequestOutput[Any]:
    if not all(np.isfinite(vector).all() for vector in vectors):
        return PoolingRequestOutput(str(index), None, ids, error="the model's output is not finite")
    if task == "embed":
        return PoolingRequestOutput(str(index), EmbeddingOutput(vectors[0].tolist()), ids)
    if task == "classify":
        return PoolingRequestOutput(str(index), ClassificationOutput(vectors[0].tolist()), ids)
    score = float(vectors[0][0]) if len(vectors) == 1 else _cosine(*vectors)
    return PoolingRequestOutput(str(index), ScoringOutput(score), ids)


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    norms = float(np.linalg.norm(first)) * float(np.linalg.norm(second))
    return float(first @ second) / max(norms, LEAST_NORM)


def _windows(checked: Iterable[_Checked | AccelError]) -> Iterator[_Window]:
    window: _Window = []
    characters = 0
    for index, request in enumerate(checked):
        window.append((index, request))
        characters += sum(prompt.size for prompt in request.prompts) if isinstance(request, _Checked) else 0
        if len(window) == WINDOW_REQUESTS or characters >= WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window


def _text_of_pair(prompt: Any) -> str:
    text = prompt["prompt"] if isinstance(prompt, Mapping) and prompt.keys() == {"prompt"} else prompt
    if not isinstance(text, str):
        raise RequestError(
            f"a cross-encoder's query and document must be text, not {prompt!r:.60}; "
            "classify takes the ids of a whole pair, as {'prompt_token_ids': ..., 'token_type_ids': ...}"
        )
    return text


def _place(task: Task, index: int) -> str:
    return f"{'pair' if task == 'rerank' else 'prompt'} {index}"
