"""The slow path for a decoder that cannot be paged: the graph as written, over one fixed-size cache for each slot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.decoder.model import CacheGroup, Packed
from accel.decoder.probe import for_ports
from accel.errors import UnsupportedError
from accel.package import Decoder
from accel.tracer import evaluate, load_weights, split_weights
from accel_kernels.backend import Backend


@dataclass(frozen=True)
class DenseModel:
    """Takes one token of each sequence a step, so that a prompt needs no padding and no shape of its own.

    A graph that concatenates gets a `left_padded` past of `max_len - 1` positions, whose oldest is dropped after each
    step. Any other writes into a buffer of `max_len` at the sequence's length.
    """

    decoder: Decoder
    left_padded: bool
    backend: Backend
    max_len: int
    max_len_reason: str
    reason: str
    path: str = "dense"
    mesh: None = None
    groups: tuple[CacheGroup, ...] = ()
    max_chunk: int = 1
    prefix_reusable: bool = False
    widest: int = 0  # it has no pool to size

    @property
    def dtype(self) -> np.dtype:
        return next((port.dtype for port in self.decoder.caches), np.dtype(np.float32))

    @property
    def vocab_size(self) -> int:
        scalar, cache = jax.ShapeDtypeStruct((), jnp.int32), jax.eval_shape(self._empty)
        return jax.eval_shape(self._one_token, self.weight_shapes(), cache, scalar, scalar)[0].shape[0]

    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(tensor.dtype))
            for name, tensor in split_weights(self.decoder.graph).items()
        }

    def load_weights(self) -> dict[str, jax.Array]:
        return load_weights(split_weights(self.decoder.graph))

    def _empty(self, *slots: int) -> dict[str, jax.Array]:
        extent = self.max_len - self.left_padded
        return {
            port.cell: jnp.zeros((*slots, *(size or extent for size in port.shape)), port.dtype)
            for port in self.decoder.caches
        }

    def make_cache(self, pages: Sequence[int], page_size: int, slots: int) -> dict[str, jax.Array]:
        return self._empty(slots)

    def _one_token(self, weights: Any, cache: dict[str, jax.Array], token: jax.Array, position: jax.Array) -> Any:
        decoder, column = self.decoder, jnp.arange(self.max_len, dtype=jnp.int32)
        mask = column >= self.max_len - 1 - position if self.left_padded else column <= position
        inputs = for_ports(decoder, mask[None], position.reshape(1, 1), position.reshape(1), position.reshape(1) + 1)
        inputs[decoder.tokens] = token.reshape(1, 1)
        # The last sequence in this slot must leave nothing behind: a masked NaN still spoils a sum.
        inputs |= {port.input: jnp.where(position == 0, 0, cache[port.cell]) for port in decoder.caches}
        outputs = evaluate(decoder.graph, weights | inputs)

        updated = {}
        for port in decoder.caches:
            present = jnp.asarray(outputs[port.output])
            if self.left_padded:
                present = lax.slice_in_dim(present, 1, None, axis=port.sequence_axis)
            if present.shape != cache[port.cell].shape:
                raise UnsupportedError(f"output '{port.output}' does not fit a cache of fixed size")
            updated[port.cell] = present
        logits = jnp.asarray(outputs[decoder.logits], jnp.float32)
        return logits.reshape(-1, logits.shape[-1])[-1], updated

    def trunk(self, weights: Any, cache: Any, packed: Packed, decoding: bool = False) -> tuple[Any, Any]:
        live, ends = packed.counts > 0, jnp.cumsum(packed.counts)
        tokens = packed.tokens[jnp.maximum(ends - 1, 0)]
        logits, updated = jax.vmap(self._one_token, (None, 0, 0, 0))(weights, cache, tokens, packed.cached * live)
        cache = jax.tree.map(lambda new, old: jax.vmap(jnp.where)(live, new, old), updated, cache)
        return logits[jnp.searchsorted(ends, jnp.arange(len(packed.tokens)), side="right")], cache

    def head(self, weights: Any, hidden: Any, live_rows: jax.Array | None = None) -> jax.Array:
        return hidden
