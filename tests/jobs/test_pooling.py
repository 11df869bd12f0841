"""Jobs for embedding models, classifiers and rerankers, against onnxruntime."""

import base64
import shutil
import signal

import numpy as np
import pytest

from accel import LLM
from accel.cli import build_app
from accel.errors import RequestError
from accel.jobs import ray_data
from accel.jobs.recipe import make_recipe
from accel.jobs.work import Work
from tests.api.text_encoders import CLS, POSITIONS, SEP, expected, ids_of, write_encoder, write_json, write_modules
from tests.jobs.helpers import (
    assert_errors,
    bodies,
    keep_first_lines,
    post,
    read_results,
    request,
    run_command,
    write_lines,
)

TEXTS = ["the cat sat", "a dog ran far", "mat"]
EMBED = "/v1/embeddings"


def loaded(folder):
    return LLM(folder), folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return loaded(
        write_modules(write_encoder(tmp_path_factory.mktemp("embedder")), {"pooling_mode": "mean"}, "Normalize")
    )


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return loaded(write_encoder(tmp_path_factory.mktemp("reranker"), ["logits"]))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    labels = {"0": "bad", "1": "fair", "2": "good"}
    return loaded(write_encoder(tmp_path_factory.mktemp("classifier"), ["logits"], 3, id2label=labels))


@pytest.fixture
def embed(job_of, embedder):
    return job_of(*embedder)


def embedding(embedder, text, dimensions=None):
    mean = expected(embedder[1], "last_hidden_state", text).mean(0)[:dimensions]
    return pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)


def relevance(reranker, query, document):
    return pytest.approx(1 / (1 + np.exp(-expected(reranker[1], "logits", query, document)[0])), abs=1e-5)


def test_embeddings_in_each_form_of_input_and_output(embed, embedder):
    rows = [
        post(EMBED, "one", input=TEXTS[0], user="me"),
        post(EMBED, "several", input=TEXTS, dimensions=5),
        post(EMBED, "ids", input=[CLS, *ids_of(TEXTS[1]), SEP]),
        post(EMBED, "base64", input=[[CLS, *ids_of(TEXTS[2]), SEP]], encoding_format="base64"),
        post(EMBED, "cut", input=TEXTS[1], truncate_prompt_tokens=4),
    ]
    one, several, ids, packed, cut = bodies(embed(rows))
    pytest.importorskip("openai.types").CreateEmbeddingResponse.model_validate(several, strict=True)
    assert one["data"] == [{"index": 0, "object": "embedding", "embedding": embedding(embedder, TEXTS[0])}]
    assert [item["embedding"] for item in several["data"]] == [embedding(embedder, text, 5) for text in TEXTS]
    assert several["usage"] == {"prompt_tokens": 14, "total_tokens": 14}
    assert ids["data"][0]["embedding"] == embedding(embedder, TEXTS[1])
    assert np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4") == embedding(embedder, TEXTS[2])
    assert cut["data"][0]["embedding"] == embedding(embedder, "a dog")


def test_a_table_of_texts_keeps_its_columns(embed, embedder, tmp_path):
    (tmp_path / "a.csv").write_text(
        "Who;Did;embedding;temperature\nthe cat;sat;mine;x\n;;;9\n" + "dog;" + "ran " * 9000 + ";;\n"
    )
    flags = {"template": "{who} {did}", "settings": {"dimensions": 4}}
    first, empty, long = embed(tmp_path / "a.csv", truncate=True, **flags)
    assert first == {
        "row": 1,
        "Who": "the cat",
        "Did": "sat",
        "input_embedding": "mine",
        "temperature": "x",
        "embedding": embedding(embedder, TEXTS[0], 4),
        "prompt_tokens": 5,
        "error": None,
    }
    assert empty["embedding"] is None and "the prompt is empty" in empty["error"]["message"]
    assert long["embedding"] == embedding(embedder, "dog" + " ran" * (POSITIONS - 3), 4)


