"""The pure functions under jit, vmap, scan and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel
from accel import LLM, RequestError, SamplingParams, UnsupportedError
from accel.api.functional import _row_seeds
from accel.convert import convert
from tests.conftest import TINY_OPTIONS
from tests.evaluate.reference import token_logprobs
from tests.tiny_models import Reference, reference_generate

ROWS = [np.random.default_rng(n).integers(3, 320, n).tolist() for n in (12, 2, 7, 12, 5, 9)]
TOKENS = np.array([row + [-1] * (12 - len(row)) for row in ROWS], np.int32)


@pytest.fixture(scope="module")
def pure(tiny_llm):
    return accel.functional(tiny_llm)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The folder and the weights of another model of the same shape."""
    folder = convert("tiny", tmp_path_factory.mktemp("other") / "tiny", seed=1)
    return folder, accel.functional(LLM(folder, **TINY_OPTIONS)).weights


def expected_scores(folder):
    return np.array([np.pad(token_logprobs(folder, row), (0, 12 - len(row))) for row in ROWS])


def test_score_takes_other_weights_without_compiling(tiny, pure, other):
    score = jax.jit(jax.vmap(pure.score, (None, 0)))
    for folder, weights in ((tiny, pure.weights), other):
        found = score(weights, TOKENS.reshape(2, 3, 12)).reshape(6, 11)
        np.testing.assert_allclose(found, expected_scores(folder), atol=1e-4)
    bad = TOKENS.copy()
    bad[0, 3], bad[1, 5] = 320, 7  # outside the vocabulary; after padding
    assert np.isnan(score(pure.weights, bad.reshape(2, 3, 12))).all(-1).ravel().tolist() == [True] * 2 + [False] * 4
    assert score._cache_size() == 1


def test_the_gradient_of_score_under_scan(pure):
    """Against central differences of the fast path, along the gradient of each weight in turn."""

    @jax.jit
    def loss(weights):
        return jax.lax.scan(lambda total, x: (total - pure.score(weights, x).mean(), None), 0.0, TOKENS[None, :2])[0]

    for name, gradient in jax.grad(loss)(pure.weights).items():
        slope, weight = float(jnp.linalg.norm(gradient)), pure.weights[name]
        step = 2e-3 * gradient / slope**2 if slope > 0.5 else 4e-3 * gradient / slope
        up, down = (loss(pure.weights | {name: weight + sign * step}) for sign in (1, -1))
        assert (up - down) / 2 == pytest.approx(float(jnp.vdot(step, gradient)), rel=0.02, abs=2e-6), name


def test_a_step_with_weight_decay_leaves_the_rotary_tables_alone(tiny_llm, pure):
    tables = {
        name: x for name, x in tiny_llm.runtime.plain_engine.weights.items() if len(x.shape) == 2 and len(x) == 2048
    }
    assert len(tables) == 2
    assert tables.keys().isdisjoint(pure.weights)
    gradient = jax.grad(lambda tables: pure.score(pure.weights | tables, TOKENS[:2]).sum())(tables)
    assert not any(x.any() for x in gradient.values())


@pytest.mark.slow
def test_jax_keys_are_seeds(pure):
    params, key = SamplingParams(max_tokens=6, ignore_eos=True), jax.random.key(5)
    generate = jax.jit(lambda seeds: pure.generate(pure.weights, TOKENS[[0, 0, 0]], params, seeds))
    keys = jax.random.split(key, 3)
    rows = generate(keys).tolist()
    assert len(set(map(tuple, rows))) == 3
    assert generate(keys[::-1]).tolist() == rows[::-1]
    seeds = [_row_seeds(form, 3).tolist() for form in (keys, key, jax.random.key_data(keys), jax.random.PRNGKey(5))]
    assert seeds == [[int(jax.random.bits(own)) for own in keys]] * 4


