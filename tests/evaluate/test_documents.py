"""Perplexity and model comparison against onnxruntime."""

import math

import numpy as np
import pytest

from accel import LLM, RequestError
from accel.convert import convert
from accel.evaluate import compare, perplexity
from tests.evaluate.reference import logprobs_of, rolling_logprobs
from tests.tiny_models import tiny_model

TEXTS = ["A café by the river, and\nthe bridge beyond it.", "", "short"]


def encoded(llm, text):
    tokenizer = llm.get_tokenizer()
    return [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize(("window", "stride"), [(None, None), (12, None), (12, 5), (7, 1), (1, 1)])
def test_every_token_is_scored_once(tiny, tiny_llm, window, stride):
    result = perplexity(tiny_llm, TEXTS, window=window, stride=stride)
    assert (result.window, result.stride) == (window or 2048, stride or window or 2048)
    parts = [rolling_logprobs(tiny, encoded(tiny_llm, text), result.window, result.stride) for text in TEXTS[::2]]
    np.testing.assert_allclose(result.document_loglikelihoods, [parts[0].sum(), 0, parts[1].sum()], atol=1e-3)
    total, tokens = sum(map(sum, parts)), sum(map(len, parts))
    assert (result.tokens, result.words, result.bytes) == (tokens, 11, 52)
    assert result.perplexity == pytest.approx(math.exp(-total / tokens), rel=1e-4)
    assert result.word_perplexity == pytest.approx(math.exp(-total / 11), rel=1e-3)
    assert result.bits_per_byte == pytest.approx(-total / 52 / math.log(2), rel=1e-4)


def test_one_document_as_text_or_ids(tiny_llm):
    text, ids = perplexity(tiny_llm, TEXTS[0]), perplexity(tiny_llm, encoded(tiny_llm, TEXTS[0]))
    assert (ids.perplexity, ids.bits_per_byte, ids.words) == (text.perplexity, None, None)


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        ([""], {}, "no token to score"),
        (["a", 3.5], {}, "document 1: the document must be text"),
        ("a", {"window": 4096}, "window is 4096, but max_model_len is 2048"),
        ("a", {"window": 4, "stride": 5}, "stride must be an integer at least 1 and at most 4"),
    ],
)
def test_bad_input(tiny_llm, documents, options, message):
    with pytest.raises(RequestError, match=message):
        perplexity(tiny_llm, documents, **options)


def test_comparison_of_models_with_different_pools(tiny, tiny_llm, tmp_path):
    folder = convert("tiny", tmp_path / "other", seed=1)
    result = compare(tiny_llm, LLM(folder, max_num_seqs=2, max_num_batched_tokens=8, page_size=4), TEXTS)
    texts = [encoded(tiny_llm, text) for text in TEXTS if text]
    own, other = (np.concatenate([logprobs_of(model, ids[:-1]) for ids in texts]) for model in (tiny, folder))
    targets = np.arange(len(own)), np.concatenate([ids[1:] for ids in texts])
    divergence, perplexities = (
        (np.exp(other) * (other - own)).sum(1),
        [np.exp(-x[targets].mean()) for x in (own, other)],
    )
    np.testing.assert_allclose(
        [result.kl_divergence, result.kl_divergence_max, result.perplexity, result.reference_perplexity],
        [divergence.mean(), divergence.max(), *perplexities],
        rtol=1e-4,
    )
    assert result.perplexity_change == pytest.approx(perplexities[0] / perplexities[1] - 1, abs=1e-4)
    assert result.top1_agreement == np.mean(own.argmax(1) == other.argmax(1))


def test_comparison_needs_one_vocabulary(tiny_llm, tmp_path):
    with pytest.raises(RequestError, match="vocabularies differ: 320 and 96"):
        compare(tiny_llm, LLM(tiny_model(tmp_path / "small")), "a")
    with pytest.raises(RequestError, match=r"vocabularies differ: .* has the ids"):
        compare(tiny_llm, LLM(tiny_model(tmp_path / "words", vocab=320, tokenizer=True)), "a")
    with pytest.raises(RequestError, match="not with itself"):
        compare(tiny_llm, tiny_llm, "a")
