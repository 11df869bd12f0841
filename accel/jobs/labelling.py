"""The service of `--label`: the likeliest of some labels for each row, and the probability of each."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from accel.api.labels import TEMPLATE_VARIABLES, stream_labels
from accel.api.runtime import Runtime
from accel.errors import AccelError, UnsupportedError
from accel.jobs import prompts
from accel.jobs.requests import CHAT_SETTINGS, ROW_SETTINGS, read_request
from accel.jobs.results import Result, extended_row, failure
from accel.jobs.rows import Row
from accel.jobs.work import Work

COLUMNS = {"label": str, "confidence": float, "probabilities": dict, "prompt_tokens": int, "truncated": bool}

_SETTINGS = frozenset({"system", *CHAT_SETTINGS})  # nothing is sampled, so a row's other fields are data


class _Task(NamedTuple):
    row: Row
    content: Any = None  # text, messages or ids; a bad row has none, and so is refused
    options: Mapping[str, Any] | None = None  # for the chat template
    truncated: bool = False
    error: str | None = None


class LabelService:
    columns = COLUMNS

    def __init__(self, work: Work, runtime: Runtime) -> None:
        work.check_flags(("column", "template", "system", "chat", "truncate", "label"), "asked for a --label")
        self._work, self._runtime = work, runtime
        self._labels = work.settings["label"]
        self._recipe = replace(work.recipe, data_columns=(*work.recipe.data_columns, *ROW_SETTINGS - _SETTINGS))
        stream_labels(runtime, (), self._labels)  # a bad label or model fails the job, and not each of its rows
        self._tokenizer = runtime.maker.need_tokenizer("labels")
        if work.recipe.chat or work.recipe.system is not None:
            prompts.check_chat(self._tokenizer, work.recipe.system)
        self._max_len = runtime.engine.model.max_len
        longest = max(len(self._tokenizer.encode(label, False)) for label in self._labels)
        self._room = max(self._max_len - longest, 1) if work.truncate else None

    def setting_fields(self, fields: Mapping[str, Any]) -> list[str]:
        return self._recipe.fields_named(fields, _SETTINGS)

    def run(self, rows: Iterator[Row]) -> Iterator[Result]:
        options: Mapping[str, Any] = {}

        def latest_options(task: _Task) -> Mapping[str, Any]:
            """A row that uses no chat template goes with its neighbours."""
            nonlocal options
            options = options if task.options is None else task.options
            return options

        for shared, tasks in groupby(map(self._prepare, rows), latest_options):
            yield from self._results(tasks, shared)

    def summary(self, served: int, seconds: float) -> str:
        return f"{served:,} rows labelled in {seconds:.1f} s ({served / seconds:,.0f}/s)"

    def _results(self, tasks: Iterable[_Task], options: Mapping[str, Any]) -> Iterator[Result]:
        running = deque[_Task]()

        def contents() -> Iterator[Any]:
            for task in tasks:
                running.append(task)
                yield task.content

        variables = {**self._work.clock, **options}
        for output in stream_labels(self._runtime, contents(), self._labels, chat_template_kwargs=variables):
            task = running.popleft()
            if error := task.error or output.error:
                yield failure(task.row, error, COLUMNS)
                continue
            added = {name: getattr(output, name) for name in COLUMNS if name != "truncated"}
            yield extended_row(task.row, added | ({"truncated": True} if task.truncated else {}), COLUMNS)

    def _prepare(self, row: Row) -> _Task:
        try:
            if row.openai and row.error is None:
                raise UnsupportedError("--label is for plain rows, and this is an OpenAI batch request")
            prompt = read_request(row, self._recipe).prompt
            if isinstance(prompt, list):
                return _Task(row, prompt[: self._room], truncated=len(prompt) > (self._room or len(prompt)))
            cap = self._cap(replace(prompt, options={**TEMPLATE_VARIABLES, **self._work.clock, **prompt.options}))
            content = prompt.make(cap)
            return _Task(row, content, None if isinstance(content, str) else prompt.options, cap is not None)
        except AccelError as error:
            return _Task(row, error=str(error))

    def _cap(self, prompt: prompts.Prompt) -> int | None:
        """How many characters of each piece of data are kept. A prompt that is clearly short is not tokenized here."""
        text, _ = prompts.render(prompt, self._tokenizer, None)
        if 2 * len(text.encode()) < (self._room or self._max_len):
            return None
        return prompts.fit(prompt, self._tokenizer, self._max_len, self._room)[1]
