"""Weights as recipes: plain data that says how each array is made from the graph's tensors.

Nothing is read before `load`, so planning a model costs no memory, and a plan can be saved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel.model.probe.values import apply_to_reads
from accel.package.stored import Tensor, read_tensor
from accel_kernels import panels, repack_int4

HALVES = np.dtype(np.float16), np.dtype(jnp.bfloat16)
FLOAT = np.dtype(np.float32)

# What each step of a recipe does with its arguments. A `Weight` among those has been read.
STEPS: dict[str, Callable[..., np.ndarray]] = {
    "tensor": read_tensor,
    "cast": np.asarray,
    "reshape": np.reshape,
    "transpose": np.transpose,
    "columns": lambda whole, start, stop: whole[..., start:stop],
    "concatenate": lambda *parts: np.concatenate(parts, -1),
    "stack": lambda *parts: np.stack(parts),
    "operator": lambda node, output, *reads: apply_to_reads(node, reads)[output],
    "function": lambda function, *arguments: function(*arguments),
    "panels": panels.pack,
    "quantised_panels": panels.pack_quantised,
    "int4": lambda codes, scales, zeros, depth, dtype: repack_int4(codes, scales, zeros, depth=depth, dtype=dtype),
}


class Origin(NamedTuple):
    """A value of the graph."""

    name: str
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Weight:
    """An argument of the compiled program."""

    shape: tuple[int, ...]
    dtype: np.dtype  # on the device
    stored: np.dtype  # a type that holds its values exactly
    step: str
    arguments: tuple[Any, ...]
    origin: Origin | None = None  # the value that it is, where a change to it would be saved

    @classmethod
    def of(cls, tensor: Tensor) -> Weight:
        return cls(tensor.shape, jax.dtypes.canonicalize_dtype(tensor.dtype), tensor.dtype, "tensor", (tensor,))

    @classmethod
    def like(cls, result: Any, step: str, *arguments: Any) -> Weight:
        """The weight that `step` makes of `arguments`, with the shape and type of `result`."""
        return cls(result.shape, result.dtype, result.dtype, step, arguments)

    @classmethod
    def made_by(cls, function: Callable[..., Any], shape: tuple[int, ...], dtype: Any, *arguments: Any) -> Weight:
        """`function(*arguments)`. A plan keeps only the function's name, so it must be one of a module."""
        return cls(shape, np.dtype(dtype), np.dtype(dtype), "function", (function, *arguments))

    @classmethod
    def computed(cls, function: Callable[..., Any], weight: Weight, *arguments: Any) -> Weight:
        """As `made_by`, for a function that JAX can trace for its shape and type."""
        result = jax.eval_shape(lambda x: function(x, *arguments), jax.ShapeDtypeStruct(weight.shape, weight.dtype))
        return cls.made_by(function, result.shape, result.dtype, weight, *arguments)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def transpose_of(self) -> Weight | None:
        return self.arguments[0] if self.step == "transpose" else None

    def named(self, name: str, dtype: np.dtype) -> Weight:
        return replace(self, origin=Origin(name, dtype))

    def then(self, step: str, shape: tuple[int, ...], *arguments: Any) -> Weight:
        """The weight after one more step, which only moves its elements."""
        return Weight(shape, self.dtype, self.stored, step, (self, *arguments))

    def through(self, function: Callable[..., Any], shape: tuple[int, ...], *arguments: Any) -> Weight:
        """As `then`, for a step that is a function of a module."""
        return Weight(shape, self.dtype, self.stored, "function", (function, self, *arguments))

    def transposed(self) -> Weight:
        return self.transpose_of or self.then("transpose", self.shape[::-1])

    def cast(self, dtype: np.dtype) -> Weight:
        """The weight in a type at least as wide. It is converted only when it is loaded."""
        return Weight(self.shape, dtype, self.stored, "cast", (self,))

    def read(self) -> np.ndarray:
        """Its values, in any type. An operator is given the types that it has in the graph."""
        read = Weight.load if self.step == "operator" else Weight.read
        return STEPS[self.step](*(read(x) if isinstance(x, Weight) else x for x in self.arguments))

    def load(self) -> np.ndarray:
        return np.asarray(self.read(), self.dtype, order="C")


def joined(step: str, parts: Sequence[Weight], shape: tuple[int, ...]) -> Weight:
    """One weight made of several, by "concatenate" or "stack"."""
    first = parts[0]
    stored = first.stored if all(part.stored == first.stored for part in parts) else first.dtype
    return Weight(shape, first.dtype, stored, step, tuple(parts))
