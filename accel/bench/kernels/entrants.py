"""What `--impl` can name, and how a JAX function is made ready to be called again and again."""

import dataclasses
import importlib
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from accel.bench.kernels.problem import Problem, Shape
from accel.errors import RequestError


class NotApplicable(Exception):
    """A peer is not installed or cannot express this shape. The message says which."""


@dataclasses.dataclass(frozen=True)
class Call:
    run: Callable[[], Any]  # one call, finished when it returns; this alone is timed
    convert: Callable[[Any], Any] = lambda result: result  # to our layout, for the check
    interpreted: bool = False


def compiled_call(function: Callable[..., Any], problem: Problem, in_place: bool = False) -> Call:
    """With `in_place` each call updates a private copy of the first argument, which is its last result."""

    def solve(first: Any, rest: Problem) -> Any:
        return dataclasses.replace(rest, arguments=(first, *rest.arguments)).solve(function)

    first, rest = problem.arguments[0], dataclasses.replace(problem, arguments=problem.arguments[1:])
    if in_place:
        first = jax.tree.map(jnp.copy, first)
    # Without CUDA graphs the profiler sees plain launches, as it does a peer's.
    options = {"xla_gpu_enable_command_buffer": ""}
    traced = jax.jit(solve, donate_argnums=(0,) if in_place else (), compiler_options=options).trace(first, rest)
    program = traced.lower().compile()

    def run() -> Any:
        nonlocal first
        result = jax.block_until_ready(program(first, rest))
        if in_place:
            first = result[-1]
        return result

    return Call(run, interpreted=bool(re.search(r"\b(buffer|pure|io)_callback\b", str(traced.jaxpr))))


def function_of(name: str, shape: Shape) -> Callable[..., Any]:
    """The JAX function of a backend or of MODULE:FUNCTION."""
    return load(name) if ":" in name else shape.ours(name)  # type: ignore[arg-type]


def load(name: str) -> Callable[..., Any]:
    """Imports MODULE:FUNCTION, looking in the current folder too."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # whatever the user's module raises
        raise RequestError(f"--impl {name}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise RequestError(f"--impl {name}: expected a function, got {type(function).__name__}")
    return function
