"""Sampling without a sort in two launches.

The first spreads each row over the device and leaves a maximum and a sum of weights for every group of 128 tokens.
The second has one program a row. A greedy or unfiltered row needs only those summaries and one group of logits.
A filtered row finds the end of its kept prefix by bisection on the logit: a turn whose pivot is over all but the best
64 groups reads just those, which stay in L1, and any other turn streams the row. A large nucleus would take
many of those, so it has a search of its own in flat.py.
"""

# ruff: noqa: ANN001, ANN201, ANN202
import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from accel_kernels.backend import Backend
from accel_kernels.launch import launch
from accel_kernels.sampling import reference, threefry
from accel_kernels.sampling.flat import CAPACITY, draw_from_flat_row
from accel_kernels.sampling.weights import GROUP, INF, LARGEST, TILE, kept, load_logits, reach, sharpness_of, weight
from accel_kernels.settings import lookup

MIN_TOP_P = tl.constexpr(reference.MIN_TOP_P)
KEY_PARITY = tl.constexpr(threefry.KEY_PARITY)
ROTATIONS = tl.constexpr(int.from_bytes(bytes(threefry.ROTATIONS), "little"))  # one a byte


@triton.jit
def _load_64_bits(halves_ptr):
    return tl.load(halves_ptr).to(tl.uint64) | (tl.load(halves_ptr + 1).to(tl.uint64) << 32)


