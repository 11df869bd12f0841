"""Runs each check in a process of its own, and prints the report as it goes."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from accel.bench.emulation import gpu_is_emulated
from accel.doctor.checks import FAILED_STATUS, Check
from accel.doctor.host import describe_host

TIME_LIMIT = 180  # seconds, for one check
EMULATED_TIME_LIMIT = 1800
STOP_SECONDS = 3  # for a worker to print its stack and die
WARNING_LINES, FAILURE_LINES = 10, 60  # of a worker's log, that the report shows
LINE_WIDTH = 400

EMULATED = (
    "EMULATED GPU: this is not a GPU run. A CPU stands in for the device, so the checks have small sizes, "
    "few repeats and long time limits, and no time is given."
)


def run_checks(checks: Sequence[Check], time_limit: float | None = None) -> bool:
    """Prints the report to standard output, and returns whether all checks passed."""
    emulated = gpu_is_emulated()
    time_limit = time_limit or (EMULATED_TIME_LIMIT if emulated else TIME_LIMIT)
    if emulated:
        _say(EMULATED)
    for line in describe_host():
        _say(line)

    failed: list[str] = []
    with tempfile.TemporaryDirectory(prefix="accel-doctor-") as scratch:
        for number, check in enumerate(checks, 1):
            _say(f"\n[{number}/{len(checks)}] {check.name}: {check.title}")
            if check.needs in failed:
                _say(f"  not run, since {check.needs} failed")
            elif not _run_check(check, Path(scratch), time_limit, timed=not emulated):
                failed.append(check.name)

    summary = f"FAILED: {', '.join(failed)}" if failed else "No check failed"
    _say(f"\n{summary} (on an emulated GPU; not a GPU run)" if emulated else f"\n{summary}")
    return not failed


def _run_check(check: Check, scratch: Path, time_limit: float, timed: bool) -> bool:
    log = scratch / f"{check.name}.log"
    command = [sys.executable, "-P", "-m", "accel.doctor.worker", check.steps, str(scratch)]
    began = time.monotonic()
    with log.open("wb") as errors:
        worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=errors, env=_environment(scratch))
    try:
        status = worker.wait(time_limit)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        _stop(worker)

    if status not in (0, FAILED_STATUS):
        _say(f"  FAILED, {_cause(status, time_limit)}")
    _quote(log, WARNING_LINES if status == 0 else FAILURE_LINES)
    if timed:
        _say(f"  ({time.monotonic() - began:.0f} s)")
    return status == 0


def _environment(scratch: Path) -> dict[str, str]:
    """A worker imports what this process does, and keeps every cache in `scratch`."""
    environment = dict(os.environ)
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # accel then keeps compiled programs in ACCEL_CACHE
    environment |= {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "ACCEL_CACHE": str(scratch / "accel"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "CUDA_CACHE_PATH": str(scratch / "cuda"),
        "TMPDIR": str(scratch),
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",  # so that a second process has nothing at all to compile
    }
    platforms = environment.get("JAX_PLATFORMS")
    if platforms and "cpu" not in platforms.split(","):
        environment["JAX_PLATFORMS"] = f"{platforms},cpu"  # for the references; the first stays the default
    return environment


def _stop(worker: subprocess.Popen[bytes]) -> None:
    """Ends a worker that still runs. One that hangs inside a driver may outlive even SIGKILL, and is left."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        worker.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(STOP_SECONDS)


def _cause(status: int | None, time_limit: float) -> str:
    if status is None:
        return f"stopped at the limit of {time_limit:g} s; --time-limit raises it"
    if status < 0:
        return f"the process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the process ended with status {status}"


def _quote(log: Path, limit: int) -> None:
    """Prints a log, less the middle of a long one: a cause is mostly at its start or its end."""
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    if len(lines) > limit:
        lines = [*lines[: limit // 2], f"... {len(lines) - limit} lines left out ...", *lines[-limit // 2 :]]
    for line in lines:
        _say(f"  | {line[:LINE_WIDTH]}")


def _say(line: str) -> None:
    print(line, flush=True)  # the workers write to the same stream
