"""The checks of the kernels. Inputs and references are computed on the CPU, so they owe nothing to the GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from accel.bench.kernels.entrants import compiled_call
from accel.bench.kernels.problem import Shape
from accel.bench.kernels.shapes import expand
from accel.doctor.checks import Finding, Step, finding
from accel.doctor.sizes import local_sizes
from accel_kernels.backend import compile_for, on_cpu, resolve


def compare(scratch: Path) -> Iterator[Step]:
    for label, shape in _shapes(local_sizes().kernels).items():
        yield Step(label, functools.partial(check_kernel, shape))


def repeat_quantized(scratch: Path) -> Iterator[Step]:
    sizes = local_sizes()
    for label, shape in _shapes(sizes.quantized).items():
        yield Step(label, functools.partial(check_repeats, shape, sizes.repeats))


def check_kernel(shape: Shape) -> Finding:
    run, judge = _prepare(shape)
    return judge(run())


def check_repeats(shape: Shape, repeats: int) -> Finding:
    """The first result must be right, and each repeat must have its bits."""
    run, judge = _prepare(shape)
    first = run()
    verdict, detail = judge(first)
    different = sum(bool(_bits_differ(run(), first)) for _ in range(repeats))
    return finding(verdict == "ok" and not different, f"{detail}; {different} of {repeats} repeats differ in any bit")


def _shapes(specs: list[str]) -> dict[str, Shape]:
    return expand(specs, "float32" if on_cpu() else "bfloat16")


def _prepare(shape: Shape) -> tuple[Callable[[], Any], Callable[[Any], Finding]]:
    """A call of the kernel on the default device, and the judge of its result."""
    with _on_host():
        problem = jax.jit(shape.problem)(jax.random.key(0))
        error_share = shape.judge(problem)
    on_device = jax.device_put(problem, jax.local_devices()[0])
    call = compiled_call(shape.ours(resolve("auto")), on_device, shape.in_place)

    def judge(result: Any) -> Finding:
        with _on_host() as cpu:
            share = error_share(jax.device_put(result, cpu))
        return finding(share <= 1, f"{share:.2g} of the error allowed")

    return call.run, judge


@contextlib.contextmanager
def _on_host() -> Iterator[Any]:
    """Computes on the CPU, with pools held as the default device holds them: all GPUs alike, and the CPU otherwise."""
    layout = contextlib.nullcontext() if on_cpu() else compile_for(90)
    cpu = jax.local_devices(backend="cpu")[0]
    with layout, jax.default_device(cpu):
        yield cpu


@jax.jit
def _bits_differ(result: jax.Array, first: jax.Array) -> jax.Array:
    bits = f"uint{8 * first.dtype.itemsize}"
    return jnp.any(result.view(bits) != first.view(bits))
