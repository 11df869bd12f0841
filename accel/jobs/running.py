"""Gives a job's pending rows to a runner, and writes each result as it comes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, takewhile

from accel.jobs import resume
from accel.jobs.journal import DONE, FAILED, PENDING, VERSION, Journal
from accel.jobs.output import FileOutput, StreamOutput
from accel.jobs.progress import reporting
from accel.jobs.results import Result
from accel.jobs.rows import Row, Rows
from accel.jobs.table import Table
from accel.jobs.work import Work

log = logging.getLogger(__name__)

# Given the work, the rows and how many there are, gives a result for each row in any order.
Runner = Callable[[Work, Iterable[Row], int], Generator[Result, None, None]]


def run_rows(
    name: str,
    work: Work,
    runner: Runner,
    source: Rows,
    statuses: bytearray,
    numbers: range,
    journal: Journal | None,
    table: Table | None,
) -> None:
    """Runs the rows of these `numbers` that are pending, and updates their `statuses`."""
    total, remaining = len(numbers), statuses_of(statuses, numbers).count(PENDING)
    if remaining < total:
        log.info("%s has %s of %s rows already", name, f"{total - remaining:,}", f"{total:,}")
    if remaining and work.version < VERSION:
        log.info("An earlier version of accel began this job, so it keeps that version's sampling defaults")
    with ExitStack() as stack:
        results: Iterator[Result] = iter(())
        if remaining:
            rows = iter(source) if journal is None else resume.unchanged(source, journal)
            rows = takewhile(lambda row: row.number < numbers.stop, rows)
            pending = (row for row in rows if row.number in numbers and statuses[row.number - 1] == PENDING)
            results = stack.enter_context(closing(runner(work, pending, remaining)))
            results = chain([next(results)], results)  # so that an engine that cannot start leaves no file
            if table is not None:
                table.withdraw()

        output = StreamOutput(name) if journal is None else FileOutput(str(table.lines) if table else name, journal)
        with closing(output), reporting(total, total - remaining) as report:
            for result in results:
                assert statuses[result.number - 1] == PENDING, "a row was run twice"
                output.write(result.line)
                statuses[result.number - 1] = FAILED if result.error else DONE
                report(result)
            output.verify()
    assert PENDING not in statuses_of(statuses, numbers), "a row was lost"


def statuses_of(statuses: bytearray, numbers: range) -> bytearray:
    return statuses[numbers.start - 1 : numbers.stop - 1 : numbers.step]
