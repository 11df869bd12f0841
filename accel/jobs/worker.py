"""One engine that turns rows into result lines. A row's result depends on the job and the row alone."""

from __future__ import annotations

import hashlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import chain, count
from typing import Any, NamedTuple

import msgspec

from accel.api import progress
from accel.api.llm import LLM
from accel.api.lora import LoRARequest
from accel.api.params import COMMAND_LINE_TOKENS, SamplingParams
from accel.engine.loop.automata import MAX_AUTOMATA
from accel.errors import AccelError, RequestError
from accel.jobs import prompts
from accel.jobs.adapters import JobAdapters
from accel.jobs.defaults import Defaults
from accel.jobs.journal import VERSION
from accel.jobs.logprobs import LogprobWriter
from accel.jobs.requests import Recipe, model_field, read_request
from accel.jobs.results import Result, Stamp, failure, success
from accel.jobs.rows import Row
from accel.package.identity import ModelIdentity, check_same_model
from accel.speculation import read_speculation
from accel.text import Tokenizer

log = logging.getLogger(__name__)

# Rows are sorted by their tokens within a window, so that those with one prefix run while its pages are cached.
WINDOW_ROWS, WINDOW_TOKENS = 1024, 1 << 21
# The most text of rows that are read and not yet answered. At this much, the engine finishes them before it gets more.
HELD_BYTES = 1 << 26
# Rows with constraints of their own run in groups of this many constraints. The device has room for two such groups.
GROUP_CONSTRAINTS = MAX_AUTOMATA // 2


@dataclass(frozen=True)
class Work:
    """All that a worker needs, in a form that can be sent to another process."""

    engine: dict[str, Any]  # arguments of LLM
    sampling: dict[str, Any]  # defaults for the rows; `seed` is the job's
    recipe: Recipe
    truncate: bool
    name: str  # of the model, for responses
    began: int  # when the job was first run, in seconds since 1970
    version: int = VERSION  # of the job's resume state
    model: ModelIdentity | None = None  # what that state was checked against
    adapters: JobAdapters = field(default_factory=JobAdapters)


def engine_arguments(model: str | os.PathLike[str], options: dict[str, Any]) -> dict[str, Any]:
    """`Work.engine`, with the models' local paths made absolute for the sake of workers elsewhere."""

    def anywhere(name: str | os.PathLike[str]) -> str:
        return os.path.abspath(name) if os.path.exists(name) else os.fspath(name)

    arguments = {"model": anywhere(model), **options}
    if (config := read_speculation(options.get("speculative_config"))) and config.model:
        arguments["speculative_config"] = msgspec.to_builtins(config) | {"model": anywhere(config.model)}
    return arguments


class _Task(NamedTuple):
    row: Row
    ids: list[int]
    params: SamplingParams
    truncated: bool = False
    gave_ids: bool = False
    constraint: int | None = None  # a hash of the row's own
    error: str | None = None
    lora: LoRARequest | None = None


