"""One suite for every implementation of `paged_attention`, against NumPy."""

import numpy as np
import pytest

from accel_kernels import compile_for, cross_batch, make_pool, paged_attention, ragged_batch, rope_append, settings
from tests.kernels.paged_cases import LAYER, TOLERANCE, Case, every_backend, rounded, wide

pytestmark = every_backend

SMALL = [(37, 1), (0, 0), (0, 5), (300, 1), (14, 3)]  # few enough rows for one launch; one sequence is split
MIXED = [(20, 1), (150, 70), (9, 0), (0, 2), (290, 1)]  # enough for the prefill tiles


def check(case, backend, *, deterministic=False, **options):
    chosen = {"window": case.window, "deterministic": deterministic, "return_lse": True, "backend": backend}
    out, lse = paged_attention(case.q, case.pool(), case.batch(), layer=LAYER, **chosen, **options)
    want, want_lse = case.expected(**options)
    assert (out.dtype, lse.dtype) == (case.q.dtype, np.float32)
    tolerance = TOLERANCE[case.dtype]
    np.testing.assert_allclose(wide(out), want, atol=tolerance, rtol=tolerance / 2, equal_nan=False)
    np.testing.assert_allclose(lse, want_lse, atol=tolerance, rtol=1e-6, equal_nan=False)
    dead = sorted(set(range(case.tokens)) - {row for row, _, _ in case.rows()})
    assert not wide(out)[dead].any()


@pytest.mark.parametrize(("tokens", "page_size", "window"), [(1, 16, None), (8, 1, 21), (11, 64, None), (140, 12, 50)])
def test_random_batches(backend, tokens, page_size, window):
    for seed in range(3):
        rng = np.random.default_rng([tokens, seed])
        new = np.zeros(10, int)
        for s in rng.permutation(10)[:6]:
            new[s] = min(rng.choice([1, 1, 2, rng.integers(1, tokens + 1)]), tokens - new.sum())
        cached = rng.integers(0, 2 ** rng.integers(0, 9, 10))
        sizes = {"columns": 410 // page_size + 1, "pages": 2800 // page_size + 12, "page_size": page_size}
        sequences = list(zip(cached, new, strict=True))
        check(Case(sequences, padding=tokens - new.sum(), window=window, seed=seed, **sizes), backend)


@pytest.mark.parametrize(
    ("dtype", "pool_dtype"),
    [
        ("float16", "float16"),
        ("bfloat16", "bfloat16"),
        ("float32", "bfloat16"),
        ("bfloat16", "float8_e4m3fn"),
        ("float16", "int8"),
    ],
)
def test_types(backend, dtype, pool_dtype):
    check(Case(MIXED, dtype=dtype, pool_dtype=pool_dtype, padding=1, head_dim=32), backend)


def test_ampere_tiles_and_its_fp8_by_hand(backend):
    if backend in ("triton", "native"):
        pytest.skip("a device runs only its own machine code")
    with compile_for(80):  # which also gives the xla backend the sizes and types that it has on a GPU
        check(Case(MIXED, dtype="bfloat16", pool_dtype="float8_e4m3fn"), backend)


@pytest.mark.parametrize("factor", [2.0**24, 2.0**-24])
def test_queries_outside_the_range_of_float16_against_an_eight_bit_pool(backend, factor):
    case = Case([(40, 1), (0, 2)], dtype="bfloat16", pool_dtype="int8")
    case.q = rounded(wide(case.q) * factor, "bfloat16")
    check(case, backend, scale=0.25 / factor)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dtype": "bfloat16", "head_dim": 64}, {}),
        ({"dtype": "float32", "page_size": 12, "window": 20, "v_head_dim": 24}, {"softcap": 5.0}),
        ({"dtype": "float16", "page_size": 128}, {"deterministic": True}),
    ],
)
def test_an_int8_pool_that_scales_each_token(backend, sizes, options):
    check(Case([*MIXED, (300, 1)], pool_dtype="int8", scales_each_token=True, padding=1, **sizes), backend, **options)


def test_a_pool_made_for_the_xla_backend_serves_all(backend):
    """On a CPU it holds bfloat16 as uint16."""
    case = Case([(0, 20)], dtype="bfloat16")
    pool = make_pool(2, case.pages, 2, 16, 16, "bfloat16", backend="xla")
    q, pool = rope_append(pool, case.batch(), case.q, case.keys[0], case.values[0], layer=1, backend=backend)
    out = paged_attention(q, pool, case.batch(), layer=1, backend=backend)
    np.testing.assert_allclose(wide(out), case.expected()[0], atol=TOLERANCE["bfloat16"])


