"""A job's progress on standard error: a bar on a terminal, and a line a minute in a log file."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from accel.jobs.results import Result

log = logging.getLogger(__name__)

LOG_SECONDS = 60
ERRORS_SHOWN = 5


@contextmanager
def reporting(total: int, earlier: int) -> Iterator[Callable[[Result], None]]:
    """Gives a function to call with each result. `earlier` rows were done by other runs."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    began = shown = time.monotonic()
    rows = tokens = errors = 0

    def report(result: Result) -> None:
        nonlocal rows, tokens, errors, shown
        rows, tokens, errors = rows + 1, tokens + result.output_tokens, errors + bool(result.error)
        if result.error and errors <= ERRORS_SHOWN:
            log.warning("%s%s", result.error, " (further errors are only in the output)" * (errors == ERRORS_SHOWN))
        if (now := time.monotonic()) - shown < (0.2 if console.is_terminal else LOG_SECONDS):
            return
        shown, seconds = now, now - began
        left = timedelta(seconds=round((total - earlier - rows) * seconds / rows))
        rate = f"{tokens / seconds:,.0f} output tokens/s" if tokens else f"{rows / seconds:,.0f} rows/s"
        text = f"{rate}, {errors:,} errors, {left} left"
        bar.update(task, completed=earlier + rows, description=text)
        if not console.is_terminal:
            log.info("%s of %s rows, %s", f"{earlier + rows:,}", f"{total:,}", text)

    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=total, completed=earlier)
    if console.is_terminal:
        with bar:
            yield report
    else:
        yield report
