"""One step's batch as the recurrent kernels take it: each sequence's tokens, and the rows that hold its state."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from accel_kernels.arguments import INTEGERS, check_array, check_count
from accel_kernels.ragged import iota, owner, running_total

START, COUNT, SOURCE, TARGET, COPY, FIELDS = range(6)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateBatch:
    """Made by `state_batch`."""

    work: jax.Array  # (S, FIELDS)
    num_tokens: int = dataclasses.field(metadata={"static": True})
    num_rows: int = dataclasses.field(metadata={"static": True})
    decoding: bool = dataclasses.field(metadata={"static": True})

    def tokens(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each token's sequence, its place among that sequence's new tokens, and whether it is live."""
        index, (starts, counts) = iota(self.num_tokens), self.work.T[:2]
        sequence = owner(jnp.append(starts[1:], self.num_tokens), index)
        offset = index - starts[sequence]
        return sequence, offset, offset < counts[sequence]


def state_batch(
    query_lens: ArrayLike,
    source: ArrayLike,
    target: ArrayLike,
    copy: ArrayLike | None = None,
    *,
    num_tokens: int,
    num_rows: int,
    decoding: bool = False,
) -> StateBatch:
    """Describes one step. Build it once and hand it to every layer.

    Args:
        query_lens: (S,) new tokens of each sequence, packed in order. One that has none keeps its state untouched.
        source: (S,) the row of the states that a sequence starts from; -1 for zeros.
        target: (S,) the row that gets its state after the step, usually the same.
        copy: (S,) another row that gets it too, or -1. No sequence may read a row that another writes.
        num_tokens: T, the static number of rows of the activations. Those past the sum of `query_lens` get zeros.
        num_rows: of the states.
        decoding: promises one token a sequence at most, which drops the prefill code.

    A sequence whose tokens or rows do not fit is left out, so that no kernel leaves its buffers.
    """
    counts, source, target = (jnp.asarray(array) for array in (query_lens, source, target))
    check_array("query_lens", counts, ("sequences",), INTEGERS)
    copy = jnp.full(counts.shape, -1) if copy is None else jnp.asarray(copy)
    for name, rows in (("source", source), ("target", target), ("copy", copy)):
        check_array(name, rows, counts.shape, INTEGERS)
    num_tokens, num_rows = check_count("num_tokens", num_tokens), check_count("num_rows", num_rows)
    counts = jnp.clip(counts, 0, num_tokens).astype(jnp.int32)
    ends = running_total(counts)
    fits = (ends <= num_tokens) & (target >= 0) & (jnp.maximum(jnp.maximum(source, target), copy) < num_rows)
    work = jnp.stack([ends - counts, jnp.where(fits, counts, 0), source, target, copy], 1).astype(jnp.int32)
    return StateBatch(work, num_tokens, num_rows, bool(decoding))


def check_states(states: jax.Array, batch: StateBatch, shape: tuple[int | str, ...]) -> None:
    if not isinstance(batch, StateBatch):
        raise TypeError(f"batch must come from state_batch, got {type(batch).__name__}")
    check_array("states", states, ("layers", batch.num_rows, *shape), ["float32"])
