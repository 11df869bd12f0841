"""`packed_attention` as a Triton kernel. A program has a tile of rows, and takes the sequences in it one by one."""

# ruff: noqa: ANN001, ANN201
import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from accel_kernels.backend import Backend
from accel_kernels.launch import launch
from accel_kernels.packed.reference import owners
from accel_kernels.settings import lookup

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def attend_within_sequences(
    qkv_ptr, starts_ptr, first_ptr, last_ptr, bias_ptr, out_ptr, tokens, scale,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BIAS_HEADS: tl.constexpr, REACH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    """Grid: (row tiles, heads). `first_ptr` and `last_ptr` hold the first and last sequence of each tile."""
    tile, head = tl.program_id(0), tl.program_id(1)
    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = tl.arange(0, BLOCK_H)[None, :]
    width = HEADS * HEAD_DIM
    qkv_ptr += head * HEAD_DIM + channels
    exists = (rows[:, None] < tokens) & (channels < HEAD_DIM)
    q = tl.load(qkv_ptr + rows.to(tl.int64)[:, None] * (3 * width), mask=exists, other=0.0)
    out_ptr += rows.to(tl.int64)[:, None] * width + head * HEAD_DIM + channels

    done = tile * BLOCK_M  # the rows before it have been written
    for sequence in range(tl.load(first_ptr + tile), tl.load(last_ptr + tile) + 1):
        start, end = tl.load(starts_ptr + sequence), tl.load(starts_ptr + sequence + 1)
        peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
        total = tl.zeros([BLOCK_M], tl.float32)
        weighted = tl.zeros([BLOCK_M, BLOCK_H], tl.float32)
        for key in range(start, end, BLOCK_N):
            columns = key + tl.arange(0, BLOCK_N)
            inside = (columns[:, None] < end) & (channels < HEAD_DIM)
            keys_ptr = qkv_ptr + columns.to(tl.int64)[:, None] * (3 * width) + width
            k = tl.load(keys_ptr, mask=inside, other=0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
            if bias_ptr is not None:
                distances = tl.minimum(tl.maximum(rows[:, None] - columns[None, :], -REACH), REACH)
                scores += tl.load(bias_ptr + head % BIAS_HEADS * (2 * REACH + 1) + REACH + distances) * LOG2_E
            scores = tl.where(columns[None, :] < end, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            v = tl.load(keys_ptr + width, mask=inside, other=0.0)
            weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
            total = total * decay + tl.sum(weights, 1)
            peak = higher
        own = (rows >= start) & (rows < end)
        tl.store(out_ptr, weighted / tl.where(total == 0, 1.0, total)[:, None], mask=exists & own[:, None])
        done = end
    tl.store(out_ptr, tl.zeros([BLOCK_M, BLOCK_H], tl.float32), mask=exists & (rows[:, None] >= done))


def attend(qkv: jax.Array, starts: jax.Array, bias: jax.Array | None, scale: float, backend: Backend) -> jax.Array:
    tokens, _, heads, head_dim = qkv.shape
    block_h = max(triton.next_power_of_2(head_dim), 16)
    tiles = lookup("packed_attention", head_dim=block_h, itemsize=qkv.dtype.itemsize)
    firsts = jnp.arange(0, tokens, tiles["block_m"])
    lasts = jnp.minimum(firsts + tiles["block_m"], starts[-1]) - 1
    return launch(
        attend_within_sequences,
        (len(firsts), heads),
        backend,
        tiles,
        qkv_ptr=qkv,
        starts_ptr=starts,
        first_ptr=owners(starts, firsts),
        last_ptr=jnp.where(lasts < firsts, -1, owners(starts, lasts)),
        bias_ptr=bias,
        out_ptr=jax.ShapeDtypeStruct((tokens, heads, head_dim), qkv.dtype),
        tokens=tokens,
        scale=scale,
        HEADS=heads,
        HEAD_DIM=head_dim,
        BIAS_HEADS=1 if bias is None else len(bias),
        REACH=0 if bias is None else bias.shape[1] // 2,
        BLOCK_M=tiles["block_m"],
        BLOCK_N=tiles["block_n"],
        BLOCK_H=block_h,
    )[0]