def test_generate_is_the_engines_loop(tiny, tiny_llm, pure, other):
    """More rows than slots, and more steps than one call of the loop makes."""
    settings = {"max_tokens": 30, "temperature": 0.8, "top_k": 20, "logit_bias": {7: 4.0}, "repetition_penalty": 1.2}
    params, seeds = SamplingParams(**settings, stop_token_ids=[7]), np.arange(6) * 11
    generate = jax.jit(lambda weights, prompts, seeds: pure.generate(weights, prompts, params, seeds))
    each = [SamplingParams(**settings, stop_token_ids=[7], seed=int(seed)) for seed in seeds]
    expected = [result.outputs[0].token_ids for result in tiny_llm.generate(ROWS, each)]
    padded = [ids + [-1] * (30 - len(ids)) for ids in expected]
    assert min(map(len, expected)) < 30 == max(map(len, expected))
    assert generate(pure.weights, TOKENS, seeds).tolist() == padded
    assert generate(other[1], TOKENS, seeds).tolist() != padded
    empty = np.where(np.arange(6)[:, None] == 1, -1, TOKENS)
    assert generate(pure.weights, empty, seeds).tolist() == [padded[0], [-1] * 30, *padded[2:]]
    assert generate._cache_size() == 1


@pytest.mark.slow
def test_sampling_params_are_a_static_argument(tiny, pure):
    def params(bias):
        return SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, stop_token_ids=[1], logit_bias=bias)

    generate, changed = jax.jit(pure.generate, static_argnums=2), params({7: 0, 8: 0})
    for same in (changed, params({8: 0.0, 7: 0.0})):
        assert generate(pure.weights, TOKENS[2:3], same).tolist() == [reference_generate(tiny, ROWS[2], 4)]
    assert generate._cache_size() == 1
    changed.logit_bias[7] = 100.0
    with pytest.raises(ValueError, match="changed after they were a static argument"):
        generate(pure.weights, TOKENS[2:3], changed)
    assert generate(pure.weights, TOKENS[2:3], changed.clone()).tolist() == [[7] * 4]


def test_generate_maps_over_weights(tiny, pure, other):
    both = jax.tree.map(lambda *pair: jnp.stack(pair), pure.weights, other[1])
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    found = jax.vmap(lambda weights: pure.generate(weights, TOKENS[2:3], params))(both)
    assert found.tolist() == [[reference_generate(folder, ROWS[2], 4)] for folder in (tiny, other[0])]


def test_the_traced_forward_pass_is_differentiable(tiny):
    forward, weights = accel.trace(tiny / "model.onnx")
    inputs = {name: jnp.asarray(x) for name, x in Reference(tiny).feeds(ROWS[2]).items()}

    @jax.jit
    def loss(weights):
        return -jax.nn.log_softmax(forward(weights, inputs)["logits"][0, :-1])[np.arange(6), ROWS[2][1:]].sum()

    value, gradient = jax.value_and_grad(loss)(weights)
    assert value == pytest.approx(-token_logprobs(tiny, ROWS[2]).sum(), abs=1e-3)
    scale = 0.01 / sum(jnp.vdot(x, x) for x in gradient.values())
    up, down = (loss(jax.tree.map(lambda w, g, s=sign: w + s * scale * g, weights, gradient)) for sign in (1, -1))
    assert up - down == pytest.approx(0.02, rel=0.02)


def test_bad_arguments(pure):
    name = next(iter(pure.weights))
    with pytest.raises(RequestError, match=r"weight .* and is float32\[3\]"):
        pure.score(pure.weights | {name: jnp.zeros(3)}, TOKENS)
    with pytest.raises(RequestError, match=r"shape \(batch, 2 to 2049\)"):
        pure.score(pure.weights, TOKENS[0])
    with pytest.raises(RequestError, match=r"1 to 8\) under max_model_len 2048"):
        pure.generate(pure.weights, TOKENS, SamplingParams(max_tokens=2040))
    with pytest.raises(RequestError, match="seeds must be 6 integers"):
        pure.generate(pure.weights, TOKENS, SamplingParams(), seeds=3)
    with pytest.raises(RequestError, match=r"6 JAX keys or one key, not key<fry>\[2\]"):
        pure.generate(pure.weights, TOKENS, SamplingParams(), seeds=jax.random.split(jax.random.key(0)))
    with pytest.raises(UnsupportedError, match="stop, n, bad_words"):
        pure.generate(pure.weights, TOKENS, SamplingParams(stop="a", n=2, bad_words=["b"]))
