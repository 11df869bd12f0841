"""What a benchmark knows about one kernel at one size: its inputs, its least cost, and how to judge a result."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import msgspec

import accel_kernels
from accel_kernels.backend import Backend

Count = Annotated[int, msgspec.Meta(ge=1)]
Amount = Annotated[int, msgspec.Meta(ge=0)]
Judge = Callable[[Any], float]  # a result's error as a share of what is allowed, so 1 or less passes

# Of a row's relative error: a few roundings. Float32's is tight enough to catch tf32 products, which leave 3e-4.
TOLERANCE = {"float32": 5e-5, "float16": 2**-9, "bfloat16": 2**-6}
NEAR_TIES = 2e-3  # the share of integers, such as an argmax, that rounding may change


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """The arguments of one call, but for `backend`."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), metadata={"static": True})

    def solve(self, function: Callable[..., Any]) -> Any:
        return function(*self.arguments, **self.keywords, **dict(self.options))


class Shape(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A subclass for each kernel has the fields that `--shape` can set."""

    kernel: ClassVar[str]
    in_place: ClassVar[bool] = False  # whether the first argument is donated, and comes back as the last result

    dtype: Literal["float32", "float16", "bfloat16"]

    def problem(self, key: jax.Array) -> Problem:
        """Random inputs. It can be traced, which is how `--static` gets their shapes without memory."""
        raise NotImplementedError

    def bytes(self) -> int:
        """The least traffic to memory: each input read once and each output written once."""
        raise NotImplementedError

    def flops(self) -> int:
        """Of the matrix products alone."""
        return 0

    def judge(self, problem: Problem) -> Judge:
        expected = jax.jit(lambda problem: problem.solve(self.ours("reference")))(problem)
        return functools.partial(error_share, expected=expected)

    def ours(self, backend: Backend) -> Callable[..., Any]:
        return functools.partial(getattr(accel_kernels, self.kernel), backend=backend)

    def normal(self, key: jax.Array, *shapes: tuple[int, ...], spread: float = 1.0) -> list[jax.Array]:
        """An array of each shape. They are drawn in float32, since a 16-bit draw has few distinct values."""
        keys = jax.random.split(key, len(shapes))
        wide = (jax.random.normal(own, shape, jnp.float32) for own, shape in zip(keys, shapes, strict=True))
        return [(array * spread).astype(self.dtype) for array in wide]

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.dtype).itemsize


def same_form(result: Any, expected: Any) -> None:
    """Raises ValueError unless both have the same arrays, by shape and type."""
    found, wanted = (
        ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree)) for tree in (result, expected)
    )
    if found != wanted:
        raise ValueError(f"the result is {found or 'empty'}, and the reference gives {wanted}")


def error_share(result: Any, expected: Any) -> float:
    """The worst relative error of any row along the last axis, as a share of the tolerance. NaN counts as inf."""
    same_form(result, expected)
    shares = [float(share) for share in map(_error_share, jax.tree.leaves(result), jax.tree.leaves(expected))]
    return math.inf if any(map(math.isnan, shares)) else max(shares)


@jax.jit
def _error_share(result: jax.Array, expected: jax.Array) -> jax.Array:
    if expected.dtype.name not in TOLERANCE:
        return jnp.mean(result != expected) / NEAR_TIES
    axis = -1 if expected.ndim > 1 else ()
    wide = expected.astype(jnp.float32)
    error, size = jnp.square(result.astype(jnp.float32) - wide).sum(axis), jnp.square(wide).sum(axis)
    worst = jnp.sqrt(jnp.where(error == 0, 0, error / size).max()) / TOLERANCE[expected.dtype.name]
    return jnp.where(jnp.isnan(error).any(), jnp.inf, worst)
