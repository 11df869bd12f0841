"""Which implementation runs, and which GPU the Triton kernels are built for."""

import contextlib
import dataclasses
import importlib.util
import re
from collections.abc import Iterator
from typing import Any, Literal, get_args

import jax

from accel_kernels import native, ptxas

Backend = Literal["auto", "triton", "interpret", "native", "xla", "reference"]
TRITON = "triton", "interpret"  # the backends that run the Triton source


@dataclasses.dataclass(frozen=True)
class Target:
    """What kernels and their settings need to know about a GPU."""

    arch: int  # compute capability: 90 for sm_90
    name: str
    multiprocessors: int
    shared_bytes: int  # the most that one program may use; a multiprocessor has 1 KiB more
    max_warps: int  # resident on one multiprocessor


TARGETS = {
    target.arch: target
    for target in (
        Target(80, "A100", 108, 166_912, 64),
        Target(86, "A10", 72, 101_376, 48),
        Target(89, "L40S", 142, 101_376, 48),
        Target(90, "H100", 132, 232_448, 64),
        Target(100, "B200", 148, 232_448, 64),
        Target(103, "B300", 148, 232_448, 64),
        Target(120, "RTX 5090", 170, 101_376, 48),
    )
}

# Part of the key of every `jax.jit` cache, so a function traced for one GPU is never reused for another.
_chosen = jax.make_user_context(None)


@contextlib.contextmanager
def compile_for(arch: int) -> Iterator[Target]:
    """Within this scope, trace as if on a GPU of compute capability `arch` (90 for an H100). Needs no GPU."""
    if arch not in TARGETS:
        raise ValueError(f"arch must be one of {list(TARGETS)}, got {arch!r}")
    with _chosen(TARGETS[arch]):
        yield TARGETS[arch]


def _default_device() -> Any:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=device)[0] if device is None or isinstance(device, str) else device


def gpu() -> Target | None:
    """The GPU of `compile_for`, else the default device if it is an NVIDIA GPU."""
    if _chosen.value is not None:
        return _chosen.value
    device = _default_device()
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    arch = int(re.sub(r"\D", "", device.compute_capability))
    like = TARGETS.get(arch, TARGETS[86])  # an unknown GPU gets the tightest limits
    multiprocessors = getattr(device, "core_count", like.multiprocessors)
    return dataclasses.replace(like, arch=arch, name=device.device_kind, multiprocessors=multiprocessors)


def target() -> Target:
    """The GPU whose settings apply. With none, the interpreter runs what an H100 would."""
    return gpu() or TARGETS[90]


def on_cpu() -> bool:
    """Whether what is being traced will be compiled by XLA:CPU."""
    return _chosen.value is None and _default_device().platform == "cpu"


def _runs_triton() -> bool:
    return (device := gpu()) is not None and device.arch >= 80


def why_not_faster() -> str | None:
    """Why `auto` is the slower `xla` here; None if it is not."""
    if on_cpu():
        return (reason := native.unavailable()) and f"the C++ kernels could not be built: {reason}"
    return None if _runs_triton() else "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later"


def resolve(backend: Backend) -> Backend:
    """Checks `backend` and settles `auto`: `triton` on an NVIDIA GPU (Ampere or later), `native` on a CPU.

    Elsewhere, and on a CPU whose kernels cannot be built, it is `xla`; `why_not_faster` has the reason.
    """
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}; got {backend!r}")
    if backend in ("xla", "reference"):
        return backend
    if backend == "auto":
        if why_not_faster():
            return "xla"
        backend = "native" if on_cpu() else "triton"
    if backend == "native":
        if reason := native.unavailable() if on_cpu() else "they run on a CPU, and that is not JAX's default device":
            raise ValueError(f"backend='native' needs the C++ kernels: {reason}")
        return backend
    if backend == "triton" and not _runs_triton():
        raise ValueError(
            "backend='triton' needs an NVIDIA GPU of compute capability 8.0 or later, and JAX's default device is "
            f"{_default_device().device_kind}; use 'xla', or 'interpret' to run the same kernels on a CPU"
        )
    if backend == "interpret" and _default_device().platform != "cpu":
        raise ValueError("backend='interpret' works on CPU memory: set JAX_PLATFORMS=cpu, or use jax.default_device")
    if importlib.util.find_spec("triton") is None:
        raise ValueError(f"backend={backend!r} needs the triton package, which is not installed; use 'xla'")
    if backend == "triton" and _chosen.value is None:
        ptxas.find(target().arch)  # raises now, and not after a model has been loaded and traced
    return backend
