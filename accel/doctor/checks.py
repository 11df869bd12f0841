"""What the doctor checks, and the form of a check."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from accel.errors import RequestError

FAILED_STATUS = 3  # of a worker that ran to its end, and reported a failure itself


class Finding(NamedTuple):
    verdict: Literal["ok", "FAILED", "skipped"]
    detail: str


class Step(NamedTuple):
    """One line of the report. The subject is printed before it runs, so that a crash shows where it came."""

    subject: str
    run: Callable[[], Finding]


class Check(NamedTuple):
    name: str
    title: str
    steps: str  # MODULE:FUNCTION, which is given a scratch folder and yields each `Step`
    needs: str | None = None  # a check that must have passed


CHECKS = (
    Check("device", "what JAX runs on", "accel.doctor.device:describe"),
    Check("kernels", "each kernel against its reference, computed on the CPU", "accel.doctor.kernels:compare"),
    Check("quantized", "the quantised product, repeated to catch a race", "accel.doctor.kernels:repeat_quantized"),
    Check("generate", "a small bfloat16 model against NumPy", "accel.doctor.generation:plain"),
    Check("capture", "the same with capture_loop=True", "accel.doctor.generation:captured"),
    Check("cache", "a new process loads the compiled model", "accel.doctor.generation:from_cache", needs="generate"),
)


def finding(passed: bool, detail: str) -> Finding:
    return Finding("ok" if passed else "FAILED", detail)


def select(names: Sequence[str]) -> list[Check]:
    """The named checks and those that they need, in the usual order. With no names, all."""
    known = {check.name: check for check in CHECKS}
    for name in names:
        if name not in known:
            raise RequestError(f"there is no check {name!r}; choose from {', '.join(known)}")
    needed = {known[name].needs for name in names}
    return [check for check in CHECKS if not names or check.name in names or check.name in needed]
