"""Sampling without a sort in plain JAX, shaped for a CPU.

Each filter keeps a prefix of the tokens ordered by falling logit and rising id, and the end of that prefix is found
by bisection on the logit. A row is cut into groups, and a turn of the search reads only the groups whose maximum is
over its pivot. Rows are taken one at a time, so each stays in cache and pays only for the filters that it uses.

Short scans are written as scalar loops: XLA:CPU compiles one to a single function, but a cumsum to a dozen.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from accel_kernels.sampling.reference import LARGEST, Controls, comparable

GROUP = 128  # tokens
TILE = 32  # groups that a search reads at a time

State = tuple[jax.Array, jax.Array, jax.Array, jax.Array]
Amount = Callable[[jax.Array], jax.Array]  # what each logit counts for: 1 under top-k, its weight under top-p


def _reach(amounts: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first positive entry whose running sum reaches `target` (else the last one), and the sum before it."""

    def step(state: State) -> State:
        index, running, found, before = state
        amount = amounts[index]
        return index + 1, running + amount, jnp.where(amount > 0, index, found), jnp.where(amount > 0, running, before)

    def short(state: State) -> jax.Array:
        return (state[0] < len(amounts)) & ((state[1] < target) | (state[1] == 0))

    return lax.while_loop(short, step, (jnp.int32(0), jnp.float32(0), jnp.int32(0), jnp.float32(0)))[2:]


def _locate(amounts: jax.Array, target: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The token at which the running sum of `amounts` [groups, GROUP] reaches `target(their total)`."""
    sums = amounts.sum(1)
    goal = target(sums.sum())
    group, before = _reach(sums, goal)
    return group * GROUP + _reach(amounts[group], goal - before)[0]


def _split(logits: jax.Array, maxima: jax.Array, amount: Amount, pivot: jax.Array) -> tuple[jax.Array, ...]:
    """What the logits over `pivot` amount to, the least of them, and the largest of the others."""

    def enlist(group: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        groups, count, skipped = state
        wanted = maxima[group] > pivot
        groups = lax.dynamic_update_index_in_dim(groups, group, count, 0)
        return groups, count + wanted, jnp.where(wanted, skipped, jnp.maximum(skipped, maxima[group]))

    empty = jnp.zeros(len(maxima) + TILE, jnp.int32), jnp.int32(0), jnp.float32(-jnp.inf)
    groups, count, skipped = lax.fori_loop(jnp.int32(0), jnp.int32(len(maxima)), enlist, empty)

    def read(tile: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        values = logits.at[lax.dynamic_slice_in_dim(groups, tile * TILE, TILE)].get(mode="promise_in_bounds")
        values = jnp.where(lax.iota(jnp.int32, TILE)[:, None] < count - tile * TILE, values, -jnp.inf)
        over = values > pivot
        return (
            state[0] + jnp.where(over, amount(values), 0),
            jnp.minimum(state[1], jnp.where(over, values, jnp.inf)),
            jnp.maximum(state[2], jnp.where(over, -jnp.inf, values)),
        )

    start = tuple(jnp.full((TILE, GROUP), value, jnp.float32) for value in (0, jnp.inf, skipped))
    found, least, largest = lax.fori_loop(jnp.int32(0), (count + TILE - 1) // TILE, read, start)
    return found.sum(), least.min(), largest.max()


def _prefix_end(
    logits: jax.Array, maxima: jax.Array, amount: Amount, target: jax.Array, low: jax.Array, high: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The logit and id of the token at which the ordered tokens amount to `target`; the logit is in [low, high]."""

    def narrow(state: State) -> State:
        low, high, above, stride = state  # the logits over `high` amount to `above`
        pivot = jnp.maximum(low / 2 + high / 2, high - stride)  # pivots near the top are cheap, so start there
        found, least, largest = _split(logits, maxima, amount, jnp.where((low <= pivot) & (pivot < high), pivot, low))
        enough = found >= target
        # A bound moves to the nearest logit on its side of the pivot, so gaps between logits cost no turns.
        return (
            jnp.where(enough, least, low),
            jnp.where(enough, high, largest),
            jnp.where(enough, above, found),
            2 * stride,
        )

    _, last, above, _ = lax.while_loop(lambda s: s[0] < s[1], narrow, (low, high, jnp.float32(0), jnp.float32(1)))
    return last, _locate((logits == last).astype(jnp.float32), lambda _: (target - above) / amount(last))


def _sample_row(
    logits: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array, min_p: jax.Array, draw: jax.Array
) -> jax.Array:
    """`logits` is [groups, GROUP]."""
    maxima = logits.max(1)
    peak = maxima.max()

    def weight(values: jax.Array) -> jax.Array:
        weights = jnp.exp((values - peak) / temperature)
        return jnp.where(weights >= min_p, weights, 0)

    def kept_weights(last: jax.Array, last_id: jax.Array) -> jax.Array:
        ids = lax.iota(jnp.int32, logits.size).reshape(logits.shape)
        return jnp.where((logits > last) | ((logits == last) & (ids <= last_id)), weight(logits), 0)

    def shorten(stage: jax.Array, end: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        by_count = stage == 0  # top-k, and then top-p
        target = lax.cond(by_count, lambda: top_k.astype(jnp.float32), lambda: top_p * kept_weights(*end).sum())
        last, last_id = _prefix_end(logits, maxima, lambda v: jnp.where(by_count, 1, weight(v)), target, end[0], peak)
        return last, jnp.where(last == end[0], jnp.minimum(last_id, end[1]), last_id)

    def random() -> jax.Array:
        everything = jnp.float32(-LARGEST), jnp.int32(logits.size)
        end = lax.fori_loop((top_k == 0).astype(jnp.int32), 1 + (top_p < 1).astype(jnp.int32), shorten, everything)
        return _locate(kept_weights(*end), lambda total: draw * total)

    def greedy() -> jax.Array:
        group = lax.argmax(maxima, 0, jnp.int32)
        return group * GROUP + lax.argmax(logits[group], 0, jnp.int32)

    return lax.cond((top_k == 1) | (peak == -jnp.inf), greedy, random)


@jax.jit
def sample(logits: jax.Array, controls: Controls) -> jax.Array:
    vocabulary = logits.shape[1]

    def one(row: tuple[jax.Array, ...]) -> jax.Array:
        padded = jnp.pad(comparable(row[0]), (0, -vocabulary % GROUP), constant_values=-jnp.inf)
        return _sample_row(padded.reshape(-1, GROUP), *row[1:])

    return lax.map(one, (logits, *controls.filters(vocabulary), controls.draws()))
