"""What a model's own files say about pooling, activations and long texts."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from accel import AccelError, PoolerConfig, RequestError, UnsupportedError
from accel.api.loading import open_model
from accel.api.pooling.pooler import is_encoder_only
from tests.api.test_pooling import LONG, close, embeddings, load, unit
from tests.api.text_encoders import CLS, INPUTS, SEP, WIDTH, expected, ids_of, write_encoder, write_json, write_modules

TEXTS = ["the cat sat on a mat", "a dog ran far far far"]
POOLS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(axis=0),
    "mean": lambda x: x.mean(axis=0),
    "mean_sqrt_len_tokens": lambda x: x.sum(axis=0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, axis=0, weights=np.arange(1, len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}


def pooled(folder, *modes, texts=TEXTS):
    states = [expected(folder, "last_hidden_state", text) for text in texts]
    return [np.concatenate([POOLS[mode](x) for mode in modes]) for x in states]


def write_dense(folder, inputs=WIDTH, **config):
    random = np.random.default_rng(1)
    weight, bias = random.normal(0, 0.3, (4, inputs)).astype(np.float32), random.normal(size=4).astype(np.float32)
    write_json(folder / "2_Dense" / "config.json", {"in_features": inputs, "out_features": 4, **config})
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense" / "model.safetensors")
    return weight, bias


def test_every_mode_pools_only_its_own_texts_rows(tmp_path):
    modes, texts = list(POOLS)[::-1], [*TEXTS, "dog"]
    folder = write_modules(write_encoder(tmp_path), {"pooling_mode": modes})
    close(embeddings(load(folder).embed(texts)), pooled(folder, *modes, texts=texts))


def test_flagged_modes_have_a_fixed_order_and_dense_layers_follow(tmp_path):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    folder = write_modules(write_encoder(tmp_path), flags, "Dense", "Normalize")
    weight, bias = write_dense(folder, 2 * WIDTH, activation_function="torch.nn.modules.activation.Tanh")
    wanted = [unit(np.tanh(weight @ x + bias)) for x in pooled(folder, "cls", "mean")]
    close(embeddings(load(folder).embed(TEXTS)), wanted)


def test_with_no_files_the_choice_is_logged_and_a_config_overrules_it(tmp_path, caplog):
    folder = write_encoder(tmp_path)
    close(embeddings(load(folder).embed(TEXTS)), [unit(x) for x in pooled(folder, "mean")])
    assert "states no pooling, so it gets mean pooling and unit length" in caplog.text
    pooler = load(folder, PoolerConfig(pooling_type="LAST", use_activation=False, dimensions=3))
    close(embeddings(pooler.embed(TEXTS)), [x[:3] for x in pooled(folder, "lasttoken")])


def test_a_graph_that_pools_is_not_pooled_or_projected_again(tmp_path):
    folder = write_encoder(tmp_path, ["last_hidden_state", "sentence_embedding"])
    write_modules(folder, {"pooling_mode": "mean"}, "Dense")
    close(embeddings(load(folder).embed(TEXTS)), [expected(folder, "sentence_embedding", text) for text in TEXTS])


def test_a_manifests_profile_overrules_the_other_files(tmp_path):
    folder = write_encoder(tmp_path, ["sentence_embedding", "last_hidden_state"])
    write_modules(folder, {"pooling_mode": "mean"})
    ids = {"contract": {"dtype": "int64", "shape": [None, None]}, "source": {"kind": "application"}}
    invoke = {"component": "model", "inputs": {name: name for name in INPUTS}, "outputs": {"last_hidden_state": "x"}}
    workflow = {
        "inputs": {name: ids | {"source": {"kind": "application", "name": name}} for name in INPUTS},
        "outputs": {"states": {"contract": {"dtype": "float32", "shape": [None, None, WIDTH]}}},
        "components": {"model": {"implementation": {"kind": "onnx", "artifact": "model.onnx"}}},
        "steps": [{"kind": "invoke", **invoke}, {"kind": "emit", "value": "x", "output": "states", "mode": "replace"}],
    }
    profile = {"kind": "embedding", "version": "1", "outputs": {"embedding": "states"}}
    profile["pooling"] = {"kind": "max", "axis": 1, "normalize": True}
    write_json(folder / "inference_metadata.json", {"pipeline": {"workflow": workflow}, "profiles": {"embed": profile}})
    close(embeddings(load(folder).embed(TEXTS)), [unit(x) for x in pooled(folder, "max")])


def test_the_text_config_cuts_lowers_and_prefixes_texts(tmp_path):
    folder = write_modules(write_encoder(tmp_path), {"pooling_mode": "mean"})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 5, "do_lower_case": True})
    settings = {"prompts": {"query": "query: ", "document": None}, "default_prompt_name": "query", "truncate_dim": 3}
    write_json(folder / "config_sentence_transformers.json", settings)
    pooler = load(folder)
    close(embeddings(pooler.embed(LONG.upper())), [pooled(folder, "mean", texts=["query: the cat"])[0][:3]])
    with pytest.raises(RequestError, match="33 tokens, but max_model_len is 5"):
        pooler.embed(LONG, tokenization_kwargs={"truncation": False})
    with pytest.raises(RequestError, match="30 tokens, but max_model_len is 5"):
        pooler.embed(ids_of(LONG))
    assert load(folder, max_model_len=6).embed(LONG)[0].prompt_token_ids == [CLS, *ids_of("query: the cat ran"), SEP]


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({}, lambda x: np.exp(x) / np.exp(x).sum()),
        ({"problem_type": "multi_label_classification"}, lambda x: 1 / (1 + np.exp(-x))),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, lambda x: x),
    ],
)
def test_the_config_chooses_a_classifiers_activation(tmp_path, config, activation):
    folder = write_encoder(tmp_path, ["last_hidden_state", "logits"], labels=3, **config)
    pooler = load(folder)
    probs = [result.outputs.probs for result in pooler.classify(TEXTS)]
    close(probs, [activation(expected(folder, "logits", text)) for text in TEXTS])
    with pytest.raises(RequestError, match="a classifier with 3 labels, so it cannot rerank"):
        pooler.rerank("dog", TEXTS)


@pytest.mark.parametrize(
    ("head", "words"), [("ForMaskedLM", "a masked language model"), ("ForTokenClassification", "a token classifier")]
)
def test_scores_for_each_token_are_refused_by_name(tmp_path, head, words):
    folder = write_encoder(tmp_path, ["token_logits"], architectures=[f"Some{head}"])
    assert is_encoder_only(open_model(folder))
    with pytest.raises(UnsupportedError, match=f"model.onnx is {words} .'token_logits'."):
        load(folder)


def test_a_decoder_is_no_encoder_with_or_without_its_past(tmp_path, tiny):
    assert not is_encoder_only(open_model(tiny))
    assert not is_encoder_only(open_model(write_encoder(tmp_path, ["token_logits"], architectures=["SomeForCausalLM"])))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "2_Dense/model.safetensors").unlink(), "2_Dense/model.safetensors is missing"),
        (lambda folder: write_dense(folder, inputs=5), "a Dense module takes 5 dimensions, but is given 16"),
        (lambda folder: write_dense(folder, out_features=9), r"no tensor 'linear.weight' of shape \[9, 16\]"),
        (lambda folder: write_dense(folder, activation_function="own.Swish"), "no activation 'own.Swish'"),
        (lambda folder: write_dense(folder, use_residual=True), "no use_residual"),
        (lambda folder: write_modules(folder, {}, "LayerNorm"), "cannot run the module LayerNorm in '2_LayerNorm'"),
        (lambda folder: write_modules(folder, {"pooling_mode_median": True}), "no pooling mode 'pooling_mode_median'"),
        (lambda folder: (folder / "1_Pooling/config.json").unlink(), "1_Pooling/config.json: no such file"),
        (lambda folder: (folder / "modules.json").write_text("[{"), "modules.json cannot be read as JSON"),
        (
            lambda folder: write_json(folder / "modules.json", [{"type": "Pooling", "path": ".."}]),
            "outside the package",
        ),
    ],
)
def test_a_module_that_cannot_run_is_never_skipped(tmp_path, damage, message):
    folder = write_modules(write_encoder(tmp_path), {"pooling_mode": "mean"}, "Dense")
    write_dense(folder)
    damage(folder)
    with pytest.raises(AccelError, match=message):
        load(folder)
