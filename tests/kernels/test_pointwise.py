"""One suite for every implementation of the norms and `gated_activation`, against NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import add_layer_norm, add_rms_norm, gated_activation
from tests.kernels.paged_cases import every_backend, rounded, wide

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}
ONES = np.ones((2, 6), np.float32)


def assert_rounded_once(result, expected, dtype):
    assert result.dtype == dtype
    np.testing.assert_allclose(wide(result), expected, rtol=float(jnp.finfo(dtype).eps) / 2 + 1e-6, atol=2e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "size"), [((3, 2, 100), "float32", 1e-3), ((1, 896), "float16", 500), ((5000,), "bfloat16", 1)]
)
@every_backend
def test_add_rms_norm(backend, shape, dtype, size):
    rng = np.random.default_rng(0)
    x, residual = rounded(rng.normal(size=(2, *shape)) * size, dtype)  # squares of 500 overflow float16
    weight = rounded(rng.normal(size=shape[-1]), dtype)
    normed, total = add_rms_norm(x, residual, weight, eps=1e-6, backend=backend)
    np.testing.assert_array_equal(wide(total), wide(rounded(wide(x) + wide(residual), dtype)))
    root = np.sqrt(np.mean(wide(total) ** 2, -1, keepdims=True) + 1e-6)
    assert_rounded_once(normed, wide(total) / root * wide(weight), dtype)


@pytest.mark.parametrize(("width", "dtype"), [(96, "float32"), (101, "float32"), (40, "bfloat16")])
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("backend", ["xla", *["native"] * (jax.default_backend() == "cpu")])
def test_add_layer_norm(backend, plain, width, dtype):
    rng = np.random.default_rng(0)
    x, residual = rounded(rng.normal(1, size=(2, 5, width)), dtype)
    weight, bias = rounded(rng.normal(size=(2, width)), dtype)
    if plain:
        normed, total = add_layer_norm(x, None, weight, None, eps=0.1, center=False, backend=backend)
        assert total is None
        assert_rounded_once(normed, wide(x) / np.sqrt(np.mean(wide(x) ** 2, 1, keepdims=True) + 0.1) * weight, dtype)
        return
    normed, total = add_layer_norm(x, residual, weight, bias, eps=0.1, return_sum=True, live_rows=4, backend=backend)
    sums, live = wide(x) + wide(residual), np.arange(5)[:, None] < 4
    standard = (sums - sums.mean(1, keepdims=True)) / np.sqrt(sums.var(1, keepdims=True) + 0.1)
    assert_rounded_once(total, sums * live, dtype)
    assert_rounded_once(normed, (standard * wide(weight) + wide(bias)) * live, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "packed"), [("float32", False), ("bfloat16", True)])
@every_backend
def test_gated_activation(backend, activation, dtype, packed):
    gate, up = rounded(np.random.default_rng(1).normal(size=(2, 3, 1100)), dtype)
    gate[0, :2] = -300, 300
    arrays = [np.concatenate([gate, up], -1)] if packed else [gate, up]
    result = gated_activation(*arrays, activation=activation, backend=backend)
    assert_rounded_once(result, ACTIVATIONS[activation](wide(gate)) * wide(up), dtype)


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
@every_backend
def test_a_float32_residual_between_16_bit_products(backend, narrow):
    x, residual, weight = np.random.default_rng(0).normal(size=(3, 5, 70)).astype(np.float32)
    normed, total = add_rms_norm(rounded(x, narrow), residual, weight[0], eps=0.1, dtype=narrow, backend=backend)
    expected = rounded(x, narrow).astype(np.float32) + residual
    assert (normed.dtype.name, total.dtype.name) == (narrow, "float32")
    np.testing.assert_array_equal(total, expected)
    expected = wide(expected) / np.sqrt(np.square(wide(expected)).mean(-1, keepdims=True) + 0.1) * weight[0]
    np.testing.assert_allclose(wide(normed), expected, rtol=float(jnp.finfo(narrow).eps), atol=1e-7)


@every_backend
def test_under_vmap_and_64_bit_mode(backend):
    x = np.random.default_rng(2).normal(size=(3, 2, 6)).astype(np.float32)

    def layer(x):
        return gated_activation(add_rms_norm(x, ONES, ONES[0], eps=0, backend=backend)[0], backend=backend)

    with jax.enable_x64(True):
        result = jax.vmap(layer)(x)
    normed = (wide(x) + 1) / np.sqrt(np.mean((wide(x) + 1) ** 2, -1, keepdims=True))
    assert_rounded_once(result, ACTIVATIONS["silu"](normed[..., :3]) * normed[..., 3:], "float32")


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("residual", lambda: add_rms_norm(ONES, ONES.astype(np.float16), ONES[0], eps=0)),
        ("weight", lambda: add_rms_norm(ONES, ONES, ONES, eps=0)),
        ("eps", lambda: add_rms_norm(ONES, ONES, ONES[0], eps=-1)),
        ("gate", lambda: gated_activation(ONES[:, :5])),
        ("up", lambda: gated_activation(ONES, ONES[0])),
        ("activation", lambda: gated_activation(ONES, activation="swish")),
    ],
)
def test_a_wrong_argument_is_refused_by_name(name, call):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        call()
