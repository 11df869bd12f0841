import json

import jsonschema
import ml_dtypes
import numpy as np
import onnx
import pytest
import yaml
from onnx import TensorProto

from accel.convert import convert
from tests.convert.checkpoints import (
    BASE,
    VARIANTS,
    make_weights,
    onnxruntime_logits,
    reference_logits,
    write_checkpoint,
)
from tests.peers import require

IDS = np.random.default_rng(1).integers(50, size=24).tolist()


def converted(tmp_path, config=BASE, weights=None, shards=1, **options):
    return convert(write_checkpoint(tmp_path / "checkpoint", config, weights, shards), tmp_path / "out", **options)


def stored_tensors(package):
    graph = onnx.load(package / "model.onnx", load_external_data=False).graph
    return {tensor.name: tensor for tensor in graph.initializer if tensor.external_data}


def assert_matches_reference(package, config, weights, atol=1e-4):
    np.testing.assert_allclose(onnxruntime_logits(package, IDS), reference_logits(config, weights, IDS), atol=atol)


@pytest.mark.parametrize("variant", VARIANTS)
def test_onnxruntime_matches_the_checkpoint(tmp_path, variant):
    config = BASE | VARIANTS[variant]
    assert_matches_reference(converted(tmp_path, config), config, make_weights(config))


@pytest.mark.parametrize("variant", VARIANTS)
def test_onnxruntime_matches_transformers(tmp_path, variant):
    torch, transformers = require("torch"), require("transformers")
    package = converted(tmp_path, BASE | VARIANTS[variant])
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint")(torch.tensor([IDS]))
    np.testing.assert_allclose(onnxruntime_logits(package, IDS), expected.logits[0], atol=1e-4)


def test_a_null_rotary_setting_leaves_the_outer_one_in_force(tmp_path):
    config = BASE | VARIANTS["llama3"]
    with_null = config | {"rope_scaling": config["rope_scaling"] | {"rope_theta": None}}
    assert_matches_reference(converted(tmp_path, with_null), config, make_weights(config))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_auto_keeps_16_bit_matrices_and_loses_nothing(tmp_path, dtype):
    weights = make_weights(BASE, dtype)
    package = converted(tmp_path, BASE, weights, shards=3)
    assert_matches_reference(package, BASE, weights)
    matrices = [t for name, t in stored_tensors(package).items() if len(t.dims) == 2 and name.endswith(".weight")]
    assert {t.data_type for t in matrices} == {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}


def test_auto_widens_a_packed_matrix_of_mixed_types(tmp_path):
    weights = {
        name: array if "k_proj" in name else array.astype(np.float16) for name, array in make_weights(BASE).items()
    }
    assert_matches_reference(converted(tmp_path, BASE, weights), BASE, weights)


def test_float16_graph(tmp_path):
    package = converted(tmp_path, dtype="float16")
    assert {tensor.data_type for tensor in stored_tensors(package).values()} == {TensorProto.FLOAT16}
    assert_matches_reference(package, BASE, make_weights(BASE), atol=0.05)


def test_bfloat16_graph(tmp_path):
    """onnxruntime has no bfloat16 kernels for a CPU, so the graph is relabelled as float32 to run it."""
    package = converted(tmp_path, dtype="bfloat16")
    assert {tensor.data_type for tensor in stored_tensors(package).values()} == {TensorProto.BFLOAT16}
    model = onnx.load(package / "model.onnx")
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.BFLOAT16:
            array = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for port in [*model.graph.input[2:], *model.graph.output]:
        assert port.type.tensor_type.elem_type == TensorProto.BFLOAT16
        port.type.tensor_type.elem_type = TensorProto.FLOAT
    onnx.save(model, package / "model.onnx")
    assert_matches_reference(package, BASE, make_weights(BASE, ml_dtypes.bfloat16), atol=0.1)  # the tables are rounded


@pytest.mark.parametrize("head", ["absent", "equal", "alone", "different"])
def test_a_tied_head_is_stored_once_unless_the_checkpoint_has_its_own(tmp_path, head):
    config = BASE | {"tie_word_embeddings": True}
    weights = make_weights(config)
    if head != "absent":
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * (2 if head == "different" else 1)
    saved = {name: array for name, array in weights.items() if head != "alone" or "embed_tokens" not in name}
    package = converted(tmp_path, config, saved)
    assert_matches_reference(package, config, weights)
    tables = [tuple(tensor.dims) for tensor in stored_tensors(package).values() if 50 in tensor.dims]
    assert tables == ([(50, 32), (32, 50)] if head == "different" else [(32, 50)])


def test_tensors_are_aligned_and_the_format_is_recorded(tmp_path):
    package = converted(tmp_path)
    offsets = [int(e.value) for t in stored_tensors(package).values() for e in t.external_data if e.key == "offset"]
    assert len(offsets) > 10 and all(offset % 4096 == 0 for offset in offsets)
    properties = onnx.load(package / "model.onnx", load_external_data=False).metadata_props
    assert [entry.key for entry in properties] == ["accel.format_version"]


@pytest.mark.parametrize(("variant", "context"), [("llama3", 64), ("dynamic", 64), ("yarn", 128), ("longrope", 32)])
def test_the_context_is_where_the_frequencies_hold(tmp_path, variant, context):
    package = converted(tmp_path, BASE | VARIANTS[variant])
    assert yaml.safe_load((package / "inference_metadata.yaml").read_text())["model"]["max_sequence_length"] == context
    assert stored_tensors(package)["cos_cache"].dims == [context, 8]


def test_sliding_layers_get_a_group_of_their_own(tmp_path):
    manifest = yaml.safe_load(
        (converted(tmp_path, BASE | VARIANTS["qwen2-window"]) / "inference_metadata.yaml").read_text()
    )
    groups = manifest["pipeline"]["workflow"]["serving"]["state_service"]["groups"].values()
    layers = {group["kind"]: {port["layer"] for port in group["ports"]["decoder"].values()} for group in groups}
    assert layers == {"full_attention": {0}, "sliding_attention": {1}}


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_manifests_are_valid_against_the_schema(tmp_path, shared, dtype):
    schema = json.loads((shared / "conformance/inference_metadata.schema.json").read_text())
    hybrid = converted(tmp_path, BASE | VARIANTS["qwen2-window"], dtype=dtype)
    for package in (hybrid, convert("tiny", tmp_path / "tiny", dtype=dtype)):
        jsonschema.validate(yaml.safe_load((package / "inference_metadata.yaml").read_text()), schema)
