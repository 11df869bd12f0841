"""The modes of `accel bench kernels`: list, time, static and tune."""

import dataclasses
import datetime
import functools
import importlib.metadata
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

import jax
import msgspec

from accel.bench.emulation import refuse_to_time_emulation
from accel.bench.generate import hardware
from accel.bench.kernels import measure, report, searches, shapes
from accel.bench.kernels import plot as plots
from accel.bench.kernels.entrants import function_of
from accel.bench.kernels.paged import CPU_PAGE_SIZE
from accel.bench.kernels.peers import PEERS
from accel.bench.kernels.problem import Shape
from accel.bench.kernels.report import Report, Row
from accel.bench.kernels.timing import Timer
from accel.errors import RequestError, UnsupportedError
from accel_kernels import ptxas, settings
from accel_kernels.backend import TARGETS, compile_for, on_cpu, resolve, target

logger = logging.getLogger(__name__)


def _versions() -> dict[str, str]:
    installed: dict[str, str] = {}
    for name in ("jax", "triton", "torch", "flashinfer-python"):
        for found in importlib.metadata.distributions(name=name):
            installed.setdefault(name, found.version)
    return installed


def _context(**more: Any) -> dict[str, Any]:
    return {"date": datetime.date.today().isoformat(), "versions": _versions(), **more}


def _deadline(seconds: float | None) -> Callable[[], bool]:
    end = monotonic() + (math.inf if seconds is None else seconds)
    return lambda: monotonic() < end


def _default_backend() -> str:
    try:
        return resolve("auto")
    except ValueError as error:  # a GPU without Triton, or with an old ptxas
        raise UnsupportedError(str(error)) from None


def _trial(label: str, shape: Shape) -> measure.Trial:
    try:
        return measure.Trial(shape)
    except (ValueError, jax.errors.JaxRuntimeError) as error:  # a size that a kernel refuses, or too little memory
        raise RequestError(f"--shape {label}: {str(error).splitlines()[0]}") from None


def listing(specs: Sequence[str]) -> str:
    """The shapes that `specs` stand for; or with none, every sweep, model and field."""
    if specs:
        return "\n".join(shapes.expand(specs, "float32"))
    sweeps = [f"{name}:" + "".join(f"\n  {spec}" for spec in own) for name, own in shapes.config()["sweeps"].items()]
    fields = [f"  {kernel}: {', '.join(kind.__struct_fields__)}" for kernel, kind in shapes.KERNELS.items()]
    return "\n".join([*sweeps, "", f"models: {', '.join(shapes.config()['models'])}", "fields:", *fields])


def time(
    specs: Sequence[str],
    names: Sequence[str],
    repeats: int,
    seconds: float | None,
    host_clock: bool,
    output: Path | None,
    plot: Path | None,
) -> Report:
    refuse_to_time_emulation()
    in_time = _deadline(seconds)
    if on_cpu():
        chosen = shapes.expand(specs or ["cpu"], "float32", CPU_PAGE_SIZE)
    else:
        chosen = shapes.expand(specs or ["gpu"], "bfloat16")
    measure.check_names(names or [_default_backend()], list(chosen.values()))
    if plot is not None:
        plots.check(plot)

    timer = Timer(repeats, host_clock)
    dtypes = sorted({shape.dtype for shape in chosen.values() if shape.flops()})
    clock = "host" if timer.host_clock else "device"
    result = Report(_context(device=hardware(), clock=clock, empty_call_seconds=timer.overhead()), report.TIMES, "")
    result.save(output)
    peaks = [timer.peaks(dtypes)]
    for number, (label, shape) in enumerate(chosen.items(), 1):
        trial = None  # frees the last shape's arrays before this one's are made
        if in_time():
            logger.info("[%d/%d] %s", number, len(chosen), label)
            trial = _trial(label, shape)
        for name in measure.entrants(names, shape):
            if trial and in_time():
                outcome = trial.enter(name, timer)
                logger.info("  %s: %s", name, outcome)
            else:
                outcome = measure.Outcome("skipped", "--seconds ran out")
            result.rows.append(_timing_row(label, shape, name, outcome))
            result.failed |= outcome.status in ("wrong", "failed") and name not in PEERS
            report.compare(result, peaks)
            result.save(output)

    report.compare(result, [*peaks, timer.peaks(dtypes)])
    result.save(output)
    if plot is not None:
        plots.draw(result, plot)
    return result


