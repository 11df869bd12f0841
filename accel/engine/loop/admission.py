"""Starts requests, many at once: from the queue into slots, and from there onto the prefixes that are cached."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from accel.engine.loop import allocator, saved_states
from accel.engine.loop.allocator import Group
from accel.engine.loop.columns import list_columns
from accel.engine.loop.state import HEADER, Queue, Slots
from accel.engine.pages import KEY_WORDS, Pages, resumable_columns
from accel.engine.sizes import Sizes, ceil_div
from accel_kernels.ragged import running_total


def take_from_queue(sizes: Sizes, slots: Slots, queue: Queue, taken: jax.Array) -> tuple[Slots, jax.Array]:
    """Copies the requests after the first `taken` into empty slots, where they wait. Also returns their number."""
    is_empty = slots.request_id < 0
    index = taken + running_total(is_empty) - 1
    starts = queue.starts[index]

    def read(start: jax.Array, count: int) -> jax.Array:
        return queue.words[start[:, None] + jnp.arange(count)]

    request = read(starts, slots.request.shape[1])
    header = HEADER.unpack(request)
    arrives = is_empty & (index < queue.count)
    pages = jnp.where(arrives, ceil_div(header["prompt_len"], sizes.page_size), 0)
    arrives &= running_total(pages) <= sizes.round_pages
    columns = list_columns(0, jnp.where(arrives, pages, 0), sizes.round_pages)

    # Whole pages are copied, so the last may bring words that follow the prompt or its keys. Nothing reads those.
    prompt_start = starts + request.shape[1]
    keys_start = prompt_start + header["prompt_len"]
    bias_start = keys_start + KEY_WORDS * header["shareable"]
    first_token = columns.column * sizes.page_size
    tokens = read(prompt_start[columns.slot] + first_token, sizes.page_size)
    positions = first_token[:, None] + jnp.arange(sizes.page_size)
    keys = read(keys_start[columns.slot] + KEY_WORDS * columns.column, KEY_WORDS)

    def put(new: jax.Array | int, old: jax.Array) -> jax.Array:
        return jnp.where(arrives.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    if slots.media is not None:
        slots = slots._replace(media=put(read(bias_start + 2 * header["bias_len"], slots.media.shape[1]), slots.media))
    return slots._replace(
        request_id=put(queue.first_id + index, slots.request_id),
        failed=slots.failed & ~arrives,
        unguessable=slots.unguessable & ~arrives,
        num_tokens=put(header["prompt_len"], slots.num_tokens),
        request=put(request, slots.request),
        tokens=slots.tokens.at[columns.slot[:, None], positions].set(tokens, mode="drop"),
        keys=slots.keys.at[columns.slot, columns.column].set(keys, mode="drop"),
        bias=put(read(bias_start, slots.bias[0].size).reshape(slots.bias.shape), slots.bias),
        constraint_state=put(header["start_state"], slots.constraint_state),
        row=slots.row._replace(trips=put(0, slots.row.trips)),
    ), arrives.sum()


def start_waiting(
    sizes: Sizes, slots: Slots, groups: tuple[Group, ...], saved: Pages | None, clock: jax.Array
) -> tuple[Slots, tuple[Group, ...], jax.Array]:
    """Runs the oldest waiting slots from their cached prefixes, whether or not there are pages for the rest.

    Also returns the followers: slots that go on waiting, because another is about to compute their next page, or
    to save a state that they can use.
    """
    if not groups and saved is None:
        return slots._replace(running=slots.running | slots.waiting), groups, jnp.zeros_like(slots.running)
    starts = _within_the_round(sizes, slots)
    for group in groups:
        starts &= group.available >= 0
    # The last token is always computed: its logits are what the request is waiting for.
    wanted = jnp.minimum(slots.header["shareable"], (slots.num_tokens - 1) // sizes.page_size)
    wanted = jnp.where(starts, wanted, 0)
    columns = list_columns(0, wanted, sizes.round_pages)
    keys = slots.keys[columns.slot, columns.column]
    found = [allocator.find(group, columns, keys) for group in groups]
    reach = (columns.column + 1) * resumable_columns(sizes, found, columns.column)
    if saved is not None:
        rows = saved_states.find(saved, columns, keys)
        reach *= rows >= 0
    shared = jnp.zeros_like(wanted).at[columns.slot].max(reach, mode="drop")
    if saved is not None:
        last = jnp.where(columns.column + 1 == shared[columns.slot], rows, 0)
        source = jnp.where(starts, 0, slots.saves.source).at[columns.slot].max(last, mode="drop")
        slots = slots._replace(saves=slots.saves._replace(source=source))

    groups = tuple(
        allocator.share(group, columns, pages, jnp.where(starts, shared, group.end), clock)
        for group, pages in zip(groups, found, strict=True)
    )
    slots = slots._replace(
        cached=jnp.where(starts, shared * sizes.page_size, slots.cached),
        shared=jnp.where(starts, shared, slots.shared),
        published=jnp.where(starts, shared, slots.published),
    )
    if saved is None:
        follows = (shared < wanted) & _is_being_computed(sizes, slots, starts, shared)
    else:
        follows = _is_being_saved(sizes, slots, starts, wanted)
    return slots._replace(running=slots.running | (starts & ~follows)), groups, follows


def _within_the_round(sizes: Sizes, slots: Slots) -> jax.Array:
    """(slots,) the oldest waiting slots whose pages fit a round's lists, beside the running ones' unfilled pages."""
    decodes = (slots.cached >= slots.header["prompt_len"]) & (slots.cached + 1 == slots.num_tokens)
    unfilled = slots.num_tokens // sizes.page_size - slots.cached // sizes.page_size
    room = sizes.round_pages - jnp.where(slots.running & ~decodes, unfilled, 0).sum()
    pages = jnp.where(slots.waiting, ceil_div(slots.num_tokens, sizes.page_size), 0)
    return slots.waiting & (pages + jnp.where(slots.older, pages, 0).sum(1) <= room)


def _is_being_computed(sizes: Sizes, slots: Slots, starts: jax.Array, column: jax.Array) -> jax.Array:
    """(slots,) whether a running slot, or an older one that `starts`, has yet to finish the same page at `column`."""
    others = jnp.arange(sizes.slots)
    column = column[:, None]
    leads = slots.running | (starts & slots.older)
    leads &= (slots.header["shareable"] > column) & (slots.cached < (column + 1) * sizes.page_size)
    same_key = (slots.keys[others, column] == slots.keys[others[:, None], column]).all(-1)
    return jnp.any(leads & same_key, 1)


def _is_being_saved(sizes: Sizes, slots: Slots, starts: jax.Array, wanted: jax.Array) -> jax.Array:
    """(slots,) whether the next state that such a leader will save lies further along the slot's `wanted` pages."""
    others, point = jnp.arange(sizes.slots), saved_states.next_point(sizes, slots)
    leads = (slots.running | (starts & slots.older)) & (point > slots.shared[:, None]) & (point <= wanted[:, None])
    same_key = (slots.keys[others, point - 1] == slots.keys[others[:, None], point - 1]).all(-1)
    return jnp.any(leads & same_key, 1)
