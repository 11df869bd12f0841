"""Everything that changes who holds what: retire, preempt, admit, allocate.

It runs inside the loop, but only when a step asks for it. Slots are given a page of headroom, so that a step itself
allocates nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from accel.engine.loop import allocator
from accel.engine.loop.state import Counters, Queue, Slots, State
from accel.engine.pages import KEY_WORDS, Pages, first_visible, longest_prefix
from accel.engine.sizes import Sizes

NO_ID = 2**31 - 1


class _Plan(NamedTuple):
    slots: Slots
    pages: tuple[Pages, ...]
    references: tuple[jax.Array, ...]
    counters: Counters
    stopped: jax.Array  # admission has met a request that must wait...
    blocked: jax.Array  # ...and it waits for pages


def schedule(sizes: Sizes, state: State, queue: Queue, counters: Counters) -> tuple[State, Counters, jax.Array]:
    """Runs one round. The third result is whether the next request must wait until a page is freed."""
    slots = state.slots
    clock = state.clock + 1
    finished = jnp.minimum(slots.cached // sizes.page_size, slots.header["shareable"])
    finished = jnp.where(slots.failed, 0, finished)
    pages = tuple(
        allocator.release(
            allocator.publish(group, slots.keys, finished, clock),
            slots.done,
            _first_column(sizes, window, slots.cached),
        )
        for group, window in zip(state.pages, sizes.windows, strict=True)
    )
    slots = _evict(slots, slots.done)
    slots = slots._replace(request_id=jnp.where(slots.done, -1, slots.request_id), done=jnp.zeros_like(slots.done))
    plan = _Plan(slots, pages, tuple(map(allocator.references, pages)), counters, jnp.bool_(False), jnp.bool_(False))

    plan = lax.while_loop(lambda plan: jnp.any(_spare(sizes, plan) < 0), _preempt_youngest, plan)
    plan = lax.while_loop(
        lambda plan: ~plan.stopped & wants_admission(sizes, plan.slots, queue, plan.counters),
        lambda plan: _admit_oldest(sizes, queue, plan),
        plan,
    )

    slots = plan.slots
    ample = jnp.all(_spare(sizes, plan, headroom=sizes.page_size) >= 0)
    targets = _targets(sizes, slots, jnp.where(ample, sizes.page_size, 0))
    pages = tuple(
        allocator.allocate(group, counts == 0, columns, clock)
        for group, counts, columns in zip(plan.pages, plan.references, targets, strict=True)
    )
    capacity = jnp.full_like(slots.capacity, sizes.width)
    in_use = 0
    for before, after, counts in zip(plan.pages, pages, plan.references, strict=True):
        capacity = jnp.minimum(capacity, after.end * sizes.page_size)
        in_use += (counts > 0).sum() + (after.end - before.end).sum()
    counters = plan.counters._replace(peak_pages=jnp.maximum(plan.counters.peak_pages, in_use))
    return State(state.cache, pages, slots._replace(capacity=capacity), clock), counters, plan.blocked


def wants_admission(sizes: Sizes, slots: Slots, queue: Queue, counters: Counters) -> jax.Array:
    """Whether a request is there to start, and the running ones cannot fill the largest step by themselves."""
    pending = jnp.where(slots.running, jnp.minimum(slots.num_tokens - slots.cached, sizes.max_chunk), 0).sum()
    arrives = (counters.admitted < queue.count) & jnp.any(slots.request_id < 0)
    return (arrives | jnp.any(slots.waiting)) & (pending < sizes.budgets[-1])


def _evict(slots: Slots, leaving: jax.Array) -> Slots:
    return slots._replace(running=slots.running & ~leaving, cached=jnp.where(leaving, 0, slots.cached))


def _first_column(sizes: Sizes, window: int | None, cached: jax.Array) -> jax.Array:
    return first_visible(window, cached) // sizes.page_size


def _targets(sizes: Sizes, slots: Slots, headroom: jax.Array | int) -> list[jax.Array]:
    """For each group, the columns that each slot needs: for all its tokens, or under a window for its next chunk."""
    targets = []
    for window in sizes.windows:
        tokens = slots.num_tokens if window is None else jnp.minimum(slots.num_tokens, slots.cached + sizes.max_chunk)
        tokens = jnp.minimum(tokens + headroom, slots.header["limit"])
        targets.append(jnp.where(slots.running, (tokens + sizes.page_size - 1) // sizes.page_size, 0))
    return targets


def _spare(sizes: Sizes, plan: _Plan, headroom: int = 0) -> jax.Array:
    """(groups,) pages that would be left if every running slot got what it needs."""
    groups = zip(plan.pages, plan.references, _targets(sizes, plan.slots, headroom), strict=True)
    return jnp.array([(counts == 0).sum() - allocator.missing(group, columns) for group, counts, columns in groups])


def _preempt_youngest(plan: _Plan) -> _Plan:
    """Takes the pages of the youngest running request, which keeps its slot, tokens and cells."""
    ids = jnp.where(plan.slots.running, plan.slots.request_id, -1)
    victim = ids == ids.max()
    pages = tuple(allocator.release(group, victim) for group in plan.pages)
    return plan._replace(
        slots=_evict(plan.slots, victim),
        pages=pages,
        references=tuple(map(allocator.references, pages)),
        counters=plan.counters._replace(preemptions=plan.counters.preemptions + 1),
    )


def _admit_oldest(sizes: Sizes, queue: Queue, plan: _Plan) -> _Plan:
    """Starts the oldest waiting slot on its cached prefix, first filling one from the queue if none waits."""
    arrives = ~jnp.any(plan.slots.waiting)
    slots = _take_from_queue(sizes, plan.slots, queue, plan.counters.admitted, arrives)
    slot = jnp.argmin(jnp.where(slots.waiting, slots.request_id, NO_ID))
    keys = slots.keys[slot]
    column = jnp.arange(sizes.columns)
    # The last token is always computed: its logits are what the request is waiting for.
    wanted = jnp.minimum(slots.header["shareable"][slot], (slots.num_tokens[slot] - 1) // sizes.page_size)
    found = [allocator.find(group, keys, wanted) for group in plan.pages]
    shared = longest_prefix(sizes, found, column, wanted)
    cached = shared * sizes.page_size

    # If a running request is about to compute the next page, wait for it rather than compute it twice.
    ahead = slots.running & (slots.header["shareable"] > shared) & (slots.cached < cached + sizes.page_size)
    follows = (shared < wanted) & jnp.any(ahead & (slots.keys[:, shared] == keys[shared]).all(-1))

    pages, references = [], []
    for group, counts, hits, window in zip(plan.pages, plan.references, found, sizes.windows, strict=True):
        row = jnp.where((column >= _first_column(sizes, window, cached)) & (column < shared), hits, -1)
        pages.append(group._replace(table=group.table.at[slot].set(row), end=group.end.at[slot].set(shared)))
        references.append(counts.at[jnp.where(row < 0, len(counts), row)].add(1, mode="drop"))
    started = slots._replace(running=slots.running.at[slot].set(True), cached=slots.cached.at[slot].set(cached))
    trial = plan._replace(slots=started, pages=tuple(pages), references=tuple(references))
    # One page stays free for each request that already runs, or the newcomer would be preempted at once.
    fits = jnp.all(_spare(sizes, trial) >= slots.running.sum())
    starts = fits & ~follows

    refused = (jnp.arange(sizes.slots) == slot) & ~starts
    return _Plan(
        slots=_evict(started, refused),
        pages=tuple(allocator.release(group, refused) for group in pages),
        references=tuple(jnp.where(starts, new, old) for new, old in zip(references, plan.references, strict=True)),
        counters=plan.counters._replace(
            admitted=plan.counters.admitted + arrives,
            prefix_hit_tokens=plan.counters.prefix_hit_tokens + jnp.where(starts, cached, 0),
        ),
        stopped=~starts,
        blocked=~fits & ~follows,
    )


def _take_from_queue(sizes: Sizes, slots: Slots, queue: Queue, index: jax.Array, arrives: jax.Array) -> Slots:
    """Copies a request into an empty slot, if it `arrives`. Each part is copied at full width, with what follows it."""
    slot = jnp.where(arrives, jnp.argmax(slots.request_id < 0), sizes.slots)

    def put(target: jax.Array, value: jax.Array | int) -> jax.Array:
        return target.at[slot].set(value, mode="drop")

    def copy(target: jax.Array, start: jax.Array) -> jax.Array:
        return put(target, lax.dynamic_slice_in_dim(queue.words, start, target[0].size).reshape(target.shape[1:]))

    slots = slots._replace(request=copy(slots.request, queue.starts[index]))
    prompt_len, shareable = (slots.header[name][slot] for name in ("prompt_len", "shareable"))
    prompt_start = queue.starts[index] + slots.request.shape[1]
    return slots._replace(
        request_id=put(slots.request_id, queue.first_id + index),
        failed=put(slots.failed, False),
        num_tokens=put(slots.num_tokens, prompt_len),
        tokens=copy(slots.tokens, prompt_start),
        keys=copy(slots.keys, prompt_start + prompt_len),
        bias=copy(slots.bias, prompt_start + prompt_len + KEY_WORDS * shareable),
        constraint_state=put(slots.constraint_state, 0),
        row=slots.row._replace(trips=put(slots.row.trips, 0)),
    )