def _timing_row(label: str, shape: Shape, name: str, outcome: measure.Outcome) -> Row:
    row: Row = {"shape": label, "kernel": shape.kernel, "dtype": shape.dtype, "fields": msgspec.to_builtins(shape)}
    row |= {"impl": name, "status": outcome.status, "note": outcome.note, "error_share": outcome.error}
    row |= {"bytes": shape.bytes(), "flops": shape.flops()}
    if timing := outcome.timing:
        row |= {"seconds": timing.median, "seconds_p20": timing.low, "seconds_p80": timing.high}
        row |= {"repeats": timing.repeats, "launches": timing.launches}
    return row


def static(specs: Sequence[str], names: Sequence[str], archs: Sequence[int], output: Path | None) -> Report:
    chosen, names = shapes.expand(specs or ["static"], "bfloat16"), names or ["triton"]
    if unknown := [arch for arch in archs if arch not in TARGETS]:
        raise RequestError(f"--arch {unknown[0]}: expected one of {', '.join(map(str, TARGETS))}")
    if len(names) > 1 or not (names[0] == "triton" or ":" in names[0]):
        raise RequestError("--static takes one --impl: triton or MODULE:FUNCTION")
    with compile_for(archs[0]):
        measure.check_names(names, list(chosen.values()))
    from accel_kernels.static import analyse

    try:
        assemblers = {ptxas.find(arch).release for arch in archs}
    except ValueError as error:
        raise UnsupportedError(str(error)) from None
    context = _context(impl=names[0])
    versions = context["versions"]
    versions["ptxas"] = " and ".join(sorted(assemblers))
    caption = (
        f"Compiled by triton {versions['triton']} and ptxas {versions['ptxas']}, and read from the machine code; "
        "nothing was run."
    )
    result = Report(context, report.RESOURCES, caption)
    for number, (label, shape) in enumerate(chosen.items(), 1):
        logger.info("[%d/%d] %s", number, len(chosen), label)
        for arch in archs:
            try:
                with compile_for(arch):
                    problem = jax.eval_shape(shape.problem, jax.random.key(0))
                solve = functools.partial(type(problem).solve, function=function_of(names[0], shape))
                launches = analyse(solve, problem, arch=arch)
            except Exception as error:  # a size that the kernel refuses, or a user's kernel that does not compile
                raise RequestError(f"{names[0]} on {label} for sm_{arch}: {type(error).__name__}: {error}") from None
            if not launches:
                raise RequestError(f"--impl {names[0]} makes no call of accel_kernels.launch.launch to report on")
            for found in launches:
                tiles = {"settings_of": found.settings and found.settings.kernel}
                tiles |= {"settings": found.settings and dict(found.settings.values)}  # type: ignore[dict-item]
                result.rows.append({"shape": label} | dataclasses.asdict(found) | tiles)
                result.failed |= bool(found.hazards) or not found.programs_per_multiprocessor
        result.save(output)
    return result


def tune(specs: Sequence[str], repeats: int, seconds: float | None, host_clock: bool, output: Path | None) -> Report:
    refuse_to_time_emulation()
    in_time, chosen = _deadline(seconds), shapes.expand(specs or ["tune"], "bfloat16")
    if _default_backend() != "triton":
        raise UnsupportedError("--tune times Triton kernels, which needs an NVIDIA GPU; --static works without one")
    from accel.bench.kernels import tuning

    timer, table = Timer(repeats, host_clock), settings.user_table()
    context = _context(device=target().name, table=str(table))
    result = Report(context, report.TUNED, f"{target().name}; settings are saved in {table}.")
    result.save(output)
    try:
        classes = tuning.shape_classes(chosen)
    except ValueError as error:  # a damaged table, or a size that a kernel refuses
        raise RequestError(str(error)) from None

    for number, (start, labels) in enumerate(classes.items(), 1):
        title = f"[{number}/{len(classes)}] {start.kernel} {dict(start.shape)}"
        earlier_rows = list(result.rows)
        search = tuning.resume(start, [chosen[label] for label in labels])
        if search.tried:
            result.rows = [*earlier_rows, tuning.row(start, search) | {"shapes": labels}]
            result.save(output)
        if search.finished:
            logger.info("%s is already tuned; delete %s to search again", title, searches.path())
            continue
        if not in_time():
            logger.warning("%s is left for the next run: --seconds ran out", title)
            continue

        logger.info("%s", title)
        clock = functools.partial(tuning.measure, start, [_trial(label, chosen[label]) for label in labels], timer)
        step = None
        for step in tuning.advance(start, search, clock, in_time):
            result.rows = [*earlier_rows, tuning.row(start, step) | {"shapes": labels}]
            result.save(output)
        del clock  # frees this class's arrays before the next one's are made
        if step is None:
            logger.error("%s fails with its present settings on one of %s", start.kernel, ", ".join(labels))
            result.failed = True
    return result
