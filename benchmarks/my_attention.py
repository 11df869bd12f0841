"""A plain Triton kernel for decode attention, entered beside accel's. Copy it to begin one of your own.

    cd benchmarks
    accel bench kernels --shape paged_attention:model=llama-3.1-8b,batch=1/8/32,context=512/4096 \
        --impl my_attention:attend --impl auto --plot mine.png

Without a GPU it is interpreted and checked, so use small sizes; `--static` shows what it compiles to.
"""

# ruff: noqa: ANN001, ANN201
import jax
import triton
import triton.language as tl

from accel_kernels import KVPool, RaggedBatch
from accel_kernels.backend import gpu
from accel_kernels.launch import launch


@triton.jit
def decode(
    q_ptr, k_ptr, v_ptr, table_ptr, sequence_ptr, position_ptr, out_ptr, first_page, columns, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, key/value heads). A program takes one token's group of query heads, a page at a time."""
    token, kv_head = tl.program_id(0), tl.program_id(1)
    row, slot, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, PAGE), tl.arange(0, SIZE)[None, :]
    place = ((token * KV_HEADS + kv_head) * GROUP + row) * SIZE + channel
    q = tl.load(q_ptr + place, mask=row < GROUP, other=0.0)
    table_ptr += tl.load(sequence_ptr + token) * columns
    length = tl.load(position_ptr + token) + 1

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, SIZE], tl.float32)
    for column in range(tl.cdiv(length, PAGE)):
        page = first_page + tl.load(table_ptr + column).to(tl.int64)
        offsets = ((page * KV_HEADS + kv_head) * PAGE + slot[:, None]) * SIZE + channel
        is_written = column * PAGE + slot < length
        k = tl.load(k_ptr + offsets, mask=is_written[:, None], other=0.0)
        v = tl.load(v_ptr + offsets, mask=is_written[:, None], other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(is_written[None, :], scores, float("-inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp(peak - top), tl.exp(scores - top[:, None])
        peak, total = top, total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
    tl.store(out_ptr + place, weighted / total[:, None], mask=row < GROUP)


def attend(q: jax.Array, pool: KVPool, batch: RaggedBatch, *, layer: int) -> jax.Array:
    """Takes the arguments of `paged_attention`. Head and page sizes must be powers of two, 16 or more."""
    (tokens, heads, size), (_, pages, kv_heads, page_size, _) = q.shape, pool.k.shape
    (out,) = launch(
        decode,
        (tokens, kv_heads),
        "triton" if gpu() else "interpret",
        view=dict.fromkeys(("k_ptr", "v_ptr"), pool.dtype),  # a CPU holds bfloat16 as its bits
        q_ptr=q,
        k_ptr=pool.k,
        v_ptr=pool.v,
        table_ptr=batch.block_table,
        sequence_ptr=batch.sequence,
        position_ptr=batch.positions,
        out_ptr=jax.ShapeDtypeStruct(q.shape, q.dtype),
        first_page=layer * pages,
        columns=batch.block_table.shape[1],
        scale=size**-0.5,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        SIZE=size,
        PAGE=page_size,
        ROWS=max(triton.next_power_of_2(heads // kv_heads), 16),
    )
    return out
