"""Searches tile settings, one setting at a time, keeping a change only if it is right and clearly faster."""

import logging
import statistics
from collections.abc import Callable, Iterator, Mapping

import jax

from accel.bench.kernels.problem import Shape
from accel_kernels import settings, static
from accel_kernels.backend import target

logger = logging.getLogger(__name__)

MARGIN = 0.98  # a candidate must take less than this share of the best time, so that noise changes nothing
Clock = Callable[[Shape], float | None]  # seconds with the settings in force; None if wrong or not compilable


def shape_classes(shapes: Mapping[str, Shape]) -> dict[settings.Settings, list[str]]:
    """Each set of tunable settings that the shapes look up, with the shapes that do."""
    classes: dict[settings.Settings, list[str]] = {}
    for label, shape in shapes.items():
        problem = jax.eval_shape(shape.problem, jax.random.key(0))
        calls = static.launches(lambda problem, shape=shape: problem.solve(shape.ours("triton")), problem)
        for found in dict.fromkeys(call.settings for call in calls):
            if found and settings.search_space(found.kernel):
                classes.setdefault(found, []).append(label)
    return classes


def search(
    start: settings.Settings, shapes: list[Shape], clock: Clock, in_time: Callable[[], bool]
) -> tuple[settings.Entry, float, float] | None:
    """The best entry for a class, and the geometric mean of its shapes' seconds before and after.

    None if the settings in force fail, since there is then nothing to compare with.
    """

    def cost(changes: dict[str, int]) -> float | None:
        seconds = []
        with settings.override([start.entry(**changes)]):  # type: ignore[arg-type]
            for shape in shapes:
                if (taken := clock(shape)) is None:
                    return None
                seconds.append(taken)
        return statistics.geometric_mean(seconds)

    def candidates() -> Iterator[dict[str, int]]:
        """Changes of one setting from the best so far, in rounds until all of them have been tried."""
        tried, space = [dict(start.values)], settings.search_space(start.kernel)
        while True:
            count = len(tried)
            for name, value in ((name, value) for name, values in space.items() for value in values):
                if (candidate := best | {name: value}) not in tried:
                    tried.append(candidate)
                    yield candidate
            if len(tried) == count:
                return

    best = dict(start.values)
    if (before := cost(best)) is None:
        return None
    least = before
    for candidate in candidates():
        if not in_time():
            break
        if (taken := cost(candidate)) is not None and taken < MARGIN * least:
            best, least = candidate, taken
            logger.info("  %s: %.1f us", best, least * 1e6)
    return start.entry(target().name, **best), before, least
