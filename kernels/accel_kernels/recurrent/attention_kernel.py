"""Linear attention as two Triton kernels. A program keeps some columns of one head's state in its registers.

`step_tokens` takes a token at a time. `step_chunks` takes a prompt a chunk at a time, in matrix products: with G the
decay from one token of the chunk to a later one, the changes U that its tokens write solve
`(I + beta * strictly_lower(G * K @ K.T)) @ U = beta * (V - exp(decay so far) * K @ S)`.
"""

# ruff: noqa: ANN001, ANN201, ANN202
from typing import Any

import jax
import triton
import triton.language as tl

from accel_kernels.backend import Backend
from accel_kernels.launch import launch
from accel_kernels.recurrent.batch import StateBatch
from accel_kernels.recurrent.conv_kernel import COUNT, FIELDS, START, read_state, write_state
from accel_kernels.settings import lookup

FORGOTTEN = tl.constexpr(-100.0)  # a decay whose exp is 0; a lower one would only cost its running sum precision


@triton.jit
def _head(pointer, token, head, OWN_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Where the part for `head`, one of HEADS, begins in a (tokens, OWN_HEADS, SIZE) array."""
    return pointer + (token * OWN_HEADS + head // (HEADS // OWN_HEADS)) * SIZE


@triton.jit
def _vector(pointer, index, SIZE: tl.constexpr):
    """Loads a float32 vector with one axis. Loaded as a row or a column, it makes Triton transpose the state."""
    return tl.load(pointer + index, mask=index < SIZE, other=0.0).to(tl.float32)


@triton.jit
def step_tokens(
    q_ptr, k_ptr, v_ptr, decay_ptr, beta_ptr, work_ptr, layer_ptr, states_ptr, out_ptr, scale, rows, most,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HEADS: tl.constexpr, QUERIES: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, DECAYS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of columns, heads, sequences). It leaves out a sequence of over `most` tokens."""
    ROW: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    work_ptr += tl.program_id(2) * FIELDS
    count = tl.load(work_ptr + COUNT)
    if (count > 0) & (count <= most):
        head, start = tl.program_id(1), tl.load(work_ptr + START).to(tl.int64)
        i, j = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
        place, exists = (head * KEY_DIM + i[:, None]) * VALUE_DIM + j, (i[:, None] < KEY_DIM) & (j < VALUE_DIM)
        layer = states_ptr + tl.load(layer_ptr).to(tl.int64) * rows * ROW + place
        state = read_state(layer, work_ptr, exists, ROW)
        for offset in range(count):
            token = start + offset
            own = token * HEADS + head
            k = _vector(_head(k_ptr, token, head, K_HEADS, HEADS, KEY_DIM), i, KEY_DIM)[:, None]
            change = _vector(v_ptr + own * VALUE_DIM, j, VALUE_DIM)
            if decay_ptr is not None:
                state *= tl.exp(_vector(decay_ptr + own * DECAYS, i % DECAYS, DECAYS))[:, None]
            if beta_ptr is not None:
                change = tl.load(beta_ptr + own).to(tl.float32) * (change - tl.sum(k * state, 0))
            state += k * change[None, :]
            for query in tl.static_range(QUERIES):
                q_row = _head(q_ptr, token, head * QUERIES + query, Q_HEADS, HEADS * QUERIES, KEY_DIM)
                out = tl.sum(_vector(q_row, i, KEY_DIM)[:, None] * state, 0)
                tl.store(out_ptr + (own * QUERIES + query) * VALUE_DIM + j, out * scale, mask=j < VALUE_DIM)
        write_state(layer, work_ptr, state, exists, ROW)


@triton.jit
def _invert(triangle, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of I + `triangle`, whose diagonal is zero. Each level doubles the blocks that are done."""
    a, b = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(a == b, 1.0, tl.where((a ^ b) == 1, -triangle, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((a ^ b) >> level == 1, triangle, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def step_chunks(
    q_ptr, k_ptr, v_ptr, decay_ptr, beta_ptr, work_ptr, layer_ptr, states_ptr, out_ptr, scale, rows, most,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HEADS: tl.constexpr, QUERIES: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """As `step_tokens`, for the sequences that it leaves out. The state, the values and the output are transposed."""
    ROW: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    CHUNK: tl.constexpr = 1 << LEVELS
    work_ptr += tl.program_id(2) * FIELDS
    count = tl.load(work_ptr + COUNT)
    if count > most:
        head, start, t = tl.program_id(1), tl.load(work_ptr + START).to(tl.int64), tl.arange(0, CHUNK)
        i, j = tl.arange(0, BLOCK_K)[None, :], tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
        is_key, is_value = i < KEY_DIM, j < VALUE_DIM
        layer = states_ptr + tl.load(layer_ptr).to(tl.int64) * rows * ROW + (head * KEY_DIM + i) * VALUE_DIM + j
        state = read_state(layer, work_ptr, is_key & is_value, ROW)
        for first in range(0, count, CHUNK):
            live, token = first + t < count, start + first + t
            own, keys, values = token * HEADS + head, live[:, None] & is_key, live[None, :] & is_value
            k_rows = _head(k_ptr, token[:, None], head, K_HEADS, HEADS, KEY_DIM)
            k = tl.load(k_rows + i, mask=keys, other=0.0).to(tl.float32)
            change = tl.load(v_ptr + own[None, :] * VALUE_DIM + j, mask=values, other=0.0).to(tl.float32)
            decay = tl.zeros([CHUNK], tl.float32)
            if decay_ptr is not None:
                decay = tl.load(decay_ptr + own, mask=live, other=0.0).to(tl.float32)
                decay = tl.where(decay < FORGOTTEN, FORGOTTEN, decay)
            so_far = tl.cumsum(decay, 0)
            kept, whole = tl.exp(so_far)[None, :], tl.sum(tl.where(t == CHUNK - 1, so_far, 0.0))
            between = tl.where(t[:, None] <= t[None, :], tl.exp(so_far[None, :] - so_far[:, None]), 0.0)

            if beta_ptr is not None:
                beta = tl.load(beta_ptr + own, mask=live, other=0.0).to(tl.float32)[None, :]
                overlap = beta * between * tl.dot(k, tl.trans(k), input_precision=PRECISION)
                inverse = _invert(tl.where(t[:, None] < t[None, :], overlap, 0.0), LEVELS, PRECISION)
                change = beta * (change - kept * tl.dot(state, tl.trans(k), input_precision=PRECISION))
                change = tl.dot(change, inverse, input_precision=PRECISION)
            for query in tl.static_range(QUERIES):
                q_rows = _head(q_ptr, token[:, None], head * QUERIES + query, Q_HEADS, HEADS * QUERIES, KEY_DIM)
                q = tl.trans(tl.load(q_rows + i, mask=keys, other=0.0).to(tl.float32))
                scores = between * tl.dot(k, q, input_precision=PRECISION)
                out = kept * tl.dot(state, q, input_precision=PRECISION)
                out = tl.dot(change, scores, out, input_precision=PRECISION)
                tl.store(out_ptr + (own[None, :] * QUERIES + query) * VALUE_DIM + j, out * scale, mask=values)
            change *= tl.exp(whole - so_far)[None, :]
            state = tl.dot(change, k, state * tl.exp(whole), input_precision=PRECISION)
        write_state(layer, work_ptr, state, is_key & is_value, ROW)


def linear_attention(
    states: jax.Array,
    batch: StateBatch,
    layer: jax.Array,
    *inputs: Any,
    scale: float,
    deterministic: bool,
    allow_tf32: bool,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    q, k, _, decay, _ = inputs
    heads, key_dim, value_dim = states.shape[2:]
    decays = 1 if decay is None else decay.shape[2]
    in_chunks = not (batch.decoding or deterministic or decays > 1)
    arguments: dict[str, Any] = dict(zip(("q_ptr", "k_ptr", "v_ptr", "decay_ptr", "beta_ptr"), inputs, strict=True))
    arguments |= {
        "work_ptr": batch.work,
        "layer_ptr": layer,
        "scale": scale,
        "rows": batch.num_rows,
        "most": 1 if in_chunks else batch.num_tokens,
        "Q_HEADS": q.shape[1],
        "K_HEADS": k.shape[1],
        "HEADS": heads,
        "QUERIES": max(q.shape[1] // heads, 1),
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "BLOCK_K": max(triton.next_power_of_2(key_dim), 16),
    }

    def run(kernel: Any, tiles: Any, **own: Any) -> tuple[jax.Array, ...]:
        block = min(tiles["block_values"], max(triton.next_power_of_2(value_dim), 16))
        grid = triton.cdiv(value_dim, block), heads, len(batch.work)
        in_place = [name for name in ("states_ptr", "out_ptr") if isinstance(own[name], jax.Array)]
        return launch(kernel, grid, backend, tiles, in_place=in_place, **arguments, **own, BLOCK_V=block)

    fresh = jax.ShapeDtypeStruct((len(q), heads * arguments["QUERIES"], value_dim), q.dtype)
    tiles = lookup("linear_attention_decode", key_dim=key_dim)
    states, out = run(step_tokens, tiles, states_ptr=states, out_ptr=fresh, DECAYS=decays)
    if in_chunks:
        tiles = lookup("linear_attention_prefill", key_dim=key_dim)
        form = {"LEVELS": tiles["block_tokens"].bit_length() - 1, "PRECISION": "tf32" if allow_tf32 else "tf32x3"}
        states, out = run(step_chunks, tiles, states_ptr=states, out_ptr=out, **form)
    return out, states
