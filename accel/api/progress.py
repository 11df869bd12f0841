"""The progress bar and the closing summary, on standard error."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from accel.engine import Engine


@contextmanager
def progress_bar(engine: Engine, total: int | None, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of requests that have just finished. Shown on a terminal only."""
    console = Console(stderr=True)
    if not (shown and console.is_terminal):
        yield lambda finished: None
        return
    if not engine.is_compiled:
        with console.status("Loading and compiling; the program is kept for next time"):
            engine.compile()
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    began = time.perf_counter()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)

        def advance(finished: int) -> None:
            rate = engine.stats.sampled_rows / (time.perf_counter() - began)
            bar.update(task, advance=finished, description=f"{rate:,.0f} output tokens/s")

        yield advance
    console.print(summary(engine, time.perf_counter() - began), style="dim", highlight=False)


def summary(engine: Engine, seconds: float) -> str:
    stats, sizes = engine.stats, engine.sizes
    occupancy = stats.busy_slots / max(stats.steps * sizes.slots, 1)
    return (
        f"{stats.admitted:,} requests and {stats.sampled_rows:,} output tokens in {seconds:.1f} s "
        f"({stats.sampled_rows / seconds:,.0f}/s); batch occupancy {occupancy:.0%} of {sizes.slots} slots; "
        f"at most {stats.peak_pages:,} of {sum(sizes.pages):,} pages in use; "
        f"{stats.prefix_hit_tokens:,} tokens from the prefix cache; {stats.preemptions:,} preemptions"
    ) + (f"; {stats.accepted_tokens:,} of {stats.guessed_tokens:,} guesses accepted" if sizes.speculation else "")
