"""Exported and published encoders against their goldens, each case alone and all as one batch."""

import json

import numpy as np
import pytest

from accel import LLM, PoolingParams

TOLERANCE = 1e-4


def golden(shared, name):
    return json.loads((shared / "encoders" / name / "expected.json").read_text())


def together_and_alone(run, cases):
    for results in (run(cases), [run([case])[0] for case in cases]):
        assert [result.prompt_token_ids for result in results] == [case["input_ids"] for case in cases]
        yield [result.outputs for result in results]


def check_scores(llm, cases, key, **settings):
    def rerank(some):
        return llm.rerank([case["text"] for case in some], [case["text_pair"] for case in some], **settings)

    for outputs in together_and_alone(rerank, cases):
        scores = [[output.score] for output in outputs]
        np.testing.assert_allclose(scores, [case[key] for case in cases], atol=TOLERANCE)


def test_an_exported_embedding_model(shared):
    llm, cases = LLM(shared / "encoders/bert-embed-optimum"), golden(shared, "bert-embed-optimum")["cases"]
    for outputs in together_and_alone(lambda some: llm.embed([case["text"] for case in some]), cases):
        embeddings = [output.embedding for output in outputs]
        np.testing.assert_allclose(embeddings, [case["embedding"] for case in cases], atol=TOLERANCE)


def test_an_exported_reranker(shared):
    llm, cases = LLM(shared / "encoders/bert-rerank-optimum"), golden(shared, "bert-rerank-optimum")["cases"]
    check_scores(llm, cases, "probs")
    check_scores(llm, cases, "logits", pooling_params=PoolingParams(use_activation=False))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [("model", None, {}), ("onnx_model", "onnx/model.onnx", {"truncate_prompt_tokens": 256})],
)
def test_minilm_embeds(shared, name, file, settings):
    """The checkpoint's files cut a text to 256 tokens; the ONNX repository has none of them."""
    expected = golden(shared, "all-minilm-l6-v2")
    llm, cases = LLM(expected[name], file=file), expected["cases"]
    for outputs in together_and_alone(lambda some: llm.embed([case["text"] for case in some], **settings), cases):
        embeddings = np.array([output.embedding for output in outputs])
        np.testing.assert_allclose(embeddings[:, :8], [case["embedding_first8"] for case in cases], atol=TOLERANCE)
        np.testing.assert_allclose(embeddings @ embeddings.T, expected["cosines"], atol=TOLERANCE)


@pytest.mark.slow
@pytest.mark.hub
def test_minilm_reranks_by_its_logit(shared):
    expected = golden(shared, "ms-marco-minilm-l6-v2")
    check_scores(LLM(expected["model"]), expected["cases"], "logits")
