"""Paged attention in Triton: one kernel for decode and prefill, and one that merges split keys.

The rows of a tile are (token, query head) pairs that share a key/value head, so keys are read once for a whole group
and any group size fills the tile. Key tiles start at multiples of BLOCK_KEYS of the position in the sequence,
whatever the page size, and a tile that a row cannot see changes none of its bits.

For a shared prefix the tokens of a tile come from different sequences, and the decode launch adds their own keys.
"""
# ruff: noqa: ANN001, ANN201, ANN202

import math

import triton
import triton.language as tl

from accel_kernels.attention import options
from accel_kernels.attention.keys import (
    COUNT,
    FIELDS,
    ITEMS,
    LOAD_BITS,
    MMA_BITS,
    ROW,
    SEQUENCE,
    between,
    load_tile,
    own_part,
    pages_of,
    place_of,
    split_keys,
    visible,
)
from accel_kernels.eight_bit import decode, decode_pairs

FLOOR, LOG2E = tl.constexpr(options.FLOOR), tl.constexpr(math.log2(math.e))
LIFT = tl.constexpr(128.0)  # keeps a weight times a token's scale clear of float16's subnormals


@triton.jit
def _add_shared(weighted, peak, total, partial_ptr, stats_ptr, place, splits, real, channel, V_DIM: tl.constexpr):
    """Takes in the pieces that the group's launch has left for these rows."""
    for split in range(splits):
        piece = place * splits + split
        stored = real[:, None] & (channel < V_DIM)[None, :]
        partial = tl.load(partial_ptr + piece[:, None] * V_DIM + channel[None, :], mask=stored, other=0.0)
        other_peak = tl.load(stats_ptr + 2 * piece, mask=real, other=0.0)
        other_total = tl.load(stats_ptr + 2 * piece + 1, mask=real, other=0.0)
        top = tl.maximum(peak, other_peak)
        own, other = tl.exp(peak - top), tl.exp(other_peak - top)
        weighted, peak, total = (
            weighted * own[:, None] + partial * other[:, None],
            top,
            total * own + other_total * other,
        )
    return weighted, peak, total


@triton.jit
def _copied(x, PTX: tl.constexpr):
    """16-bit `x` in registers of its own. Triton waits at once for a product whose operand the loop carries."""
    if PTX:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x


@triton.jit
def _fold(q, k_scale):
    """Queries times an 8-bit pool's key scales, and the factor that was taken out of each row to fit it in float16.

    That factor is the largest scale times a power of two, so with one scale for all channels nothing is rounded.
    """
    largest = tl.max(k_scale)
    q = q.to(tl.float32) * tl.where(k_scale == largest, 1.0, k_scale / largest)[None, :]
    exponent = (tl.maximum(tl.max(tl.abs(q), 1), 1e-9).to(tl.int32, bitcast=True) >> 23) - 10
    down, up = ((254 - exponent) << 23).to(tl.float32, bitcast=True), (exponent << 23).to(tl.float32, bitcast=True)
    return q * down[:, None], largest * up


@triton.jit
def _column(factor):
    return factor[:, None] if len(factor.shape) == 1 else factor


@triton.jit
def _tanh(x):
    """Accurate near 0, where a softcap spends most of its time, and free of overflow far from it."""
    decay, square = tl.exp2(tl.abs(x) * (-2 * LOG2E)), x * x
    far = (1 - decay) / (1 + decay)
    near = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, near, tl.where(x < 0, -far, far))


@triton.jit
def _finish(
    out_ptr, lse_ptr, sinks_ptr, v_scale_ptr, scale_row, weighted, peak, total, row, head, real, live, channel,
    HEADS: tl.constexpr, V_DIM: tl.constexpr,
):  # fmt: skip
    """Stores `weighted / total`, both relative to exp(peak), for the `real` rows."""
    kept = 1.0
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head, mask=real & live, other=float("-inf")).to(tl.float32)
        top = tl.maximum(peak, sink)
        kept = tl.exp(peak - top)
        total, peak = total * kept + tl.exp(sink - top), top
    out = weighted * (kept / tl.where(total == 0, 1.0, total))[:, None]
    if v_scale_ptr is not None:
        out *= tl.load(v_scale_ptr + scale_row * V_DIM + channel, mask=channel < V_DIM, other=0.0)[None, :]
    place = row.to(tl.int64) * HEADS + head
    tl.store(out_ptr + place[:, None] * V_DIM + channel[None, :], out, mask=real[:, None] & (channel < V_DIM)[None, :])
    if lse_ptr is not None:
        tl.store(lse_ptr + place, peak + tl.log(total), mask=real)


