"""The checks of the kernels. Inputs and references are computed on the CPU, so they owe nothing to the GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from accel.bench.kernels.entrants import compiled_call
from accel.bench.kernels.problem import Judge, Problem, Shape
from accel.bench.kernels.shapes import expand
from accel.doctor.checks import Finding, Step, finding
from accel.doctor.sizes import local_sizes
from accel_kernels.backend import compile_for, on_cpu, resolve


class Case(NamedTuple):
    shape: Shape
    problem: Problem
    error_share: Judge


def compare(scratch: Path) -> Iterator[Step]:
    yield from _steps(local_sizes().kernels, check_kernel)


def repeat_quantized(scratch: Path) -> Iterator[Step]:
    sizes = local_sizes()
    yield from _steps(sizes.quantized, functools.partial(check_repeats, repeats=sizes.repeats))


def make_case(shape: Shape) -> Case:
    with _on_host():
        key = jax.random.key(0, impl="unsafe_rbg")  # compiles in half the time of the default generator
        problem = jax.jit(shape.problem)(key)
        return Case(shape, problem, shape.judge(problem))


def check_kernel(case: Case) -> Finding:
    return _judge(case, _compile(case)())


def check_repeats(case: Case, repeats: int) -> Finding:
    """The first result must be right, and each repeat must have its bits."""
    run = _compile(case)
    first = run()
    verdict, detail = _judge(case, first)
    different = sum(bool(_bits_differ(run(), first)) for _ in range(repeats))
    return finding(verdict == "ok" and not different, f"{detail}; {different} of {repeats} repeats differ in any bit")


def _steps(specs: list[str], check: Callable[[Case], Finding]) -> Iterator[Step]:
    """A step for each shape. Later cases are made while earlier kernels compile."""

    def when_made(case: Future[Case]) -> Finding:
        return check(case.result())

    shapes = expand(specs, "float32" if on_cpu() else "bfloat16")
    with ThreadPoolExecutor(2) as pool:
        cases = {label: pool.submit(make_case, shape) for label, shape in shapes.items()}
        for label, case in cases.items():
            yield Step(label, functools.partial(when_made, case))


def _compile(case: Case) -> Callable[[], Any]:
    """A call of the kernel that the engine would use, on the default device."""
    problem = jax.device_put(case.problem, jax.local_devices()[0])
    return compiled_call(case.shape.ours(resolve("auto")), problem, case.shape.in_place).run


def _judge(case: Case, result: Any) -> Finding:
    with _on_host() as cpu:
        share = case.error_share(jax.device_put(result, cpu))
    return finding(share <= 1, f"{share:.2g} of the error allowed")


@contextlib.contextmanager
def _on_host() -> Iterator[Any]:
    """Computes on the CPU, with pools held as the default device holds them. All GPUs hold them alike."""
    layout = contextlib.nullcontext() if on_cpu() else compile_for(90)
    cpu = jax.local_devices(backend="cpu")[0]
    with layout, jax.default_device(cpu):
        yield cpu


@jax.jit
def _bits_differ(result: jax.Array, first: jax.Array) -> jax.Array:
    bits = f"uint{8 * first.dtype.itemsize}"
    return jnp.any(result.view(bits) != first.view(bits))
