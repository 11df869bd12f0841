"""A batch job from start to end: check the input and what earlier runs left, then run the rows that remain."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from accel.api.params import COMMAND_LINE_TOKENS, SamplingParams, over_config
from accel.errors import RequestError
from accel.jobs import resume
from accel.jobs.adapters import read_flags
from accel.jobs.images import IMAGE_FIELDS
from accel.jobs.journal import DONE, FAILED, FORMAT, PENDING, VERSION, Journal, State, open_journal, row_digest
from accel.jobs.model_files import ENCODER_CONFIGS
from accel.jobs.output import FileOutput, StreamOutput
from accel.jobs.progress import reporting
from accel.jobs.recipe import make_recipe
from accel.jobs.results import Result
from accel.jobs.rows import COLUMN_ADVICE, Row, Rows, prompt_columns
from accel.jobs.streams import is_stream
from accel.jobs.work import MEDIA_FOLDER, Work
from accel.jobs.worker import Worker, engine_arguments
from accel.package.identity import ModelIdentity
from accel.reader import Wanted, open_source

log = logging.getLogger(__name__)

# Given the work, the rows and how many there are, gives a result for each row in any order.
Runner = Callable[[Work, Iterable[Row], int], Generator[Result, None, None]]


@dataclass(frozen=True)
class Job:
    """The arguments and flags of `accel batch`."""

    model: str
    input: str
    output: str
    format: str | None = None
    encoding: str | None = None
    column: str | None = None
    template: str | None = None
    system: str | None = None
    chat: bool = False
    truncate: bool = False
    retry_errors: bool = False
    shard: tuple[int, int] = (0, 1)
    sampling: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)
    data_column: Sequence[str] = ()
    lora: Sequence[str] = ()
    media_column: Sequence[str] = ()
    query_column: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # for a speech or an embedding model


class Tally(NamedTuple):
    """Over all runs of the job."""

    rows: int
    failed: int


def run_here(work: Work, rows: Iterable[Row], count: int) -> Generator[Result, None, None]:
    yield from Worker(work).run(rows)


def run_job(job: Job, runner: Runner = run_here) -> Tally:
    recipe = make_recipe(
        job.column, job.template, job.system, job.chat, job.data_column, job.media_column, job.query_column
    )
    over_config(SamplingParams(), job.sampling)  # refuse a bad flag before reading anything
    if os.path.isfile(job.input) and os.path.exists(job.output) and os.path.samefile(job.input, job.output):
        raise RequestError(f"{job.output} is the input; choose another output")
    if job.retry_errors and is_stream(job.output):
        raise RequestError("--retry-errors needs an output that is a file")
    adapters = read_flags(job.lora)
    engine = engine_arguments(job.model, adapters.engine_defaults | job.engine)
    began = int(time.time())

    with ExitStack() as stack:
        journal = None if is_stream(job.output) else stack.enter_context(open_journal(job.output))
        version = journal.state.version if journal and journal.state else VERSION
        has_media = bool(engine.get(MEDIA_FOLDER))
        wanted = replace(prompt_columns(recipe.columns, with_audio=has_media), seeks_tables=version > 1)
        scratch = journal.folder if journal else None
        source = Rows(stack.enter_context(open_source(job.input, job.format, job.encoding, wanted, scratch)))
        _survey(source, wanted)
        identity = None
        if journal is None:
            statuses = bytearray(sum(1 for _ in source))
        else:
            settings, identity = _settings(job, engine, version, journal.state.settings if journal.state else {})
            settings |= {f"the adapter {name}": lora.digest.hex() for name, lora in adapters.requests.items()}
            state = State(FORMAT, version, began, settings)
            statuses = _begin(job, journal, source, state)
            began = state.began
            if ENCODER_CONFIGS not in settings:  # no encoder, or a job from when a column of images was only data
                recipe = replace(recipe, data_columns=(*recipe.data_columns, *IMAGE_FIELDS))

        index, shards = job.shard
        total, remaining = len(range(index, len(statuses), shards)), statuses[index::shards].count(PENDING)
        if remaining < total:
            log.info("%s has %s of %s rows already", job.output, f"{total - remaining:,}", f"{total:,}")
        if remaining and version < VERSION:
            log.info("An earlier version of accel began this job, so it keeps that version's sampling defaults")
        results: Iterator[Result] = iter(())
        if remaining:
            rows = source if journal is None else _unchanged(source, journal)
            pending = (
                row for row in rows if (row.number - 1) % shards == index and statuses[row.number - 1] == PENDING
            )
            work = Work(
                engine, job.sampling, recipe, job.truncate, job.model, began, version, identity, adapters, job.settings
            )
            results = stack.enter_context(closing(runner(work, pending, remaining)))
            results = chain([next(results)], results)  # so that an engine that cannot start leaves no file

        output = StreamOutput(job.output) if journal is None else FileOutput(job.output, journal)
        with closing(output), reporting(total, total - remaining) as report:
            for result in results:
                assert statuses[result.number - 1] == PENDING, "a row was run twice"
                output.write(result.line)
                statuses[result.number - 1] = FAILED if result.error else DONE
                report(result)
            output.verify()
        assert PENDING not in statuses[index::shards], "a row was lost"
        return Tally(total, statuses.count(FAILED))


def _settings(
    job: Job, engine: dict[str, Any], version: int, stored: dict[str, Any]
) -> tuple[dict[str, Any], ModelIdentity]:
    flags = {name: getattr(job, name) for name in ("column", "template", "system", "chat", "truncate", "query_column")}
    flags["shard"] = None if job.shard[1] == 1 else "{}/{}".format(*job.shard)
    flags["data_column"] = sorted(job.data_column) or None
    flags["media_column"] = list(job.media_column) or None
    defaults = {"seed": 0}
    if version == 1:  # where every kind of row has the same default
        defaults["max_tokens"] = COMMAND_LINE_TOKENS
    return resume.job_settings(engine, {**defaults, **job.sampling, **job.settings, **flags}, stored, version)


def _begin(job: Job, journal: Journal, source: Rows, state: State) -> bytearray:
    """Reads the whole input once, so that a damaged or changed file is refused before any work is done."""
    if journal.state is None:
        journal.save(state, map(row_digest, source))
        return bytearray(sum(1 for _ in journal.digests()))
    state.began = journal.state.began
    resume.check_settings(job.output, journal.state.settings, state.settings, job.retry_errors)
    statuses = journal.statuses()
    resume.check_rows(source.name, job.output, source, journal.digests(), statuses, job.retry_errors)
    journal.mend(drop_errors=job.retry_errors and FAILED in statuses)
    if job.retry_errors:
        journal.save(state, map(row_digest, source))
        statuses = journal.statuses()
    return statuses


def _survey(source: Rows, wanted: Wanted) -> None:
    """Refuses an input in which no row has a prompt: that is a wrong file or flag, and not a million bad rows."""
    first = None
    for row in source:
        if row.error is None and (row.openai or wanted.among(row.fields)):
            return
        first = first or row
    if first is None:
        raise RequestError(f"{source.name} has no rows")
    if first.error is None:
        raise RequestError(
            f"{source.name}: no row has {wanted.description}; "
            f"{first.place} has {', '.join(first.fields) or 'no fields':.200}. {COLUMN_ADVICE}"
        )


def _unchanged(source: Rows, journal: Journal) -> Iterator[Row]:
    for row, digest in zip_longest(source, journal.digests()):
        if row is None or row_digest(row) != digest:
            raise RequestError(f"{source.name} changed while the job was reading it")
        yield row
