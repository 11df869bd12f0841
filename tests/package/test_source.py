import json
import subprocess
import sys

import huggingface_hub.constants
import pytest

from accel.convert.weights import weight_files
from accel.errors import PackageError, RequestError, UnsupportedError
from accel.package import find_decoder, locate, open_package
from accel.package.source import locate_tokenizer
from tests.package.manifests import write
from tests.tiny_models import decoder_model, embedding_model, save, save_tokenizer, tiny_model

COMMIT = "c0ffee" * 6 + "c0ff"


def dump(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def refuse_quantized(graph):
    if found := {node.op for node in graph.nodes} & {"MatMulInteger", "MatMulBnb4"}:
        raise UnsupportedError(f"{graph.source} uses {found.pop()}")


@pytest.fixture
def variants(tmp_path):
    """A repository as transformers.js lays it out."""
    folder = tmp_path / "repository"
    for suffix, head in (("_fp16", "float"), ("_int8", "int8"), ("_bnb4", "bnb4")):
        save(decoder_model(head=head, layers=1), folder / f"onnx/model{suffix}.onnx", external=True)
    save_tokenizer(folder, eos=5)
    dump(folder / "config.json", {"max_position_embeddings": 64})
    (folder / "README.md").write_text("")
    return folder


@pytest.fixture
def providers(tmp_path):
    """A repository with a described model for each execution provider."""
    folder = tmp_path / "repository"
    for name in ("cpu/int4", "cuda/fp16"):
        save(decoder_model(layers=1), folder / name / "tiny.onnx", external=True)
        dump(folder / name / "genai_config.json", {"model": {"decoder": {"filename": "tiny.onnx"}}})
    save_tokenizer(folder)
    return folder


class Hub:
    """Serves one folder as every repository, into a cache of links to blobs as the real client makes."""

    def __init__(self, cache):
        self.cache, self.folder, self.downloaded, self.online = cache, None, set(), True

    def list_repo_files(self, repo, revision=None):
        if not self.online:
            raise ConnectionError("no route")
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]

    def hf_hub_download(self, repo, name, revision=None):
        assert self.online
        self.downloaded.add(name)
        store = self.cache / f"models--{repo.replace('/', '--')}"
        link, blob = store / "snapshots" / COMMIT / name, store / "blobs" / name.encode().hex()
        if not link.exists():
            for path in (link, blob, store / "refs/main"):
                path.parent.mkdir(parents=True, exist_ok=True)
            (store / "refs/main").write_text(COMMIT)
            blob.write_bytes((self.folder / name).read_bytes())
            link.symlink_to(blob)
        return str(link)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    return hub


def test_several_variants_are_listed(variants):
    choices = "onnx/model_bnb4.onnx, onnx/model_fp16.onnx, onnx/model_int8.onnx"
    with pytest.raises(PackageError, match=f"several models.*{choices}"):
        locate(variants)
    with pytest.raises(PackageError, match=f"no 'model.onnx'.*{choices}"):
        locate(variants, file="model.onnx")


@pytest.mark.parametrize(
    ("path", "file"),
    [
        ("", "onnx/model_fp16.onnx"),
        ("", "model_fp16.onnx"),
        ("onnx", "model_fp16.onnx"),
        ("onnx/model_fp16.onnx", None),
    ],
)
def test_a_variant_finds_the_files_above_it(variants, path, file):
    package = open_package(locate(variants / path, file=file))
    assert package.source.graph == variants / "onnx/model_fp16.onnx"
    assert (package.text_folder, package.eos_token_ids, package.max_model_len) == (variants, (5,), 64)


def test_a_stray_config_above_is_not_the_models(tmp_path):
    dump(tmp_path / "config.json", {"eos_token_id": 1})
    package = open_package(locate(tiny_model(tmp_path / "model", layers=1)))
    assert (package.text_folder, package.eos_token_ids, package.max_model_len) == (None, (), None)


