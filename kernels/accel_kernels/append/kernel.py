"""`rope_append` in Triton. A program takes a block of one token's query heads, or of its key and value heads."""
# ruff: noqa: ANN001, ANN201, ANN202

from typing import Any

import jax
import triton
import triton.language as tl

from accel_kernels import pool as pools
from accel_kernels import settings
from accel_kernels.append.options import Rotation
from accel_kernels.backend import Backend
from accel_kernels.eight_bit import encode, pool_view
from accel_kernels.launch import launch
from accel_kernels.pool import KVPool
from accel_kernels.ragged import RaggedBatch

SMALLEST_SCALE = tl.constexpr(pools.SMALLEST_SCALE)
PAGED = "k_pool_ptr", "v_pool_ptr", "k_token_scale_ptr", "v_token_scale_ptr"


@triton.jit
def _channels(START: tl.constexpr, STOP: tl.constexpr):
    """Channels from START to STOP as a row, padded to a power of two, and which of them are real."""
    channel = START + tl.arange(0, triton.next_power_of_2(STOP - START))[None, :]
    return channel, channel < STOP


@triton.jit
def _read(source, heads, START: tl.constexpr, STOP: tl.constexpr):
    channel, real = _channels(START, STOP)
    return tl.load(source + channel, mask=heads & real, other=0.0).to(tl.float32)


@triton.jit
def _normed(x, factor, weight_ptr, START: tl.constexpr, STOP: tl.constexpr):
    if weight_ptr is not None:
        x *= factor * _read(weight_ptr, True, START, STOP)
    return x


@triton.jit
def _own_scale(largest, token_scale_ptr, heads):
    """As `pool.scale_of`, from each head's largest magnitude. Stores it too."""
    scale = tl.maximum(largest * (1.0 / 127), SMALLEST_SCALE) + largest * 0  # int8 has no NaN, so the scale keeps it
    tl.store(token_scale_ptr, scale, mask=heads)
    return scale


@triton.jit
def _largest(x):
    return tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1, keep_dims=True)


@triton.jit
def _write(target, x, heads, scale, START: tl.constexpr, STOP: tl.constexpr):
    """`scale` is None, or for each head either a number or a pointer to one for each channel."""
    channel, real = _channels(START, STOP)
    if scale is None:
        stored = x.to(target.dtype.element_ty)
    elif scale.dtype.is_ptr():
        stored = encode(tl.div_rn(x, tl.load(scale + channel, mask=heads & real, other=1.0)), target.dtype.element_ty)
    else:
        stored = encode(tl.div_rn(x, tl.broadcast_to(scale, x.shape)), target.dtype.element_ty)
    tl.store(target + channel, stored, mask=heads & real)


