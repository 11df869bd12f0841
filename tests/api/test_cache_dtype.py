"""`kv_cache_dtype`: an 8-bit cache under generation, scoring and sequences."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel_kernels as kernels
from accel import LLM, RequestError
from accel.api import loading
from accel.api.inspection import inspect_package
from accel.evaluate import perplexity
from accel.options import EngineOptions
from tests.conftest import SMOL
from tests.engine.checks import greedy, random_prompts
from tests.tiny_models import Reference, tiny_model

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "page_size": 4, "num_pages": 48, "deterministic": True}
(PROMPT,) = random_prompts(0, [10])
HEAD = 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), head_size=HEAD)


INTERPRETED = [pytest.param(f"{dtype}-interpret", marks=pytest.mark.slow) for dtype in ("fp8", "int8")]


@pytest.fixture(scope="module", params=["fp8-native", "int8-native", "int8-xla", *INTERPRETED])
def llm(request, folder):
    dtype, backend = request.param.split("-")
    return LLM(folder, kv_cache_dtype=dtype, backend=backend, **SIZES)


def rounded(cache, dtype):
    """NumPy's rounding of a (heads, positions, size) cache, and the distance to the next value that could be held."""
    if dtype == "fp8":
        return cache.astype(jnp.float8_e4m3fn).astype(np.float32), np.maximum(np.abs(cache) / 8, 2**-9)
    scale = np.abs(cache).max(-1, keepdims=True) / 127
    return np.rint(cache / scale) * scale, scale


def test_the_first_layer_holds_onnxruntimes_keys_and_values_rounded(llm, folder):
    with llm.sequence(PROMPT) as sequence:
        found = sequence.kv()
    for name, cache in Reference(folder)(PROMPT)[1].items():
        if ".0." in name:
            expected, spacing = rounded(cache[0], llm._engine.options.kv_cache_dtype)
            errors = np.abs(found[name] - expected)
            assert (errors > 1e-5).mean() < 0.01 and (errors <= 1.01 * spacing).all()  # but for a few near a tie


def test_generation_scoring_and_sequences_agree(llm, folder):
    (output,) = llm.generate([PROMPT], greedy(3, logprobs=0))[0].outputs
    tokens = output.token_ids
    generated = [entry[token].logprob for entry, token in zip(output.logprobs, tokens, strict=True)]
    llm.reset_prefix_cache()
    scored, _ = llm.score([(PROMPT, tokens), (PROMPT, [1, 2])])  # these part inside a page, which is copied
    np.testing.assert_allclose(scored.token_logprobs, generated, atol=1e-5)
    with llm.sequence(PROMPT) as sequence, sequence.fork() as fork:
        logits = fork.append(tokens[:2])
    np.testing.assert_allclose(jax.nn.log_softmax(logits)[tokens[2]], generated[2], atol=1e-5)

    exact = Reference(folder)(PROMPT + tokens[:2])[0][-1]
    precision = {"fp8": 2**-4, "int8": 2**-7}[llm._engine.options.kv_cache_dtype]
    assert 1e-4 < np.abs(logits - exact).max() < 4 * precision * np.abs(exact).max()


def test_a_saved_sequence_goes_on_as_it_would_have(llm, folder, tmp_path):
    with llm.sequence(PROMPT) as sequence:
        sequence.save(tmp_path / "state")
        held, expected = sequence.kv(), sequence.append(5)
    with llm.sequence(load=tmp_path / "state") as loaded:
        np.testing.assert_allclose(loaded.append(5), expected, atol=1e-5)
    wide = LLM(folder, **SIZES).sequence(load=tmp_path / "state")
    assert all(np.array_equal(cache, held[name]) for name, cache in wide.kv().items())


@pytest.mark.parametrize(
    ("dtype", "stored", "share"), [("fp8", "float8_e4m3fn", 0.5), ("int8", "int8", 0.5 + 2 / HEAD)]
)
def test_the_pool_is_half_as_large(folder, dtype, stored, share):
    wide, narrow = (
        inspect_package(loading.open_model(folder), EngineOptions(dtype="bfloat16", kv_cache_dtype=name, **SIZES))
        for name in ("auto", dtype)
    )
    assert [group["dtype"] for group in (*wide["groups"], *narrow["groups"])] == ["bfloat16", stored]
    assert narrow["groups"][0]["bytes_per_token"] == share * wide["groups"][0]["bytes_per_token"]
    assert narrow["memory"]["cache_bytes"] == pytest.approx(share * wide["memory"]["cache_bytes"], rel=0.03)


@pytest.mark.parametrize("backend", ["native", "xla", "interpret"])
@pytest.mark.parametrize("half", [0, 1])
def test_int8_does_not_hide_a_value_that_is_not_finite(backend, half):
    pool = kernels.make_pool(1, 1, 1, 16, 16, "int8", scales_each_token=True, backend=backend)
    batch = kernels.ragged_batch([[0]], [1], [0], num_tokens=1, page_size=16)
    qkv = np.ones((3, 1, 1, 16), np.float32)
    qkv[1 + half, ..., 3] = np.nan
    q, pool = kernels.rope_append(pool, batch, *qkv, layer=0, backend=backend)
    assert np.isnan(kernels.paged_attention(q, pool, batch, layer=0, backend=backend)).any()


def test_what_cannot_have_it_is_refused(folder, tmp_path):
    with pytest.raises(RequestError, match="kv_cache_dtype must be auto, fp8 or int8, not 'fp8_e5m2'"):
        LLM(folder, kv_cache_dtype="fp8_e5m2")
    with pytest.raises(RequestError, match="kv_cache_dtype must be"):
        LLM(folder, kv_cache_dtype=np.dtype("int8"))
    with pytest.raises(RequestError, match="kv_cache_dtype needs pages"):
        LLM(tiny_model(tmp_path, form="primitives", quirk="alibi"), kv_cache_dtype="fp8")


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_models_perplexity_moves_by_under_two_percent():
    text = [" ".join(topics[name].split())[:6000] for name in ("objects", "naming", "compound")]  # Python's manual
    exact, *narrow = (
        perplexity(LLM(SMOL, kv_cache_dtype=dtype, max_model_len=2048), text).perplexity
        for dtype in ("auto", "fp8", "int8")
    )
    assert all(0 < abs(value / exact - 1) < 0.02 for value in narrow)
