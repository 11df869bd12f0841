"""One suite for every implementation of `rope_append`, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import KVPool, make_pool, ragged_batch, rope_append
from tests.kernels.paged_cases import LAYER, LAYERS, Case, every_backend, rounded, wide

pytestmark = every_backend

SEQUENCES = [(14, 4), (3, 0), (0, 1), (33, 2)]
HALF_ULP = {"float32": 2**-24, "float16": 2**-11, "bfloat16": 2**-8, "float8_e4m3fn": 2**-4, "int8": 0}


def turned(x, weight, angles, interleaved):
    x = wide(x)
    if weight is not None:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.01) * wide(weight)
    out = x.copy()
    for i in range(0 if angles is None else angles[0].shape[1]):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + angles[0].shape[1])
        cos, sin = (wide(table)[:, None, i] for table in angles)
        out[..., a], out[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
    return out


def check(case, backend, *, pairs=8, packed=False, append=True, norm=False, interleaved=False, positions=None):
    rng, shape = case.rng, (case.tokens, case.kv_heads)
    k, v = (rounded(rng.normal(size=(*shape, size)), case.dtype) for size in (case.head_dim, case.v_head_dim))
    angle = rng.uniform(0, 7, (64, pairs))
    cos, sin = (rounded(f(angle), case.dtype) if pairs else None for f in (np.cos, np.sin))
    q_norm, k_norm = (rounded(rng.uniform(0.5, 1.5, case.head_dim), case.dtype) if norm else None for _ in "qk")
    arrays = (case.q, k, v) if append else (case.q,)
    if packed:
        arrays = (np.concatenate([array.reshape(case.tokens, -1) for array in arrays], 1),)
    before = case.pool()
    options = {"cos": cos, "sin": sin, "q_norm": q_norm, "k_norm": k_norm, "norm_eps": 0.01, "positions": positions}
    q, after = rope_append(
        before,
        case.batch(),
        *arrays,
        layer=LAYER,
        num_heads=case.heads,
        interleaved=interleaved,
        backend=backend,
        **options,
    )

    rows, sequences, places = np.array(case.rows()).T
    table_rows = places if positions is None else np.clip(positions[rows], 0, 63)
    angles = (cos[table_rows], sin[table_rows]) if pairs else None
    assert (q.shape, q.dtype) == (case.q.shape, case.q.dtype)
    want = turned(case.q[rows], q_norm, angles, interleaved)
    np.testing.assert_allclose(wide(q)[rows], want, rtol=HALF_ULP[case.dtype], atol=2e-6, equal_nan=False)

    slots = LAYER, case.table[sequences, places // case.page_size], slice(None), places % case.page_size
    new = turned(k[rows], k_norm, angles, interleaved), wide(v[rows])
    scales = [scale if scale is None else scale[LAYER] for scale in case.scales]
    if case.scales_each_token:
        scales = [np.abs(half).max(-1, keepdims=True) / 127 for half in new]
        for old, got, want in zip(before.token_scales, after.token_scales, scales, strict=True):
            old, got = np.array(old), np.array(got)
            np.testing.assert_allclose(got[slots], want[..., 0], rtol=1e-6)
            old[slots] = got[slots]
            assert old.tobytes() == got.tobytes(), "another token's scale changed"
    for old, got, want, scale in zip((before.k, before.v), (after.k, after.v), new, scales, strict=True):
        old, got = np.array(old), np.array(got)
        if append:
            slack = {"int8": 0.5001, "float8_e4m3fn": 2**-10}.get(case.pool_dtype, 2e-6)
            want = want if scale is None else want / scale
            want = np.clip(want, -128, 127) if case.pool_dtype == "int8" else want
            rtol = HALF_ULP[case.pool_dtype]
            np.testing.assert_allclose(wide(got[slots]), want, rtol=rtol, atol=slack, equal_nan=False)
            old[slots] = got[slots]
        assert old.tobytes() == got.tobytes(), "something else in the pool changed"


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_norm_and_partial_rotation(backend, packed, interleaved):
    case = Case(SEQUENCES, heads=6, head_dim=40, v_head_dim=24, padding=2)
    check(case, backend, pairs=12, packed=packed, interleaved=interleaved, norm=True)


@pytest.mark.parametrize("page_size", [1, 12, 64])
def test_random_batches(backend, page_size):
    for seed in range(4):
        rng = np.random.default_rng([page_size, seed])
        new = rng.multinomial(9, np.ones(13) / 13)
        sequences = list(zip(rng.integers(0, 50, 12), new[:12], strict=True))
        sizes = {"page_size": page_size, "columns": 64 // page_size + 1, "pages": 720 // page_size + 14}
        check(Case(sequences, padding=new[12], enabled=rng.random(12) < 0.8, seed=seed, **sizes), backend)


@pytest.mark.parametrize(
    ("dtype", "pool_dtype"),
    [("float16", "float16"), ("float32", "bfloat16"), ("bfloat16", "float8_e4m3fn"), ("float16", "int8")],
)
def test_types(backend, dtype, pool_dtype):
    check(Case(SEQUENCES, dtype=dtype, pool_dtype=pool_dtype), backend, packed=True, norm=True)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(71, 1, 8), (3, 3, 512), (40, 20, 96)])
def test_head_counts_and_sizes(backend, heads, kv_heads, head_dim):
    check(Case([(5, 2)], heads=heads, kv_heads=kv_heads, head_dim=head_dim), backend, pairs=head_dim // 2, packed=True)


def test_given_positions_turn_but_do_not_move(backend):
    check(Case(SEQUENCES), backend, positions=np.array([5, 9, 20, 0, 63, -1, 64], np.int32))


@pytest.mark.parametrize(("packed", "norm"), [(False, False), (True, False), (False, True)])
def test_no_rotation(backend, packed, norm):
    check(Case(SEQUENCES), backend, pairs=0, packed=packed, norm=norm)


@pytest.mark.parametrize("pairs", [0, 8])
def test_a_layer_that_shares_its_cache_appends_nothing(backend, pairs):
    check(Case(SEQUENCES), backend, append=False, pairs=pairs, norm=bool(pairs))


@pytest.mark.parametrize(("pairs", "interleaved"), [(20, False), (12, True), (0, False)])
def test_an_int8_pool_that_scales_each_token(backend, pairs, interleaved):
    case = Case(SEQUENCES, head_dim=40, v_head_dim=24, padding=2, pool_dtype="int8", scales_each_token=True)
    check(case, backend, pairs=pairs, interleaved=interleaved, packed=True, norm=True)


def test_a_head_of_zeros_gets_a_scale_too(backend):
    pool, zeros = make_pool(1, 1, 1, 1, 16, "int8", scales_each_token=True, backend=backend), np.zeros((1, 1, 16), "f")
    batch = ragged_batch([[0]], [1], [0], num_tokens=1, page_size=1)
    _, pool = rope_append(pool, batch, zeros, zeros, zeros, layer=0, backend=backend)
    assert not np.any(pool.k) and not np.any(pool.v) and pool.k_scale.item() > 0


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_eight_bit_rounding_is_to_nearest_even_and_saturates(backend, dtype):
    codes = np.arange(128, dtype=np.uint8).view(jnp.dtype(dtype)).astype(np.float32)[:127]
    ties = (codes[1:] + codes[:-1]) / 2
    values = np.concatenate([codes, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), [470, 1e9, np.inf, 1e-30]])
    values = np.resize(np.concatenate([values, -values]).astype(np.float32), (2, 1, 512))
    pool = make_pool(1, 1, 1, 2, 512, dtype, k_scale=1.0, v_scale=0.25, backend=backend)
    batch = ragged_batch([[0]], [2], [0], num_tokens=2, page_size=2)
    _, pool = rope_append(pool, batch, values, values, values / 4, layer=0, backend=backend)
    want = np.rint(values.clip(-128, 127)) if dtype == "int8" else values.clip(-448, 448)
    assert pool.dtype == dtype
    assert np.asarray(pool.k).tobytes() == np.asarray(pool.v).tobytes() == rounded(want, dtype).tobytes()


def test_traced_mistakes_stay_inside_the_pool(backend):
    """A page that does not exist drops its token, and a layer that does not exist is the nearest that does."""
    pool = KVPool(*(jnp.zeros((LAYERS, 3, 1, 4, 16), jnp.float32) for _ in "kv"))
    batch = ragged_batch([[3], [-1], [1]], [1, 1, 1], [0, 0, 2], num_tokens=3, page_size=4)
    x = jnp.ones((3, 1, 16), jnp.float32)
    _, pool = jax.jit(lambda layer: rope_append(pool, batch, x, x, x, layer=layer, backend=backend))(7)
    assert np.argwhere(np.asarray(pool.k).any(-1)).tolist() == [[LAYERS - 1, 1, 0, 2]]