@pytest.mark.parametrize("file", ["model_int8.onnx", "model_bnb4.onnx"])
def test_a_refused_variant_names_a_usable_one(variants, hub, file):
    hub.folder = variants
    for model in (variants, "owner/name"):
        with pytest.raises(UnsupportedError, match=r"uses MatMul\w+\n.*onnx/model_fp16\.onnx") as error:
            open_package(locate(model, file=file), check=refuse_quantized)
        assert file not in str(error.value).splitlines()[1]
    assert "onnx/model_fp16.onnx" not in hub.downloaded


def test_only_the_chosen_graph_is_downloaded_and_then_works_offline(variants, hub):
    hub.folder = variants
    online = locate("owner/name", file="onnx/model_fp16.onnx")
    text = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert hub.downloaded == text | {"onnx/model_fp16.onnx", "onnx/model_fp16.onnx_data"}
    hub.online = False
    offline = locate("owner/name", file="onnx/model_fp16.onnx")
    assert offline.graph == online.graph
    assert find_decoder(open_package(offline)).tokens == "input_ids"
    with pytest.raises(PackageError, match=r"owner/other is not a local path.*no route"):
        locate("owner/other")


def test_one_subfolder_for_each_provider(providers, hub):
    hub.folder = providers
    with pytest.raises(PackageError, match="cpu/int4, cuda/fp16"):
        locate("owner/name")
    assert not hub.downloaded
    package = open_package(locate("owner/name", file="cuda"))
    own = {f"cuda/fp16/{name}" for name in ("genai_config.json", "tiny.onnx", "tiny.onnx_data")}
    assert hub.downloaded == own | {"tokenizer.json"}
    assert package.text_folder.name == COMMIT
    assert open_package(locate(providers / "cpu/int4")).text_folder == providers


def test_a_decoder_brings_the_embedding_and_the_encoder_of_its_precision(tmp_path, hub):
    hub.folder = tmp_path / "repository"
    for suffix in ("", "_q4", "_q4f16"):
        save(embedding_model(), hub.folder / f"onnx/embed_tokens{suffix}.onnx")
        for name in ("decoder_model_merged", "decoder_model", "decoder_with_past_model", "vision_encoder"):
            save(decoder_model(embeds=True, layers=1), hub.folder / f"onnx/{name}{suffix}.onnx")
    for suffix in ("", "_q4"):
        hub.downloaded.clear()
        source = locate("owner/name", file=f"decoder_model_merged{suffix}.onnx")
        names = "decoder_model_merged", "embed_tokens", "vision_encoder"
        assert hub.downloaded == {f"onnx/{name}{suffix}.onnx" for name in names}
        assert len(source.others) == 2
        assert open_package(source).graph("embedding").source.endswith(f"embed_tokens{suffix}.onnx")


def test_the_encoder_that_a_genai_config_names_is_downloaded(tmp_path, hub):
    hub.folder = tmp_path / "repository"
    for name in ("listen", "write", "other"):
        save(embedding_model(), hub.folder / f"{name}.onnx")
    graphs = {"encoder": {"filename": "listen.onnx"}, "decoder": {"filename": "write.onnx"}}
    dump(hub.folder / "genai_config.json", {"model": graphs})
    locate("owner/name")
    assert hub.downloaded == {"genai_config.json", "listen.onnx", "write.onnx"}


@pytest.mark.parametrize("weights", ["model.safetensors", "onnx/model.onnx"])
def test_the_files_for_media_and_pooling_are_downloaded(tmp_path, hub, weights):
    hub.folder = tmp_path / "repository"
    wanted = {"config.json", "preprocessor_config.json", "processor_config.json", "sentence_bert_config.json"}
    wanted |= {"config_sentence_transformers.json", "pool/config.json", "2_Dense/config.json"}
    for name in (*wanted, "2_Dense/model.safetensors", "2_Dense/pytorch_model.bin", "unlisted/config.json"):
        dump(hub.folder / name, {})
    dump(hub.folder / "modules.json", [{"path": path} for path in ("", "pool", "2_Dense", "3_Normalize")])
    save(embedding_model(), hub.folder / "graph.onnx")
    (hub.folder / "onnx").mkdir()
    (hub.folder / "graph.onnx").rename(hub.folder / weights)
    locate("owner/name")
    assert hub.downloaded == wanted | {"modules.json", "2_Dense/model.safetensors", weights}


