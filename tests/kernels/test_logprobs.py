"""One suite for every implementation of `token_logprobs`, against NumPy."""

import jax
import numpy as np
import pytest

from accel_kernels import token_logprobs
from tests.kernels.paged_cases import every_backend, rounded, wide


def operands(rows, width, vocabulary, dtype="float32"):
    rng = np.random.default_rng([rows, width, vocabulary])
    hidden, weight = rng.normal(size=(rows, width)), rng.normal(size=(vocabulary, width)) * 3 * width**-0.5
    tokens = rng.integers(0, vocabulary, rows, np.int32)
    tokens[0] = vocabulary - 1
    return rounded(hidden, dtype), rounded(weight, dtype), tokens


def check(result, logits, tokens):
    logsumexp = np.logaddexp.reduce(logits, 1)
    assert [part.dtype for part in result] == [np.float32, np.float32, np.int32]
    np.testing.assert_allclose(result.logsumexp, logsumexp, atol=1e-5, rtol=1e-6)
    np.testing.assert_allclose(result.logprob, logits[range(len(tokens)), tokens] - logsumexp, atol=2e-5, rtol=1e-6)
    np.testing.assert_array_equal(result.argmax, logits.argmax(1))


@pytest.mark.parametrize(
    ("rows", "width", "vocabulary", "dtype", "axis", "softcap"),
    [
        (1, 16, 7, "float32", 0, None),
        (35, 40, 1100, "float32", 1, 4.0),
        (50, 72, 1030, "float16", 1, None),
        (130, 128, 300, "bfloat16", 0, 30.0),
    ],
)
@every_backend
def test_matches_numpy(backend, rows, width, vocabulary, dtype, axis, softcap):
    hidden, weight, tokens = operands(rows, width, vocabulary, dtype)
    logits = wide(hidden) @ wide(weight).T
    options = {"vocabulary_axis": axis, "softcap": softcap, "backend": backend}
    result = token_logprobs(hidden, weight.T if axis else weight, tokens, **options)
    check(result, softcap * np.tanh(logits / softcap) if softcap else logits, tokens)


@every_backend
def test_a_bias_that_masks_whole_tiles_and_ties_across_tiles(backend):
    hidden, weight, _ = operands(3, 16, 2200)
    tokens, bias = np.array([3, 1100, 2199], np.int32), np.zeros(2200, np.float32)
    bias[:1050], bias[[1100, 1101, 2199]], weight[[1100, 1101, 2199]] = -np.inf, 200, 0
    result = token_logprobs(hidden, weight, tokens, bias, backend=backend)
    check(result, wide(hidden) @ wide(weight).T + bias, tokens)


@every_backend
def test_ids_outside_the_vocabulary_under_vmap_and_64_bit_mode(backend):
    hidden, weight, _ = operands(4, 16, 50)
    tokens = np.array([[-1, 5], [50, 2**31 - 1]], np.int32)
    with jax.enable_x64(True):
        score = jax.vmap(lambda hidden, tokens: token_logprobs(hidden, weight, tokens, backend=backend))
        result = score(hidden.reshape(2, 2, 16), tokens)
    assert [part.dtype for part in result] == [np.float32, np.float32, np.int32]
    np.testing.assert_array_equal(np.isneginf(result.logprob), tokens != 5)
    np.testing.assert_array_equal(result.argmax.ravel(), (hidden @ weight.T).argmax(1))


def test_the_cpu_path_never_holds_all_logits():
    arrays = operands(64, 16, 100_000)
    with jax.default_device("cpu"):
        program = jax.jit(lambda *arrays: token_logprobs(*arrays, backend="xla")).lower(*arrays).compile()
    assert program.memory_analysis().temp_size_in_bytes < 64 * 100_000 * 4 / 10


def test_the_xla_form_has_the_gradient_of_a_log_softmax():
    hidden, weight, tokens = operands(3, 16, 1100)
    gradient = jax.grad(lambda hidden: token_logprobs(hidden, weight, tokens, backend="xla").logprob.sum())(hidden)
    logits = wide(hidden) @ wide(weight).T
    probabilities = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
    np.testing.assert_allclose(gradient, weight[tokens] - probabilities @ weight, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden", np.zeros(16, np.float32)),
        ("weight", np.zeros((16, 50), np.float32)),
        ("weight", np.zeros((50, 16), np.float16)),
        ("tokens", np.zeros(3, np.int32)),
        ("bias", np.zeros(16, np.float32)),
        ("vocabulary_axis", 2),
        ("softcap", 0),
    ],
)
def test_a_wrong_argument_is_refused_by_name(name, value):
    arguments = dict(zip(("hidden", "weight", "tokens"), operands(4, 16, 50), strict=True))
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        token_logprobs(**arguments | {name: value})
