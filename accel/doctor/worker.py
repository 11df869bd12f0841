"""The process of one check. Findings go to standard output; warnings and stacks go to standard error."""

import faulthandler
import gc
import logging
import os
import pkgutil
import signal
import sys
import traceback
from pathlib import Path

from accel.doctor.checks import FAILED_STATUS, Finding, Step


def main(steps: str, scratch: str) -> int:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # at the time limit, shows where it hangs
    logging.basicConfig(format="%(name)s: %(message)s")
    gc.set_threshold(50_000)  # as in the `accel` command

    status = os.EX_OK
    for step in pkgutil.resolve_name(steps)(Path(scratch)):
        print(f"  {step.subject}:", end=" ", flush=True)
        verdict, detail = _attempt(step)
        print(f"{verdict}, {detail}", flush=True)
        if verdict == "FAILED":
            status = FAILED_STATUS
    return status


def _attempt(step: Step) -> Finding:
    try:
        return step.run()
    except Exception as error:  # whatever it is, it is a finding, and the later steps may tell more
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        return Finding("FAILED", f"{type(error).__name__}: {first_line}")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