@triton.jit
def paged_attention(
    q_ptr, k_pool_ptr, v_pool_ptr, k_scale_ptr, v_scale_ptr, k_token_scale_ptr, v_token_scale_ptr,
    layer_ptr, table_ptr, work_ptr, sinks_ptr, bias_ptr, query_scale_ptr,
    members_ptr,  # makes this the launch for shared prefixes, which leaves all its pieces by row
    shared_keys_ptr, shared_partial_ptr, shared_stats_ptr,  # for the decode launch after that one
    out_ptr, lse_ptr,
    partial_ptr, stats_ptr,  # (items, heads, splits, V_DIM or 2); None if keys are never split
    layers, pages, columns, scale, softcap, window, bias_keys, bias_row_stride, bias_head_stride,
    splits, shares, shared_splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, V_DIM: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, PTX: tl.constexpr,
    SPAN: tl.constexpr,  # the most tokens in an item of the work list
    OVERLAP: tl.constexpr,  # multiply by a tile's values during the next tile's softmax; only for 16-bit pools
    BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_HEAD: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Grid: (tasks, splits). A task is a tile of an item's rows for one key/value head."""
    TILES: tl.constexpr = (SPAN * GROUP + BLOCK_ROWS - 1) // BLOCK_ROWS
    # Without these options a score is a positive multiple of the product, and the factor can ride in the exponent.
    PLAIN: tl.constexpr = softcap is None and bias_ptr is None and query_scale_ptr is None
    # `mma.sync` takes values transposed, which shared memory does only for 16-bit elements. So bytes go through it in
    # pairs, and the even and the odd channels each have a product.
    STORED: tl.constexpr = v_pool_ptr.dtype.element_ty
    PAIRED: tl.constexpr = STORED.primitive_bitwidth == 8 and BLOCK_ROWS < 64 and V_DIM % 32 == 0
    WIDTH: tl.constexpr = 2 if PAIRED else 1
    layer = tl.minimum(tl.maximum(tl.load(layer_ptr), 0), layers - 1)
    # A list of spans has room for far more than a step holds, so the grid is smaller and strides over the used part.
    tasks = tl.program_id(0) + 1 if SPAN == 1 else tl.load(work_ptr + ITEMS) * (TILES * KV_HEADS)

    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), num_stages=1, disable_licm=True):
        index, kv_head = task // (TILES * KV_HEADS), task % KV_HEADS
        first = (TILES - 1 - task // KV_HEADS % TILES) * BLOCK_ROWS  # later rows see more keys, so they start first
        item = work_ptr + index * FIELDS
        first_row, count, sequence = tl.load(item + ROW), tl.load(item + COUNT), tl.load(item + SEQUENCE)
        position, length, shared = own_part(item, shared_keys_ptr)
        last = tl.minimum(first + BLOCK_ROWS, count * GROUP) - 1

        # Some row sees each key from `low` to `high`, and every row sees those from `all_low` to `all_high`.
        low, all_high = visible(position + first // GROUP, length, window, bias_keys, CAUSAL)
        all_low, high = visible(position + last // GROUP, length, window, bias_keys, CAUSAL)
        begin, pieces = low // BLOCK_KEYS * BLOCK_KEYS, 1
        if partial_ptr is not None:
            if members_ptr is None:
                pieces, piece_keys = split_keys(item, low, high, window, splits, shares, BLOCK_KEYS)
            else:
                pieces, piece_keys = splits, tl.cdiv(high, splits * BLOCK_KEYS) * BLOCK_KEYS
            begin += tl.program_id(1) * piece_keys
            high = tl.minimum(high, begin + piece_keys)

        if (first <= last) & (tl.program_id(1) < pieces):
            table = table_ptr + sequence.to(tl.int64) * columns + shared // PAGE
            page = pages_of(table, begin, high, PAGE, BLOCK_KEYS)
            lane = first + tl.arange(0, BLOCK_ROWS)
            real, token, head = lane <= last, lane // GROUP, kv_head * GROUP + lane % GROUP
            row, channel = (first_row + token).to(tl.int64), tl.arange(0, BLOCK_HEAD)
            if members_ptr is not None:
                row = tl.load(members_ptr + row, mask=real, other=0).to(tl.int64)
            q_tile = q_ptr + ((row * (KV_HEADS * GROUP) + head) * HEAD_DIM)[:, None] + channel[None, :]
            q = tl.load(q_tile, mask=real[:, None] & (channel < HEAD_DIM)[None, :], other=0.0)

            factor, scale_row = scale, layer * KV_HEADS + kv_head  # a number, or one for each row
            if k_scale_ptr is not None:
                k_scale = tl.load(k_scale_ptr + scale_row * HEAD_DIM + channel, mask=channel < HEAD_DIM, other=0.0)
                q, removed = _fold(q, k_scale)
                factor = factor * removed
            elif k_token_scale_ptr is not None:
                q, removed = _fold(q, tl.full([BLOCK_HEAD], 1.0, tl.float32))
                factor = factor * removed
            if query_scale_ptr is not None:
                factor = factor * tl.load(query_scale_ptr + row, mask=real, other=0.0).to(tl.float32)
            q = q.to(DTYPE)
            unit = factor if PLAIN else 1.0  # of `scores` and `peak`

            head_row = (layer.to(tl.int64) * pages * KV_HEADS + kv_head) * PAGE
            k_head, v_head = k_pool_ptr + head_row * HEAD_DIM, v_pool_ptr + head_row * V_DIM
            peak, total = tl.full([BLOCK_ROWS], FLOOR, tl.float32), tl.zeros([BLOCK_ROWS], tl.float32)
            weighted = tl.zeros([BLOCK_ROWS, BLOCK_V // WIDTH], tl.float32)
            if PAIRED:
                v_head, odd = v_head.to(tl.pointer_type(tl.uint16)), weighted
            if OVERLAP:
                late, decay = tl.zeros([BLOCK_ROWS, BLOCK_KEYS], DTYPE), tl.zeros([BLOCK_ROWS], tl.float32)
                late_page = page.to(tl.uint32)

            for start in range(begin, high, BLOCK_KEYS):
                offset = tl.arange(0, BLOCK_KEYS)
                wanted = between(offset[:, None], low - start, high - start, window, LOAD_BITS)
                _, slot = place_of(start, PAGE, BLOCK_KEYS)
                safe = tl.minimum(page.to(tl.uint32), pages.to(tl.uint32) - 1)  # a wrong table must not fault the GPU
                k = load_tile(k_head, safe, slot, wanted, KV_HEADS * PAGE, HEAD_DIM, BLOCK_HEAD)
                if OVERLAP:
                    filled = start > begin  # a tile that is not the last is whole, but for the window's start
                    if window is not None:
                        filled &= offset[:, None] >= low - (start - BLOCK_KEYS)
                    _, late_slot = place_of(start - BLOCK_KEYS, PAGE, BLOCK_KEYS)
                    v = load_tile(v_head, late_page, late_slot, filled, KV_HEADS * PAGE, V_DIM, BLOCK_V)
                else:
                    v = load_tile(v_head, safe, slot, wanted, KV_HEADS * PAGE, V_DIM // WIDTH, BLOCK_V // WIDTH)
                if k_token_scale_ptr is not None:
                    places = head_row + safe.to(tl.int64) * (KV_HEADS * PAGE) + slot
                    k_scales = tl.trans(tl.load(k_token_scale_ptr + places, mask=wanted, other=0.0))
                    v_scales = tl.trans(tl.load(v_token_scale_ptr + places, mask=wanted, other=0.0))
                # Fetched a turn ahead by hand. Triton would spend half of its pipeline's depth on the indirection.
                page = pages_of(table, start + BLOCK_KEYS, high, PAGE, BLOCK_KEYS)

                scores = tl.dot(q, tl.trans(decode(k, DTYPE, PTX)), input_precision=PRECISION)
                if OVERLAP:
                    weighted = tl.dot(_copied(late, PTX), v, weighted * decay[:, None])
                if k_token_scale_ptr is not None:
                    scores *= k_scales
                if not PLAIN:
                    scores *= _column(factor)
                if softcap is not None:
                    scores = softcap * _tanh(scores * (1.0 / softcap))
                if bias_ptr is not None:
                    bias_row = bias_ptr + row * bias_row_stride + head.to(tl.int64) * bias_head_stride
                    inside = real[:, None] & (offset < high - start)[None, :]
                    bias = tl.load(bias_row[:, None] + (start + offset)[None, :], mask=inside, other=0)
                    if bias.dtype.is_floating():
                        scores += bias.to(tl.float32)
                    else:
                        scores = tl.where(bias != 0, scores, float("-inf"))
                if (start < all_low) | (start + BLOCK_KEYS > all_high):
                    row_low, row_high = visible(position + token, length, window, bias_keys, CAUSAL)
                    row_low, row_high = row_low[:, None] - start, row_high[:, None] - start
                    seen = between(offset[None, :], row_low, row_high, window, MMA_BITS)
                    scores = tl.where(seen, scores, float("-inf"))

                top = tl.maximum(peak, tl.max(scores, 1))
                decay = tl.exp2((peak - top) * (unit * LOG2E))
                if PLAIN:
                    weights = tl.exp2(scores * _column(unit * LOG2E) - (top * (unit * LOG2E))[:, None])
                else:
                    weights = tl.exp2((scores - top[:, None]) * LOG2E)
                peak, total = top, total * decay + tl.sum(weights, 1)
                if v_token_scale_ptr is not None:
                    weights *= v_scales * LIFT
                if PAIRED:
                    v, odd_v = decode_pairs(v, STORED, DTYPE, PTX)
                    odd = tl.dot(weights.to(DTYPE), odd_v, odd * decay[:, None], PRECISION)
                if OVERLAP:
                    late, late_page = weights.to(DTYPE), safe
                else:
                    weighted = tl.dot(weights.to(DTYPE), decode(v, DTYPE, PTX), weighted * decay[:, None], PRECISION)

            if OVERLAP:
                end = begin + tl.maximum(high - 1 - begin, 0) // BLOCK_KEYS * BLOCK_KEYS
                rest = between(tl.arange(0, BLOCK_KEYS)[:, None], low - end, high - end, window, LOAD_BITS)
                _, last_slot = place_of(end, PAGE, BLOCK_KEYS)
                last_v = load_tile(v_head, late_page, last_slot, rest, KV_HEADS * PAGE, V_DIM, BLOCK_V)
                weighted = tl.dot(late, last_v, weighted * decay[:, None])
            if PAIRED:
                weighted = tl.interleave(weighted, odd)
            if v_token_scale_ptr is not None:
                weighted *= 1 / LIFT
            value, peak = tl.arange(0, BLOCK_V), peak * unit
            if shared_keys_ptr is not None:
                weighted, peak, total = _add_shared(
                    weighted, peak, total, shared_partial_ptr, shared_stats_ptr, row * (KV_HEADS * GROUP) + head,
                    tl.where((shared > 0) & (tl.program_id(1) == 0), shared_splits, 0), real, value, V_DIM,
                )  # fmt: skip
            if members_ptr is None and pieces == 1:
                _finish(
                    out_ptr, lse_ptr, sinks_ptr, v_scale_ptr, scale_row, weighted, peak, total,
                    row, head, real, length > 0, value, KV_HEADS * GROUP, V_DIM,
                )  # fmt: skip
            elif partial_ptr is not None:
                owner = index if members_ptr is None else row
                piece = (owner * (KV_HEADS * GROUP) + head).to(tl.int64) * splits + tl.program_id(1)
                stored = real[:, None] & (value < V_DIM)[None, :]
                tl.store(partial_ptr + piece[:, None] * V_DIM + value[None, :], weighted, mask=stored)
                tl.store(stats_ptr + 2 * piece, peak, mask=real)
                tl.store(stats_ptr + 2 * piece + 1, total, mask=real)


@triton.jit
def merge_splits(
    partial_ptr, stats_ptr, v_scale_ptr, layer_ptr, work_ptr, sinks_ptr, shared_keys_ptr, out_ptr, lse_ptr,
    layers, window, bias_keys, splits, shares,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, V_DIM: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
):  # fmt: skip
    """Finishes the items whose keys were split. Grid: (items, query heads)."""
    index, head = tl.program_id(0), tl.program_id(1)
    item = work_ptr + index * FIELDS
    row = tl.load(item + ROW)
    position, length, _shared = own_part(item, shared_keys_ptr)
    low, high = visible(position, length, window, bias_keys, CAUSAL)
    pieces, _ = split_keys(item, low, high, window, splits, shares, BLOCK_KEYS)
    if pieces > 1:
        lane, value = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_V)
        used, piece = lane < pieces, (index * (KV_HEADS * GROUP) + head).to(tl.int64) * splits + lane
        stored = used[:, None] & (value < V_DIM)[None, :]
        partial = tl.load(partial_ptr + piece[:, None] * V_DIM + value[None, :], mask=stored, other=0.0)
        peaks = tl.load(stats_ptr + 2 * piece, mask=used, other=float("-inf"))
        totals = tl.load(stats_ptr + 2 * piece + 1, mask=used, other=0.0)
        layer = tl.minimum(tl.maximum(tl.load(layer_ptr), 0), layers - 1)

        peak, one = tl.max(peaks, 0, keep_dims=True), tl.zeros([1], tl.int32)
        weights = tl.exp(peaks - peak)
        _finish(
            out_ptr, lse_ptr, sinks_ptr, v_scale_ptr, layer * KV_HEADS + head // GROUP,
            tl.sum(partial * weights[:, None], 0, keep_dims=True), peak, tl.sum(totals * weights, 0, keep_dims=True),
            row + one, head + one, one == 0, True, value, KV_HEADS * GROUP, V_DIM,
        )  # fmt: skip
