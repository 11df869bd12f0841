"""Products with packed matrices, against float64 NumPy and onnxruntime."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import panels
from tests.kernels.paged_cases import rounded, wide
from tests.kernels.test_pointwise import ACTIVATIONS
from tests.kernels.test_quantized import assert_matches, operands

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="works on CPU buffers")
every_type = pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def product(x, matrix, dtype, **options):
    return np.asarray(panels.matmul(x, [panels.pack(matrix, jnp.dtype(dtype))], matrix.shape[1], **options))


@every_type
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 333, 200), (6, 128, 64), (7, 129, 65), (50, 1301, 70), (600, 40, 130)]
)
def test_matches_numpy(shape, dtype):
    x, matrix = normal(*shape[:2]), normal(*shape[1:]) / shape[1] ** 0.5
    rounding = shape[1] ** 0.5 * np.finfo(np.float32).eps
    np.testing.assert_allclose(product(x, matrix, dtype), wide(x) @ wide(rounded(matrix, dtype)), atol=2 * rounding)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_a_product_ends_in_its_bias_and_activation(activation):
    x, bias = np.linspace(-12, 12, 300 * 70, dtype=np.float32).reshape(300, 70), normal(70)
    result = product(x, np.eye(70), "float32", bias=bias, activation=activation, live_rows=299)
    expected = ACTIVATIONS.get(activation, np.asarray)(wide(x + bias))
    np.testing.assert_allclose(result[:299], expected[:299], rtol=1e-6, atol=2e-7)
    assert not result[299].any()


@every_type
def test_a_rows_bits_depend_on_neither_its_neighbours_nor_the_type_that_holds_the_weights(dtype):
    x, matrix = normal(70, 700), rounded(normal(700, 150), dtype).astype(np.float32)
    expected = product(x, matrix, "float32")
    for live in (0, 1, 2, 3, 4, 5, 6, 7, 13, 49, 70):
        found = product(x, matrix, dtype, live_rows=live)
        assert found[:live].tobytes() == expected[:live].tobytes()
        assert not found[live:].any()


@every_type
@pytest.mark.parametrize("source", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::2, 5:], lambda x: x[::-1, ::3]])
def test_any_matrix_comes_back_as_its_columns(view, source, dtype):
    matrix = view(rounded(normal(75, 131), source))
    ids = np.random.default_rng(0).permutation(matrix.shape[1]).reshape(-1, 1)
    found = panels.columns(panels.pack(matrix, jnp.dtype(dtype)), matrix.shape, ids)
    np.testing.assert_array_equal(found, wide(rounded(matrix, dtype)).T[ids])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_number_and_every_tie_between_two(dtype):
    with np.errstate(all="ignore"):
        numbers = np.arange(1 << 16, dtype=np.uint16).view(jnp.dtype(dtype)).astype(np.float32)
        ties = numbers / 2 + np.roll(numbers, 1) / 2
        values = np.stack([numbers, ties, np.nextafter(ties, np.float32(0)), ties * np.float32(1 + 2**-23)])
        values[:, -2:] = 65519.9, 65520  # on either side of where float16 overflows
        expected = rounded(values, dtype).astype(np.float32)
    found = panels.columns(panels.pack(values.T, jnp.dtype(dtype)), values.T.shape, np.arange(4))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("rows", [1, 5, 60])
@pytest.mark.parametrize(
    ("depth", "bits", "block_size", "zeros"),
    [(300, 4, 32, None), (700, 4, 256, "packed"), (96, 2, 16, "packed"), (170, 4, 64, "float"), (40, 8, 16, None)],
)
def test_quantised_matches_onnxruntime(rows, depth, bits, block_size, zeros):
    arrays = operands(rows, depth, 70, bits, block_size, zeros)
    matrix = panels.pack_quantised(arrays["codes"], arrays["scales"], arrays["zero_points"], bits)
    found = panels.matmul(arrays["x"], [matrix], 70, bits=bits, block_size=block_size)
    assert_matches(found, arrays, bits, block_size)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 333, 200), (7, 129, 65), (50, 1301, 70), (600, 40, 130)])
def test_bfloat16_activations_give_the_product_of_the_rounded_ones(shape):
    x, matrix = normal(*shape[:2]), normal(*shape[1:]) / shape[1] ** 0.5
    x[:, 1::4] = 0  # as a word, such a pair is a subnormal float32
    with pytest.raises(TypeError, match=r"^bfloat16_activations "):
        product(x, matrix, "float16" if panels.has_bfloat16_products() else "bfloat16", bfloat16_activations=True)
    if not panels.has_bfloat16_products():
        pytest.skip("the kernels were built without bfloat16 instructions")
    found = product(x, matrix, "bfloat16", bfloat16_activations=True)
    expected = wide(rounded(x, "bfloat16")) @ wide(rounded(matrix, "bfloat16"))
    np.testing.assert_allclose(found, expected, atol=2 * shape[1] ** 0.5 * np.finfo(np.float32).eps)
    assert product(x[-1:], matrix, "bfloat16", bfloat16_activations=True).tobytes() == found[-1:].tobytes()


def in_int8(x, group):
    """The numbers that `x` stands for once each `group` of a row is rounded."""
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % group))).reshape(len(x), -1, group)
    peak = np.abs(groups).max(-1, keepdims=True).clip(1e-30)
    return (np.rint(groups * (127 / peak)) * (peak / 127)).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("rows", [1, 7, 150])
@pytest.mark.parametrize(
    ("depth", "bits", "block_size", "zeros"),
    [(300, 4, 32, None), (700, 4, 256, "packed"), (96, 2, 16, "packed"), (170, 2, 64, None), (40, 8, 32, "packed")],
)
def test_int8_activations_give_onnxruntimes_product_of_the_rounded_ones(rows, depth, bits, block_size, zeros):
    arrays = operands(rows, depth, 70, bits, block_size, zeros)
    matrix = panels.pack_quantised(arrays["codes"], arrays["scales"], arrays["zero_points"], bits)
    found = panels.matmul(arrays["x"], [matrix], 70, bits=bits, block_size=block_size, int8_activations=True)
    assert_matches(found, arrays | {"x": in_int8(arrays["x"], min(block_size, 32))}, bits, block_size)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_largest_integer_sums_do_not_overflow(bits):
    matrix = panels.pack_quantised(np.full((3, 2, 4 * bits), 255, np.uint8), np.ones((3, 2)), None, bits)
    x = np.float32([[127], [-127], [0]]).repeat(64, 1)
    found = panels.matmul(x, [matrix], 3, bits=bits, block_size=32, int8_activations=True)
    np.testing.assert_array_equal(found, x[:, :3] * 64 * (2 ** (bits - 1) - 1))


def test_an_int8_rows_bits_are_its_own_and_what_is_not_finite_stays_so():
    arrays = operands(40, 200, 130, 4, 32, None)
    x, matrix = np.array(arrays["x"]), panels.pack_quantised(arrays["codes"], arrays["scales"], None, 4)
    x[[10, 11, 12], [0, 77, 199]] = np.nan, np.inf, -np.inf

    def product(x, **options):
        return np.asarray(panels.matmul(x, [matrix], 130, bits=4, block_size=32, int8_activations=True, **options))

    alone = np.concatenate([product(row[None]) for row in x])
    assert np.flatnonzero(np.isnan(alone).any(1)).tolist() == [10, 11, 12] and np.isnan(alone[10:13]).all()
    for live in (0, 2, 3, 5, 40):
        found = product(x, live_rows=live)
        np.testing.assert_array_equal(found[:live], alone[:live])
        assert not found[live:].any()


def test_a_traced_index_picks_the_matrix_and_never_leaves_the_list():
    x, matrices = np.eye(4, dtype=np.float32), rounded(normal(3, 4, 9), "bfloat16")
    packed = [
        panels.pack(matrix, dtype)
        for matrix, dtype in zip(matrices, (np.float32, jnp.bfloat16, np.float32), strict=True)
    ]
    found = jax.lax.map(lambda index: panels.matmul(x, packed, 9, index=index, live_rows=99), jnp.arange(-1, 4))
    np.testing.assert_array_equal(found, wide(matrices)[[0, 0, 1, 2, 2]])


def test_callers_on_several_threads_do_not_disturb_each_other():
    matrix, inputs = panels.pack(normal(200, 640), np.float32), normal(4, 9, 200)
    run = jax.jit(lambda x: panels.matmul(x, [matrix], 640))
    expected = [np.asarray(run(x)).tobytes() for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: {np.asarray(run(x)).tobytes() for _ in range(300)}, inputs))
    assert found == [{bits} for bits in expected]


@pytest.mark.parametrize(("depth", "width", "dtype"), [(5, 9, np.float32), (4, 65, np.float32), (4, 9, np.uint32)])
def test_a_matrix_of_another_shape_is_refused(depth, width, dtype):
    with pytest.raises(ValueError, match=r"^(matrix|bits) "):
        panels.matmul(normal(2, depth), [panels.pack(normal(4, 9), np.float32).view(dtype)], width)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 3, 4), "float32"), ((3,), "float32"), ((0, 3), "float32"), ((2, 3), "int8")]
)
def test_so_is_what_cannot_be_packed(shape, dtype):
    with pytest.raises((TypeError, ValueError), match=r"^(matrix|dtype) "):
        panels.pack(np.ones(shape, np.float32), dtype)
