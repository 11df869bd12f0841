"""One engine that turns rows into result lines. A row's result depends on the job and the row alone."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

from accel.api.llm import LLM
from accel.jobs.generation import GenerationService
from accel.jobs.labelling import LabelService
from accel.jobs.pooling import PoolingService
from accel.jobs.results import Result
from accel.jobs.rows import Row
from accel.jobs.transcription import TranscriptionService
from accel.jobs.work import MEDIA_FOLDER, Service, Work
from accel.media.sources import media_folder
from accel.package.identity import check_same_model
from accel.speculation import read_speculation

log = logging.getLogger(__name__)

# The most text of rows that are read and not yet answered. At this much, the engine finishes them before it gets more.
HELD_BYTES = 1 << 26


def engine_arguments(model: str | os.PathLike[str], options: dict[str, Any]) -> dict[str, Any]:
    """`Work.engine`, with its local paths made absolute for the sake of workers elsewhere."""

    def anywhere(name: str | os.PathLike[str]) -> str:
        return os.path.abspath(name) if os.path.exists(name) else os.fspath(name)

    arguments = {"model": anywhere(model), **options}
    if folder := media_folder(options.get(MEDIA_FOLDER)):
        arguments[MEDIA_FOLDER] = str(folder)
    if (config := read_speculation(options.get("speculative_config"))) and config.model:
        arguments["speculative_config"] = msgspec.to_builtins(config) | {"model": anywhere(config.model)}
    return arguments


class Worker:
    def __init__(self, work: Work, llm: LLM | None = None) -> None:
        llm = llm or LLM(**work.engine)
        if work.model is not None:
            check_same_model((llm.pooler or llm.runtime).package, work.model)
        self.service = _service(work, llm)
        self._has_seen_plain_row = False

    def run(self, rows: Iterable[Row]) -> Iterator[Result]:
        """A result for each row, as they finish. It holds a few thousand rows at most, and about `HELD_BYTES`."""
        source, served, began = iter(rows), 0, time.perf_counter()
        for first in source:
            for result in self._stream(chain([first], source)):
                served += result.error is None
                yield result
        if served and (summary := self.service.summary(served, time.perf_counter() - began)):
            log.info("%s", summary)

    def _stream(self, rows: Iterator[Row]) -> Iterator[Result]:
        """Runs rows until there are no more, or until those that it holds come to `HELD_BYTES`."""
        sizes: dict[int, int] = {}  # by the row's number
        held = 0

        def taken() -> Iterator[Row]:
            nonlocal held
            for row in rows:
                self._announce_settings(row)
                sizes[row.number] = row.size
                held += row.size
                yield row
                if held >= HELD_BYTES:
                    return

        for result in self.service.run(taken()):
            held -= sizes.pop(result.number)
            yield result
        assert not sizes, "the engine lost requests"

    def _announce_settings(self, row: Row) -> None:
        """Logs the fields of the first plain row that are read as settings, since one may be meant as data."""
        if self._has_seen_plain_row or row.openai or row.error is not None:
            return
        self._has_seen_plain_row = True
        if names := self.service.setting_fields(row.fields):
            log.info(
                "These fields are read as each row's settings, over the flags: %s. "
                "If one is only data, pass --data-column NAME",
                ", ".join(names),
            )


def _service(work: Work, llm: LLM) -> Service:
    if llm.pooler is not None:
        return PoolingService(work, llm.pooler)
    if llm.runtime.media_kind == "audio":
        return TranscriptionService(work, llm.runtime)
    if "label" in work.settings:
        return LabelService(work, llm.runtime)
    return GenerationService(work, llm)
