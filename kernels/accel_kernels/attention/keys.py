"""Triton functions that tell which keys a task reads, and where in the pool they lie."""

# ruff: noqa: ANN001, ANN201
import triton
import triton.language as tl

from accel_kernels import ragged

ROW, COUNT, SEQUENCE = tl.constexpr(ragged.ROW), tl.constexpr(ragged.COUNT), tl.constexpr(ragged.SEQUENCE)
POSITION, LENGTH = tl.constexpr(ragged.POSITION), tl.constexpr(ragged.LENGTH)
ITEMS, KEYS, FIELDS = tl.constexpr(ragged.ITEMS), tl.constexpr(ragged.KEYS), tl.constexpr(ragged.FIELDS)
# The bits of a key's offset in its tile that come from the thread, in a load and in a tensor core's result. Kept apart
# from those, the other bits are immediates. Together they pin a register for each key, and the largest tiles spill.
LOAD_BITS, MMA_BITS = tl.constexpr(0b1111), tl.constexpr(0b110)


@triton.jit
def between(offset, low, high, window, THREAD_BITS: tl.constexpr):
    """`low <= offset < high`. Without a window there is no lower bound."""
    own, shared = offset & ~THREAD_BITS, offset & THREAD_BITS
    inside = own < high - shared
    if window is not None:
        inside &= own >= low - shared
    return inside


@triton.jit
def visible(position, length, window, bias_keys, CAUSAL: tl.constexpr):
    """The first key that a query sees, and one past the last."""
    low = position * 0 if window is None else tl.maximum(position + 1 - window, 0)
    high = tl.minimum(position + 1, length) if CAUSAL else position * 0 + length
    if bias_keys is not None:
        high = tl.minimum(high, bias_keys)
    return low, high


@triton.jit
def split_keys(item, low, high, window, splits, shares, BLOCK_KEYS: tl.constexpr):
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
def own_part(item, shared_keys_ptr):
    """A one-token item's position and length once its group's keys are cut off, and the number of those."""
    position, length, shared = tl.load(item + POSITION), tl.load(item + LENGTH), 0
    if shared_keys_ptr is not None:
        shared = tl.where(length > 0, tl.load(shared_keys_ptr + tl.load(item + ROW), mask=length > 0), 0)
        position, length = position - shared, length - shared
    return position, length, shared


@triton.jit
def place_of(start, PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr):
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
def pages_of(table_ptr, start, high, PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr):
    """The pages of the tile at `start`. Those of keys that nobody sees may be garbage."""
    column, _ = place_of(start, PAGE, BLOCK_KEYS)
    return tl.load(table_ptr + column, mask=column < tl.cdiv(high, PAGE), other=0)


@triton.jit
def load_tile(head_ptr, page, slot, wanted, PAGE_ROWS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """(keys, BLOCK) of one head. What is not wanted is not read: it may be NaN, and 0 * NaN is NaN."""
    channel = tl.arange(0, BLOCK)[None, :]
    if SIZE < BLOCK:
        wanted = wanted & (channel < SIZE)
    rows = head_ptr + page.to(tl.int64) * (PAGE_ROWS * SIZE)
    return tl.load(rows + ((slot & LOAD_BITS) * SIZE + channel) + (slot & ~LOAD_BITS) * SIZE, mask=wanted, other=0.0)