@triton.jit
def _uniform(seed_ptr, counter_ptr):
    """As `threefry.uniform`. The three key words are the seed, zero and their parity."""
    key = _load_64_bits(seed_ptr)
    next_key = key * 0
    last_key = key ^ KEY_PARITY
    x = _load_64_bits(counter_ptr) + key
    y = next_key
    for step in tl.static_range(20):
        x += y
        y = ((y << ((ROTATIONS >> step % 8 * 8) & 63)) | (y >> (64 - ((ROTATIONS >> step % 8 * 8) & 63)))) ^ x
        if step % 4 == 3:
            key, next_key, last_key = next_key, last_key, key
            x += key
            y += next_key + (step // 4 + 1)
    return (x >> 11).to(tl.float32) * 2.0**-53


@triton.jit
def summarise_groups(
    logits_ptr, temperature_ptr, maxima_ptr, sums_ptr,
    VOCABULARY: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: rows times blocks of groups. A sum is relative to its own group's maximum."""
    row = (tl.program_id(0) // tl.cdiv(GROUPS, BLOCK)).to(tl.int64)
    groups = tl.program_id(0) % tl.cdiv(GROUPS, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = load_logits(logits_ptr + row * VOCABULARY, ids, VOCABULARY)
    maxima = tl.max(values, 1)
    sums = tl.sum(weight(values, maxima[:, None], sharpness_of(tl.load(temperature_ptr + row)), 0.0), 1)
    tl.store(maxima_ptr + row * GROUPS + groups, maxima, mask=groups < GROUPS)
    tl.store(sums_ptr + row * GROUPS + groups, sums, mask=groups < GROUPS)


@triton.jit
def _pivot(low, high, stride):
    """A value in [low, high). Pivots near the top are cheap, so a search starts there and doubles its stride."""
    pivot = tl.maximum(low * 0.5 + high * 0.5, high - stride)
    return tl.where((low <= pivot) & (pivot < high), pivot, low)


@triton.jit
def _shortlist(maxima_ptr, maxima, peak, GROUPS: tl.constexpr):
    """At most TILE groups in rising order, and the largest logit outside them. Spare entries lie past the row."""
    low, floor, stride = tl.full([], -LARGEST, tl.float32), peak, tl.full([], 2.0, tl.float32)
    while low < floor:
        over = maxima > _pivot(low, floor, stride)
        if tl.sum(over.to(tl.int32)) > TILE:
            low = tl.min(tl.where(over, maxima, INF))
        else:
            floor = tl.max(tl.where(over, -INF, maxima))
        stride *= 2

    # Entry i is the (i + 1)-th listed group: count the runs of 32 groups that end before it, then look inside one.
    slots = tl.arange(0, TILE)[:, None]
    counts = tl.sum(tl.reshape((maxima > floor).to(tl.int32), [maxima.shape[0] // 32, 32]), 1)
    passed = tl.cumsum(counts, 0)[None, :] <= slots
    run = tl.sum(passed.to(tl.int32), 1) * 32
    members = run[:, None] + tl.arange(0, 32)[None, :]
    listed = tl.load(maxima_ptr + members, mask=members < GROUPS, other=-INF) > floor
    ranks = tl.sum(tl.where(passed, counts[None, :], 0), 1)[:, None] + tl.cumsum(listed.to(tl.int32), 1)
    shortlist = run + tl.sum((ranks <= slots).to(tl.int32), 1)
    # The gather changes no value. It lets the compiler change the list's layout here, rather than that of every tile.
    return tl.gather(shortlist, tl.arange(0, TILE), 0), floor


@triton.jit
def _tile(shortlist, listed, index):
    """The groups and token ids of one step through either the shortlist or the whole row."""
    groups = tl.where(listed, shortlist, index * TILE + tl.arange(0, TILE))
    return groups, groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def _prefix_end(
    logits_ptr, shortlist, floor, by_count, target, low, peak, sharpness, min_p, VOCABULARY: tl.constexpr
):  # fmt: skip
    """The logit, `low` or more, at which the ordered tokens amount to `target`, and what those over it amount to."""
    high, above, stride = peak, tl.zeros([], tl.float32), tl.full([], 1.0, tl.float32)
    while low < high:
        pivot = _pivot(low, high, stride)
        listed = (pivot >= floor) | (high > floor)
        pivot = tl.where(listed, tl.maximum(pivot, floor), pivot)
        amounts = tl.zeros([TILE, GROUP], tl.float32)
        least = tl.full([TILE, GROUP], INF, tl.float32)
        largest = tl.zeros([TILE, GROUP], tl.float32) + tl.where(listed, floor, -INF)
        for index in range(tl.where(listed, 1, tl.cdiv(VOCABULARY, TILE * GROUP))):
            values = load_logits(logits_ptr, _tile(shortlist, listed, index)[1], VOCABULARY)
            over = values > pivot
            amounts += tl.where(over, tl.where(by_count, 1.0, weight(values, peak, sharpness, min_p)), 0.0)
            least = tl.minimum(least, tl.where(over, values, INF))
            largest = tl.maximum(largest, tl.where(over, -INF, values))
        # A bound moves to the nearest logit on its side of the pivot, so gaps between logits cost no turns.
        found = tl.sum(amounts)
        if found >= target:
            low = tl.min(least)
        else:
            high, above = tl.max(largest), found
        stride *= 2
    return high, above


@triton.jit
def _walk(
    logits_ptr, shortlist, listed, target, last, last_id, peak, sharpness, min_p,
    VOCABULARY: tl.constexpr, TIES: tl.constexpr,
):  # fmt: skip
    """The token at which the running sum of `kept` reaches `target`, and the sum up to the end of its tile."""
    sums, groups = tl.zeros([TILE], tl.float32), shortlist
    before, running, index = tl.zeros([], tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.int32)
    while (index < tl.where(listed, 1, tl.cdiv(VOCABULARY, TILE * GROUP))) & ((running < target) | (running == 0)):
        tile_groups, ids = _tile(shortlist, listed, index)
        tile_sums = tl.sum(
            kept(load_logits(logits_ptr, ids, VOCABULARY), ids, last, last_id, peak, sharpness, min_p, TIES), 1
        )
        tile_total = tl.sum(tile_sums)
        if tile_total > 0:
            sums, groups, before = tile_sums, tile_groups, running
        running += tile_total
        index += 1
    group, within = reach(sums, groups, target - before)
    members = group * GROUP + tl.arange(0, GROUP)
    amounts = kept(load_logits(logits_ptr, members, VOCABULARY), members, last, last_id, peak, sharpness, min_p, TIES)
    return reach(amounts, members, target - before - within)[0], running


@triton.jit
def _draw_filtered(
    logits_ptr, shortlist, floor, total, draw, top_k, top_p, peak, sharpness, min_p, VOCABULARY: tl.constexpr
):  # fmt: skip
    """`total` is the weight of the whole row."""
    last, last_id = tl.full([], -LARGEST, tl.float32), tl.full([], VOCABULARY, tl.int32)
    listed = weight(floor, peak, sharpness, min_p) == 0  # whether the shortlist holds every kept token
    for stage in range(2):  # top-k, and then top-p
        by_count = stage == 0
        active = tl.where(by_count, top_k > 0, top_p < 1)
        if active:
            target = tl.where(by_count, top_k.to(tl.float32), top_p * total)
            end, above = _prefix_end(
                logits_ptr, shortlist, floor, by_count, target, last, peak, sharpness, min_p, VOCABULARY
            )
            ties = (target - above) / weight(end, peak, sharpness, min_p)
            ties = tl.where(by_count, target - above, ties)  # a count stays clear of the approximate division
            end_id, _ = _walk(
                logits_ptr, shortlist, end > floor, ties, end, 0, peak, sharpness, min_p, VOCABULARY, True
            )
            last, last_id = end, tl.where(end == last, tl.minimum(end_id, last_id), end_id)
            listed |= last > floor
        if active | (by_count & (min_p > 0)):
            _, total = _walk(
                logits_ptr, shortlist, listed, INF, last, last_id, peak, sharpness, min_p, VOCABULARY, False
            )
    return _walk(logits_ptr, shortlist, listed, draw * total, last, last_id, peak, sharpness, min_p, VOCABULARY, False)[
        0
    ]


@triton.jit
def draw_token(
    logits_ptr, maxima_ptr, sums_ptr, temperature_ptr, top_k_ptr, top_p_ptr, min_p_ptr, seed_ptr, counter_ptr, out_ptr,
    scratch_ptr,
    VOCABULARY: tl.constexpr, GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr,
):  # fmt: skip
    """Grid: rows."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * VOCABULARY
    maxima_ptr += row * GROUPS
    groups = tl.arange(0, PADDED_GROUPS)
    maxima = tl.load(maxima_ptr + groups, mask=groups < GROUPS, other=-INF)
    top_k = tl.load(top_k_ptr + row)
    peak = tl.max(maxima)

    if (top_k == 1) | (peak == -INF):
        ids = tl.min(tl.where(maxima == peak, groups, GROUPS)) * GROUP + tl.arange(0, GROUP)
        token = tl.min(tl.where(load_logits(logits_ptr, ids, VOCABULARY) == peak, ids, VOCABULARY))
    else:
        top_p, min_p = tl.load(top_p_ptr + row), tl.load(min_p_ptr + row)
        top_k = tl.where((top_k > 0) & (top_k < VOCABULARY), top_k, 0)
        top_p = tl.where(top_p < 1, tl.maximum(top_p, MIN_TOP_P), 1.0)
        min_p = tl.where(min_p > 0, tl.minimum(min_p, 1.0), 0.0)
        sharpness = sharpness_of(tl.load(temperature_ptr + row))
        draw = _uniform(seed_ptr + 2 * row, counter_ptr + 2 * row)
        sums = tl.load(sums_ptr + row * GROUPS + groups, mask=groups < GROUPS, other=0.0)
        group_weights = weight(maxima, peak, sharpness, 0.0)
        # The `where` changes no value. It keeps the product from being fused into the sum below, where each lane would
        # add its own product unrounded to its neighbour's rounded one, and so reach a total of its own.
        sums = tl.where(group_weights > 0, sums * group_weights, 0.0)
        total = tl.sum(sums)
        if (top_k > 0) | (top_p < 1) | (min_p > 0):
            shortlist, floor = _shortlist(maxima_ptr, maxima, peak, GROUPS)
            token = tl.full([], -1, tl.int32)
            if (top_k == 0) & (min_p == 0) & (floor > -INF) & (floor < peak):
                listed = load_logits(logits_ptr, _tile(shortlist, True, 0)[1], VOCABULARY)
                if tl.sum(tl.where(listed > floor, weight(listed, peak, sharpness, 0.0), 0.0)) < top_p * total:
                    token = draw_from_flat_row(
                        logits_ptr, scratch_ptr + row * (2 * CAPACITY + PADDED_GROUPS), floor, total, draw, top_p, peak,
                        sharpness, VOCABULARY, GROUPS, PADDED_GROUPS,
                    )  # fmt: skip
            if token < 0:
                token = _draw_filtered(
                    logits_ptr, shortlist, floor, total, draw, top_k, top_p, peak, sharpness, min_p, VOCABULARY
                )
        else:
            group, before = reach(sums, groups, draw * total)
            ids = group * GROUP + tl.arange(0, GROUP)
            weights = weight(load_logits(logits_ptr, ids, VOCABULARY), peak, sharpness, 0.0)
            token, _ = reach(weights, ids, draw * total - before)
    tl.store(out_ptr + row, token)


@functools.partial(jax.jit, static_argnames="backend")
def sample(logits: jax.Array, controls: reference.Controls, *, backend: Backend) -> jax.Array:
    rows, vocabulary = logits.shape
    groups = triton.cdiv(vocabulary, GROUP.value)
    common = {"logits_ptr": logits, "temperature_ptr": controls.temperature, "VOCABULARY": vocabulary, "GROUPS": groups}

    # Neither lookup depends on the number of rows, so neither does the order of a row's sums.
    tiles = lookup("sample_summarise", itemsize=logits.dtype.itemsize)
    summary = jax.ShapeDtypeStruct((rows, groups), jnp.float32)
    grid = (rows * triton.cdiv(groups, tiles["block_groups"]),)
    maxima, sums = launch(
        summarise_groups,
        grid,
        backend,
        tiles,
        **common,
        maxima_ptr=summary,
        sums_ptr=summary,
        BLOCK=tiles["block_groups"],
    )
    padded_groups = max(triton.next_power_of_2(groups), TILE.value)
    return launch(
        draw_token,
        (rows,),
        backend,
        lookup("sample_draw", itemsize=logits.dtype.itemsize),
        **common,
        maxima_ptr=maxima,
        sums_ptr=sums,
        top_k_ptr=controls.top_k,
        top_p_ptr=controls.top_p,
        min_p_ptr=controls.min_p,
        seed_ptr=controls.seed,
        counter_ptr=controls.counter,
        out_ptr=jax.ShapeDtypeStruct((rows,), jnp.int32),
        scratch_ptr=jax.ShapeDtypeStruct((rows, 2 * CAPACITY.value + padded_groups), jnp.float32),
        PADDED_GROUPS=padded_groups,
    )[0]
