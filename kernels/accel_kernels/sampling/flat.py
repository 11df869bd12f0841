"""Top-p on a flat row, whose nucleus has thousands of tokens, in three passes.

Two passes each narrow the range in which the nucleus ends to a sixteenth. The third sets aside the few tokens in that
range, and sums those above it by groups. All the rest is decided from these.
"""

# ruff: noqa: ANN001, ANN201, ANN202
import triton
import triton.language as tl

from accel_kernels.sampling.weights import GROUP, INF, TILE, kept, load_logits, reach, weight

PIVOTS = tl.constexpr(16)  # of a pass
LANES = tl.constexpr(512)  # tokens that meet all the pivots at once
CAPACITY = tl.constexpr(8192)  # tokens that can be set aside


@triton.jit
def _lowest_end(total, top_p, peak, sharpness, VOCABULARY: tl.constexpr):
    """A logit below which the nucleus cannot end.

    No weight is above 1. With a mean weight of m, those below w therefore average at most w (1 - m) / (1 - w).
    """
    mean = total * (1.0 / VOCABULARY)
    left_out = 0.9 * (1 - top_p) * mean  # with a margin for rounding
    return peak + tl.log2(left_out / (tl.maximum(1 - mean, 0.0) + left_out)) / sharpness


@triton.jit
def _narrow(logits_ptr, low, high, target, peak, sharpness, VOCABULARY: tl.constexpr):
    """The part of the range from `low` to `high` in which the ordered tokens' weight reaches `target`."""
    pivots = low + (high - low) * (tl.arange(0, PIVOTS).to(tl.float32) * (1.0 / PIVOTS))
    amounts = tl.zeros([PIVOTS, LANES], tl.float32)
    for start in range(0, VOCABULARY, 4 * LANES):
        for part in tl.static_range(4):  # so that several loads are in flight
            values = load_logits(logits_ptr, start + part * LANES + tl.arange(0, LANES)[None, :], VOCABULARY)
            amounts += tl.where(values > pivots[:, None], weight(values, peak, sharpness, 0.0), 0.0)
    reached = tl.sum(amounts, 1) >= target
    return tl.max(tl.where(reached, pivots, low)), tl.min(tl.where(reached, high, pivots))


@triton.jit
def _set_aside(
    logits_ptr, values_ptr, ids_ptr, sums_ptr, low, high, peak, sharpness,
    VOCABULARY: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Lists the tokens from `low` to `high` in their order, and sums each group's above them. Returns their number."""
    count = tl.zeros([], tl.int32)
    for first in range(0, GROUPS, TILE // 2):
        groups = first + tl.arange(0, TILE // 2)
        ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = load_logits(logits_ptr, ids, VOCABULARY)
        sums = tl.sum(tl.where(values > high, weight(values, peak, sharpness, 0.0), 0.0), 1)
        tl.store(sums_ptr + groups, sums, mask=groups < GROUPS)
        inside = (low <= values) & (values <= high)
        sizes = tl.sum(inside.to(tl.int32), 1)
        places = (count + tl.cumsum(sizes, 0) - sizes)[:, None] + tl.cumsum(inside.to(tl.int32), 1) - 1
        tl.store(values_ptr + places, values, mask=inside & (places < CAPACITY))
        tl.store(ids_ptr + places, ids, mask=inside & (places < CAPACITY))
        count += tl.sum(sizes)
    return count


@triton.jit
def _last_kept(values, ids, weights, target, peak, sharpness):
    """The logit and the id at which the listed tokens, in falling order, amount to `target`."""
    low, high, above = tl.min(tl.where(values > -INF, values, INF)), tl.max(values), tl.zeros([], tl.float32)
    while low < high:
        pivot = low * 0.5 + high * 0.5
        over = values > tl.where(pivot < high, pivot, low)
        found = tl.sum(tl.where(over, weights, 0.0))
        if found >= target:
            low = tl.min(tl.where(over, values, INF))
        else:
            high, above = tl.max(tl.where(over, -INF, values)), found
    ties = (target - above) / weight(high, peak, sharpness, 0.0)
    return high, reach((values == high).to(tl.float32), ids, ties)[0]


@triton.jit
def _weight_before(group, sums, groups, weights, ids):
    return tl.sum(tl.where(groups < group, sums, 0.0)) + tl.sum(tl.where(ids < group * GROUP, weights, 0.0))


@triton.jit
def draw_from_flat_row(
    logits_ptr, scratch_ptr, floor, total, draw, top_p, peak, sharpness,
    VOCABULARY: tl.constexpr, GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr,
):  # fmt: skip
    """The token, for a nucleus that ends at `floor` or below; -1 if too many tokens lie near its end."""
    low, high = tl.minimum(_lowest_end(total, top_p, peak, sharpness, VOCABULARY), floor), floor
    for _ in range(2):
        low, high = _narrow(logits_ptr, low, high, top_p * total, peak, sharpness, VOCABULARY)
    ids_ptr, sums_ptr = (scratch_ptr + CAPACITY).to(tl.pointer_type(tl.int32)), scratch_ptr + 2 * CAPACITY
    count = _set_aside(logits_ptr, scratch_ptr, ids_ptr, sums_ptr, low, high, peak, sharpness, VOCABULARY, GROUPS)
    tl.debug_barrier()

    token = tl.full([], -1, tl.int32)
    if (count > 0) & (count <= CAPACITY):
        place, groups = tl.arange(0, CAPACITY), tl.arange(0, PADDED_GROUPS)
        values = tl.load(scratch_ptr + place, mask=place < count, other=-INF)
        ids = tl.load(ids_ptr + place, mask=place < count, other=VOCABULARY)
        sums = tl.load(sums_ptr + groups, mask=groups < GROUPS, other=0.0)
        weights = weight(values, peak, sharpness, 0.0)
        last, last_id = _last_kept(values, ids, weights, top_p * total - tl.sum(sums), peak, sharpness)
        weights = kept(values, ids, last, last_id, peak, sharpness, 0.0, False)

        # Bisects for the first group that holds any weight and takes the running sum to the draw.
        target = draw * _weight_before(GROUPS, sums, groups, weights, ids)
        group, before, stride = tl.zeros([], tl.int32), tl.zeros([], tl.float32), tl.full([], PADDED_GROUPS, tl.int32)
        while stride > 1:
            stride //= 2
            running = _weight_before(group + stride, sums, groups, weights, ids)
            if (running < target) | (running == 0):
                group, before = group + stride, running
        members = group * GROUP + tl.arange(0, GROUP)
        own = kept(load_logits(logits_ptr, members, VOCABULARY), members, last, last_id, peak, sharpness, 0.0, False)
        token = reach(own, members, target - before)[0]
    return token
