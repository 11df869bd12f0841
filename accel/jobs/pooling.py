"""The service of a model that is an encoder alone: embeddings, labels and relevance scores."""

from __future__ import annotations

import base64
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from accel.api.pooling.params import PoolingParams, PoolingRequest, PoolingRequestOutput, Task
from accel.api.pooling.pooler import Pooler
from accel.errors import AccelError, RequestError
from accel.jobs.envelope import open_request
from accel.jobs.pooling_requests import TASK_OF_URL, Ask, read_body, read_plain
from accel.jobs.prompts import MAX_CHARS_PER_TOKEN
from accel.jobs.protocol import RERANK_URLS
from accel.jobs.results import Result, extended_row, failure, response
from accel.jobs.rows import Row
from accel.jobs.work import Work

COLUMNS: dict[Task, dict[str, Any]] = {
    "embed": {"embedding": list[float], "prompt_tokens": int},
    "classify": {"label": str, "confidence": float, "probabilities": dict, "prompt_tokens": int},
    "rerank": {"score": float, "prompt_tokens": int},
}

_Outputs = list[PoolingRequestOutput[Any]]


class _Task(NamedTuple):
    row: Row
    ask: Ask | None  # None for a bad row
    requests: list[PoolingRequest]  # one for each of the pairs
    error: str | None = None


class PoolingService:
    def __init__(self, work: Work, pooler: Pooler) -> None:
        self._work, self._pooler = work, pooler
        plan = pooler.plan
        self._kind = "a classifier" if plan.is_classifier else "an embedding model"
        work.check_flags(("column", "template", "query_column", "truncate", "dimensions"), self._kind)
        self._urls = [url for url, task in TASK_OF_URL.items() if task in plan.tasks]
        self._plain_task: Task = plan.tasks[0] if work.recipe.query_column is None else "rerank"
        self.columns = COLUMNS[self._plain_task]
        self._defaults = dict(work.settings)
        if work.truncate:
            self._defaults["truncate_prompt_tokens"] = -1
        self._flags = PoolingParams(**self._defaults)
        plan.check_task(self._plain_task)  # a bad flag fails the job, and not each of its rows
        plan.vector_settings(self._flags)
        self._labels = _labels(pooler) if plan.is_classifier else []

    def setting_fields(self, fields: Mapping[str, Any]) -> list[str]:
        return []

    def run(self, rows: Iterator[Row]) -> Iterator[Result]:
        running = deque[_Task]()

        def requests() -> Iterator[PoolingRequest]:
            for task in map(self._prepare, rows):
                running.append(task)
                yield from task.requests

        results = self._pooler.stream(requests())  # in order
        for first in results:
            task = running.popleft()
            yield self._result(task, [first, *islice(results, len(task.requests) - 1)])

    def summary(self, served: int, seconds: float) -> str:
        return f"{served:,} rows in {seconds:.1f} s ({served / seconds:,.0f}/s)"

    def _prepare(self, row: Row) -> _Task:
        recipe = self._work.recipe
        try:
            if row.error is not None:
                raise RequestError(row.error)
            if row.openai:
                ask = read_body(*open_request(row, recipe, self._urls, self._kind), self._defaults)
            else:
                ask = read_plain(row.content, recipe, self._plain_task, self._flags)
            return _Task(row, ask, self._requests(ask))
        except AccelError as error:  # it keeps its place in the stream, which refuses a request with no prompt
            return _Task(row, None, [PoolingRequest(self._plain_task, None)], str(error))

    def _requests(self, ask: Ask) -> list[PoolingRequest]:
        """A text far beyond the context is refused or cut unread, since tokenizing it would take gigabytes."""
        most = MAX_CHARS_PER_TOKEN * self._pooler.max_model_len

        def bounded(text: Any) -> Any:
            if not isinstance(text, str) or len(text) <= most:
                return text
            cut = self._pooler.plan.prompter.tokenization(
                ask.tokenization, ask.params.truncate_prompt_tokens
            ).truncation
            if cut is None:
                limit = f"max_model_len is {self._pooler.max_model_len}"
                raise RequestError(f"a text has over {most:,} characters, but {limit}; --truncate would shorten it")
            return text[:most] if cut.side == "right" else text[-most:]

        return [
            PoolingRequest(ask.task, bounded(prompt), bounded(document), ask.params, ask.tokenization)
            for prompt, document in ask.pairs
        ]

    def _result(self, task: _Task, results: _Outputs) -> Result:
        if error := task.error or _first_error(results):
            if not task.row.openai:  # a plain row has no such field
                error = error.replace("truncate_prompt_tokens=-1", "--truncate")
            return failure(task.row, error, self.columns)
        assert task.ask is not None
        tokens = sum(len(result.prompt_token_ids) for result in results)
        outputs = [result.outputs for result in results]
        if not task.row.openai:
            return extended_row(task.row, self._added_fields(outputs[0]) | {"prompt_tokens": tokens}, self.columns)
        body = self._body(task.row.number, task.ask, outputs)
        return response(task.row, body | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}})

    def _added_fields(self, output: Any) -> dict[str, Any]:
        if self._plain_task == "embed":
            return {"embedding": output.embedding}
        if self._plain_task == "rerank":
            return {"score": output.score}
        probabilities = dict(zip(self._labels, output.probs, strict=True))
        label = self._likeliest(output.probs)
        return {"label": label, "confidence": probabilities[label], "probabilities": probabilities}

    def _body(self, number: int, ask: Ask, outputs: list[Any]) -> dict[str, Any]:
        stamp = self._work.stamp
        if ask.url in RERANK_URLS:
            return {"id": f"rerank-{number}", "model": stamp.model, "results": _ranking(ask, outputs)}
        data = [{"index": index, **self._item(ask, output)} for index, output in enumerate(outputs)]
        prefix = {"embed": "embd", "classify": "classify", "rerank": "score"}[ask.task]
        return {"id": f"{prefix}-{number}", "object": "list", **stamp._asdict(), "data": data}

    def _item(self, ask: Ask, output: Any) -> dict[str, Any]:
        if ask.task == "embed":
            return {
                "object": "embedding",
                "embedding": _base64(output.embedding) if ask.as_base64 else output.embedding,
            }
        if ask.task == "rerank":
            return {"object": "score", "score": output.score}
        return {"label": self._likeliest(output.probs), "probs": output.probs, "num_classes": output.num_classes}

    def _likeliest(self, probs: list[float]) -> str:
        return self._labels[probs.index(max(probs))]


def _labels(pooler: Pooler) -> list[str]:
    """The names in the model's config, or else those that transformers gives. No two are equal."""
    named = pooler.package.configs.get("config.json", "id2label", dict[str, str | int]) or {}
    labels = [str(named.get(str(index), f"LABEL_{index}")) for index in range(pooler.plan.width)]
    if len(set(labels)) < len(labels):
        return [f"{label} ({index})" for index, label in enumerate(labels)]
    return labels


def _first_error(results: _Outputs) -> str | None:
    for index, result in enumerate(results):
        if result.error is not None:
            return result.error if len(results) == 1 else f"item {index}: {result.error}"
    return None


def _ranking(ask: Ask, outputs: list[Any]) -> list[dict[str, Any]]:
    """The best documents first. Equal ones keep their order."""
    results = [
        {"index": index, "document": {"text": document}, "relevance_score": output.score}
        for index, ((_, document), output) in enumerate(zip(ask.pairs, outputs, strict=True))
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    return results[: ask.top_n or None]


def _base64(embedding: list[float]) -> str:
    return base64.b64encode(np.array(embedding, "<f4").tobytes()).decode()
