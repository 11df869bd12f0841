"""One suite for every implementation of `packed_attention`, against NumPy on each sequence alone."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import packed_attention
from tests.kernels.paged_cases import TOLERANCE, every_backend, rounded, wide


def operands(lengths, heads, head_dim, dtype="float32", padding=3):
    qkv = np.random.default_rng(0).normal(size=(sum(lengths) + padding, 3, heads, head_dim))
    return rounded(qkv, dtype), np.cumsum([0, *lengths], dtype=np.int32)


def expected(qkv, starts, scale, bias):
    out = np.zeros(qkv[:, 0].shape)
    for start, end in itertools.pairwise(starts):
        q, k, v = wide(qkv[start:end]).transpose(1, 2, 0, 3)
        scores = q @ k.swapaxes(1, 2) * scale
        if bias is not None:
            distances = np.subtract.outer(np.arange(end - start), np.arange(end - start))
            scores += bias.take(distances + bias.shape[1] // 2, axis=1, mode="clip")
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        out[start:end] = (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1)
    return out


def check(backend, lengths=(70, 0, 1, 9), heads=2, head_dim=32, dtype="float32", bias=None, scale=None):
    qkv, starts = operands(lengths, heads, head_dim, dtype)
    out = packed_attention(qkv, starts, scale=scale, bias=bias, backend=backend)
    assert out.dtype == dtype
    np.testing.assert_allclose(wide(out), expected(qkv, starts, scale or head_dim**-0.5, bias), atol=TOLERANCE[dtype])


def by_distance(heads, reach):
    return np.random.default_rng(1).normal(size=(heads, 2 * reach + 1)).astype(np.float32)


@pytest.mark.parametrize(("head_dim", "dtype"), [(32, "float32"), (26, "float16"), (64, "bfloat16")])
@every_backend
def test_matches_numpy(backend, head_dim, dtype):
    check(backend, head_dim=head_dim, dtype=dtype)


@every_backend
def test_a_bias_by_head_and_distance(backend):
    check(backend, lengths=(5, 40), heads=3, head_dim=16, bias=by_distance(3, 7), scale=0.5)


@every_backend
def test_a_window_hides_whole_blocks_of_keys(backend):
    window = np.float32([[-1e30, 0, 0, 0, 0, 0, -1e30]])
    check(backend, lengths=(2, 140), heads=1, head_dim=16, bias=window)


@pytest.mark.parametrize("backend", ["xla", *["native"] * (jax.default_backend() == "cpu")])
def test_a_long_sequence_is_cut_into_items_and_blocks(backend):
    check(backend, lengths=(3, 801, 17), head_dim=20, bias=by_distance(2, 500))


@every_backend
def test_what_is_not_finite_stays_in_its_own_sequence(backend):
    qkv, starts = operands((5, 6, 7), 1, 16)
    before = np.asarray(packed_attention(qkv, starts, backend=backend))
    qkv[8] = qkv[18:] = np.nan
    after = np.array(packed_attention(qkv, starts, backend=backend))
    assert np.isnan(after[5:11]).all()
    after[5:11] = before[5:11]
    np.testing.assert_array_equal(after, before)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="works on CPU buffers")
def test_on_a_cpu_a_sequences_bits_do_not_depend_on_its_neighbours():
    qkv, starts = operands((13, 150, 4), 2, 32)
    alone = packed_attention(qkv[13:163], np.int32([0, 150]), backend="native")
    np.testing.assert_array_equal(packed_attention(qkv, starts, backend="native")[13:163], alone)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qkv": jnp.ones((4, 2, 1, 8))}, "qkv must have shape"),
        ({"qkv": jnp.ones((4, 3, 1, 512))}, "at most 256"),
        ({"bias": jnp.ones((2, 4))}, "odd number"),
        ({"bias": jnp.ones((3, 5))}, "bias must have shape"),
        ({"scale": 0}, "scale must be"),
    ],
)
def test_wrong_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        packed_attention(**{"qkv": jnp.ones((4, 3, 2, 8)), "starts": np.int32([0, 4])} | changes)