class Worker:
    def __init__(self, work: Work, llm: LLM | None = None) -> None:
        self._work, self._llm = work, llm or LLM(**work.engine)
        if work.model is not None:
            check_same_model(self._llm.runtime.package, work.model)
        self._stamp = Stamp(work.name, 0 if work.engine.get("deterministic") else work.began)
        self._clock = {"strftime_now": datetime.fromtimestamp(work.began).strftime}  # stopped, for chat templates
        self._logprobs = LogprobWriter(_tokenizer_if_any(self._llm))
        self._defaults = Defaults(self._llm, work.version)
        self._flags = self._defaults.under(work.sampling)
        self._llm.runtime.maker.check_params(self._flags)  # a bad flag fails the job, and not each of its rows
        for lora in work.adapters.requests.values():  # and so does an adapter that does not fit
            self._llm.runtime.adapters.adapter(lora)
        if work.recipe.chat or work.recipe.system is not None:
            greeting = prompts.conversation([{"role": "user", "content": "Hello"}], work.recipe.system)
            self._llm.get_tokenizer().apply_chat_template(greeting(None))

    def run(self, rows: Iterable[Row]) -> Iterator[Result]:
        """A result for each row, as they finish. It holds a few thousand rows at most, and about `HELD_BYTES`."""
        source, served, began = iter(rows), 0, time.perf_counter()
        for first in source:
            for result in self._stream(chain([first], source)):
                served += result.error is None
                yield result
        if 0 < served <= self._llm.stats.admitted:  # each stream, and a flood of refusals, restarts the counts
            log.info("%s", progress.summary(self._llm.runtime.engine, time.perf_counter() - began))

    def _stream(self, rows: Iterator[Row]) -> Iterator[Result]:
        """Runs rows until there are no more, or until those that it holds come to `HELD_BYTES`."""
        running: dict[int, _Task] = {}
        indices, held = count(), 0

        def tasks() -> Iterator[_Task]:
            nonlocal held
            for row in rows:
                held += row.size
                yield self._prepare(row)
                if held >= HELD_BYTES:
                    return

        def requests() -> Iterator[tuple[list[int], SamplingParams, LoRARequest | None]]:
            for window in _windows(tasks()):
                for task in _in_running_order(window):
                    running[next(indices)] = task
                    yield task.ids, task.params, task.lora  # a bad row has no ids, and so is refused

        for result in self._llm.stream(requests()):
            task = running.pop(int(result.request_id))
            held -= task.row.size
            if error := task.error or result.error:
                yield failure(task.row, error)
            else:
                facts = {"truncated": task.truncated, "gave_ids": task.gave_ids}
                stamp = self._stamp._replace(model=task.lora.lora_name) if task.lora else self._stamp
                yield success(task.row, result, task.params, stamp, self._logprobs, **facts)
        assert not running, "the engine lost requests"

    def _prepare(self, row: Row) -> _Task:
        try:
            ask = read_request(row, self._work.recipe)
            seed = _seed(self._work.sampling.get("seed", 0), row)
            params = self._defaults.under({**self._work.sampling, "seed": seed, **ask.sampling}, ask.url)
            room = self._prompt_room(params, row) if self._work.truncate else None
            own = ask.sampling.get("structured_outputs")
            constraint = None if own is None else hash(repr(own))
            lora = self._work.adapters.named(model_field(row, self._work.recipe), self._work.name)
            if isinstance(ask.prompt, list):
                ids = ask.prompt[:room]
                return _Task(
                    row, ids, params, len(ids) < len(ask.prompt), gave_ids=True, constraint=constraint, lora=lora
                )
            prompt = replace(ask.prompt, options={**self._clock, **ask.prompt.options})
            ids, truncated = prompts.encode(prompt, self._llm.get_tokenizer(), self._llm.max_model_len, room)
            return _Task(row, ids, params, truncated, constraint=constraint, lora=lora)
        except AccelError as error:
            return _Task(row, [], self._flags, error=str(error))

    def _prompt_room(self, params: SamplingParams, row: Row) -> int:
        """The tokens that `--truncate` leaves a prompt."""
        max_len, output = self._llm.max_model_len, params.max_tokens
        if output is None and row.openai:
            output = COMMAND_LINE_TOKENS
        return max_len - output if output and output < max_len else max_len // 2


def _tokenizer_if_any(llm: LLM) -> Tokenizer | None:
    try:
        return llm.get_tokenizer()
    except RequestError:  # its rows are token ids
        return None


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


def _in_running_order(window: list[_Task]) -> list[_Task]:
    """Sorts by adapter and tokens, within groups whose constraints fit on the device together."""
    by_tokens = sorted(window, key=lambda task: (task.lora.lora_int_id if task.lora else 0, task.ids))
    constraints = dict.fromkeys(task.constraint for task in by_tokens)
    groups = {constraint: index // GROUP_CONSTRAINTS for index, constraint in enumerate(constraints)}
    return sorted(by_tokens, key=lambda task: groups[task.constraint])
