"""One suite for every implementation of the recurrent kernels, against loops in float64 NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import causal_conv, linear_attention, state_batch
from tests.kernels.paged_cases import LAYER, LAYERS, TOLERANCE, every_backend, rounded, wide

ROWS, PADDING = 8, 3
# (tokens, source, target, copy): in place, idle, from zeros with a copy, from a saved state, and one token with a copy.
MIXED = [(1, 0, 0, -1), (0, 1, 1, -1), (37, -1, 2, 6), (2, 7, 3, -1), (1, 4, 4, 5)]
DECODING = [(1, 0, 0, -1), (0, 1, 1, -1), (1, -1, 2, 6), (1, 7, 3, -1)]


def batch_of(sequences):
    counts, *rows = np.array(sequences, np.int32).T
    return state_batch(counts, *rows, num_tokens=int(counts.sum()) + PADDING, num_rows=ROWS, decoding=counts.max() == 1)


def assert_steps(found, sequences, states, step, dtype):
    """`step(state, token)` gives the next state and the token's output."""
    after, outputs = wide(states), []
    for count, source, *targets in sequences:
        state = wide(states[LAYER, source]) * (source >= 0)
        for _ in range(count):
            state, output = step(state, len(outputs))
            outputs.append(output)
        after[LAYER, [row for row in targets if row >= 0 and count]] = state
    outputs += [0 * outputs[0]] * PADDING
    assert found[0].dtype == dtype
    np.testing.assert_allclose(wide(found[0]), outputs, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    np.testing.assert_allclose(found[1], after, atol=TOLERANCE["float32"], rtol=TOLERANCE["float32"])


def check(backend, sequences=MIXED, heads=(2, 2, 4), sizes=(16, 8), decay=1, beta=True, dtype="float32", **options):
    rng, batch, (keys, values) = np.random.default_rng(0), batch_of(sequences), sizes
    q, k = (rounded(rng.normal(size=(batch.num_tokens, n, keys)) * keys**-0.5, dtype) for n in heads[:2])
    v = rounded(rng.normal(size=(batch.num_tokens, heads[2], values)), dtype)
    logs = -rng.exponential(0.3, (*v.shape[:2], decay)).astype(np.float32) if decay else None
    rates = rng.uniform(0, 1, v.shape[:2]).astype(np.float32) if beta else None
    states = rng.normal(size=(LAYERS, ROWS, heads[2], *sizes)).astype(np.float32)

    def step(state, t):
        key, value = np.repeat(wide(k[t]), heads[2] // heads[1], 0), wide(v[t])
        state = state * np.exp(wide(logs[t]))[..., None] if decay else state
        if beta:
            value = rates[t][:, None] * (value - np.einsum("nk,nkv->nv", key, state))
        state = state + np.einsum("nk,nv->nkv", key, value)
        query, read = (np.repeat(x, max(heads) // len(x), 0) for x in (wide(q[t]), state))
        return state, 0.7 * np.einsum("nk,nkv->nv", query, read)

    arguments = q, k, v, jnp.asarray(states), batch, logs, rates
    found = linear_attention(*arguments, layer=LAYER, scale=0.7, backend=backend, **options)
    assert_steps(found, sequences, states, step, dtype)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"sequences": DECODING, "sizes": (24, 40), "dtype": "float16"},
        {"decay": 0, "beta": False, "heads": (4, 1, 2)},
        {"decay": 16, "heads": (2, 2, 2)},
        {"decay": 0, "heads": (1, 1, 1), "deterministic": True},
        {"beta": False, "heads": (1, 1, 3), "sizes": (6, 19)},
    ],
    ids=str,
)
@every_backend
def test_linear_attention_matches_numpy(backend, case):
    check(backend, **case)


def check_conv(backend, sequences=MIXED, channels=70, taps=4, dilation=1, silu=True, dtype="float32"):
    rng, batch = np.random.default_rng(1), batch_of(sequences)
    x, weight, bias = (
        rounded(rng.normal(size=s), dtype) for s in ((batch.num_tokens, channels), (channels, taps), channels)
    )
    states = rng.normal(size=(LAYERS, ROWS, (taps - 1) * dilation, channels)).astype(np.float32)

    def step(state, t):
        window = np.vstack([state, wide(x[t])])
        out = (window[::dilation] * wide(weight).T).sum(0) + wide(bias) * silu
        return window[1:], out / (1 + np.exp(-out)) if silu else out

    options = {"layer": LAYER, "dilation": dilation, "silu": silu, "backend": backend}
    found = causal_conv(x, weight, jnp.asarray(states), batch, bias if silu else None, **options)
    assert_steps(found, sequences, states, step, dtype)


@pytest.mark.parametrize(
    "case",
    [{}, {"sequences": DECODING, "taps": 2, "dtype": "float16"}, {"taps": 3, "dilation": 2, "silu": False}],
    ids=str,
)
@every_backend
def test_convolution_matches_numpy(backend, case):
    check_conv(backend, **case)


@every_backend
def test_a_sequence_whose_rows_do_not_exist_is_left_out(backend):
    batch = state_batch([2, 2, 2], [0, 9, 0], [9, 1, -1], num_tokens=6, num_rows=2)
    x, states = np.ones((6, 4), np.float32), np.ones((1, 2, 1, 4), np.float32)
    out, after = causal_conv(3 * x, np.ones((4, 2), np.float32), jnp.asarray(states), batch, layer=0, backend=backend)
    assert not np.any(out)
    np.testing.assert_array_equal(after, states)
