import signal
import sys
from typing import Annotated

import typer

from accel.doctor.checks import CHECKS, select

SOME_CHECK_FAILED = 1


def doctor(
    checks: Annotated[
        list[str] | None, typer.Argument(help=f"Only these, of {', '.join(check.name for check in CHECKS)}.")
    ] = None,
    time_limit: Annotated[
        int | None, typer.Option(min=1, max=86_400, help="Seconds that one check may take; 180 by default.")
    ] = None,
) -> None:
    """Check the device, the kernels and a small model, and print a report. The exit status is 1 if a check fails."""
    from accel.doctor.runner import run_checks

    # As Ctrl-C does, SIGTERM then unwinds, so that no check is left holding the GPU.
    usual_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        passed = run_checks(select(checks or []), time_limit)
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
    if not passed:
        raise typer.Exit(SOME_CHECK_FAILED)