def test_safetensors_win_unless_a_graph_is_asked_for(variants, hub):
    hub.folder, shards = variants, {"a.safetensors", "b.safetensors"}
    for name in (*shards, "consolidated.safetensors"):
        (variants / name).write_bytes(b"")
    dump(variants / "model.safetensors.index.json", {"weight_map": dict(zip("xy", shards, strict=True))})
    assert locate("owner/name").kind == locate(variants).kind == "checkpoint"
    assert {name for name in hub.downloaded if not name.endswith(".json")} == shards
    assert locate(variants, file="model_fp16.onnx").kind == "package"
    with pytest.raises(PackageError, match="is a checkpoint"):
        open_package(locate(variants))


@pytest.mark.parametrize("old_shards", ["deleted", "kept"])
def test_single_weights_win_over_a_stale_index_as_in_a_folder(tmp_path, hub, old_shards):
    hub.folder = tmp_path / "repository"
    dump(hub.folder / "model.safetensors.index.json", {"weight_map": {"x": "old.safetensors"}})
    for name in ("config.json", "model.safetensors", *["old.safetensors"] * (old_shards == "kept")):
        dump(hub.folder / name, {})
    for model in (hub.folder, "owner/name"):
        assert [path.name for path in weight_files(locate(model).folder)] == ["model.safetensors"]


def test_every_tokenizer_file_is_downloaded_for_a_model_and_for_a_tokenizer(variants, hub):
    hub.folder = variants
    extra = {"added_tokens.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"}
    for name in extra:
        dump(variants / name, {})
    folder = locate_tokenizer("owner/name")
    assert hub.downloaded == extra | {"tokenizer.json", "tokenizer_config.json"}
    hub.downloaded.clear()
    locate("owner/name", file="model_fp16.onnx")
    assert extra < hub.downloaded
    hub.online = False
    assert locate_tokenizer("owner/name") == folder


def test_a_vocabulary_with_merges_is_downloaded_only_when_it_is_needed(tmp_path, hub):
    hub.folder = tmp_path / "repository"
    for name in ("config.json", "model.safetensors", "vocab.json", "merges.txt"):
        dump(hub.folder / name, {})
    locate("owner/name")
    assert {"vocab.json", "merges.txt"} < hub.downloaded
    with pytest.raises(PackageError, match=r"owner/name has no tokenizer\.json"):
        locate_tokenizer("owner/name")
    hub.downloaded.clear()
    dump(hub.folder / "tokenizer.json", {})
    locate("owner/name")
    assert hub.downloaded == {"config.json", "model.safetensors", "tokenizer.json"}


def test_a_workflow_downloads_its_artifacts(variants, hub):
    hub.folder = variants
    write(variants, {"~/components/add/implementation/artifact": "onnx/model_int8.onnx"})
    package = open_package(locate("owner/name"))
    assert {name for name in hub.downloaded if "onnx" in name} == {"onnx/model_int8.onnx", "onnx/model_int8.onnx_data"}
    assert package.graph("add") is package.graph("add")


def test_nothing_to_load(tmp_path, hub):
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    for model, message in (
        (tmp_path, r"no \.onnx graph.*does not read \.bin"),
        (tmp_path / "pytorch_model.bin", "neither an ONNX graph nor a manifest"),
        (tmp_path / "absent", "no such file or folder"),
        ("absent.onnx", "no such file or folder"),
        ("", "empty string"),
    ):
        with pytest.raises(PackageError, match=message):
            locate(model)
    with pytest.raises(RequestError, match="is a local path"):
        locate(tmp_path, revision="v2")


def test_the_reader_imports_neither_jax_nor_the_hub_client():
    script = "import sys, accel.package; sys.exit(bool({'jax', 'huggingface_hub'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
