"""A round of the scheduler: everything that changes who holds what.

It runs inside the loop, but only when a step asks for it, since on a GPU a round costs several waits for the host.
So a slot gets the pages for a whole device call at once, and one that is done stays until its place is wanted.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from accel.engine.loop import allocator, saved_states
from accel.engine.loop.admission import start_waiting, take_from_queue
from accel.engine.loop.allocator import Group
from accel.engine.loop.columns import list_columns
from accel.engine.loop.state import Counters, Queue, Slots, State
from accel.engine.pages import first_visible
from accel.engine.sizes import Sizes, ceil_div


class Round(NamedTuple):
    state: State
    counters: Counters
    blocked: jax.Array  # a request waits for pages
    again: jax.Array  # another round should come before any step


class _Plan(NamedTuple):
    running: jax.Array
    groups: tuple[Group, ...]
    headroom: jax.Array  # tokens beyond its last for which a slot gets pages


def schedule(sizes: Sizes, state: State, queue: Queue, counters: Counters) -> Round:
    """Publishes finished prompt pages, retires, admits, collects and preempts if pages are short, and allocates."""
    clock = state.clock + 1
    was_stale = jnp.any(jnp.array([group.available < 0 for group in state.groups]))
    slots, groups = _publish(sizes, state.slots, state.groups, clock)
    saved = state.saved
    if saved is not None:
        slots, saved = saved_states.publish(sizes, slots, saved, clock)
    groups = lax.optimization_barrier(groups)  # or XLA puts off reading the tables, and copies them to write
    slots = _retire(slots)
    slots, arrivals = take_from_queue(sizes, slots, queue, counters.admitted)
    incumbent = slots.running
    slots, groups, follows = start_waiting(sizes, slots, groups, saved, clock)

    plan = _Plan(slots.running, groups, jnp.int32(sizes.headroom))
    if groups:  # a loop of one turn at most, since a `cond` would copy the tables
        plan = lax.while_loop(
            lambda plan: _is_short(sizes, slots._replace(running=plan.running), plan),
            lambda plan: _collect(sizes, slots._replace(running=plan.running), plan.groups, incumbent, clock),
            plan,
        )
    blocked = jnp.any(slots.running & ~plan.running)
    slots = slots._replace(running=plan.running, cached=jnp.where(plan.running, slots.cached, 0))
    slots, groups = _allocate(sizes, slots, plan)
    if saved is not None:
        slots, saved = saved_states.claim(sizes, slots, saved, clock)

    started = slots.running & ~incumbent
    if sizes.drafts:  # a page from the prefix cache need not hold the draft model's keys
        slots = slots._replace(drafted=jnp.where(slots.running & incumbent, slots.drafted, 0))
    counters = counters._replace(
        rounds=counters.rounds + 1,
        admitted=counters.admitted + arrivals,
        prefix_hit_tokens=counters.prefix_hit_tokens + jnp.where(started, slots.cached, 0).sum(),
        preemptions=counters.preemptions + (incumbent & ~slots.running).sum(),
        peak_pages=jnp.maximum(counters.peak_pages, _pages_in_use(sizes, slots, groups)),
    )
    has_moved = was_stale | (arrivals > 0) | jnp.any(started)
    again = has_moved & ~blocked & _wants_admission(sizes, slots, queue, counters, slots.waiting & ~follows)
    return Round(state._replace(groups=groups, slots=slots, clock=clock, saved=saved), counters, blocked, again)


def is_due(sizes: Sizes, slots: Slots, queue: Queue, counters: Counters, blocked: jax.Array) -> jax.Array:
    """Whether a round must come before the next step."""
    next_chunk_end = jnp.minimum(slots.num_tokens, slots.cached + sizes.max_chunk)
    lacks_pages = jnp.any(slots.active & (next_chunk_end > slots.capacity))
    may_admit = (~blocked | jnp.any(slots.done)) & _wants_admission(sizes, slots, queue, counters, slots.waiting)
    host_could_refill = queue.more & (counters.admitted == queue.count) & (slots.done.sum() >= sizes.refill)
    return lacks_pages | may_admit | host_could_refill


def _wants_admission(sizes: Sizes, slots: Slots, queue: Queue, counters: Counters, waiting: jax.Array) -> jax.Array:
    """Whether requests are there to start, and the running ones cannot fill the largest step by themselves."""
    pending = jnp.where(slots.active, jnp.minimum(slots.num_tokens - slots.cached, sizes.max_chunk), 0).sum()
    queued = queue.count - counters.admitted
    vacant = ((slots.request_id < 0) | slots.done).sum()
    arrives = (queued > 0) & (vacant >= jnp.minimum(queued, sizes.refill))
    return (arrives | jnp.any(waiting)) & (pending < sizes.budgets[-1])


def _publish(
    sizes: Sizes, slots: Slots, groups: tuple[Group, ...], clock: jax.Array
) -> tuple[Slots, tuple[Group, ...]]:
    """Enters the prompt pages that have been finished since the last round in the prefix cache."""
    finished = jnp.minimum(slots.cached // sizes.page_size, slots.header["shareable"])
    counts = jnp.where(slots.running & ~slots.failed, finished - slots.published, 0)
    columns = list_columns(slots.published, counts, sizes.round_pages)
    keys = slots.keys[columns.slot, columns.column]
    groups = tuple(allocator.publish(group, columns, keys, clock) for group in groups)
    return slots._replace(published=slots.published + counts), groups


def _retire(slots: Slots) -> Slots:
    return slots._replace(
        request_id=jnp.where(slots.done, -1, slots.request_id),
        running=slots.active,
        done=jnp.zeros_like(slots.done),
        cached=jnp.where(slots.active, slots.cached, 0),
    )


def _first_column(sizes: Sizes, window: int | None, slots: Slots) -> jax.Array:
    return first_visible(window, slots.cached) // sizes.page_size


def _missing(sizes: Sizes, slots: Slots, groups: tuple[Group, ...], headroom: jax.Array | int) -> list[jax.Array]:
    """For each group, the pages that each slot lacks: for all its tokens, or under a window for its next chunk."""
    missing = []
    for group, window in zip(groups, sizes.windows, strict=True):
        tokens = slots.num_tokens + headroom
        if window is not None:  # its pool is sized for a page of headroom
            tokens = jnp.minimum(slots.num_tokens, slots.cached + sizes.max_chunk)
            tokens += jnp.minimum(headroom, sizes.page_size)
        columns = ceil_div(jnp.minimum(tokens, slots.header["limit"]), sizes.page_size)
        missing.append(jnp.where(slots.running, jnp.maximum(columns - group.end, 0), 0))
    return missing


def _is_short(sizes: Sizes, slots: Slots, plan: _Plan) -> jax.Array:
    pairs = zip(plan.groups, _missing(sizes, slots, plan.groups, plan.headroom), strict=True)
    return jnp.any(jnp.array([missing.sum() > group.available for group, missing in pairs]))


def _collect(sizes: Sizes, slots: Slots, groups: tuple[Group, ...], incumbent: jax.Array, clock: jax.Array) -> _Plan:
    """Keeps as many slots running as the pools can hold, and lists the pages that they need.

    Incumbents come before newcomers, and older before younger. A slot that loses its pages keeps its tokens and cells.
    """
    is_ahead = slots.running & jnp.where(incumbent == incumbent[:, None], slots.older, incumbent)
    place = jnp.where(slots.running, 1 + is_ahead.sum(1), sizes.slots + 1)
    # A newcomer leaves a page for each slot ahead of it, or it would be preempted at once.
    reserve = jnp.where(incumbent, 0, place - 1)
    fits = slots.running
    holders = []
    for group, window, missing in zip(groups, sizes.windows, _missing(sizes, slots, groups, 0), strict=True):
        holder = allocator.first_holders(group, _first_column(sizes, window, slots), place)
        held = jnp.cumsum(jnp.zeros(sizes.slots + 1, jnp.int32).at[holder].add(1, mode="drop"))[place]
        fits &= held + missing + jnp.where(is_ahead, missing, 0).sum(1) + reserve <= len(holder)
        holders.append(holder)

    slots = slots._replace(running=fits)
    free = [holder > fits.sum() for holder in holders]
    headroom = jnp.int32(0)
    for more in sorted({min(sizes.page_size, sizes.steps), sizes.steps, sizes.headroom}):
        pairs = zip(free, _missing(sizes, slots, groups, more), strict=True)
        is_ample = jnp.all(jnp.array([missing.sum() <= is_free.sum() for is_free, missing in pairs]))
        headroom = jnp.where(is_ample, more, headroom)
    triples = zip(groups, free, _missing(sizes, slots, groups, headroom), strict=True)
    groups = tuple(allocator.collect(group, is_free, missing.sum(), clock) for group, is_free, missing in triples)
    return _Plan(fits, groups, headroom)


def _allocate(sizes: Sizes, slots: Slots, plan: _Plan) -> tuple[Slots, tuple[Group, ...]]:
    most = sizes.round_pages + sizes.slots * (1 + ceil_div(sizes.headroom, sizes.page_size))
    pairs = zip(plan.groups, _missing(sizes, slots, plan.groups, plan.headroom), strict=True)
    groups = tuple(allocator.extend(group, missing, most) for group, missing in pairs)
    capacity = jnp.full_like(slots.capacity, sizes.width)
    for group in groups:
        capacity = jnp.minimum(capacity, group.end * sizes.page_size)
    return slots._replace(capacity=capacity), groups


def _pages_in_use(sizes: Sizes, slots: Slots, groups: tuple[Group, ...]) -> jax.Array:
    """An upper bound. A slot's shared prefix is left out only if an older slot holds all of it."""
    others = jnp.arange(sizes.slots)
    last_shared = slots.shared[:, None] - 1
    total = jnp.int32(0)
    for group, window in zip(groups, sizes.windows, strict=True):
        first = _first_column(sizes, window, slots)
        covers = slots.running & slots.older & (first <= first[:, None]) & (last_shared < group.end)
        covers &= group.table[others, last_shared] == group.table[others[:, None], last_shared]
        first = jnp.where(jnp.any(covers, 1), jnp.maximum(first, slots.shared), first)
        total += jnp.minimum(jnp.where(slots.running, group.end - first, 0).sum(), len(group.free))
    return total
