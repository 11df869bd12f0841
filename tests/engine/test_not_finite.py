"""A request for which the model gives NaN or infinity fails alone, and leaves nothing behind for others."""

import logging

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from accel import LLM, RequestError
from accel.evaluate import perplexity
from tests.engine.checks import assert_greedy, greedy
from tests.tiny_models import Reference, tiny_model

BAD = 95  # the token whose embedding is NaN
PREFIX = list(range(10, 26))
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "page_size": 4, "num_pages": 64, "deterministic": True}


def with_bad_token(folder, value=np.nan, **options):
    path = tiny_model(folder, **options) / "model.onnx"
    model = onnx.load(path)
    tensor = next(tensor for tensor in model.graph.initializer if "embedding" in tensor.name)
    table = numpy_helper.to_array(tensor).copy()
    table[BAD] = value
    tensor.CopyFrom(numpy_helper.from_array(table, tensor.name))
    onnx.save(model, path)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_bad_token(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module", params=["auto", "xla"])
def compiled(request, folder):
    return LLM(folder, backend=request.param, **SIZES)


@pytest.fixture
def llm(compiled):
    compiled.reset_prefix_cache()
    return compiled


def healthy(tokens=3):
    return greedy(tokens, logit_bias={BAD: -100})


def assert_failed(result, tokens=()):
    assert "not finite (NaN or infinity) in float32" in result.error
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == (list(tokens), "error")


def check_a_spoiled_prefix_is_not_reused(llm, reference):
    other, bad = llm.generate([[3] * 5, [*PREFIX, BAD]], healthy())
    (later,) = llm.generate([[*PREFIX, 7, 8]], healthy())
    assert_failed(bad)
    assert other.error is later.error is None
    assert_greedy(reference, [other, later])
    assert llm.stats.prefix_hit_tokens == 0


def test_a_spoiled_prefix_is_not_reused(llm, reference, caplog):
    check_a_spoiled_prefix_is_not_reused(llm, reference)
    assert "prompt 1: the model gave values that are not finite" in caplog.text


def test_nor_is_it_while_its_prompt_is_still_running(llm, reference):
    """The bad token is in the first of three chunks, and the second request waits for those very pages."""
    bad, follower = llm.generate([[*PREFIX, BAD, *[5] * 60], [*PREFIX, 7, 8]], healthy())
    assert_failed(bad)
    assert_greedy(reference, [follower])


def test_nor_when_a_window_has_forgotten_the_bad_token(tmp_path):
    folder = with_bad_token(tmp_path, window=3, layers=2)
    llm = LLM(folder, **SIZES)
    assert_failed(llm.generate([[*PREFIX[:8], BAD, *[5] * 70]], healthy())[0])
    assert_greedy(Reference(folder), llm.generate([[*PREFIX[:8], 7]], healthy()))


def test_a_generated_token_ends_its_request_and_keeps_what_came_before(llm, reference):
    forced = greedy(5, logit_bias={BAD: 100}, logprobs=1)
    results = {int(result.request_id): result for result in llm.stream([([4, 5], forced), ([4, 5], healthy(9))])}
    assert_failed(results[0], [BAD])
    assert len(results[1].outputs[0].token_ids) == 9
    assert_greedy(reference, [results[1]])


def test_an_overflow_of_float16_suggests_a_wider_type(tmp_path):
    folder = with_bad_token(tmp_path, 1e5)
    bad, good = LLM(folder, dtype="float16", **SIZES).generate([[1, BAD], [1, 2]], healthy())
    assert "in float16; float16 overflows easily, so try dtype='bfloat16' or 'float32'" in bad.error
    assert good.error is None


def test_on_the_dense_path(tmp_path):
    folder = with_bad_token(tmp_path, form="primitives", quirk="alibi")
    llm = LLM(folder, max_num_seqs=1, max_model_len=32)
    bad, after = llm.generate([[1, BAD, 2], [1, 2]], healthy())
    assert_failed(bad)
    assert_greedy(Reference(folder), [after])


def test_pairs_that_share_a_context_with_a_bad_one_keep_their_scores(llm, reference):
    continuations = [[1, 2], [BAD, 3], [BAD], [94, 4]]
    first, bad, last_only, fourth = llm.score([(PREFIX, continuation) for continuation in continuations])
    assert np.isnan(bad.loglikelihood) and not bad.is_greedy
    assert "not finite" in bad.error
    for scored in (first, last_only, fourth):  # a pair's last token is never fed to the model
        logits = reference(PREFIX + scored.token_ids[:-1])[0][len(PREFIX) - 1 :].astype(np.float64)
        expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        np.testing.assert_allclose(scored.token_logprobs, expected[np.arange(len(logits)), scored.token_ids], atol=1e-4)
        assert scored.error is None


def test_a_perplexity_is_refused_and_not_reported_as_nan(llm):
    with pytest.raises(RequestError, match=r"scored token \d+ of 5: the model gave values that are not finite"):
        perplexity(llm, [[1, 2, 3], [4, BAD, 5, 6]])


def test_a_sequence_shares_nothing_spoiled_and_can_be_rewound(llm, reference, caplog):
    with caplog.at_level(logging.WARNING), llm.sequence([*PREFIX, BAD]) as sequence:
        assert np.isnan(sequence.logits).all()
        assert "A sequence of 17 tokens: the model gave values that are not finite" in caplog.text
        assert_greedy(reference, llm.generate([[*PREFIX, 7]], healthy()))
        sequence.rewind(1)
        np.testing.assert_allclose(sequence.append(7), reference([*PREFIX, 7])[0][-1], atol=1e-4)
    assert llm._engine.pinned == (0,)
