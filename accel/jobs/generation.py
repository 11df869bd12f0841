"""The service of a model that generates text, from a prompt, a conversation, images or an encoder's text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from accel.api import progress
from accel.api.llm import LLM
from accel.api.lora import LoRARequest
from accel.api.params import COMMAND_LINE_TOKENS, SamplingParams
from accel.api.prompts import parts_of
from accel.api.runtime import Runtime
from accel.engine.loop.automata import MAX_AUTOMATA
from accel.errors import AccelError, RequestError
from accel.jobs import prompts
from accel.jobs.completions import COLUMNS, Notes, completion
from accel.jobs.defaults import Defaults
from accel.jobs.images import Vision
from accel.jobs.logprobs import LogprobWriter
from accel.jobs.requests import ROW_SETTINGS, Ask, model_field, read_request
from accel.jobs.results import Result, failure
from accel.jobs.rows import Row
from accel.jobs.work import Work
from accel.text import Tokenizer

# Rows are sorted by their tokens within a window, so that those with one prefix run while its pages are cached.
WINDOW_ROWS, WINDOW_TOKENS = 1024, 1 << 21
# Rows with constraints of their own run in groups of this many constraints. The device has room for two such groups.
GROUP_CONSTRAINTS = MAX_AUTOMATA // 2
_FLAGS = ("column", "template", "system", "chat", "truncate", "lora", *SamplingParams.__dataclass_fields__)


class _Task(NamedTuple):
    row: Row
    ids: list[int]
    params: SamplingParams
    notes: Notes = Notes()
    constraint: int | None = None  # a hash of the row's own
    error: str | None = None
    lora: LoRARequest | None = None
    images: Sequence[bytes | Path] = ()
    processor_options: Any = None

    @property
    def prompt(self) -> Any:
        """For `LLM.stream`. A bad row has no ids, and so is refused."""
        return _with_images(self.ids, self.images, self.processor_options) if self.images else self.ids


class GenerationService:
    columns = COLUMNS

    def __init__(self, work: Work, llm: LLM) -> None:
        self._work, self._llm = work, llm
        self._vision = None
        if llm.runtime.media_kind == "image":
            self._vision = Vision(work.media_folder, bool(llm.get_tokenizer().chat_template))
            work.check_flags((*_FLAGS, "media_column"), "a vision model")
        else:
            work.check_flags(_FLAGS, "a model of text alone")
        self._encoder_limit = _encoder_limit(llm.runtime)
        self._logprobs = LogprobWriter(_tokenizer_if_any(llm))
        self._defaults = Defaults(llm, work.version)
        self._flags = self._defaults.under(work.sampling)
        llm.runtime.maker.check_params(self._flags)  # a bad flag fails the job, and not each of its rows
        for lora in work.adapters.requests.values():  # and so does an adapter that does not fit
            llm.runtime.adapters.adapter(lora)
        if work.recipe.chat or work.recipe.system is not None:
            prompts.check_chat(llm.get_tokenizer(), work.recipe.system)

    def setting_fields(self, fields: Mapping[str, Any]) -> list[str]:
        return self._work.recipe.fields_named(fields, ROW_SETTINGS)

    def run(self, rows: Iterator[Row]) -> Iterator[Result]:
        running: dict[int, _Task] = {}
        indices = count()

        def requests() -> Iterator[tuple[Any, SamplingParams, LoRARequest | None]]:
            for window in _windows(map(self._prepare, rows)):
                for task in _in_running_order(window):
                    running[next(indices)] = task
                    yield task.prompt, task.params, task.lora

        for result in self._llm.stream(requests()):
            task = running.pop(int(result.request_id))
            if error := task.error or result.error:
                yield failure(task.row, error, COLUMNS)
            else:
                stamp = self._work.stamp._replace(model=task.lora.lora_name) if task.lora else self._work.stamp
                yield completion(task.row, result, task.params, stamp, self._logprobs, task.notes)

    def summary(self, served: int, seconds: float) -> str | None:
        is_whole = served <= self._llm.stats.admitted  # each stream, and a flood of refusals, restarts the counts
        return progress.summary(self._llm.runtime.engine, seconds) if is_whole else None

    def _prepare(self, row: Row) -> _Task:
        work = self._work
        try:
            ask = read_request(row, work.recipe, self._vision)
            if ask.processor_options is not None and self._vision is None:
                raise RequestError("mm_processor_kwargs is for images, and the model takes only text")
            params = self._defaults.under({**work.sampling, "seed": work.seed(row), **ask.sampling}, ask.url)
            if ask.tools is not None:
                params = self._llm.runtime.maker.replies.chat_params(params, **ask.tools)
            own = ask.sampling.get("structured_outputs") or ask.tools
            constraint = None if own is None else hash(repr(own))
            lora = work.adapters.named(model_field(row, work.recipe), work.name)
            if (kept := self._llm.runtime.maker.kept_tokens(params)) is not None and not ask.images:
                ids, truncated = self._last_tokens(ask, kept)
            else:
                ids, truncated = self._encode(ask, self._prompt_room(params, row) if work.truncate else None)
        except AccelError as error:
            return _Task(row, [], self._flags, error=str(error))
        names_tool = ask.tools is not None and isinstance(ask.tools["tool_choice"], dict)
        notes = Notes(truncated, isinstance(ask.prompt, list), names_tool, ask.hides_reasoning)
        return _Task(row, ids, params, notes, constraint, None, lora, ask.images, ask.processor_options)

    def _last_tokens(self, ask: Ask, kept: int) -> tuple[list[int], bool]:
        """The ids that `truncate_prompt_tokens` leaves, and whether it cut any."""
        ids = ask.prompt
        if not isinstance(ids, list):
            tokenizer = self._llm.get_tokenizer()
            text, add_special_tokens = prompts.render(self._with_clock(ids), tokenizer, None)
            most_chars = prompts.MAX_CHARS_PER_TOKEN * (self._encoder_limit or self._llm.max_model_len)
            ids = tokenizer.encode(text[-most_chars:], add_special_tokens)
        return ids[-kept:], len(ids) > kept

    def _with_clock(self, prompt: prompts.Prompt) -> prompts.Prompt:
        return replace(prompt, options={**self._work.clock, **prompt.options})

    def _encode(self, ask: Ask, room: int | None) -> tuple[list[int], bool]:
        """The prompt's ids, with a placeholder for each image, and whether they were cut to fit `room`."""
        if isinstance(ask.prompt, list):
            ids = ask.prompt if ask.images else ask.prompt[:room]
            return ids, len(ids) < len(ask.prompt)
        prompt = self._with_clock(ask.prompt)
        if room is not None and ask.images:
            room -= self._image_tokens(prompt, ask)
            if room < 1:
                raise RequestError("the images alone take more tokens than max_tokens leaves the prompt")
        max_len = self._encoder_limit or self._llm.max_model_len
        ids, cap = prompts.fit(prompt, self._llm.get_tokenizer(), max_len, room, self._encoder_limit is not None)
        return ids, cap is not None

    def _image_tokens(self, prompt: prompts.Prompt, ask: Ask) -> int:
        """How many tokens the prompt gains when its placeholders are expanded. This decodes the images."""
        tokenizer = self._llm.get_tokenizer()
        shortest = tokenizer.encode(*prompts.render(prompt, tokenizer, cap=1))
        expanded = self._llm.runtime.prompts.read(parts_of(_with_images(shortest, ask.images, ask.processor_options)))
        return len(expanded.ids) - len(shortest)

    def _prompt_room(self, params: SamplingParams, row: Row) -> int:
        """The tokens that `--truncate` leaves a prompt."""
        if self._encoder_limit is not None:
            return self._encoder_limit
        max_len, output = self._llm.max_model_len, params.max_tokens
        if output is None and row.openai:
            output = COMMAND_LINE_TOKENS
        return max_len - output if output and output < max_len else max_len // 2


def _with_images(ids: list[int], images: Sequence[bytes | Path], processor_options: Any) -> dict[str, Any]:
    return {"prompt_token_ids": ids, "multi_modal_data": {"image": images}, "mm_processor_kwargs": processor_options}


def _encoder_limit(runtime: Runtime) -> int | None:
    """The most tokens of a prompt, if that goes to an encoder."""
    if runtime.media_kind != "text":
        return None
    return runtime.engine.memory.encoder.max_len or runtime.engine.model.max_len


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
