import json
import shutil

import numpy as np
import pytest

from accel.errors import PackageError, UnsupportedError
from accel.package import find_decoder, locate, open_package
from tests.package.builder import Builder
from tests.package.llama2_dump import llama2_model
from tests.tiny_models import FORMS, decoder_model, gemma4_model, save, tiny_model, with_port_names


def decoder_in(folder):
    return find_decoder(open_package(locate(folder)))


def decoder_of(model, folder):
    return decoder_in(save(model, folder / "model.onnx"))


def ports(decoder):
    roles = decoder.tokens, decoder.logits, decoder.mask, decoder.positions, decoder.write_indices, decoder.kv_lengths
    return roles, {cache.input: (cache.output, cache.sequence_axis, cache.shape) for cache in decoder.caches}


def assert_usual_ports(decoder, model):
    """The fixture records the usual name of each renamed port, which the reader does not look at."""
    name = {entry.key: entry.value for entry in model.metadata_props}
    roles = tuple(map(name.get, ("input_ids", "logits", "attention_mask", "position_ids")))
    pairs = {name[past]: name[past.replace("past_key_values", "present")] for past in name if past.startswith("past_")}
    assert ports(decoder)[0][:4] == roles
    assert {cache.input: cache.output for cache in decoder.caches} == pairs


@pytest.mark.parametrize(
    "options",
    [
        *({"form": form, "window": (4, None)} for form in FORMS),
        {"form": "attention", "max_positions": 96},  # as many positions as tokens
        {"form": "primitives", "merged": True},
        {"form": "primitives", "tokens_only": True},
        {"form": "gqa", "logits_to_keep": True},
    ],
    ids=str,
)
def test_ports_are_found_by_structure_alone(tmp_path, options):
    model = with_port_names(decoder_model(**options))
    decoder = decoder_of(model, tmp_path)
    assert_usual_ports(decoder, model)
    assert {(cache.sequence_axis, cache.shape) for cache in decoder.caches} == {(2, (1, 2, None, 16))}


def test_misleading_names_do_not_win(tmp_path):
    swapped = {"input_ids": "attention_mask", "attention_mask": "position_ids", "position_ids": "input_ids"}
    decoder = decoder_of(with_port_names(decoder_model("primitives"), swapped), tmp_path)
    assert (decoder.tokens, decoder.mask, decoder.positions) == tuple(swapped.values())


def test_ports_that_cannot_be_told_apart_are_not_guessed(tmp_path):
    model = decoder_model("primitives", max_positions=96)
    assert decoder_of(model, tmp_path).positions == "position_ids"
    with pytest.raises(UnsupportedError, match="could be the token ids"):
        decoder_of(with_port_names(model), tmp_path)


def test_a_merged_decoder_is_flattened_to_its_branch_with_a_past(tmp_path):
    decoder = decoder_in(tiny_model(tmp_path, "primitives", merged=True, logits_to_keep=True))
    assert {name: value.tolist() for name, value in decoder.constants.items()} == {
        "use_cache_branch": [True],
        "num_logits_to_keep": 0,
    }
    assert "If" not in {node.op for node in decoder.graph.nodes}
    assert decoder.graph.captures == ()


def test_an_embedding_graph_is_joined_in(tmp_path):
    decoder = decoder_in(tiny_model(tmp_path, embeds=True))
    assert (decoder.tokens, decoder.embedding, decoder.graph.captures) == ("input_ids", "embedding", ())
    assert "inputs_embeds" not in {port.name for port in decoder.graph.inputs}
    (tmp_path / "embed_tokens.onnx").unlink()
    with pytest.raises(UnsupportedError, match=r"takes embeddings.*no embedding graph"):
        decoder_in(tmp_path)


def test_symbolic_cache_sizes_come_from_the_graph(tmp_path):
    model = decoder_model(head_size=(16, 24))
    for port in (*model.graph.input[2:], *model.graph.output[1:]):
        port.type.tensor_type.shape.dim[1].dim_param = "heads"
        port.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    (tmp_path / "config.json").write_text(json.dumps({"head_dim": 16}))
    assert [cache.shape for cache in decoder_of(model, tmp_path).caches[::2]] == [(1, 2, None, 16), (1, 2, None, 24)]


@pytest.mark.parametrize(("name", "shape"), [("pixel_values", [1, 3, 8, 8]), ("temperature", [1])])
def test_an_unexplained_input_is_refused_by_name(tmp_path, name, shape):
    model = decoder_model()
    model.graph.input.append(Builder().port(name, shape))
    with pytest.raises(UnsupportedError, match=f"the input '{name}'"):
        decoder_of(model, tmp_path)


def test_segment_ids_are_not_taken_for_positions(tmp_path):
    model, g = decoder_model(), Builder()
    g.Gather(g.weight("segments", 2, 32), "segment_ids", out="unused")
    model.graph.MergeFrom(g.model([g.port("segment_ids", ["batch", "sequence"], np.int64)], []).graph)
    with pytest.raises(UnsupportedError, match="the input 'segment_ids'"):
        decoder_of(model, tmp_path)


