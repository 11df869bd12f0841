"""Token log-probabilities as a matrix product whose tiles are reduced in registers and never stored."""

# ruff: noqa: ANN001, ANN201
import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from accel_kernels.backend import Backend
from accel_kernels.launch import launch
from accel_kernels.logprobs import xla
from accel_kernels.logprobs.reference import Head, TokenLogprobs
from accel_kernels.settings import lookup

LOWEST = tl.constexpr(xla.LOWEST)


@triton.jit
def reduce_logits(
    hidden_ptr, weight_ptr, bias_ptr, tokens_ptr, peaks_ptr, sums_ptr, best_ptr, chosen_ptr, rows,
    WIDTH: tl.constexpr, VOCABULARY: tl.constexpr, VOCABULARY_AXIS: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One part for `xla.merge`. Grid: (row tiles, vocabulary tiles), so neighbours share a weight tile in L2."""
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    ids = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    live, known = m < rows, ids < VOCABULARY
    k = tl.arange(0, BLOCK_K)
    hidden_ptr += m.to(tl.int64)[:, None] * WIDTH + k[None, :]
    if VOCABULARY_AXIS == 0:
        weight_ptr += ids.to(tl.int64) * WIDTH + k[:, None]
    else:
        weight_ptr += k.to(tl.int64)[:, None] * VOCABULARY + ids

    logits = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, WIDTH, BLOCK_K):
        inside = k < WIDTH - start
        hidden = tl.load(hidden_ptr, mask=live[:, None] & inside[None, :], other=0.0)
        weight = tl.load(weight_ptr, mask=inside[:, None] & known, other=0.0)
        logits = tl.dot(hidden, weight, logits, input_precision="ieee")
        hidden_ptr += BLOCK_K
        weight_ptr += BLOCK_K * (VOCABULARY if VOCABULARY_AXIS == 1 else 1)

    if bias_ptr is not None:
        logits += tl.load(bias_ptr + ids, mask=known, other=0.0).to(tl.float32)
    if SOFTCAP is not None:
        logits = SOFTCAP * (2 * tl.sigmoid(logits * (2 / SOFTCAP)) - 1)  # a tanh that cannot overflow
    logits = tl.where(known, logits, float("-inf"))

    tokens = tl.load(tokens_ptr + m, mask=live, other=-1)
    peak = tl.maximum(tl.max(logits, 1), LOWEST)
    part = tl.program_id(1).to(tl.int64) * rows + m
    tl.store(peaks_ptr + part, peak, mask=live)
    tl.store(best_ptr + part, tl.min(tl.where(logits < peak[:, None], VOCABULARY - 1, ids), 1), mask=live)
    tl.store(chosen_ptr + part, tl.max(tl.where(ids == tokens[:, None], logits, float("-inf")), 1), mask=live)
    tl.store(sums_ptr + part, tl.sum(tl.exp(logits - peak[:, None]), 1), mask=live)


@functools.partial(jax.jit, static_argnames="backend")
def token_logprobs(hidden: jax.Array, tokens: jax.Array, head: Head, *, backend: Backend) -> TokenLogprobs:
    (rows, width), vocabulary = hidden.shape, head.vocabulary
    tiles = lookup(
        "token_logprobs", rows=min(max(triton.next_power_of_2(rows), 16), 128), itemsize=hidden.dtype.itemsize
    )
    grid = triton.cdiv(rows, tiles["block_m"]), triton.cdiv(vocabulary, tiles["block_n"])
    part = jax.ShapeDtypeStruct((grid[1], rows), jnp.float32)
    parts = launch(
        reduce_logits,
        grid,
        backend,
        tiles,
        hidden_ptr=hidden,
        weight_ptr=head.weight,
        bias_ptr=head.bias,
        tokens_ptr=tokens,
        peaks_ptr=part,
        sums_ptr=part,
        best_ptr=jax.ShapeDtypeStruct(part.shape, jnp.int32),
        chosen_ptr=part,
        rows=rows,
        WIDTH=width,
        VOCABULARY=vocabulary,
        VOCABULARY_AXIS=head.vocabulary_axis,
        SOFTCAP=head.softcap,
        BLOCK_M=tiles["block_m"],
        BLOCK_N=tiles["block_n"],
        BLOCK_K=tiles["block_k"],
    )
    return xla.merge(*parts)