def test_reranking_sorts_and_scoring_keeps_the_order(job_of, reranker):
    rows = [
        post("/rerank", "all", query="cat", documents=TEXTS),
        post("/v1/rerank", "best", query="cat", documents=[{"text": text} for text in TEXTS], top_n=1),
        post("/score", "one query", queries="cat", documents=TEXTS),
        post("/v1/score", "one each", text_1=["dog", "far"], text_2=TEXTS[:2]),
    ]
    ranked, best, scored, paired = bodies(job_of(*reranker)(rows))
    scores = [relevance(reranker, "cat", text) for text in TEXTS]
    order = sorted(range(3), key=lambda index: -scores[index].expected)
    assert order != [0, 1, 2]
    assert ranked["results"] == [
        {"index": index, "document": {"text": TEXTS[index]}, "relevance_score": scores[index]} for index in order
    ]
    assert [result["index"] for result in best["results"]] == order[:1]
    assert scored["data"] == [{"index": index, "object": "score", "score": scores[index]} for index in range(3)]
    assert [item["score"] for item in paired["data"]] == [*map(relevance, [reranker] * 2, ["dog", "far"], TEXTS)]


def test_plain_rows_are_scored_against_their_query(job_of, reranker):
    results = job_of(*reranker)([{"q": "cat", "text": text} for text in TEXTS], column="text", query_column="q")
    assert [line["score"] for line in results] == [relevance(reranker, "cat", text) for text in TEXTS]


def test_a_classifier_names_its_labels(job_of, classifier):
    plain, posted = job_of(*classifier)([{"prompt": TEXTS[0]}, post("/classify", "a", input=TEXTS[0])])
    weights = np.exp(expected(classifier[1], "logits", TEXTS[0]))
    probabilities = dict(zip(["bad", "fair", "good"], weights / weights.sum(), strict=True))
    assert plain["probabilities"] == pytest.approx(probabilities, abs=1e-5)
    assert plain["label"] == max(probabilities, key=probabilities.get)
    assert plain["confidence"] == max(plain["probabilities"].values())
    (item,) = posted["response"]["body"]["data"]
    assert item == {"index": 0, "label": plain["label"], "probs": [*plain["probabilities"].values()], "num_classes": 3}


def test_what_is_wrong_is_that_rows_error(embed):
    cases = [
        (request("a", prompt="cat"), "url must be /v1/embeddings or .*; the model is an embedding model"),
        (post(EMBED, "b"), "needs input"),
        (post(EMBED, "c", input=[]), "input has 0 items"),
        (post(EMBED, "d", input=["cat", ""]), r"input\[1\] must be text"),
        (post(EMBED, "e", input=["cat"] * 2049), "from 1 to 2,048"),
        (post(EMBED, "f", input=["cat", "nan"]), "item 1: the model's output is not finite"),
        (post(EMBED, "g", input="cat", dimensions=17), "dimensions is 17"),
        (post(EMBED, "h", input="cat", encoding_format="bytes"), "float or base64"),
        (post(EMBED, "i", input="cat", top_n=1), "top_n is not implemented"),
        (post(EMBED, "j", input=[99]), "outside the vocabulary"),
        (post(EMBED, "k", input="cat " * 30), "32 tokens.*truncate_prompt_tokens"),
        (post(EMBED, "l", input="cat " * 500_000), "over 3,072 characters"),
        (post("/score", "m", queries=["cat", "dog"], documents=TEXTS), "2 queries for 3 documents"),
        (post("/rerank", "n", query="cat", documents=TEXTS, top_n=-1), "top_n must be"),
        ({"prompt": "cat " * 30}, "32 tokens.*--truncate"),
        ("{broken", "not valid JSON"),
    ]
    assert_errors(embed, cases)


def test_a_chat_model_does_not_embed(run):
    assert_errors(run, [(post(EMBED, "a", input="cat"), "not '/v1/embeddings'; the model is one that generates text")])
    with pytest.raises(RequestError, match=r"--dimensions does not apply to .* a model of text alone"):
        run(['"a"'], "other.jsonl", settings={"dimensions": 4})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"sampling": {"max_tokens": 4}}, "--max-tokens does not apply to .* an embedding model"),
        ({"chat": True}, "--chat does not apply"),
        ({"settings": {"dimensions": 17}}, "dimensions is 17"),
    ],
)
def test_a_wrong_flag_fails_the_job_and_leaves_no_output(embed, tmp_path, flags, cause):
    with pytest.raises(RequestError, match=cause):
        embed(['"cat"'], **flags)
    assert not list(tmp_path.glob("out*"))


