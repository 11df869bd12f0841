"""Searches tile settings, one setting at a time, keeping a change only if it is right and clearly faster."""

import logging
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import triton
from msgspec.structs import replace

from accel.bench.kernels import searches
from accel.bench.kernels.measure import Outcome, Trial
from accel.bench.kernels.problem import Shape
from accel.bench.kernels.report import Row
from accel.bench.kernels.searches import Search, Values
from accel.bench.kernels.timing import Timer
from accel_kernels import ptxas, settings, static
from accel_kernels.backend import target
from accel_kernels.calls import Launch
from accel_kernels.launch import register_hazards
from accel_kernels.settings import Settings

logger = logging.getLogger(__name__)

MARGIN = 0.98  # a candidate must take less than this share of the best time, so that noise changes nothing
Clock = Callable[[Values], float | None]  # a candidate's seconds; None if it is rejected


def shape_classes(shapes: Mapping[str, Shape]) -> dict[Settings, list[str]]:
    """Each set of tunable settings that the shapes look up, with the shapes that do."""
    classes: dict[Settings, list[str]] = {}
    for label, shape in shapes.items():
        for found in dict.fromkeys(call.settings for call in _launches(shape)):
            if found and settings.search_space(found.kernel):
                classes.setdefault(found, []).append(label)
    return classes


def resume(start: Settings, shapes: Sequence[Shape]) -> Search:
    """The saved search for this class and these shapes, if it led to the settings in force; else a new one."""
    compilers = f"triton {triton.__version__}, ptxas {ptxas.find(target().arch).release}"
    subject = "; ".join([target().name, compilers, f"{start.kernel} {dict(start.shape)}", *sorted(map(repr, shapes))])
    saved = searches.load().get(subject)
    return saved if saved and saved.best == dict(start.values) else Search(subject, dict(start.values))


def advance(start: Settings, search: Search, clock: Clock, in_time: Callable[[], bool]) -> Iterator[Search]:
    """Times candidates until none is left or time is up. After each it saves the search and yields it.

    Yields nothing if the settings in force fail, since there is then nothing to compare with.
    """
    if (seconds := clock(search.best)) is None:
        return
    if not search.tried:
        search = replace(search, tried=(search.best,), seconds_before=seconds)
    search = replace(search, seconds=seconds)

    while True:
        candidate = _next_candidate(start.kernel, search)
        search = replace(search, finished=candidate is None)
        settings.save([_entry(start, search.best)])
        searches.save(search)
        yield search
        if candidate is None or not in_time():
            return

        seconds = clock(candidate)
        search = replace(search, tried=(*search.tried, candidate))
        if seconds is not None and seconds < MARGIN * search.seconds:
            logger.info("  %s: %.1f us", candidate, seconds * 1e6)
            search = replace(search, best=candidate, seconds=seconds)


def measure(start: Settings, trials: Sequence[Trial], timer: Timer, candidate: Values) -> float | None:
    """The geometric mean of the trials' seconds; None if the candidate races, is wrong or does not compile."""
    seconds = []
    with settings.override([_entry(start, candidate)]):
        for trial in trials:
            outcome = _race(start.kernel, trial.shape) or trial.enter("triton", timer)
            if outcome.timing is None:
                logger.info("  rejected %s: %s", candidate, outcome)
                return None
            seconds.append(outcome.timing.median)
    return statistics.geometric_mean(seconds)


def row(start: Settings, search: Search) -> Row:
    times = {"seconds_before": search.seconds_before, "seconds": search.seconds}
    return _entry(start, search.best) | times | {"finished": search.finished}


def _next_candidate(kernel: str, search: Search) -> Values | None:
    """The best settings with one of them changed, in a way that has not been tried; None if there is no such change."""
    changes = [{name: value} for name, values in settings.search_space(kernel).items() for value in values]
    untried = [change for change in changes if search.best | change not in search.tried]
    # A change that lost beside other settings is worth a second try, but only after the rest have had their first.
    least_tried = min(untried, key=lambda change: _times_tried(change, search), default=None)
    return least_tried and search.best | least_tried


def _times_tried(change: Values, search: Search) -> int:
    return sum(change.items() <= values.items() for values in search.tried)


def _race(kernel: str, shape: Shape) -> Outcome | None:
    """Rejects settings whose machine code has a register race, which the check of a result is likely to miss."""
    try:
        builds = [call.build for call in _launches(shape) if call.settings and call.settings.kernel == kernel]
        hazards = [hazard for build in builds for hazard in register_hazards(build)]
    except Exception as failure:  # Triton's errors share no base
        return Outcome.of_failure(failure)
    return Outcome("wrong", f"a register race: {hazards[0]}") if hazards else None


def _launches(shape: Shape) -> list[Launch]:
    problem = jax.eval_shape(shape.problem, jax.random.key(0))
    return static.launches(lambda problem: problem.solve(shape.ours("triton")), problem)


def _entry(start: Settings, values: Values) -> settings.Entry:
    return start.entry(target().name, **values)
