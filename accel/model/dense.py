"""The slow path for a decoder that cannot be paged: the graph as written, with its caches in a `SlotStore`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.errors import UnsupportedError
from accel.model.model import Batch, Model, Weights
from accel.model.probe.run import for_ports
from accel.model.stores import SlotStore
from accel.package import CachePort, Decoder
from accel.tracer import evaluate, load_weights, split_weights
from accel_kernels.backend import Backend


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseModel(Model):
    """Takes one token of each request a step, so that a prompt needs no padding and no shape of its own.

    A graph that concatenates gets a `left_padded` past of `max_len - 1` positions, whose oldest is dropped after each
    step. Any other writes into a buffer of `max_len` at the request's length.
    """

    path = "dense"
    max_chunk = 1

    left_padded: bool

    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return _weight_shapes(self.decoder)

    def load_weights(self) -> dict[str, jax.Array]:
        return load_weights({**split_weights(self.decoder.graph), **self.edits})

    def trunk(self, weights: Weights, cache: Any, batch: Batch, decoding: bool = False) -> tuple[Any, Any]:
        (rows,) = cache
        ends = jnp.cumsum(batch.counts)
        tokens = batch.tokens[jnp.maximum(ends - 1, 0)]
        positions = jnp.where(batch.counts > 0, batch.cached, 0)
        one_token = partial(_one_token, self.decoder, self.left_padded, self.max_len, weights)
        logits, updated = jax.vmap(one_token)(SlotStore.read(rows, positions), tokens, positions)
        slot_of_row = jnp.searchsorted(ends, jnp.arange(len(batch.tokens)), side="right")
        return logits[slot_of_row], (SlotStore.write(rows, updated, batch.counts),)

    def head(self, weights: Weights, hidden: Any, live_rows: jax.Array | None = None) -> jax.Array:
        return hidden


def build_dense(
    decoder: Decoder, left_padded: bool, backend: Backend, max_len: int, max_len_reason: str, reason: str
) -> DenseModel:
    """Raises if the graph does not take a cache of this layout."""
    cells, token_bytes = {}, 0
    for port in decoder.caches:
        shape = [size or max_len - left_padded for size in port.shape]
        cells[port.cell] = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(port.dtype))
        token_bytes += math.prod(shape) // shape[port.sequence_axis] * port.dtype.itemsize
    cells |= {port.cell: jax.ShapeDtypeStruct(port.shape, port.dtype) for port in decoder.states}
    scalar = jax.ShapeDtypeStruct((), jnp.int32)
    one_token = partial(_one_token, decoder, left_padded, max_len)
    logits, _ = jax.eval_shape(one_token, _weight_shapes(decoder), cells, scalar, scalar)
    return DenseModel(
        decoder=decoder,
        reason=reason,
        slot_stores=(SlotStore(cells, token_bytes),),
        backend=backend,
        dtype=next((port.dtype for port in decoder.carried), np.dtype(np.float32)),
        vocab_size=len(logits),
        max_len=max_len,
        max_len_reason=max_len_reason,
        left_padded=left_padded,
    )


def _weight_shapes(decoder: Decoder) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(tensor.dtype))
        for name, tensor in split_weights(decoder.graph).items()
    }


def _one_token(
    decoder: Decoder, left_padded: bool, max_len: int, weights: Any, cache: Any, token: jax.Array, position: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The logits after one token of one request, and its new cache."""
    column = jnp.arange(max_len, dtype=jnp.int32)
    mask = column >= max_len - 1 - position if left_padded else column <= position
    inputs = for_ports(decoder, mask[None], position.reshape(1, 1), position.reshape(1), position.reshape(1) + 1)
    inputs[decoder.tokens] = token.reshape(1, 1)
    inputs |= {port.input: cache[port.cell] for port in decoder.carried}
    outputs = evaluate(decoder.graph, weights | inputs)

    updated = {}
    for port in decoder.carried:
        present = jnp.asarray(outputs[port.output])
        if left_padded and isinstance(port, CachePort):
            present = lax.slice_in_dim(present, 1, None, axis=port.sequence_axis)
        if present.shape != cache[port.cell].shape:
            raise UnsupportedError(f"output '{port.output}' does not fit a cache of fixed size")
        updated[port.cell] = present
    logits = jnp.asarray(outputs[decoder.logits], jnp.float32)
    return logits.reshape(-1, logits.shape[-1])[-1], updated
