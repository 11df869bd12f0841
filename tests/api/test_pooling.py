"""`embed`, `classify` and `rerank` on a small encoder, against onnxruntime and NumPy."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accel import AccelError, PoolerConfig, PoolingParams, RequestError, UnsupportedError
from accel.api.loading import open_model
from accel.api.pooling import pooler as pooling
from accel.api.pooling.params import PoolingRequest
from accel.engine.encoding import EncoderRunner
from accel.options import EngineOptions
from tests.api.text_encoders import CLS, POSITIONS, SEP, expected, ids_of, write_encoder, write_modules

TEXTS = ["the cat sat on a mat", "dog", "", "a dog ran far"]
LONG = " ".join(["the cat ran"] * 10)


def load(folder, config=None, **options):
    return pooling.load_pooler(open_model(folder), EngineOptions(**options), None, config)


def unit(vector):
    return vector / np.linalg.norm(vector)


def embeddings(results):
    return np.array([result.outputs.embedding for result in results])


def close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=1e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_encoder(tmp_path_factory.mktemp("embedder"), ["pooler_output", "last_hidden_state"])
    return write_modules(folder, {"pooling_mode_mean_tokens": True}, "Normalize")


@pytest.fixture(scope="module")
def embedder(folder):
    return load(folder)


@pytest.fixture(scope="module")
def means(folder):
    return {text: expected(folder, "last_hidden_state", text).mean(axis=0) for text in TEXTS}


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return load(write_encoder(tmp_path_factory.mktemp("reranker"), ["logits"]))


def test_texts_and_ids_give_the_same_embeddings_in_order(embedder, means):
    results = embedder.embed(TEXTS)
    close(embeddings(results), [unit(means[text]) for text in TEXTS])
    assert [result.request_id for result in results] == ["0", "1", "2", "3"]
    assert [result.prompt_token_ids for result in results] == [[CLS, *ids_of(text), SEP] for text in TEXTS]
    ids = results[0].prompt_token_ids
    for prompt in (TEXTS[0], {"prompt": TEXTS[0]}, ids, np.array([ids]), {"prompt_token_ids": ids}):
        close(embeddings(embedder.embed(prompt)), [unit(means[TEXTS[0]])])
    assert embedder.embed([]) == []


def test_each_text_has_its_own_params(embedder, means):
    params = [PoolingParams(dimensions=5), PoolingParams(use_activation=False), PoolingParams(normalize=True)]
    short, raw, plain = (result.outputs for result in embedder.embed(["dog"] * 3, pooling_params=params))
    close(short.embedding, unit(means["dog"][:5]))
    close(raw.embedding, means["dog"])
    close(plain.embedding, unit(means["dog"]))
    assert short.hidden_size == 5


def test_an_embedding_model_reranks_by_cosine(embedder, means):
    for params in (None, PoolingParams(use_activation=False)):
        scores = [result.outputs.score for result in embedder.rerank("dog", TEXTS, pooling_params=params)]
        close(scores, [unit(means["dog"]) @ unit(means[text]) for text in TEXTS])


def test_a_cross_encoder_scores_pairs_with_their_token_types(reranker):
    queries = ["the cat", "a dog"]
    logits = np.array(
        [expected(reranker.package.root, "logits", *pair)[0] for pair in zip(queries, TEXTS, strict=False)]
    )
    results = reranker.rerank(queries, TEXTS[:2])
    close([result.outputs.score for result in results], 1 / (1 + np.exp(-logits)))
    raw = PoolingParams(use_activation=False)
    as_ids = {"prompt_token_ids": results[1].prompt_token_ids, "token_type_ids": [0, 0, 0, 0, 1, 1]}
    results = reranker.classify([("the cat", TEXTS[0]), as_ids], pooling_params=raw)
    close([result.outputs.probs for result in results], logits[:, None])


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"truncate_prompt_tokens": 4}, "the cat"),
        ({"truncate_prompt_tokens": -1}, " ".join(LONG.split()[: POSITIONS - 2])),
        ({"pooling_params": PoolingParams(truncate_prompt_tokens=4)}, "the cat"),
        ({"tokenization_kwargs": {"truncation": True, "max_length": 4}}, "the cat"),
        ({"tokenization_kwargs": {"truncate_prompt_tokens": 4, "truncation_side": "left"}}, "cat ran"),
    ],
)
def test_a_text_is_cut_when_asked_and_keeps_its_special_tokens(embedder, folder, settings, kept):
    (result,) = embedder.embed(LONG, **settings)
    assert result.prompt_token_ids == [CLS, *ids_of(kept), SEP]
    close(result.outputs.embedding, unit(expected(folder, "last_hidden_state", kept).mean(axis=0)))
    assert len(embedder.tokenizer.encode(LONG)) == 32  # the caller's tokenizer still cuts nothing


def test_the_longer_text_of_a_pair_is_cut_and_ids_are_sliced(reranker, embedder):
    (result,) = reranker.rerank("a dog", LONG, truncate_prompt_tokens=8)
    assert result.prompt_token_ids == [CLS, *ids_of("a dog"), SEP, *ids_of("the cat ran"), SEP]
    assert embedder.embed(ids_of(LONG), truncate_prompt_tokens=3)[0].prompt_token_ids == ids_of("the cat ran")
    with pytest.raises(RequestError, match="pair 1: the text cannot be cut to 8 tokens"):
        reranker.rerank(
            ["dog", LONG], [LONG, "dog"], tokenization_kwargs={"truncation": "only_second", "max_length": 8}
        )


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (["dog", LONG], {}, "prompt 1: the prompt has 32 tokens, but max_model_len is 24; truncate_prompt_tokens=-1"),
        (LONG, {"truncate_prompt_tokens": 25}, "truncate_prompt_tokens is 25, but max_model_len is 24"),
        ("dog", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be an integer at least 1"),
        ("", {"tokenization_kwargs": {"add_special_tokens": False}}, "prompt 0: the prompt is empty"),
        ([[4], []], {}, "prompt 1: the prompt is empty"),
        ([[4, 99]], {}, "prompt 0: token id 99 at index 1 of the prompt is outside the vocabulary of 15"),
        (["dog", None], {}, "prompt 1: the prompt must be text or a list of token ids, not None"),
        (["dog", "\ud800"], {}, "prompt 1: the text is not valid Unicode"),
        ([("dog", "cat")], {}, "prompt 0: an embedding model takes one text"),
        ({"prompt_token_ids": [4], "token_type_ids": [2]}, {}, "token id 2 at index 0 of token_type_ids"),
        ({"prompt": "dog", "multi_modal_data": {}}, {}, "a prompt has no option multi_modal_data"),
        ("dog", {"pooling_params": PoolingParams(dimensions=17)}, "dimensions is 17, but the model's .* have 16"),
        ("dog", {"pooling_params": [PoolingParams()] * 2}, "1 prompts but 2 pooling_params"),
        ("dog", {"pooling_params": {"dimensions": 2}}, "pooling_params must be PoolingParams, not dict"),
        ("dog", {"tokenization_kwargs": {"padding": True}}, "tokenization_kwargs has no option padding"),
        ("dog", {"batch_size": 8}, "embed has no option batch_size"),
    ],
)
def test_a_bad_request_is_refused_by_its_place_and_cause(embedder, prompts, settings, message):
    with pytest.raises(AccelError, match=message):
        embedder.embed(prompts, **settings)


def test_a_model_refuses_the_tasks_and_options_of_another_kind(embedder, reranker, folder):
    with pytest.raises(RequestError, match="an embedding model, so it cannot classify; it can embed and rerank"):
        embedder.classify("dog")
    with pytest.raises(RequestError, match="a classifier with 1 label, so it cannot embed"):
        reranker.embed("dog")
    with pytest.raises(RequestError, match="2 queries for 3 documents"):
        reranker.rerank(["dog", "cat"], TEXTS[:3])
    with pytest.raises(UnsupportedError, match="has no option page_size, kv_cache_dtype"):
        load(folder, page_size=8, kv_cache_dtype="fp8")
    with pytest.raises(RequestError, match="max_model_len is 25, but the model takes at most 24"):
        load(folder, max_model_len=25)
    with pytest.raises(RequestError, match="pooling_type must be one of CLS, MAX, MEAN"):
        PoolerConfig(pooling_type="ALL")


def test_a_stream_gives_each_bad_request_its_own_error(embedder, means):
    prompts = ["dog", LONG, "the nan", 7.5, TEXTS[0]]
    requests = [PoolingRequest("embed", prompt) for prompt in prompts]
    requests += [PoolingRequest("classify", "dog"), PoolingRequest("rerank", "dog", "dog")]
    results = list(embedder.stream(requests))
    assert [result.request_id for result in results if result.outputs is None] == ["1", "2", "3", "5"]
    assert "32 tokens" in results[1].error
    assert "not finite" in results[2].error
    close(embeddings([results[0], results[4]]), [unit(means["dog"]), unit(means[TEXTS[0]])])
    close(results[6].outputs.score, 1)


def test_an_endless_stream_is_read_only_two_windows_ahead(embedder, means, monkeypatch):
    monkeypatch.setattr(pooling, "WINDOW_REQUESTS", 3)
    read = itertools.count()
    requests = (PoolingRequest("embed", TEXTS[index % 4]) for index in read)
    results = list(itertools.islice(embedder.stream(requests), 8))
    close(embeddings(results), [unit(means[text]) for text in TEXTS * 2])
    assert next(read) == 12


def test_threads_share_a_model_and_a_paused_stream_holds_none_up(embedder, means):
    paused, start = embedder.stream(PoolingRequest("embed", text) for text in TEXTS), threading.Barrier(4)
    next(paused)

    def embed(text):
        start.wait()
        return embedder.embed(text, truncate_prompt_tokens=len(text.split()) + 2)[0]

    with ThreadPoolExecutor(4) as pool:
        close(embeddings(pool.map(embed, TEXTS)), [unit(means[text]) for text in TEXTS])
    close(embeddings(paused), [unit(means[text]) for text in TEXTS[1:]])


def test_a_device_call_keeps_to_the_callers_limits(folder, means, monkeypatch):
    run, sizes = EncoderRunner.run, []

    def recorded(self, items):
        sizes.append([item["input_ids"].size for item in items])
        return run(self, items)

    monkeypatch.setattr(EncoderRunner, "run", recorded)
    results = load(folder, max_num_seqs=2, max_num_batched_tokens=7).embed(TEXTS)
    close(embeddings(results), [unit(means[text]) for text in TEXTS])
    assert sizes == [[8], [3, 2], [6]]