def test_resume_goes_on_unless_the_pooling_has_changed(embed, embedder, tmp_path):
    rows, model = [{"prompt": text} for text in TEXTS], shutil.copytree(embedder[1], tmp_path / "moved")
    embed(rows)
    keep_first_lines(tmp_path / "out.jsonl", 1)
    assert [line["embedding"] for line in embed(rows, model=model)] == [embedding(embedder, text) for text in TEXTS]
    with pytest.raises(RequestError, match="--dimensions was unset and is now 4"):
        embed(rows, settings={"dimensions": 4})
    write_json(model / "1_Pooling" / "config.json", {"pooling_mode": "cls"})
    with pytest.raises(RequestError, match="the model's settings for its encoder changed"):
        embed(rows, model=model)


def test_the_command_takes_a_pooler_config(embedder, tmp_path):
    source, output = write_lines(tmp_path / "in.txt", TEXTS[:1]), tmp_path / "out.jsonl"
    arguments = ["batch", str(embedder[1]), str(source), "-o", str(output), "--dimensions=3"]
    build_app()([*arguments, '--pooler-config={"pooling_type": "CLS", "normalize": false}'], standalone_mode=False)
    first = expected(embedder[1], "last_hidden_state", TEXTS[0])[0]
    assert read_results(output)[0]["embedding"] == pytest.approx(first[:3], abs=1e-5)
    with pytest.raises(RequestError, match="--pooler-config was"):
        build_app()(arguments, standalone_mode=False)


def test_a_ray_dataset_gets_a_column_of_vectors(embedder, monkeypatch):
    pyarrow = pytest.importorskip("pyarrow")
    monkeypatch.setattr("accel.jobs.worker.LLM", lambda: embedder[0])
    stage = ray_data._ColumnStage(Work({}, {}, make_recipe("text", None, None, False), False, "model", 0))
    good, bad = stage(pyarrow.table({"text": [TEXTS[0], ""]})).to_pylist()
    assert good == {"text": TEXTS[0], "embedding": embedding(embedder, TEXTS[0]), "prompt_tokens": 5, "error": None}
    assert bad == {"text": "", "embedding": None, "prompt_tokens": None, "error": "the prompt is empty"}


@pytest.mark.slow
def test_a_killed_job_is_finished_by_two_workers(embedder, tmp_path):
    rows = [post(EMBED, str(index), input=TEXTS[index % 3] if index != 700 else "") for index in range(1500)]
    output = tmp_path / "out.jsonl"
    arguments = [embedder[1], write_lines(tmp_path / "in.jsonl", rows), "-o", output]
    assert run_command(arguments, tmp_path, at_byte=100_000)[0] == -signal.SIGKILL
    status, log = run_command([*arguments, "--data-parallel=2"], tmp_path)
    assert status == 1 and "of 1,500 rows already" in log
    results, vectors = read_results(output), [embedding(embedder, text) for text in TEXTS]
    assert [line["custom_id"] for line in results] == [row["custom_id"] for row in rows]
    assert results.pop(700)["response"] is None
    for line in results:
        assert line["response"]["body"]["data"][0]["embedding"] == vectors[int(line["custom_id"]) % 3]


def test_embeddings_and_labels_as_tables(job_of, embed, embedder, classifier):
    parquet = pytest.importorskip("pyarrow.parquet")
    rows = [{"prompt": text} for text in ("", *TEXTS)]
    vectors = parquet.read_table(embed(rows, "vectors.parquet"))["embedding"]
    assert vectors.type.value_type == "float32"
    assert vectors.to_pylist() == [None, *(embedding(embedder, text) for text in TEXTS)]
    classify = job_of(*classifier)
    found = parquet.read_table(classify(rows, "labels.parquet", expand=True)).to_pylist()
    for row, line in zip(found[1:], classify(rows)[1:], strict=True):
        assert (row["label"], row["probabilities"]) == (line["label"], line["probabilities"])
        assert row["probabilities.fair"] == line["probabilities"]["fair"]
    with pytest.raises(RequestError, match="--label does not apply"):
        classify(rows, "refused.csv", settings={"label": ["a", "b"]})
