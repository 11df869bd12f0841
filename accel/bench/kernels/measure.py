"""Checks one implementation on one shape, and times it only if it is right."""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Sequence
from typing import Literal, get_args

import jax

from accel.bench.kernels.entrants import NotApplicable, compiled_call, function_of, load
from accel.bench.kernels.peers import PEERS
from accel.bench.kernels.problem import Shape
from accel.bench.kernels.timing import Timer, Timing
from accel.errors import AccelError, RequestError
from accel_kernels.backend import Backend, resolve

WITHOUT_NATIVE = "matmul_nbits", "matmul_int4", "process_logits", "token_logprobs", "grouped_matmul"


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: Literal["ok", "checked", "wrong", "failed", "skipped"]  # checked: right, but interpreted and so not timed
    note: str = ""
    error: float | None = None  # as a share of the tolerance
    timing: Timing | None = None

    @classmethod
    def of_failure(cls, failure: Exception) -> "Outcome":
        return cls("failed", f"{type(failure).__name__}: {' '.join(str(failure).split())[:400]}")

    def __str__(self) -> str:
        return f"{self.timing.median * 1e6:,.1f} us" if self.timing else f"{self.status}: {self.note}"


def check_names(names: Sequence[str], shapes: Sequence[Shape]) -> None:
    """Refuses a wrong `--impl` before anything runs."""
    kernels = sorted({shape.kernel for shape in shapes})
    for name in names:
        if ":" in name:
            load(name)
            if len(kernels) > 1:
                raise RequestError(f"--impl {name} can stand for one kernel; choose --shape among {', '.join(kernels)}")
        elif name in get_args(Backend):
            try:
                resolve(name)  # type: ignore[arg-type]
            except ValueError as error:
                raise RequestError(f"--impl {name}: {error}") from None
        elif name not in PEERS:
            known = ", ".join([*get_args(Backend), *PEERS])
            raise RequestError(f"--impl {name}: expected MODULE:FUNCTION or one of {known}")
        elif PEERS[name][0] not in kernels:
            raise RequestError(f"--impl {name} is a peer of {PEERS[name][0]}, which no --shape asks for")


def entrants(names: Sequence[str], shape: Shape) -> list[str]:
    """Those of `names` that apply to the kernel. With none: our fast backends, and the peers that are installed."""
    peers = [name for name, (kernel, _, _) in PEERS.items() if kernel == shape.kernel]
    if names:
        return [name for name in dict.fromkeys(names) if name in peers or name not in PEERS]
    installed = [name for name in peers if importlib.util.find_spec(PEERS[name][1])]
    same_as_xla = resolve("auto") == "native" and shape.kernel in WITHOUT_NATIVE
    return list(dict.fromkeys(["xla" if same_as_xla else resolve("auto"), "xla", *installed]))


class Trial:
    """One shape's inputs and reference result, on which implementations take turns."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.problem = jax.jit(shape.problem)(jax.random.key(0))
        self.judge = shape.judge(self.problem)

    def enter(self, name: str, timer: Timer) -> Outcome:
        prepare = (
            functools.partial(PEERS[name][2], self.shape, self.problem)
            if name in PEERS
            else functools.partial(compiled_call, function_of(name, self.shape), self.problem, self.shape.in_place)
        )
        try:
            call = prepare()
            error = self.judge(call.convert(call.run()))
            if not error <= 1:
                return Outcome("wrong", f"{error:.3g} times the error allowed", error if math.isfinite(error) else None)
            if call.interpreted:
                return Outcome("checked", "it runs through a host callback, so it has no speed to report", error)
            return Outcome("ok", "", error, timer.measure(call.run))
        except NotApplicable as reason:
            return Outcome("skipped", str(reason))
        except AccelError:
            raise
        except Exception as failure:  # a peer's or a user's fault is a row of the report, not the end of the sweep
            return Outcome.of_failure(failure)
