"""One suite for every implementation of `matmul_nbits`, against onnxruntime."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

from accel_kernels import matmul_nbits
from tests.kernels.paged_cases import every_backend


def operands(rows, depth, columns, bits, block_size, zeros=None, bias=False):
    rng = np.random.default_rng([rows, depth, columns])
    blocks = -(-depth // block_size)
    zero_points = {
        None: None,
        "packed": rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8),
        "float": rng.uniform(0, 2**bits - 1, (columns, blocks)).astype(np.float32),
    }
    return {
        "x": rng.normal(size=(rows, depth)).astype(np.float32),
        "codes": rng.integers(0, 256, (columns, blocks, block_size * bits // 8), np.uint8),
        "scales": (rng.normal(size=(columns, blocks)) * 2.0**-bits * depth**-0.5).astype(np.float32),
        "zero_points": zero_points[zeros],
        "bias": rng.normal(size=columns).astype(np.float32) if bias else None,
    }


def on_onnxruntime(arrays, bits, block_size):
    given = {name: array for name, array in arrays.items() if array is not None}
    names = [name if name in given else "" for name in ("x", "codes", "scales", "zero_points", "g_idx", "bias")]
    sizes = {"K": arrays["x"].shape[-1], "N": len(arrays["codes"]), "bits": bits, "block_size": block_size}
    node = onnx.helper.make_node("MatMulNBits", names, ["y"], domain="com.microsoft", accuracy_level=0, **sizes)
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in given.items() if name != "x"]
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [x], [y], weights), opset_imports=opsets)
    model.ir_version = 10
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"x": arrays["x"]})[0]


def assert_matches(product, arrays, bits, block_size):
    """Two float32 sums of K terms, in different orders, differ by about sqrt(K) roundings."""
    rounding = arrays["x"].shape[-1] ** 0.5 * np.finfo(np.float32).eps
    np.testing.assert_allclose(product, on_onnxruntime(arrays, bits, block_size), atol=rounding, rtol=1e-6)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "bits", "block_size", "zeros", "bias"),
    [
        (1, 256, 70, 4, 32, None, False),
        (3, 80, 33, 4, 16, "packed", True),  # five blocks, so each row of zero points is padded
        (37, 200, 65, 4, 64, "float", True),
        (5, 300, 9, 4, 256, "packed", False),
        (2, 21, 5, 4, 32, None, True),
        (18, 333, 40, 8, 128, "packed", True),
        (4, 96, 17, 8, 32, None, False),
        (3, 176, 19, 2, 32, "packed", True),
        (2, 64, 8, 2, 16, None, False),
    ],
)
@every_backend
def test_matches_onnxruntime(backend, rows, depth, columns, bits, block_size, zeros, bias):
    arrays = operands(rows, depth, columns, bits, block_size, zeros, bias)
    product = matmul_nbits(**arrays, bits=bits, block_size=block_size, backend=backend)
    assert_matches(product, arrays, bits, block_size)


@pytest.mark.parametrize(
    ("dtype", "rows", "bits", "block_size"),
    [("float16", 1, 4, 32), ("bfloat16", 20, 4, 256), ("bfloat16", 50, 8, 16), ("float16", 150, 4, 128)],
)
@every_backend
def test_sixteen_bit_inputs(backend, dtype, rows, bits, block_size):
    arrays = operands(rows, 600, 130, bits, block_size, "packed", True)
    narrow = arrays | {name: arrays[name].astype(jnp.dtype(dtype)) for name in ("x", "scales", "bias")}
    expected = on_onnxruntime({name: narrow[name].astype(arrays[name].dtype) for name in arrays}, bits, block_size)
    product = matmul_nbits(**narrow, bits=bits, block_size=block_size, backend=backend)
    assert product.dtype == dtype
    # Rounding the weights and the result costs half a unit in the last place each, for results of about 1.
    unit = float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(np.asarray(product, np.float32), expected, atol=unit, rtol=unit / 2)


@every_backend
def test_block_size_512(backend):
    """onnxruntime#28551: this block size silently gave zeros."""
    codes, zero_points = np.full((4, 4, 256), 0x22, np.uint8), np.full((4, 2), 0x33, np.uint8)
    x, scales = np.ones((1, 2048), np.float32), np.full((4, 4), 0.5, np.float32)
    product = matmul_nbits(x, codes, scales, zero_points, bits=4, block_size=512, backend=backend)
    np.testing.assert_array_equal(product, [[-1024] * 4])


@every_backend
def test_flat_scales_and_leading_axes_under_vmap_and_64_bit_mode(backend):
    arrays = operands(6, 80, 10, 4, 16, "packed", True)
    flat = {name: arrays[name].ravel() for name in ("scales", "zero_points", "bias")}
    multiply = functools.partial(matmul_nbits, **flat, bits=4, block_size=16, backend=backend)
    x, codes, expected = arrays["x"].reshape(3, 1, 2, 80), arrays["codes"], on_onnxruntime(arrays, 4, 16)
    with jax.enable_x64(True):
        over_rows = jax.vmap(multiply, (0, None))(x, codes)
        over_weights = jax.vmap(multiply, (None, 0))(x, np.stack([0 * codes, codes]))
    assert over_rows.dtype == np.float32
    for product in (over_rows, over_weights[1]):
        np.testing.assert_allclose(product, expected.reshape(3, 1, 2, 10), atol=2e-6)


def test_the_cpu_path_holds_one_tile_of_the_weight():
    arrays = operands(2, 1024, 8200, 4, 32, "packed")  # the last tile overlaps its neighbour
    with jax.default_device("cpu"):
        program = (
            jax.jit(functools.partial(matmul_nbits, bits=4, block_size=32, backend="xla")).lower(**arrays).compile()
        )
    assert program.memory_analysis().temp_size_in_bytes < arrays["codes"].nbytes
    assert_matches(program(**arrays), arrays, 4, 32)


def test_the_jacobian_of_the_xla_form_is_the_weight():
    arrays = operands(1, 40, 6, 4, 16, "packed")
    jacobian = jax.jacrev(lambda x: matmul_nbits(**arrays | {"x": x}, bits=4, block_size=16, backend="xla"))
    assert_matches(jacobian(arrays["x"][0]).T, arrays | {"x": np.eye(40, dtype=np.float32)}, 4, 16)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", np.zeros((2, 64), np.int32)),
        ("codes", np.zeros((8, 3, 16), np.uint8)),
        ("codes", np.zeros((8, 2, 16), np.int8)),
        ("scales", np.zeros((2, 8), np.float32)),
        ("zero_points", np.zeros((8, 2), np.uint8)),
        ("bias", np.zeros(7, np.float32)),
        ("bits", 3),
        ("block_size", 48),
    ],
)
def test_a_wrong_argument_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        matmul_nbits(**{**operands(2, 64, 8, 4, 32), "bits": 4, "block_size": 32, name: value})
