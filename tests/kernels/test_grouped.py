"""One suite for every implementation of the products in which a row picks its matrix, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import add_low_rank, grouped_matmul, matmul_nbits, panels, route
from tests.kernels.paged_cases import TOLERANCE, every_backend, rounded, wide

GROUPS = 5


def choices(rows, k, seed=0):
    """Group 3 is never chosen, group 0 by most rows, and some ids mean none."""
    return np.random.default_rng(seed).choice([0, 0, 0, 1, 2, 4, -1, GROUPS], (rows, k)).astype(np.int32)


def quantised(rng, columns, depth, bits):
    """The codes, the scales, and the matrices that they stand for."""
    codes = rng.integers(0, 2**bits, (GROUPS, columns, depth // 32, 32))
    scales = rounded(rng.uniform(0.5, 1, codes.shape[:3]) * 2.0 ** (2 - bits) * depth**-0.5, "bfloat16")
    matrices = ((codes - 2 ** (bits - 1)) * wide(scales)[..., None]).reshape(GROUPS, columns, depth)
    packed = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
    return packed.astype(np.uint8), scales, matrices


def expected(x, matrices, groups):
    rows = np.broadcast_to(wide(x).reshape(len(x), -1, x.shape[-1]), (*groups.shape, x.shape[-1]))
    chosen = (groups >= 0) & (groups < GROUPS)
    return np.einsum("tjk,tjnk->tjn", rows, wide(matrices)[groups * chosen]) * chosen[..., None]


def check(backend, rows=23, k=3, depth=96, columns=40, dtype="float32", bits=0, by_pair=False):
    rng, groups = np.random.default_rng(1), choices(rows, k)
    x = rounded(rng.normal(size=(rows, k, depth) if by_pair else (rows, depth)), dtype)
    routes = route(groups, GROUPS, backend=backend)
    if bits:
        codes, scales, matrices = quantised(rng, columns, depth, bits)
        found = grouped_matmul(x, codes, routes, scales.astype(dtype), bits=bits, block_size=32, backend=backend)
    else:
        matrices = rounded(rng.normal(size=(GROUPS, columns, depth)) * depth**-0.5, dtype)
        matrices[3] = np.nan
        found = grouped_matmul(x, matrices, routes, backend=backend)
    assert found.dtype == x.dtype
    np.testing.assert_allclose(wide(found), expected(x, matrices, groups), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"rows": 1, "k": 1, "depth": 21, "columns": 7},
        {"by_pair": True, "dtype": "float16"},
        {"bits": 4},
        {"bits": 8, "by_pair": True},
    ],
    ids=str,
)
@every_backend
def test_products_match_numpy(backend, case):
    check(backend, **case)


@pytest.mark.parametrize("rows", [1, 2500])
@every_backend
def test_pairs_are_sorted_by_group_and_keep_their_order(backend, rows):
    groups = choices(rows, 2)
    flat = np.where(groups < 0, GROUPS, groups).ravel()
    routes = route(groups, GROUPS, backend=backend)
    np.testing.assert_array_equal(routes.order, np.argsort(flat, kind="stable"))
    np.testing.assert_array_equal(routes.starts, [(flat < group).sum() for group in range(GROUPS + 1)])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="works on CPU buffers")
@pytest.mark.parametrize("by_pair", [False, True])
def test_panels_match_numpy_and_no_row_depends_on_another(by_pair):
    rng, groups = np.random.default_rng(2), choices(70, 2)
    x = rng.normal(size=(70, 2, 50) if by_pair else (70, 50)).astype(np.float32)
    matrices = (rng.normal(size=(GROUPS, 37, 50)) / 7).astype(np.float32)
    stack = np.stack([panels.pack(matrix.T, matrix.dtype) for matrix in matrices])
    found = panels.grouped_matmul(x, [stack], 37, groups)
    np.testing.assert_allclose(found, expected(x, matrices, groups), atol=TOLERANCE["float32"])
    np.testing.assert_array_equal(panels.grouped_matmul(x[5:8], [stack], 37, groups[5:8]), found[5:8])


def check_low_rank(backend, dtype="float32", rank=3, widths=(48, 16, 16), rows=37, depth=72):
    rng, groups = np.random.default_rng(3), choices(rows, 1)
    y, x = (rounded(rng.normal(size=(rows, size)), dtype) for size in (sum(widths), depth))
    down = rounded(rng.normal(size=(2, GROUPS, len(widths) * rank, depth)) * depth**-0.5, dtype)
    up = rounded(rng.normal(size=(2, GROUPS, rank, sum(widths))) * rank**-0.5, dtype)
    routes = route(groups, GROUPS, backend=backend)
    found = add_low_rank(jnp.asarray(y), x, down, up, routes, layer=1, widths=widths, backend=backend)

    parts = zip(np.split(wide(down[1]), len(widths), 1), np.split(wide(up[1]), np.cumsum(widths)[:-1], 2), strict=True)
    matrices = np.concatenate([b.swapaxes(1, 2) @ a for a, b in parts], 1)
    wanted, plain = wide(y) + expected(x, matrices, groups)[:, 0], np.isin(groups[:, 0], (-1, GROUPS))
    np.testing.assert_allclose(wide(found), wanted, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    np.testing.assert_array_equal(wide(found)[plain], wide(y)[plain])


@pytest.mark.parametrize("case", [{}, {"widths": (150,), "rank": 16, "dtype": "float16"}], ids=str)
@every_backend
def test_low_rank_updates_match_numpy(backend, case):
    check_low_rank(backend, **case)


@every_backend
def test_codes_may_stand_for_the_entries_of_a_table(backend):
    rng = np.random.default_rng(4)
    table, x = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in (16, (3, 128)))
    codes, scales = rng.integers(0, 16, (20, 2, 64), np.uint8), rng.uniform(0.1, 0.2, (20, 2)).astype(np.float32)
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    found = matmul_nbits(x, packed, scales, bits=4, block_size=64, table=table, backend=backend)
    matrix = (wide(table)[codes] * scales[..., None]).reshape(20, 128)
    np.testing.assert_allclose(found, x @ matrix.T, atol=TOLERANCE["float32"])


def test_wrong_arguments_are_named():
    x, routes = np.ones((4, 8), np.float32), route(choices(4, 2), GROUPS)
    with pytest.raises(ValueError, match="routes has 5 groups, and the weight has 2"):
        grouped_matmul(x, np.ones((2, 3, 8), np.float32), routes)
    with pytest.raises(TypeError, match="routes must come from route"):
        grouped_matmul(x, np.ones((2, 3, 8), np.float32), choices(4, 2))
