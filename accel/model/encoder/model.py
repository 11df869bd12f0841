"""What the engine may ask of an encoder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from accel.model.model import Weights
from accel.package.graph import Graph
from accel_kernels import Backend

Inputs = Mapping[str, np.ndarray]  # of one item, as an unpadded batch of one


class Call(NamedTuple):
    """The items that one device call encodes."""

    form: Hashable  # calls of one form share a compiled program
    arrays: Any  # its arguments, a pytree
    indices: list[int]  # of the items
    lengths: np.ndarray  # their tokens, or zeros where only the outputs tell


@dataclass(frozen=True, eq=False, kw_only=True)
class EncoderModel(ABC):
    """An encoder as a pure function of its weights and a call's arrays."""

    path: ClassVar[str]  # "packed" or "as written"

    graph: Graph
    outputs: Mapping[str, int | None]  # the token axis of each, or None if it has one row for an item
    widths: Mapping[str, int]  # of a row of each output
    reason: str  # why it takes its path
    max_len: int | None  # the most tokens of a text; None if it takes no text, or text of any length
    backend: Backend
    dtype: np.dtype
    key: str | None = None  # under which its plan is cached, and from which its programs' keys are made

    @abstractmethod
    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]: ...

    @abstractmethod
    def load_weights(self) -> dict[str, jax.Array]: ...

    @abstractmethod
    def calls(self, items: Sequence[Inputs]) -> Iterator[Call]:
        """Deals the items into device calls."""

    @abstractmethod
    def forward(self, form: Any, weights: Weights, arrays: Any) -> dict[str, jax.Array]:
        """Each output of a call as (rows, width)."""

    @abstractmethod
    def locate(self, call: Call, outputs: Mapping[str, jax.Array]) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each item in the outputs that have a token axis, and how many rows it has."""
