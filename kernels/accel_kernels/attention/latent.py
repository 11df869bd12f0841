"""`latent_attention` as a Triton kernel. A tile of latents is read once, and serves as keys and as values."""

# ruff: noqa: ANN001, ANN201
import jax
import triton
import triton.language as tl

from accel_kernels.attention.keys import FIELDS, LENGTH, POSITION, SEQUENCE, load_tile, pages_of, place_of, visible
from accel_kernels.attention.options import FLOOR, Options, product_dtype
from accel_kernels.backend import Backend
from accel_kernels.launch import launch
from accel_kernels.pool import KVPool
from accel_kernels.ragged import RaggedBatch
from accel_kernels.settings import lookup

LOWEST = tl.constexpr(FLOOR)


@triton.jit
def attend_to_latents(
    q_ptr, k_ptr, v_ptr, table_ptr, work_ptr, layer_ptr, out_ptr, scale, window, pages, columns,
    HEADS: tl.constexpr, ROTARY: tl.constexpr, LATENT: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_L: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, blocks of heads). The heads of one token are the rows of both products."""
    token = tl.program_id(0)
    work_ptr += token * FIELDS
    low, high = visible(tl.load(work_ptr + POSITION), tl.load(work_ptr + LENGTH), window, None, True)
    table_ptr += tl.load(work_ptr + SEQUENCE).to(tl.int64) * columns
    first_row = tl.load(layer_ptr).to(tl.int64) * pages * PAGE

    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    row, r, c = token.to(tl.int64) * HEADS + head, tl.arange(0, BLOCK_R)[None, :], tl.arange(0, BLOCK_L)[None, :]
    q_ptr += row * (ROTARY + LATENT)
    q_rotary = tl.load(q_ptr + r, mask=(head < HEADS) & (r < ROTARY), other=0.0)
    q_latent = tl.load(q_ptr + ROTARY + c, mask=(head < HEADS) & (c < LATENT), other=0.0)

    peak, total = tl.full([BLOCK_HEADS], LOWEST, tl.float32), tl.zeros([BLOCK_HEADS], tl.float32)
    weighted = tl.zeros([BLOCK_HEADS, BLOCK_L], tl.float32)
    for tile in range(low // BLOCK_KEYS, tl.cdiv(high, BLOCK_KEYS)):
        start = tile * BLOCK_KEYS
        key = start + tl.arange(0, BLOCK_KEYS)
        seen = (key >= low) & (key < high)
        page = pages_of(table_ptr, start, high, PAGE, BLOCK_KEYS)
        _, slot = place_of(start, PAGE, BLOCK_KEYS)
        rotary = load_tile(k_ptr + first_row * ROTARY, page, slot, seen[:, None], PAGE, ROTARY, BLOCK_R)
        latent = load_tile(v_ptr + first_row * LATENT, page, slot, seen[:, None], PAGE, LATENT, BLOCK_L)
        rotary, latent = rotary.to(q_latent.dtype), latent.to(q_latent.dtype)
        scores = tl.dot(q_rotary, tl.trans(rotary), input_precision="tf32x3")
        scores = tl.dot(q_latent, tl.trans(latent), scores, input_precision="tf32x3")
        scores = tl.where(seen[None, :], scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        weighted = tl.dot(weights.to(latent.dtype), latent, weighted * decay[:, None], input_precision="tf32x3")
        peak, total = higher, total * decay + tl.sum(weights, 1)
    out = weighted / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out_ptr + row * LATENT + c, out, mask=(head < HEADS) & (c < LATENT))


def attend(
    q: jax.Array, pool: KVPool, batch: RaggedBatch, layer: jax.Array, options: Options, backend: Backend
) -> tuple[jax.Array, None]:
    (tokens, heads, _), rotary, latent = q.shape, pool.k.shape[4], pool.v.shape[4]
    dtype = product_dtype(q, pool)
    tiles = lookup("latent_attention", itemsize=dtype.itemsize)
    (out,) = launch(
        attend_to_latents,
        (tokens, triton.cdiv(heads, tiles["block_heads"])),
        backend,
        tiles,
        q_ptr=q.astype(dtype),
        k_ptr=pool.k,
        v_ptr=pool.v,
        table_ptr=batch.block_table,
        work_ptr=batch.tokens,
        layer_ptr=layer.clip(0, len(pool.k) - 1),
        out_ptr=jax.ShapeDtypeStruct((tokens, heads, latent), q.dtype),
        scale=options.scale,
        window=options.window,
        pages=pool.k.shape[1],
        columns=batch.block_table.shape[1],
        HEADS=heads,
        ROTARY=rotary,
        LATENT=latent,
        PAGE=pool.page_size,
        BLOCK_HEADS=tiles["block_heads"],
        BLOCK_KEYS=tiles["block_keys"],
        BLOCK_R=max(triton.next_power_of_2(rotary), 16),
        BLOCK_L=max(triton.next_power_of_2(latent), 16),
    )
    return out, None
