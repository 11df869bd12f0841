"""Paged attention in Triton: one kernel for decode and prefill, and one that merges split keys.

The rows of a tile are (token, query head) pairs that share a key/value head, so keys are read once for a whole group
and any group size fills the tile. Key tiles start at multiples of BLOCK_KEYS of the position in the sequence,
whatever the page size, and a tile that a row cannot see changes none of its bits.
"""
# ruff: noqa: ANN001, ANN201, ANN202

import math

import triton
import triton.language as tl

from accel_kernels import ragged
from accel_kernels.attention import options
from accel_kernels.eight_bit import decode, decode_pairs

ROW, COUNT, SEQUENCE = tl.constexpr(ragged.ROW), tl.constexpr(ragged.COUNT), tl.constexpr(ragged.SEQUENCE)
POSITION, LENGTH = tl.constexpr(ragged.POSITION), tl.constexpr(ragged.LENGTH)
ITEMS, KEYS, FIELDS = tl.constexpr(ragged.ITEMS), tl.constexpr(ragged.KEYS), tl.constexpr(ragged.FIELDS)
FLOOR, LOG2E = tl.constexpr(options.FLOOR), tl.constexpr(math.log2(math.e))
LIFT = tl.constexpr(128.0)  # keeps a weight times a token's scale clear of float16's subnormals
# The bits of a key's offset in its tile that come from the thread, in a load and in a tensor core's result. Kept apart
# from those, the other bits are immediates. Together they pin a register for each key, and the largest tiles spill.
_LOAD, _MMA = tl.constexpr(0b1111), tl.constexpr(0b110)


@triton.jit
def _between(offset, low, high, window, THREAD_BITS: tl.constexpr):
    """`low <= offset < high`. Without a window there is no lower bound."""
    own, shared = offset & ~THREAD_BITS, offset & THREAD_BITS
    inside = own < high - shared
    if window is not None:
        inside &= own >= low - shared
    return inside


@triton.jit
def _visible(position, length, window, bias_keys, CAUSAL: tl.constexpr):
    """The first key that a query sees, and one past the last."""
    low = position * 0 if window is None else tl.maximum(position + 1 - window, 0)
    high = tl.minimum(position + 1, length) if CAUSAL else position * 0 + length
    if bias_keys is not None:
        high = tl.minimum(high, bias_keys)
    return low, high


