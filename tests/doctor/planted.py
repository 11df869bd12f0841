"""Checks that go wrong in each way that a real one can, for the doctor's worker to run."""

import ctypes
import os
import signal
import sys
import time

from accel.doctor.checks import Finding, Step


def passes(scratch):
    print("a warning", file=sys.stderr)
    yield Step("sound", lambda: Finding("ok", "all is well"))


def is_wrong(scratch):
    yield Step("sum", lambda: Finding("FAILED", "2 and 2 gave 5"))


def raises(scratch):
    yield Step("division", lambda: 1 / 0)
    yield Step("later step", lambda: Finding("ok", "it still ran"))


def crashes(scratch):
    yield Step("null pointer", lambda: ctypes.string_at(0))


def cannot_start(scratch):
    import a_package_that_is_absent  # noqa: F401


def hangs(scratch):
    def wait_for_ever():
        print(os.getpid(), flush=True)
        time.sleep(600)

    yield Step("waiting", wait_for_ever)


def hangs_deaf(scratch):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    yield from hangs(scratch)


def shows_caches(scratch):
    for name in ("ACCEL_CACHE", "TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "JAX_PLATFORMS"):
        yield Step(
            name, lambda name=name: Finding("ok", os.environ.get(name, "unset").replace(str(scratch), "SCRATCH"))
        )
