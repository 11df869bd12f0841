"""One suite for every implementation of `matmul_int4`, against onnxruntime's MatMulNBits."""

import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import Int4Layout, matmul_int4, repack_int4
from tests.kernels.paged_cases import every_backend
from tests.kernels.test_quantized import on_onnxruntime, operands


def check(backend, dtype, rows, depth=600, columns=136, block_size=32, zeros=None):
    arrays = operands(rows, depth, columns, 4, block_size, zeros, bias=True)
    x, scales, bias = (arrays[name].astype(jnp.dtype(dtype)) for name in ("x", "scales", "bias"))
    rounded = {"x": x.astype(np.float32), "scales": scales.astype(np.float32), "bias": bias.astype(np.float32)}
    weight = repack_int4(arrays["codes"], scales, arrays["zero_points"], depth=depth, dtype=dtype)
    product = matmul_int4(x, weight, bias, layout=Int4Layout(block_size, zeros is not None), backend=backend)
    assert product.dtype == dtype
    # Rounding the weights and the result costs half a unit in the last place each, for results of about 1.
    unit = float(jnp.finfo(dtype).eps)
    expected = on_onnxruntime(arrays | rounded, 4, block_size)
    np.testing.assert_allclose(np.asarray(product, np.float32), expected, atol=unit, rtol=unit / 2)


@pytest.mark.parametrize(
    ("dtype", "rows", "depth", "columns", "block_size", "zeros"),
    [
        ("float16", 1, 256, 128, 32, None),
        ("bfloat16", 3, 600, 136, 32, "packed"),  # nineteen blocks, so each row of zero points is padded
        ("float16", 20, 40, 8, 64, "packed"),
        ("bfloat16", 50, 300, 24, 128, None),
        ("float16", 150, 600, 264, 256, "packed"),
    ],
)
@every_backend
def test_matches_onnxruntime(backend, dtype, rows, depth, columns, block_size, zeros):
    check(backend, dtype, rows, depth, columns, block_size, zeros)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@every_backend
def test_each_weight_is_exact_and_in_its_place(backend, dtype):
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(0, 16, (16, 4, 32), np.uint8), rng.integers(0, 16, (16, 4), np.uint8)
    scales = 2.0 ** rng.integers(-6, 6, (16, 4))
    packed_codes, packed_zeros = (x[..., ::2] | x[..., 1::2] << 4 for x in (codes, zeros))
    weight = repack_int4(packed_codes, scales, packed_zeros, depth=128, dtype=dtype)
    found = matmul_int4(
        jnp.eye(128, dtype=dtype), weight, layout=Int4Layout(32, True), dtype="float32", backend=backend
    )
    expected = (codes.astype(int) - zeros[..., None]) * scales[..., None]
    np.testing.assert_array_equal(found, expected.reshape(16, 128).T.astype(np.float32), strict=True)


def test_repacked_weights_can_be_joined_and_cut():
    arrays = operands(1, 256, 24, 4, 32)
    codes, scales = arrays["codes"], arrays["scales"]

    def repack(columns, blocks=slice(None)):
        part = codes[columns, blocks]
        return repack_int4(part, scales[columns, blocks], None, depth=32 * part.shape[1], dtype="float16")

    whole = repack(slice(None))
    np.testing.assert_array_equal(np.concatenate([repack(slice(8)), repack(slice(8, None))], -1), whole)
    np.testing.assert_array_equal(repack(slice(None), slice(4, None)), whole[1:])


@pytest.mark.parametrize(
    ("name", "columns", "block_size", "zeros", "dtype"),
    [
        ("codes", 12, 32, None, "float16"),
        ("codes", 8, 16, None, "float16"),
        ("zero_points", 8, 32, "float", "float16"),
        ("dtype", 8, 32, None, "float32"),
    ],
)
def test_what_the_layout_cannot_hold_is_refused_by_name(name, columns, block_size, zeros, dtype):
    arrays = operands(1, 64, columns, 4, block_size, zeros)
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        repack_int4(arrays["codes"], arrays["scales"], arrays["zero_points"], depth=64, dtype=dtype)


def test_a_weight_of_another_layout_is_refused():
    weight = np.zeros(Int4Layout(32, False).shape(128, 8), np.uint16)
    with pytest.raises(ValueError, match=r"^weight .* was not repacked in"):
        matmul_int4(np.zeros((1, 128), np.float16), weight, layout=Int4Layout(32, True))
