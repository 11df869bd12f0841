"""A batch job from start to end: check the input and what earlier runs left, then run the rows that remain."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from accel.api.label_prompts import check_labels
from accel.api.params import COMMAND_LINE_TOKENS, SamplingParams, over_config
from accel.errors import RequestError, naming
from accel.jobs import resume
from accel.jobs.adapters import read_flags
from accel.jobs.images import IMAGE_FIELDS
from accel.jobs.journal import FAILED, FORMAT, VERSION, Journal, State, open_journal, row_digest
from accel.jobs.model_files import ENCODER_CONFIGS
from accel.jobs.recipe import make_recipe
from accel.jobs.results import Result
from accel.jobs.rows import COLUMN_ADVICE, Row, Rows, prompt_columns
from accel.jobs.running import Runner, run_rows, statuses_of
from accel.jobs.sampling import with_plain_schema
from accel.jobs.streams import is_stream
from accel.jobs.table import Table, open_table, write_table
from accel.jobs.work import MEDIA_FOLDER, Work
from accel.jobs.worker import Worker, engine_arguments
from accel.package.identity import ModelIdentity
from accel.reader import Wanted, open_inputs
from accel.text.structured import json_schema

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """The arguments and flags of `accel batch`."""

    model: str
    input: str | Sequence[str]  # files, folders or globs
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
    settings: dict[str, Any] = field(default_factory=dict)  # `label`, or those of a speech or an embedding model
    expand: bool = False
    limit: int | None = None

    @property
    def inputs(self) -> Sequence[str]:
        return [self.input] if isinstance(self.input, str) else self.input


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
    job = replace(job, sampling=with_plain_schema(job.sampling))
    _check_flags(job)
    adapters = read_flags(job.lora)
    engine = engine_arguments(job.model, adapters.engine_defaults | job.engine)
    began = int(time.time())

    with ExitStack() as stack:
        table, journal = _open_output(job.output, stack)
        version = journal.state.version if journal and journal.state else VERSION
        has_media = bool(engine.get(MEDIA_FOLDER))
        wanted = replace(prompt_columns(recipe.columns, with_audio=has_media), seeks_tables=version > 1)
        scratch = journal.folder if journal else None
        own_files = [job.output, f"{os.path.realpath(job.output)}.resume"]
        inputs = stack.enter_context(open_inputs(job.inputs, job.format, job.encoding, wanted, scratch, own_files))
        source = Rows(inputs, are_echoed=table is None)
        _survey(source, wanted)
        identity = None
        if journal is None:
            statuses = bytearray(sum(1 for _ in source))
        else:
            stored = journal.state.settings if journal.state and table is None else {}  # no old job has a table
            settings, identity = _settings(job, engine, version, stored)
            settings |= {f"the adapter {name}": lora.digest.hex() for name, lora in adapters.requests.items()}
            state = State(FORMAT, version, began, settings)
            statuses = _begin(job, journal, source, state, may_replace=table is not None and table.was_discarded)
            began = state.began
            if ENCODER_CONFIGS not in settings:  # no encoder, or a job from when a column of images was only data
                recipe = replace(recipe, data_columns=(*recipe.data_columns, *IMAGE_FIELDS))

        work = Work(
            engine, job.sampling, recipe, job.truncate, job.model, began, version, identity, adapters, job.settings
        )
        shard = range(job.shard[0] + 1, len(statuses) + 1, job.shard[1])
        numbers = shard[: job.limit]
        run_rows(job.output, work, runner, source, statuses, numbers, journal, table)
        failed = errors = statuses_of(statuses, numbers).count(FAILED)
        if table is not None and journal is not None:
            errors = write_table(table, journal, source, statuses, numbers, _schema_to_expand(job))
    _log_outcome(job.output, len(numbers), len(shard), failed, errors - failed)
    return Tally(len(numbers), errors)


def _check_flags(job: Job) -> None:
    """Refuses a bad flag before anything is read."""
    over_config(SamplingParams(), job.sampling)
    if "label" in job.settings:
        with naming("--label"):
            check_labels(job.settings["label"])
    is_one_file = len(job.inputs) == 1 and os.path.isfile(job.inputs[0])
    if is_one_file and os.path.exists(job.output) and os.path.samefile(job.inputs[0], job.output):
        raise RequestError(f"{job.output} is the input; choose another output")
    if job.retry_errors and is_stream(job.output):
        raise RequestError("--retry-errors needs an output that is a file")
    if job.expand and (is_stream(job.output) or not Table.is_named(job.output)):
        raise RequestError("--expand makes columns, so it needs an output file named .csv, .tsv or .parquet")
    constraint = job.sampling.get("structured_outputs")
    if job.expand and constraint is not None and constraint.choice is not None:
        raise RequestError("--expand needs results that are JSON, and --choice gives plain text")


def _open_output(name: str, stack: ExitStack) -> tuple[Table | None, Journal | None]:
    if is_stream(name):
        return None, None
    if Table.is_named(name):
        return stack.enter_context(open_table(name))
    return None, stack.enter_context(open_journal(name))


def _schema_to_expand(job: Job) -> dict[str, Any] | None:
    """That of the results, which is empty if no flag gives one. None if they stay as they are."""
    if not job.expand:
        return None
    constraint = job.sampling.get("structured_outputs")
    return {} if constraint is None or constraint.json is None else json_schema(constraint.json)


def _log_outcome(output: str, rows: int, of_rows: int, failed: int, unexpanded: int) -> None:
    name = "the output" if output == "-" else output
    parts = [f"{name} has all {rows:,} rows"]
    if rows < of_rows:
        parts = [f"{name} has the first {rows:,} of {of_rows:,} rows"]
    if failed:
        parts.append(f"{failed:,} failed, and --retry-errors runs those again")
    if unexpanded:
        parts.append(f"{unexpanded:,} could not be expanded, and the column `error` says why")
    if rows < of_rows and not is_stream(output):
        parts.append("without --limit, the same command runs the rest")
    log.info("%s", "; ".join(parts))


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


def _begin(job: Job, journal: Journal, source: Rows, state: State, may_replace: bool) -> bytearray:
    """Reads the whole input once, so that a damaged or changed file is refused before any work is done."""
    if journal.state is not None:
        try:
            return _resume(job, journal, source, state, journal.state)
        except resume.OtherJobError:
            if not may_replace:
                raise
            log.info("%s was removed and this is another job, so it starts afresh", job.output)
            journal.forget()
    journal.save(state, map(row_digest, source))
    return bytearray(sum(1 for _ in journal.digests()))


def _resume(job: Job, journal: Journal, source: Rows, state: State, stored: State) -> bytearray:
    resume.check_settings(job.output, stored.settings, state.settings, job.retry_errors, journal.afresh)
    statuses = journal.statuses()
    resume.check_rows(job.output, source, journal, statuses, job.retry_errors)
    state.began = stored.began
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
