"""Speculative decoding: guessed tokens fill the spare rows of a small step, and stay as far as the sampler agrees.

Each row is sampled from the state that its request would have after the guesses before it, and so with the draw of its
own index. A row counts only if the row before it came to exactly that state. The tokens are therefore those of plain
decoding, whatever is guessed. Undoing a guess is a shorter length: the next step writes over its keys and values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from accel.engine.loop.draw import Drawn, commit, constraint_after, prompts_of
from accel.engine.loop.state import HEADER, Log, Queue, Slots
from accel.workflow.served import RowProgram, RowState
from accel_kernels.backend import on_cpu
from accel_kernels.ragged import owner, running_total


class Guesses(NamedTuple):
    """The rows of logits of a step: for each sampled slot one, and one more for each of its guesses."""

    counts: jax.Array  # (slots,) guesses
    slot: jax.Array  # (rows,) -1 for padding
    depth: jax.Array  # (rows,) how many guesses come before it
    assumed: Slots  # with an entry for each row: its request after those guesses


class _Progress(NamedTuple):
    row: RowState
    constraint_state: jax.Array


def guess(
    propose: Callable[[Slots, jax.Array], jax.Array],
    program: RowProgram,
    queue: Queue,
    slots: Slots,
    sampled: jax.Array,
    spare: jax.Array,
    rows: int,
) -> tuple[Slots, Guesses]:
    """Puts up to `spare` guesses after the tokens of the `sampled` slots, which are `rows` at most.

    `propose` is given those slots and their indices, and returns a row of tokens for each, with -1 for none.
    """
    place = running_total(sampled)
    picked = owner(place, jnp.arange(min(rows, len(sampled))))
    own = _take(slots, picked)
    proposed, progress, possible = _follow(program, queue, own, propose(own, picked))
    room = jnp.minimum(own.capacity, own.header["limit"]) - own.num_tokens
    counts = jnp.where(sampled & ~slots.unguessable & ~slots.failed, jnp.minimum(possible, room)[place - 1], 0)
    counts = _share(counts, spare, proposed.shape[1])

    offset = jnp.arange(proposed.shape[1])
    positions = jnp.where(offset < counts[:, None], slots.num_tokens[:, None] + offset, slots.tokens.shape[1])
    tokens = slots.tokens.at[jnp.arange(len(counts))[:, None], positions].set(proposed[place - 1], mode="drop")
    slots = slots._replace(tokens=tokens)

    ends, row = running_total(sampled + counts), jnp.arange(rows)
    slot = owner(ends, row)
    depth = jnp.where(row < ends[-1], row - (ends - 1 - counts)[slot], 0)
    before = _take(progress, (depth, place[slot] - 1))
    assumed = _take(slots, slot)._replace(num_tokens=slots.num_tokens[slot] + depth, **before._asdict())
    return slots, Guesses(counts, jnp.where(row < ends[-1], slot, -1), depth, assumed)


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def _follow(
    program: RowProgram, queue: Queue, slots: Slots, proposed: jax.Array
) -> tuple[jax.Array, _Progress, jax.Array]:
    """Takes each slot through its guesses, with a token that its constraint forces in place of the proposed one.

    Returns those tokens, its state after none, one and more of them, and how many its workflow and constraint allow.
    """
    header, requests = slots.header, slots.request[:, HEADER.size :]
    prompts, live = prompts_of(slots.tokens, header["prompt_len"]), jnp.ones(len(proposed), bool)
    automaton, no_logits = header["constraint"], jnp.zeros((len(proposed), program.logits.shape[-1]))

    def step(before: _Progress, guessed: tuple[jax.Array, jax.Array]) -> Any:
        token, depth = guessed
        if queue.forced is not None:
            forced = queue.forced.at[automaton, before.constraint_state].get(mode="fill", fill_value=-1)
            token = jnp.where((automaton >= 0) & (forced >= 0), forced, token)
        row, outcome = program.advance(lambda *_: jnp.maximum(token, 0), live, requests, prompts, before.row, no_logits)
        state = constraint_after(queue.constraints, header, before.constraint_state, slots.num_tokens + depth, outcome)
        after = _Progress(row, state)
        return after, (token, after, (token >= 0) & outcome.goes_on & (after.constraint_state >= 0))

    now = _Progress(slots.row, slots.constraint_state)
    columns = proposed.T, jnp.arange(proposed.shape[1])
    _, (tokens, later, allowed) = lax.scan(step, now, columns, unroll=not on_cpu())  # a GPU's loop would wait
    possible = jnp.where(allowed.T, len(allowed), jnp.arange(len(allowed))).min(1)
    return tokens.T, jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), now, later), possible


def _share(wanted: jax.Array, spare: jax.Array, most: int) -> jax.Array:
    """Cuts all guesses at the same depth, since an early one is the likeliest to be right."""
    totals = jnp.minimum(wanted, jnp.arange(1, most + 1)[:, None]).sum(1)
    return jnp.minimum(wanted, (totals <= spare).sum())


def settle(slots: Slots, guesses: Guesses, drawn: Drawn, cached: jax.Array) -> tuple[Slots, Log, jax.Array]:
    """Keeps each slot's rows up to its first wrong guess. Also returns their log, and which rows they are.

    `cached` is the slots' before the step. A guess whose values are not finite spoils the tokens before it, so a slot
    that fails with guesses goes back there, and makes no more of them.
    """
    assumed, row, index = guesses.assumed, jnp.arange(len(guesses.slot)), jnp.arange(len(cached))
    outcome = jax.tree.leaves((drawn.row, drawn.constraint_state, drawn.fed))
    wanted = jax.tree.leaves((assumed.row, assumed.constraint_state, assumed.tokens[row, assumed.num_tokens - 1]))
    follows = jnp.roll(drawn.goes_on, 1)
    for found, expected in zip(outcome, wanted, strict=True):
        follows &= (jnp.roll(found, 1, 0) == expected).reshape(len(row), -1).all(1)

    owns = guesses.slot == index[:, None]  # (slots, rows)
    retries = (guesses.counts > 0) & (owns & drawn.failed).any(1)
    first_wrong = jnp.where(owns & (guesses.depth > 0) & ~follows, row, len(row)).min(1)
    kept = owns & (row < first_wrong[:, None]) & ~retries[:, None]
    last = jnp.where(kept, row, -1).max(1)
    is_kept = kept.any(0)

    slots = slots._replace(
        cached=jnp.where(retries, cached, jnp.where(last >= 0, drawn.num_tokens[last], slots.cached)),
        failed=slots.failed & ~retries,
        unguessable=slots.unguessable | retries,
    )
    slots = commit(slots, drawn, jnp.where(last[guesses.slot] == row, guesses.slot, -1), last)
    return slots, drawn.log._replace(events=jnp.where(is_kept[:, None], drawn.log.events, -1)), is_kept
