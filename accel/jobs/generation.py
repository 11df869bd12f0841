"""The service of a model that generates text, from a prompt, a conversation, images or an encoder's text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from datetime import datetime
from itertools import count
from typing import NamedTuple

from accel.api import progress
from accel.api.llm import LLM
from accel.api.lora import LoRARequest
from accel.api.params import COMMAND_LINE_TOKENS, SamplingParams
from accel.engine.loop.automata import MAX_AUTOMATA
from accel.errors import AccelError, RequestError
from accel.jobs import prompts
from accel.jobs.completions import COLUMNS, completion
from accel.jobs.defaults import Defaults
from accel.jobs.logprobs import LogprobWriter
from accel.jobs.requests import MODEL_KIND, ROW_SETTINGS, model_field, read_request
from accel.jobs.results import Result, failure
from accel.jobs.rows import Row
from accel.jobs.work import Work
from accel.text import Tokenizer

# Rows are sorted by their tokens within a window, so that those with one prefix run while its pages are cached.
WINDOW_ROWS, WINDOW_TOKENS = 1024, 1 << 21
# Rows with constraints of their own run in groups of this many constraints. The device has room for two such groups.
GROUP_CONSTRAINTS = MAX_AUTOMATA // 2
_FLAGS = ("column", "template", "system", "chat", "truncate", "lora", *(field.name for field in fields(SamplingParams)))


class _Task(NamedTuple):
    row: Row
    ids: list[int]
    params: SamplingParams
    truncated: bool = False
    gave_ids: bool = False
    constraint: int | None = None  # a hash of the row's own
    error: str | None = None
    lora: LoRARequest | None = None


class GenerationService:
    columns = COLUMNS
    settings = ROW_SETTINGS

    def __init__(self, work: Work, llm: LLM) -> None:
        self._work, self._llm = work, llm
        work.check_flags(_FLAGS, MODEL_KIND)
        self._clock = {"strftime_now": datetime.fromtimestamp(work.began).strftime}  # stopped, for chat templates
        self._logprobs = LogprobWriter(_tokenizer_if_any(llm))
        self._defaults = Defaults(llm, work.version)
        self._flags = self._defaults.under(work.sampling)
        llm.runtime.maker.check_params(self._flags)  # a bad flag fails the job, and not each of its rows
        for lora in work.adapters.requests.values():  # and so does an adapter that does not fit
            llm.runtime.adapters.adapter(lora)
        if work.recipe.chat or work.recipe.system is not None:
            greeting = prompts.conversation([{"role": "user", "content": "Hello"}], work.recipe.system)
            llm.get_tokenizer().apply_chat_template(greeting(None))

    def run(self, rows: Iterator[Row]) -> Iterator[Result]:
        running: dict[int, _Task] = {}
        indices = count()

        def requests() -> Iterator[tuple[list[int], SamplingParams, LoRARequest | None]]:
            for window in _windows(map(self._prepare, rows)):
                for task in _in_running_order(window):
                    running[next(indices)] = task
                    yield task.ids, task.params, task.lora  # a bad row has no ids, and so is refused

        for result in self._llm.stream(requests()):
            task = running.pop(int(result.request_id))
            if error := task.error or result.error:
                yield failure(task.row, error, COLUMNS)
            else:
                facts = {"truncated": task.truncated, "gave_ids": task.gave_ids}
                stamp = self._work.stamp._replace(model=task.lora.lora_name) if task.lora else self._work.stamp
                yield completion(task.row, result, task.params, stamp, self._logprobs, **facts)

    def summary(self, served: int, seconds: float) -> str | None:
        is_whole = served <= self._llm.stats.admitted  # each stream, and a flood of refusals, restarts the counts
        return progress.summary(self._llm.runtime.engine, seconds) if is_whole else None

    def _prepare(self, row: Row) -> _Task:
        try:
            ask = read_request(row, self._work.recipe)
            seed = self._work.seed(row)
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