def test_a_declared_port_must_exist(tmp_path):
    (tiny_model(tmp_path) / "inference_metadata.yaml").write_text("model: {io: {token_input: ids}}")
    with pytest.raises(PackageError, match=r"inference_metadata\.yaml names the input 'ids'"):
        decoder_in(tmp_path)


@pytest.mark.parametrize("variant", ["rewired", "past_aware"])
def test_python_variable_names_and_sequence_operators(tmp_path, variant):
    model = llama2_model(variant)
    decoder = decoder_of(model, tmp_path)
    assert_usual_ports(decoder, model)
    assert {cache.shape for cache in decoder.caches} == {(1, 2, None, 16)}


def test_shifted_arguments_are_refused_with_the_node_and_the_input(tmp_path):
    with pytest.raises(
        PackageError, match=r"node 'GroupQueryAttention_\w+'.*input 3 \(past_key\) is 'l_position_ids_'"
    ):
        decoder_of(llama2_model("dumped"), tmp_path)


def test_groups_give_cells_and_their_reuse(tmp_path, shared):
    shutil.copy(shared / "seeds/gemma4-e2b-decoder.yaml", tmp_path / "inference_metadata.yaml")
    save(gemma4_model(), tmp_path / "gemma4_e2b/decoder.onnx.textproto")
    decoder = decoder_in(tmp_path)
    assert (decoder.mask, decoder.positions) == (None, None)
    assert [(c.cell, c.dtype, c.shape[3], c.prefix_reusable, c.evictable) for c in decoder.caches[::2]] == [
        ("sliding_key_0", np.float16, 16, True, True),
        ("full_key_0", np.float16, 32, True, False),
        ("full_key_1", np.float16, 32, True, False),
    ]


def test_every_export_reads_alike_with_all_its_files_its_exporters_or_none(tmp_path, shared):
    folders = [path.parent for path in (shared / "exports").glob("*/expected.json")]
    assert len(folders) >= 16
    for folder in folders:
        whole, config = decoder_in(folder), json.loads((folder / "config.json").read_text())
        names = {port.name for port in whole.graph.inputs} | {"logits"}
        usual = "input_ids", "logits", "attention_mask", "position_ids", "write_indices", "nonpad_kv_seqlen"
        assert ports(whole)[0] == tuple(name if name in names else None for name in usual), folder
        for cache in whole.caches:
            assert cache.output in (cache.input.replace("past_key_values", "present"), f"updated_{cache.input}")
        heads, hidden = (
            config.get(a) or config[b] for a, b in (("num_attention_heads", "n_head"), ("hidden_size", "n_embd"))
        )
        width = config.get("num_key_value_heads", heads) * (config.get("head_dim") or hidden // heads)
        assert np.prod(np.delete(whole.caches[0].shape, whole.caches[0].sequence_axis)) == width, folder
        written = json.loads((folder / "expected.json").read_text())["files_from_exporter"]
        for index, kept in enumerate((written, [path.name for path in folder.glob("model.onnx*")])):
            copy = tmp_path / f"{folder.name}-{index}"
            copy.mkdir()
            for name in kept:
                shutil.copy(folder / name, copy)
            assert ports(decoder_in(copy)) == ports(whole), copy
        package = open_package(locate(tmp_path / f"{folder.name}-0"))
        assert (package.eos_token_ids, package.has_loop) == ((2,), False), folder


@pytest.mark.parametrize(
    ("name", "loop", "eos", "count", "shape"),
    [
        ("decoder-gqa", True, (3,), 2, (1, 2, None, 8)),
        ("qwen2.5-workflow", True, (151645,), 48, (1, 2, None, 64)),
        ("decoder", True, (127,), 1, (1, 2, None, 8)),
        ("static_cache", True, (2,), 2, (1, 8, 4)),
        ("tiny-llm", False, (3,), 2, (1, 2, None, 8)),
        ("tiny-llm-sharedbuffer", False, (3,), 2, (1, 2, None, 8)),
        ("tiny-llm-scatter-workflow", False, (2,), 2, (1, 16, 16)),
    ],
)
def test_conformance_decoders(shared, name, loop, eos, count, shape):
    package = open_package(locate(shared / "conformance" / name))
    assert (package.has_loop, package.eos_token_ids) == (loop, eos)
    assert [cache.shape for cache in find_decoder(package).caches] == count * [shape]


@pytest.mark.parametrize("name", ["control-flow", "masked", "speculative", "vlm"])
def test_other_workflows_have_no_text_decoder(shared, name):
    package = open_package(locate(shared / "conformance" / name))
    assert package.has_loop
    with pytest.raises(UnsupportedError, match=r"has no decoder|'image_features'"):
        find_decoder(package)