@triton.jit
def _split(item, low, high, window, splits, shares, BLOCK_KEYS: tl.constexpr):
    """How many pieces the keys of a one-token item are cut into, and the keys in a piece.

    No piece is smaller than an even share of the whole batch's keys. So a batch that fills the GPU is not split at
    all, and a long sequence among short ones is.
    """
    keys = tl.load(item + KEYS)
    if window is not None:
        keys = tl.minimum(keys.to(tl.int64), tl.load(item + ITEMS).to(tl.int64) * window).to(tl.int32)
    tiles = tl.maximum(tl.cdiv(high, BLOCK_KEYS) - low // BLOCK_KEYS, 1)
    pieces = tl.minimum(tl.cdiv(tiles, keys // BLOCK_KEYS // shares + 1), splits)
    return pieces, tl.cdiv(tiles, pieces) * BLOCK_KEYS


@triton.jit
def _place(start, PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr):
    """The column of the block table and the slot in the page of each key of the tile at `start`."""
    offset = tl.arange(0, BLOCK_KEYS)[:, None]
    if PAGE % BLOCK_KEYS == 0:
        column, slot = start // PAGE, start % PAGE + offset  # one column for the whole tile
    elif BLOCK_KEYS % PAGE == 0:
        column, slot = start // PAGE + offset // PAGE, offset % PAGE
    else:
        column, slot = (start + offset) // PAGE, (start + offset) % PAGE
    return column, slot


@triton.jit
def _pages(table_ptr, start, high, PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr):
    """The pages of the tile at `start`. Those of keys that nobody sees may be garbage."""
    column, _ = _place(start, PAGE, BLOCK_KEYS)
    return tl.load(table_ptr + column, mask=column < tl.cdiv(high, PAGE), other=0)


@triton.jit
def _tile(head_ptr, page, slot, wanted, PAGE_ROWS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """(keys, BLOCK) of one head. What is not wanted is not read: it may be NaN, and 0 * NaN is NaN."""
    channel = tl.arange(0, BLOCK)[None, :]
    if SIZE < BLOCK:
        wanted = wanted & (channel < SIZE)
    rows = head_ptr + page.to(tl.int64) * (PAGE_ROWS * SIZE)
    return tl.load(rows + ((slot & _LOAD) * SIZE + channel) + (slot & ~_LOAD) * SIZE, mask=wanted, other=0.0)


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
    out_ptr, lse_ptr,
    partial_ptr, stats_ptr,  # (items, heads, splits, V_DIM or 2); None if keys are never split
    layers, pages, columns, scale, softcap, window, bias_keys, bias_row_stride, bias_head_stride, splits, shares,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, V_DIM: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, PTX: tl.constexpr,
    SPAN: tl.constexpr,  # the most tokens in an item of the work list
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
        position, length = tl.load(item + POSITION), tl.load(item + LENGTH)
        last = tl.minimum(first + BLOCK_ROWS, count * GROUP) - 1

        # Some row sees each key from `low` to `high`, and every row sees those from `all_low` to `all_high`.
        low, all_high = _visible(position + first // GROUP, length, window, bias_keys, CAUSAL)
        all_low, high = _visible(position + last // GROUP, length, window, bias_keys, CAUSAL)
        begin, pieces = low // BLOCK_KEYS * BLOCK_KEYS, 1
        if partial_ptr is not None:
            pieces, piece_keys = _split(item, low, high, window, splits, shares, BLOCK_KEYS)
            begin += tl.program_id(1) * piece_keys
            high = tl.minimum(high, begin + piece_keys)

        if (first <= last) & (tl.program_id(1) < pieces):
            table = table_ptr + sequence.to(tl.int64) * columns
            page = _pages(table, begin, high, PAGE, BLOCK_KEYS)
            lane = first + tl.arange(0, BLOCK_ROWS)
            real, token, head = lane <= last, lane // GROUP, kv_head * GROUP + lane % GROUP
            row, channel = (first_row + token).to(tl.int64), tl.arange(0, BLOCK_HEAD)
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

            for start in range(begin, high, BLOCK_KEYS):
                offset = tl.arange(0, BLOCK_KEYS)
                wanted = _between(offset[:, None], low - start, high - start, window, _LOAD)
                _, slot = _place(start, PAGE, BLOCK_KEYS)
                safe = tl.minimum(page.to(tl.uint32), pages.to(tl.uint32) - 1)  # a wrong table must not fault the GPU
                k = _tile(k_head, safe, slot, wanted, KV_HEADS * PAGE, HEAD_DIM, BLOCK_HEAD)
                v = _tile(v_head, safe, slot, wanted, KV_HEADS * PAGE, V_DIM // WIDTH, BLOCK_V // WIDTH)
                if k_token_scale_ptr is not None:
                    places = head_row + safe.to(tl.int64) * (KV_HEADS * PAGE) + slot
                    k_scales = tl.trans(tl.load(k_token_scale_ptr + places, mask=wanted, other=0.0))
                    v_scales = tl.trans(tl.load(v_token_scale_ptr + places, mask=wanted, other=0.0))
                # Fetched a turn ahead by hand. Triton would spend half of its pipeline's depth on the indirection.
                page = _pages(table, start + BLOCK_KEYS, high, PAGE, BLOCK_KEYS)

                scores = tl.dot(q, tl.trans(decode(k, DTYPE, PTX)), input_precision=PRECISION)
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
                    row_low, row_high = _visible(position + token, length, window, bias_keys, CAUSAL)
                    seen = _between(offset[None, :], row_low[:, None] - start, row_high[:, None] - start, window, _MMA)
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
                weighted = tl.dot(weights.to(DTYPE), decode(v, DTYPE, PTX), weighted * decay[:, None], PRECISION)

            if PAIRED:
                weighted = tl.interleave(weighted, odd)
            if v_token_scale_ptr is not None:
                weighted *= 1 / LIFT
            value = tl.arange(0, BLOCK_V)
            if pieces == 1:
                _finish(
                    out_ptr, lse_ptr, sinks_ptr, v_scale_ptr, scale_row, weighted, peak * unit, total,
                    row, head, real, length > 0, value, KV_HEADS * GROUP, V_DIM,
                )  # fmt: skip
            elif partial_ptr is not None:
                piece = (index * (KV_HEADS * GROUP) + head).to(tl.int64) * splits + tl.program_id(1)
                stored = real[:, None] & (value < V_DIM)[None, :]
                tl.store(partial_ptr + piece[:, None] * V_DIM + value[None, :], weighted, mask=stored)
                tl.store(stats_ptr + 2 * piece, peak * unit, mask=real)
                tl.store(stats_ptr + 2 * piece + 1, total, mask=real)


@triton.jit
def merge_splits(
    partial_ptr, stats_ptr, v_scale_ptr, layer_ptr, work_ptr, sinks_ptr, out_ptr, lse_ptr,
    layers, window, bias_keys, splits, shares,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, V_DIM: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
):  # fmt: skip
    """Finishes the items whose keys were split. Grid: (items, query heads)."""
    index, head = tl.program_id(0), tl.program_id(1)
    item = work_ptr + index * FIELDS
    row, length = tl.load(item + ROW), tl.load(item + LENGTH)
    low, high = _visible(tl.load(item + POSITION), length, window, bias_keys, CAUSAL)
    pieces, _ = _split(item, low, high, window, splits, shares, BLOCK_KEYS)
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
