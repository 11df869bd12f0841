"""One engine that turns rows into result lines. A row's result depends on the job and the row alone."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from typing import Any, NamedTuple

from accel.api import batching
from accel.api.llm import LLM
from accel.api.params import SamplingParams, over_config
from accel.errors import AccelError
from accel.jobs import prompts
from accel.jobs.requests import Recipe, read_request
from accel.jobs.results import Result, Stamp, failure, success
from accel.jobs.rows import Row

log = logging.getLogger(__name__)

# Rows are sorted by their tokens within a window, so that those with one prefix run while its pages are cached.
WINDOW_ROWS, WINDOW_TOKENS = 1024, 1 << 21


@dataclass(frozen=True)
class Work:
    """All that a worker needs, in a form that can be sent to another process."""

    engine: dict[str, Any]  # arguments of LLM
    sampling: dict[str, Any]  # defaults for the rows; `seed` is the job's
    recipe: Recipe
    truncate: bool
    name: str  # of the model, for responses
    began: int  # when the job was first run, in seconds since 1970


class _Task(NamedTuple):
    row: Row
    ids: list[int]
    params: SamplingParams
    truncated: bool = False
    gave_ids: bool = False
    error: str | None = None


class Worker:
    def __init__(self, work: Work, llm: LLM | None = None) -> None:
        self._work, self._llm = work, llm or LLM(**work.engine)
        self._stamp = Stamp(work.name, 0 if work.engine.get("deterministic") else work.began)
        self._clock = {"strftime_now": datetime.fromtimestamp(work.began).strftime}  # stopped, for chat templates
        self._config = self._llm.get_default_sampling_params()
        self._defaults = self._params({})
        batching.check_params(self._llm, self._defaults)  # a bad flag fails the job, and not each of its rows
        if work.recipe.chat or work.recipe.system is not None:
            greeting = prompts.conversation([{"role": "user", "content": "Hello"}], work.recipe.system)
            self._llm.get_tokenizer().apply_chat_template(greeting(None))

    def run(self, rows: Iterable[Row]) -> Iterator[Result]:
        """A result for each row, as they finish. It holds a few thousand rows at most."""
        running: dict[int, _Task] = {}
        indices, served, began = count(), 0, time.perf_counter()

        def requests() -> Iterator[tuple[list[int], SamplingParams]]:
            for window in _windows(map(self._prepare, rows)):
                for task in sorted(window, key=lambda task: task.ids):
                    running[next(indices)] = task
                    yield task.ids, task.params  # a bad row has no ids, and so comes back among the refusals

        for result in self._llm.stream(requests()):
            task = running.pop(int(result.request_id))
            if error := task.error or result.error:
                yield failure(task.row, error)
            else:
                served += 1
                facts = {"truncated": task.truncated, "gave_ids": task.gave_ids}
                yield success(task.row, result, self._stamp, top_logprobs=task.params.logprobs, **facts)
        assert not running, "the engine lost requests"
        if 0 < served <= self._llm.stats.admitted:  # a flood of refusals restarts the engine's counts
            log.info("%s", batching.summary(self._llm, time.perf_counter() - began))

    def _params(self, own: dict[str, Any]) -> SamplingParams:
        """The row over the flags over the model's generation config."""
        return over_config(self._config, {**self._work.sampling, **own})

    def _prepare(self, row: Row) -> _Task:
        try:
            ask = read_request(row, self._work.recipe)
            params = self._params({"seed": _seed(self._work.sampling.get("seed", 0), row), **ask.sampling})
            max_len, room = self._llm.max_model_len, None
            if self._work.truncate:
                room = (
                    max_len - params.max_tokens if params.max_tokens and params.max_tokens < max_len else max_len // 2
                )
            if isinstance(ask.prompt, list):
                ids = ask.prompt[:room]
                return _Task(row, ids, params, len(ids) < len(ask.prompt), gave_ids=True)
            prompt = replace(ask.prompt, options={**self._clock, **ask.prompt.options})
            ids, truncated = prompts.encode(prompt, self._llm.get_tokenizer(), max_len, room)
            return _Task(row, ids, params, truncated)
        except AccelError as error:
            return _Task(row, [], self._defaults, error=str(error))


def _seed(job_seed: int, row: Row) -> int:
    """Hashed, because the samples of one request take consecutive seeds."""
    return (
        int.from_bytes(hashlib.blake2b(f"{job_seed} {row.identity or row.number}".encode(), digest_size=8).digest())
        >> 1
    )


def _windows(tasks: Iterable[_Task]) -> Iterator[list[_Task]]:
    window: list[_Task] = []
    tokens = 0
    for task in tasks:
        window.append(task)
        tokens += len(task.ids)
        if len(window) == WINDOW_ROWS or tokens >= WINDOW_TOKENS:
            yield window
            window, tokens = [], 0
    yield window