@triton.jit
def _move(
    source, target, heads, weight_ptr, norm_eps, cos_ptr, sin_ptr, channel_scale_ptr, token_scale_ptr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Norms, rotates and stores heads. The mask `heads` and the pointers to data are columns, a row for each head."""
    factor = 1.0
    if weight_ptr is not None:
        whole = _read(source, heads, 0, SIZE)
        factor = tl.rsqrt(tl.sum(whole * whole, 1, keep_dims=True) * (1.0 / SIZE) + norm_eps)
    largest = tl.zeros(heads.shape, tl.float32)
    if PAIRS > 0:
        cos, sin = _read(cos_ptr, True, 0, PAIRS), _read(sin_ptr, True, 0, PAIRS)
        if INTERLEAVED:
            both = _normed(_read(source, heads, 0, 2 * PAIRS), factor, weight_ptr, 0, 2 * PAIRS)
            a, b = tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))
        else:
            a = _normed(_read(source, heads, 0, PAIRS), factor, weight_ptr, 0, PAIRS)
            b = _normed(_read(source, heads, PAIRS, 2 * PAIRS), factor, weight_ptr, PAIRS, 2 * PAIRS)
        a, b = a * cos - b * sin, a * sin + b * cos
        largest = tl.maximum(_largest(a), _largest(b))
    if 2 * PAIRS < SIZE:
        rest = _normed(_read(source, heads, 2 * PAIRS, SIZE), factor, weight_ptr, 2 * PAIRS, SIZE)
        largest = tl.maximum(largest, _largest(rest))

    scale = channel_scale_ptr if token_scale_ptr is None else _own_scale(largest, token_scale_ptr, heads)
    if PAIRS > 0 and INTERLEAVED:
        _write(target, tl.reshape(tl.join(a, b), both.shape), heads, scale, 0, 2 * PAIRS)
    elif PAIRS > 0:
        _write(target, a, heads, scale, 0, PAIRS)
        _write(target, b, heads, scale, PAIRS, 2 * PAIRS)
    if 2 * PAIRS < SIZE:
        _write(target, rest, heads, scale, 2 * PAIRS, SIZE)


@triton.jit
def rope_append(
    q_ptr, k_ptr, v_ptr,  # (T, ...) with rows of Q_STRIDE, K_STRIDE and V_STRIDE; all one array if packed
    k_pool_ptr, v_pool_ptr, k_token_scale_ptr, v_token_scale_ptr, k_scale_ptr, v_scale_ptr, layer_ptr,
    page_ptr, position_ptr, table_row_ptr,  # (T,)
    cos_ptr, sin_ptr, q_norm_ptr, k_norm_ptr,
    out_ptr,  # (T, HEADS, HEAD_DIM); None if the queries need no work
    layers, pages, table_rows, norm_eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, V_DIM: tl.constexpr, PAGE: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    K_OFFSET: tl.constexpr, V_OFFSET: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_HEADS: tl.constexpr, Q_BLOCKS: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, Q_BLOCKS + blocks of key/value heads)."""
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lane = tl.arange(0, BLOCK_HEADS)[:, None]
    if PAIRS > 0:
        table_row = tl.minimum(tl.maximum(tl.load(table_row_ptr + token), 0), table_rows - 1).to(tl.int64)
        cos_ptr += table_row * PAIRS
        sin_ptr += table_row * PAIRS

    if block < Q_BLOCKS:
        if out_ptr is not None:
            head = block * BLOCK_HEADS + lane
            _move(
                q_ptr + token * Q_STRIDE + head * HEAD_DIM, out_ptr + (token * HEADS + head) * HEAD_DIM, head < HEADS,
                q_norm_ptr, norm_eps, cos_ptr, sin_ptr, None, None, HEAD_DIM, PAIRS, INTERLEAVED,
            )  # fmt: skip
    elif k_ptr is not None:
        head = (block - Q_BLOCKS) * BLOCK_HEADS + lane
        layer, page = tl.minimum(tl.maximum(tl.load(layer_ptr), 0), layers - 1), tl.load(page_ptr + token)
        heads = (head < KV_HEADS) & (page >= 0) & (page < pages)
        slot = ((layer.to(tl.int64) * pages + page) * KV_HEADS + head) * PAGE + tl.load(position_ptr + token) % PAGE
        k_scale = None if k_scale_ptr is None else k_scale_ptr + (layer * KV_HEADS + head) * HEAD_DIM
        v_scale = None if v_scale_ptr is None else v_scale_ptr + (layer * KV_HEADS + head) * V_DIM
        k_token_scale = None if k_token_scale_ptr is None else k_token_scale_ptr + slot
        # Loaded before the keys are stored, so that both loads are in flight together.
        values = _read(v_ptr + token * V_STRIDE + V_OFFSET + head * V_DIM, heads, 0, V_DIM)
        _move(
            k_ptr + token * K_STRIDE + K_OFFSET + head * HEAD_DIM, k_pool_ptr + slot * HEAD_DIM, heads,
            k_norm_ptr, norm_eps, cos_ptr, sin_ptr, k_scale, k_token_scale, HEAD_DIM, PAIRS, INTERLEAVED,
        )  # fmt: skip
        if v_token_scale_ptr is not None:
            v_scale = _own_scale(_largest(values), v_token_scale_ptr + slot, heads)
        _write(v_pool_ptr + slot * V_DIM, values, heads, v_scale, 0, V_DIM)


def run(
    pool: KVPool, batch: RaggedBatch, qkv: Any, layer: jax.Array, rotation: Rotation, heads: int, backend: Backend
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """The queries, and `pool.paged` if there is anything to append."""
    q, k, v = qkv
    (layers, pages, kv_heads, page_size, head_dim), tokens, packed = pool.k.shape, len(q), q.ndim == 2
    if packed:
        k = v = q
    appends, queries = k is not None, packed or rotation.cos is not None or rotation.q_norm is not None
    if not (appends or queries):
        return q, ()

    # The token count is not part of the shape class: a token's bits must not depend on the size of its batch.
    tiles = settings.lookup("rope_append", head_dim=max(head_dim, pool.v.shape[4]))
    q_blocks = triton.cdiv(heads, tiles["block_heads"]) * queries
    table_rows, pairs = (1, 0) if rotation.cos is None else rotation.cos.shape
    paged = dict(zip(PAGED, pool.paged if appends else (), strict=False))
    written = launch(
        rope_append,
        (tokens, q_blocks + triton.cdiv(kv_heads, tiles["block_heads"]) * appends),
        backend,
        tiles,
        in_place=list(paged),
        view=pool_view(pool),
        q_ptr=q,
        k_ptr=k,
        v_ptr=v,
        **dict.fromkeys(PAGED) | paged,
        k_scale_ptr=pool.channel_scales[0],
        v_scale_ptr=pool.channel_scales[1],
        layer_ptr=layer,
        page_ptr=batch.pages,
        position_ptr=batch.positions,
        table_row_ptr=rotation.positions,
        cos_ptr=rotation.cos,
        sin_ptr=rotation.sin,
        q_norm_ptr=rotation.q_norm,
        k_norm_ptr=rotation.k_norm,
        out_ptr=jax.ShapeDtypeStruct((tokens, heads, head_dim), q.dtype) if queries else None,
        layers=layers,
        pages=pages,
        table_rows=table_rows,
        norm_eps=rotation.norm_eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        V_DIM=pool.v.shape[4],
        PAGE=page_size,
        Q_STRIDE=q.size // tokens,
        K_STRIDE=0 if k is None else k.size // tokens,
        V_STRIDE=0 if v is None else v.size // tokens,
        K_OFFSET=heads * head_dim * packed,
        V_OFFSET=(heads + kv_heads) * head_dim * packed,
        PAIRS=pairs,
        INTERLEAVED=rotation.interleaved,
        BLOCK_HEADS=tiles["block_heads"],
        Q_BLOCKS=q_blocks,
    )
    return written[-1] if queries else q, written[: len(paged)]