@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(8, 8), (20, 6), (192, 128), (512, 512)])
def test_head_sizes(backend, head_dim, v_head_dim):
    case = Case([(3, 66), (140, 1)], heads=2, kv_heads=1, head_dim=head_dim, v_head_dim=v_head_dim, dtype="float16")
    check(case, backend)


def test_a_group_larger_than_a_tile(backend):
    check(Case([(200, 1), (3, 2)], heads=71, kv_heads=1, dtype="float16"), backend)


@pytest.mark.parametrize("sequences", [SMALL, MIXED], ids=["small", "mixed"])
def test_every_option_at_once(backend, sequences):
    case = Case(sequences, heads=6, window=200, padding=3, v_head_dim=24)
    options = {
        "sinks": rounded(case.rng.normal(size=6) * 3, "float32"),
        "bias": rounded(case.rng.normal(size=(case.tokens, 6, 301)), "bfloat16"),
        "query_scale": rounded(case.rng.uniform(-1, 2, case.tokens), "float32"),
    }
    check(case, backend, scale=0.3, softcap=2.5, **options)


def test_a_boolean_mask_without_causality(backend):
    case = Case(MIXED)
    mask = case.rng.random((case.tokens, 1, 200)) < 0.7  # shorter than two of the sequences
    mask[[0, 7]] = False
    check(case, backend, bias=mask, causal=False)


def test_a_bias_shared_by_all_tokens(backend):
    slopes = 2.0 ** -np.arange(5, 9)
    alibi = rounded(slopes[None, :, None] * np.arange(-320, 0), "float32")
    alibi[..., :2] = -np.inf
    check(Case(SMALL), backend, bias=alibi, sinks=np.array([-np.inf, 0, 200, -200], np.float32))


@pytest.mark.parametrize("sequences", [SMALL, MIXED], ids=["small", "mixed"])
def test_disabled_sequences_keep_their_rows(backend, sequences):
    case = Case(sequences, enabled=[False, False, True, True, True], padding=2)
    case.q[[0, -1]] = np.nan
    check(case, backend, sinks=np.zeros(4, np.float32))


def test_a_step_with_no_token(backend):
    check(Case([(5, 0), (0, 0)], padding=70), backend)


def test_a_promise_of_pure_decoding(backend):
    check(Case([(70, 1), (5, 0), (0, 1)], padding=64, max_query_len=1, kv_heads=1), backend)


@pytest.mark.parametrize("sizes", [{"window": 70, "page_size": 12}, {"page_size": 64, "v_head_dim": 32}])
def test_values_that_are_multiplied_a_tile_late(backend, sizes):
    with settings.override([{"kernel": "attention_prefill", "settings": {"overlap": 1, "block_keys": 32}}]):
        check(Case(MIXED, dtype="float16", padding=2, **sizes), backend)


@pytest.mark.parametrize("window", [None, 700])
def test_the_heads_of_a_lone_long_sequence(backend, window):
    """Which are too few for a GPU, or for a CPU's threads, so that the keys are split."""
    check(Case([(1100, 1)], heads=2, kv_heads=1, window=window), backend, sinks=np.float32([0, 9]))


def test_pages_that_hold_whole_tiles(backend):
    check(Case([(250, 140), (600, 1)], page_size=256, heads=3, kv_heads=1, dtype="bfloat16", window=300), backend)


def test_deterministic_mode_is_right(backend):
    check(Case(MIXED, window=100, padding=2), backend, deterministic=True)


@pytest.mark.parametrize("queries", [[5, 0, 1, 9], [90, 0, 1, 3]], ids=["few", "many"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_cross_attention_with_fewer_keys_than_queries_and_with_more(backend, queries, deterministic):
    keys, rng = np.array([2, 7, 40, 33]), np.random.default_rng(0)
    table = rng.permutation(12).reshape(4, 3)
    k, v = rng.standard_normal((2, keys.sum(), 2, 16), np.float32)
    q = rng.standard_normal((sum(queries) + 2, 2, 16), np.float32)
    written = ragged_batch(table, keys, 0 * keys, num_tokens=len(k), page_size=16)
    pool = make_pool(1, 12, 2, 16, 16, "float32", backend=backend)
    _, pool = rope_append(pool, written, k, k, v, layer=0, backend=backend)

    batch = cross_batch(table, np.array(queries), keys, num_tokens=len(q), page_size=16)
    out = paged_attention(q, pool, batch, layer=0, causal=False, deterministic=deterministic, backend=backend)
    own = np.repeat(range(4), queries)[:, None] == np.repeat(range(4), keys)
    weights = np.exp(np.einsum("qhd,khd->hqk", q[:-2], k, dtype=np.float64) / 4) * own
    want = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(out, np.pad(want, ((0, 2), (0, 0), (0, 0))), atol=TOLERANCE["float32"])
