"""Turns the rows of an encoder's call into one vector for each text, on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel.engine.compile import jit
from accel.engine.encoding import Encoded, EncoderRunner
from accel.model.encoder import EncoderModel, Inputs
from accel.options import EngineOptions
from accel.package.pooling import Dense

SLOT_STEP = 8  # a call's texts are padded to a power of this, so that few programs are compiled
LEAST_NORM = 1e-12


def _normalize(x: jax.Array) -> jax.Array:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), LEAST_NORM)


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "identity": lambda x: x,
    "normalize": _normalize,
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


@dataclass(frozen=True, eq=False)
class Head:
    """What follows the encoder."""

    output: str  # of the graph
    modes: tuple[str, ...]  # empty if the output has one row for a text
    dense: tuple[Dense, ...]
    activation: str

    def width(self, model: EncoderModel) -> int:
        pooled = model.widths[self.output] * max(len(self.modes), 1)
        return len(self.dense[-1].bias) if self.dense else pooled


class Pooled(NamedTuple):
    """One text for the encoder, and what is wanted of its vector."""

    inputs: Inputs
    num_tokens: int
    dimensions: int  # the leading ones that are kept
    use_activation: bool


class _Slots(NamedTuple):
    """A call's texts, padded with ones that nobody reads."""

    starts: np.ndarray  # (slots,)
    lengths: np.ndarray  # (slots,)
    dimensions: np.ndarray  # (slots,)
    use_activation: np.ndarray  # (slots,)
    of_row: np.ndarray  # (rows,); out of range for padding


class PoolingRunner:
    """An encoder and its head, on the device."""

    def __init__(self, model: EncoderModel, head: Head, options: EngineOptions) -> None:
        self._encoder, self._head, self._options = EncoderRunner(model), head, options
        self._layers = jax.device_put([(layer.weight, layer.bias) for layer in head.dense])
        self._program = jit(partial(_apply_head, head))

    def run(self, texts: Sequence[Pooled]) -> Iterator[tuple[int, np.ndarray]]:
        """Each text's index and float32 vector, in any order. A call is launched before the last one is read."""
        running: list[tuple[list[int], jax.Array]] = []
        for encoded in self._encode(texts):
            rows = encoded.outputs[self._head.output]
            slots = _slots(encoded, [texts[index] for index in encoded.indices], len(rows), bool(self._head.modes))
            with jax.enable_x64(False):
                running.append((encoded.indices, self._program(self._layers, rows, slots)))
            if len(running) > 1:
                yield from _read(*running.pop(0), texts)
        for indices, vectors in running:
            yield from _read(indices, vectors, texts)

    def _encode(self, texts: Sequence[Pooled]) -> Iterator[Encoded]:
        for group in _groups(texts, self._options.max_num_seqs, self._options.max_num_batched_tokens):
            for encoded in self._encoder.run([texts[index].inputs for index in group]):
                yield encoded._replace(indices=[group[index] for index in encoded.indices])


def _groups(texts: Sequence[Pooled], most_texts: int | None, most_tokens: int | None) -> Iterator[range]:
    """Runs of texts within the caller's limits on a device call. A text that is over the limit goes alone."""
    start = tokens = 0
    for index, text in enumerate(texts):
        is_full = index - start == most_texts or (most_tokens is not None and tokens + text.num_tokens > most_tokens)
        if is_full and index > start:
            yield range(start, index)
            start, tokens = index, 0
        tokens += text.num_tokens
    if texts:
        yield range(start, len(texts))


def _read(indices: list[int], vectors: jax.Array, texts: Sequence[Pooled]) -> Iterator[tuple[int, np.ndarray]]:
    for index, vector in zip(indices, np.asarray(vectors), strict=False):
        yield index, vector[: texts[index].dimensions].copy()


def _slots(encoded: Encoded, texts: list[Pooled], rows: int, has_tokens: bool) -> _Slots:
    count = SLOT_STEP
    while count < len(texts):
        count *= SLOT_STEP
    starts = encoded.starts if has_tokens else np.arange(len(texts))
    lengths = encoded.lengths if has_tokens else np.ones(len(texts), int)
    of_row = np.full(rows, count, np.int32)
    for slot, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        of_row[start : start + length] = slot
    columns = starts, lengths, [text.dimensions for text in texts], [text.use_activation for text in texts]
    padding = 0, count - len(texts)
    starts, lengths, dimensions, flags = (np.pad(np.asarray(x, np.int32), padding, mode="edge") for x in columns)
    return _Slots(starts, lengths, dimensions, flags, of_row)


def _apply_head(head: Head, layers: list[tuple[jax.Array, jax.Array]], rows: jax.Array, slots: _Slots) -> jax.Array:
    """(rows, width) to (slots, the head's width)."""
    rows = rows.astype(jnp.float32)
    vectors = jnp.concatenate([_pool(mode, rows, slots) for mode in head.modes or ("cls",)], axis=1)
    for (weight, bias), layer in zip(layers, head.dense, strict=True):
        vectors = ACTIVATIONS[layer.activation](jnp.matmul(vectors, weight.T, precision="highest") + bias)
    vectors = jnp.where(jnp.arange(vectors.shape[1]) < slots.dimensions[:, None], vectors, 0)
    return jnp.where(slots.use_activation[:, None], ACTIVATIONS[head.activation](vectors), vectors)


def _pool(mode: str, rows: jax.Array, slots: _Slots) -> jax.Array:
    """Sums go by segment and not by a product with zeros, so that a text that is not finite spoils no other."""
    count = len(slots.starts)
    lengths = jnp.asarray(slots.lengths, jnp.float32)[:, None]
    if mode == "cls":
        return rows[slots.starts]
    if mode == "last_token":
        return rows[slots.starts + slots.lengths - 1]
    if mode == "max":
        return jax.ops.segment_max(rows, slots.of_row, count)
    if mode == "weighted_mean":  # the n-th token weighs n
        weights = jnp.arange(1, len(rows) + 1) - slots.starts[slots.of_row]
        return jax.ops.segment_sum(rows * weights[:, None], slots.of_row, count) / (lengths * (lengths + 1) / 2)
    sums = jax.ops.segment_sum(rows, slots.of_row, count)
    return sums / (lengths if mode == "mean" else jnp.sqrt(lengths))
