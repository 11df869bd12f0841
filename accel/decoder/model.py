"""What the engine needs of a decoder, however its cache is stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np


@dataclass(frozen=True)
class CacheGroup:
    """Layers of one geometry that share a pool and a block table."""

    cells: tuple[tuple[str, str], ...]  # the key and value cell of each layer
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: np.dtype
    window: int | None  # positions further back than this may be dropped

    @property
    def token_bytes(self) -> int:
        return len(self.cells) * self.kv_heads * (self.head_dim + self.v_head_dim) * self.dtype.itemsize


class Packed(NamedTuple):
    """The tokens of one step, slot after slot. Rows past the sum of `counts` are padding."""

    tokens: jax.Array  # (rows,)
    positions: jax.Array  # (rows,)
    counts: jax.Array  # (slots,) tokens in this step
    cached: jax.Array  # (slots,) tokens before them
    tables: tuple[jax.Array, ...]  # for each group, (slots, columns) page numbers
    embeddings: jax.Array | None = None  # (rows, hidden); stands in for the embedding of each negative token id


class Model(Protocol):
    """A forward pass as pure functions of weights and cache."""

    @property
    def path(self) -> str: ...  # "served" or "dense"
    @property
    def reason(self) -> str: ...
    @property
    def backend(self) -> Any: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def mesh(self) -> jax.sharding.Mesh | None: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def max_len(self) -> int: ...
    @property
    def max_len_reason(self) -> str: ...
    @property
    def groups(self) -> tuple[CacheGroup, ...]: ...
    @property
    def max_chunk(self) -> int | None: ...  # the most tokens of one sequence in one step
    @property
    def widest(self) -> int: ...  # elements in the largest value that the trunk computes for a token
    @property
    def prefix_reusable(self) -> bool: ...

    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]: ...

    def load_weights(self) -> dict[str, jax.Array]: ...

    def make_cache(self, pages: Sequence[int], page_size: int, slots: int) -> Any: ...

    def trunk(self, weights: Any, cache: Any, packed: Packed, decoding: bool = False) -> tuple[Any, Any]:
        """Runs all that touches the cache. -> a pytree of (rows, ...) arrays for `head`, and the new cache.

        `decoding` promises that no slot has more than one token.
        """

    def head(self, weights: Any, hidden: Any, live_rows: jax.Array | None = None) -> jax.Array:
        """(rows, vocabulary) float32 logits for any selection of the trunk's rows. Past `live_rows`, any numbers."""
