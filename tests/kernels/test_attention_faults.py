"""Faults that other attention kernels shipped, each shrunk to a small input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import KVPool, make_pool, paged_attention, ragged_batch, rope_append
from tests.kernels.paged_cases import KERNELS, LAYER, TOLERANCE, Case, every_backend, rounded
from tests.kernels.test_append import turned
from tests.kernels.test_attention import check


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(512, 16), (16, 512)], ids=["keys", "values"])
@pytest.mark.slow
def test_offsets_past_32_bits(backend, head_dim, v_head_dim):
    """vllm-project/vllm#50427. One half of the pool has just over 2^31 elements, and we use its last page."""
    rng = np.random.default_rng(0)
    q, k, v = (rounded(rng.normal(size=(3, 1, size)), "float16") for size in (head_dim, head_dim, v_head_dim))

    def run(pages):
        scales = {"k_scale": 1 / 32, "v_scale": 1 / 32, "v_head_dim": v_head_dim}
        pool = make_pool(1, pages, 1, 64, head_dim, "int8", backend=backend, **scales)
        batch = ragged_batch([[pages - 1]], [3], [0], num_tokens=3, page_size=64)
        step = jax.jit(lambda pool: rope_append(pool, batch, q, k, v, layer=0, backend=backend)[1], donate_argnums=0)
        return np.asarray(paged_attention(q, step(pool), batch, layer=0, backend=backend))

    small = run(1)
    np.testing.assert_allclose(small[0], v[0].clip(-4, 127 / 32), atol=1 / 64)
    np.testing.assert_array_equal(run(2**31 // (64 * 512) + 1), small)


@every_backend
def test_nan_in_the_tail_of_the_last_page(backend):
    """flashinfer-ai/flashinfer#941."""
    case = Case([(12, 1), (0, 13)], page_size=4)
    pool = case.pool()
    assert np.isnan(pool.v[LAYER, case.table[0, 3], :, 1:]).all()
    dirty, clean = (
        paged_attention(case.q, pool, case.batch(), layer=LAYER, backend=backend)
        for pool in (pool, jax.tree.map(np.nan_to_num, pool))
    )
    assert np.isfinite(dirty).all()
    np.testing.assert_array_equal(dirty, clean)


@every_backend
def test_stale_values_behind_the_window(backend):
    """vllm-project/vllm#30887. Positions 0 to 34 are NaN, and their pages are gone."""
    case = Case([(39, 1)], window=5)
    assert np.isnan(case.pool().v[LAYER, case.table[0, 2], :, :3]).all()
    check(case, backend)


def one_head(q, k, v, backend, **options):
    """The outputs of one prompt, from (tokens, 16) arrays."""
    pool = KVPool(*(jnp.asarray(array, jnp.float32)[None, None, None] for array in (k, v)))
    batch = ragged_batch([[0]], [len(q)], [0], num_tokens=len(q), page_size=len(q))
    return paged_attention(rounded(q, "float32")[:, None], pool, batch, layer=0, backend=backend, **options)[:, 0]


@every_backend
def test_the_window_counts_the_query_itself(backend):
    """microsoft/onnxruntime#25927."""
    out = one_head(np.zeros((6, 16)), np.zeros((6, 16)), np.eye(6, 16), backend, window=3)
    np.testing.assert_allclose(out[5, :6], np.array([0, 0, 0, 1, 1, 1]) / 3, rtol=1e-6)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(("heads", "kv_heads"), [(14, 2), (10, 2), (6, 1), (32, 1)])
def test_groups_that_are_not_powers_of_two(backend, heads, kv_heads):
    """flashinfer-ai/flashinfer#996."""
    check(Case([(140, 1), (2, 65)], heads=heads, kv_heads=kv_heads, dtype="float16"), backend)


@every_backend
@pytest.mark.parametrize("head_dim", [80, 96])
def test_chunked_prefill_at_odd_head_sizes(backend, head_dim):
    """vllm-project/vllm#4127."""
    case = Case([(0, 26)], heads=2, kv_heads=1, head_dim=head_dim)
    angle = np.arange(26)[:, None] * 0.7 ** np.arange(16)
    cos, sin = rounded(np.cos(angle), "float32"), rounded(np.sin(angle), "float32")
    pool, chunks = make_pool(1, case.pages, 1, 16, head_dim, "float32", backend=backend), []
    for rows in (slice(0, 13), slice(13, 26)):
        batch = ragged_batch(case.table, [13], [rows.start], num_tokens=13, page_size=16)
        qkv = case.q[rows], case.keys[0][rows], case.values[0][rows]
        q, pool = rope_append(pool, batch, *qkv, layer=0, cos=cos, sin=sin, backend=backend)
        chunks.append(paged_attention(q, pool, batch, layer=0, backend=backend))
    case.q, case.keys[0] = (turned(array, None, (cos, sin), False) for array in (case.q, case.keys[0]))
    np.testing.assert_allclose(np.concatenate(chunks), case.expected()[0], atol=TOLERANCE["float32"])


@every_backend
def test_softcap_of_large_scores(backend):
    """vllm-project/vllm#56578. All four scores are capped to 50 or -50."""
    keys = np.outer([-10000, 4400, 5000, 10000], np.eye(16)[0])

    out = one_head(np.ones((4, 16)), keys, np.eye(4, 16), backend, scale=1.0, softcap=50.0)
    np.testing.assert_allclose(out[0, :4], [1, 0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(out[3, :4], np.array([0, 1, 1, 1]) / 3, atol=1e-6)
