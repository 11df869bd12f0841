"""Manifests that list `pipeline.models`, a `dataflow` and a `strategy`."""

import itertools

import numpy as np
import onnx
import onnx.parser
import pytest
import yaml

from accel import Workflow
from accel.errors import PackageError, UnsupportedError
from accel.package import locate, open_package
from tests.peers import require

GRAPHS = {
    "source": "(float[b, n] x, float[b, n] mask) => (float[b, n] states) { states = Mul(x, mask) }",
    "writer": """(float[b, n] memory, float[b, m] mask) => (float[b, 1] logits) <int64[1] last = {1}>
        { a = ReduceSum(memory, last)  c = ReduceSum(mask, last)  logits = Sub(a, c) }""",
}
FIRST = {"strategy": {"kind": "single_pass", "model": "source"}, "run_on": "prompt_only"}
SECOND = {"strategy": {"kind": "autoregressive", "decoder": "writer"}, "run_on": "every_step"}
EDGE = {"from": "source.states", "to": "writer.memory", "dtype": "fp32"}


def stages(*listed):
    return {"strategy": {"kind": "composite", "stages": list(listed)}}


def write(folder, changes=None, **sections):
    models = {name: {"filename": f"{name}.onnx"} for name in GRAPHS}
    models["writer"]["io"] = {"logits_output": "logits", "encoder_hidden_states_input": "memory"}
    for name, text in GRAPHS.items():
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {name} {text}')
        onnx.save(model, folder / f"{name}.onnx")
    pipeline = {"models": models, "dataflow": [EDGE], **stages(FIRST, SECOND)} | (changes or {})
    (folder / "inference_metadata.yaml").write_text(yaml.safe_dump({"pipeline": pipeline, **sections}))
    return folder


def test_each_model_runs_once_and_an_encoder_keeps_its_own_mask(tmp_path):
    workflow = Workflow(write(tmp_path))
    outputs = workflow({"x": [[1.0, 20, 300]], "source.mask": [[1.0, 1, 0]], "mask": [[2.0, 3]]})
    assert outputs["logits"].tolist() == [[16]]
    package = open_package(locate(tmp_path))
    assert list(package.manifest.workflow.components) == ["source", "decoder"]
    assert package.io.encoder_hidden_states_input == "memory"


def test_an_only_output_may_be_named_after_the_input_that_it_feeds(tmp_path):
    workflow = Workflow(write(tmp_path, {"dataflow": [EDGE | {"from": "source.memory"}]}))
    assert workflow({"x": [[7.0]], "source.mask": [[1.0]], "mask": [[2.0]]})["logits"].tolist() == [[5]]


def test_sections_that_repeat_the_processor_give_only_the_image_token(tmp_path):
    program = {"transforms": [], "outputs": [{"name": "source.x", "content": "pixels", "dtype": "fp32"}]}
    changes = {"vision": {"image_token_id": 7, "placeholder_per_image": True}, "positions": {"rank": 3}}
    manifest = open_package(locate(write(tmp_path, changes, preprocessing={"image": program}))).manifest
    assert (manifest.special_tokens.image_token_id, manifest.preprocessing.image) == (7, None)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"strategy": {"kind": "iterative", "num_steps": 3}}, UnsupportedError, r"strategy\.kind: .* not 'iterative'"),
        (stages({"strategy": {"kind": "nested"}}), UnsupportedError, r"stages\[0\]\.strategy\.kind: .* not 'nested'"),
        (stages(SECOND, FIRST), UnsupportedError, "no stage after the autoregressive one"),
        (stages(FIRST, FIRST), UnsupportedError, "'source' runs a second time"),
        (stages(SECOND), PackageError, r"models\.source: no stage"),
        ({"strategy": {"kind": "single_pass", "model": "x"}}, PackageError, r"strategy\.model: must be one of"),
        ({"dataflow": [{"from": "writer.logits", "to": "source.x"}]}, UnsupportedError, "feeds nothing back"),
        ({"dataflow": [EDGE, EDGE]}, PackageError, r"dataflow\[1\]\.to: 'writer\.memory' is fed a second time"),
        ({"dataflow": [EDGE | {"from": "source"}]}, PackageError, r"dataflow\[0\]\.from: must be MODEL\.PORT"),
        ({"dataflow": [EDGE | {"from": "source.y"}]}, PackageError, "no graph has the output 'source.y'"),
        ({"dataflow": [EDGE | {"to": "writer.y"}]}, PackageError, r"writer\.onnx has no input 'y'"),
        ({"scheduler": {}}, PackageError, "pipeline: unknown field `scheduler`"),
        ({"models": {"source": {}}}, PackageError, r"pipeline\.models\.source: missing required field `filename`"),
    ],
    ids=itertools.count(),
)
def test_what_cannot_run_is_named(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        open_package(locate(write(tmp_path, changes)))


def test_an_exported_pipeline_matches_onnxruntime(shared):
    folder = shared / "encoders" / "whisper-mobius"
    encoder, decoder = (
        require("onnxruntime").InferenceSession(folder / name / "model.onnx") for name in ("encoder", "decoder")
    )
    features = {"input_features": np.random.default_rng(0).normal(size=(1, 80, 3000)).astype(np.float32)}
    inputs = {"decoder_input_ids": np.array([[5, 9, 3]]), "position_ids": np.array([[0, 1, 2]])}
    inputs |= {port.name: np.zeros((1, 1, 0, 16), np.float32) for port in decoder.get_inputs() if "past" in port.name}
    (expected,) = decoder.run(["logits"], inputs | {"encoder_hidden_states": encoder.run(None, features)[0]})
    np.testing.assert_allclose(Workflow(folder)(features | inputs)["logits"], expected, atol=1e-3)
