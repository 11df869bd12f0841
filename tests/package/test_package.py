import json

import pytest

from accel.errors import PackageError, UnsupportedError
from accel.package import bind_inputs, locate, open_package
from accel.package.validation import validate
from tests.package.builder import Builder
from tests.package.manifests import write
from tests.tiny_models import Reference, save, tiny_model

GENAI = {"decoder": {"filename": "model.onnx"}}
ADDED = {"added_tokens": [{"id": 11, "content": "<|im_end|>"}, {"id": 12, "content": "<x>"}]}


def package_with(folder, encoding="utf-8", **documents):
    tiny_model(folder, layers=1)
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document), encoding=encoding)
    return open_package(locate(folder))


def save_add(folder, output="c"):
    g = Builder("float16")
    g.Add("a", "b", out=output)
    save(g.model([g.port("a", ["n"]), g.port("b", ["n"])], [g.port(output, ["n"])]), folder / "add.onnx")


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        ({"config": {"eos_token_id": 0}}, (0,)),
        ({"config": {"text_config": {"eos_token_id": [3, 4]}}}, (3, 4)),
        ({"config": {"eos_token_id": 1}, "generation_config": {"eos_token_id": [2, 3]}}, (2, 3)),
        ({"genai_config": {"model": {**GENAI, "eos_token_id": [6]}}, "generation_config": {"eos_token_id": 6}}, (6,)),
        ({"config": {"eos_token_id": 1}, "tokenizer_config": {"eos_token": "<x>"}, "tokenizer": ADDED}, (1, 12)),
        ({"special_tokens_map": {"eos_token": {"content": "<x>"}}, "tokenizer": ADDED}, (12,)),
        ({"tokenizer_config": {"eos_token": "e", "added_tokens_decoder": {"8": {"content": "e"}}}}, (8,)),
        ({"tokenizer": ADDED}, (11,)),
    ],
)
def test_stop_tokens_come_from_every_usual_file(tmp_path, documents, expected):
    assert package_with(tmp_path, **documents).eos_token_ids == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_limit_and_sampling_defaults(tmp_path, encoding):
    (tmp_path / "inference_metadata.yaml").write_text("generation: {defaults: {top_k: 3}}")
    package = package_with(
        tmp_path,
        encoding,
        genai_config={"model": {**GENAI, "context_length": 4096}, "search": {"top_k": 50, "temperature": 0}},
        generation_config={"temperature": 0.7, "top_p": 0.9, "transformers_version": "5"},
        config={"n_positions": 128},
    )
    found = package.generation
    assert (found.top_k, found.temperature, found.top_p, found.do_sample) == (3, 0.0, 0.9, None)
    assert package.max_model_len == 128


def test_a_bad_config_is_named(tmp_path):
    with pytest.raises(PackageError, match=r"generation_config\.json: eos_token_id: expected"):
        _ = package_with(tmp_path, generation_config={"eos_token_id": "2"}).eos_token_ids
    (tmp_path / "generation_config.json").write_text('{"top_k": ')
    with pytest.raises(PackageError, match=r"generation_config\.json is not valid JSON"):
        _ = open_package(locate(tmp_path)).generation


@pytest.mark.parametrize("embeds", [False, True])
def test_a_bare_export_gets_a_valid_single_pass(tmp_path, embeds):
    package = open_package(locate(tiny_model(tmp_path, layers=1, embeds=embeds)))
    validate(package.manifest)
    feeds = Reference(tmp_path).feeds([1, 2]) | {"input_ids": [[1, 2]]}
    feeds.pop("inputs_embeds", None)
    assert bind_inputs(package.manifest, feeds).keys() == {f"request.{name}" for name in feeds}
    assert list(package.manifest.workflow.outputs) == ["logits", "present.0.key", "present.0.value"]
    assert (package.has_loop, package.workflow_problem) == (False, None)


def test_a_loop_that_does_not_fit_its_graphs_is_set_aside(tmp_path, caplog):
    write(tmp_path)
    with pytest.raises(PackageError, match=r"components\.add\.implementation\.artifact: .*add\.onnx is missing"):
        _ = open_package(locate(tmp_path)).has_loop
    save_add(tmp_path)
    assert open_package(locate(tmp_path)).has_loop
    save_add(tmp_path, output="d")
    package = open_package(locate(tmp_path))
    assert not package.has_loop
    assert package.workflow_problem.endswith("cases.true.outputs.c: the graph of 'add' has no output 'c'")
    assert package.workflow_problem in caplog.text


def test_an_artifact_stays_inside_the_package(tmp_path):
    save_add(tmp_path)
    (tmp_path / "package").mkdir()
    path = write(tmp_path / "package", {"~/components/add/implementation/artifact": "../add.onnx"})
    with pytest.raises(PackageError, match="outside the package folder"):
        open_package(locate(path)).graph("add")


def test_a_package_with_a_missing_feature_opens_but_gives_no_graph(tmp_path):
    save_add(tmp_path)
    package = open_package(locate(write(tmp_path, {"~/state/sum/scope": "session"})))
    with pytest.raises(UnsupportedError, match="session cells"):
        package.graph("add")
