"""Packages whose own loop invokes an encoder in its `setup`, on the served path."""

import json
import shutil

import numpy as np
import pytest

from accel import LLM, SamplingParams, Workflow
from accel.errors import UnsupportedError
from accel.package import find_decoder, locate, open_package
from accel.workflow.literal import LiteralWorkflow
from accel.workflow.served import NotServable, cut_loop
from tests.engine.checks import ids
from tests.peers import require
from tests.tiny_models import VOCAB, decoder_model, save
from tests.workflow.encoder_loops import greedy_loop, literal, onnx_file, request, save_graph, save_manifest
from tests.workflow.literal_packages import adapter, invoke, plain, tensor

SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 128}
IMAGE = VOCAB - 1
VISION = """(float[b, 3, 4, 4] pixel_values) => (float[n, 32] image_features) <int64[2] rows = {-1, 16}>
    { patches = Reshape(pixel_values, rows)  image_features = MatMul(patches, projection) }"""
EMBEDDING = f"""(int64[b, n] input_ids, float[m, 32] image_features) => (float[b, n, 32] inputs_embeds)
    <int64 image = {{{IMAGE}}}, int64 one = {{1}}, int64[1] last = {{2}}> {{
    text = Gather(table, input_ids)
    found = Equal(input_ids, image)
    counted = Cast<to = 7>(found)
    before = CumSum<exclusive = 1>(counted, one)
    index = Mul(before, counted)
    rows = Gather(image_features, index)
    chosen = Unsqueeze(found, last)
    inputs_embeds = Where(chosen, rows, text) }}"""
WHISPER = [
    {"op": "decode"},
    {"op": "downmix", "channels": 1},
    {"op": "resample", "sample_rate": 16000},
    {"op": "pad", "mode": "fixed_window", "target_length": 480000},
    {"op": "log_mel", "num_mel_bins": 80, "outputs": ["mel"]},
]


def picture_loop(folder):
    """A decoder that the literal path can run too, behind an encoder that makes three rows of an image."""
    rng = np.random.default_rng(0)
    save(decoder_model("gqa", embeds=True, layers=1), folder / "decoder.onnx")
    save_graph(folder / "vision.onnx", VISION, projection=rng.normal(size=(16, 32)).astype(np.float32))
    save_graph(folder / "embedding.onnx", EMBEDDING, table=rng.normal(size=(VOCAB, 32)).astype(np.float32))
    return greedy_loop(
        folder,
        "decoder.onnx",
        inputs={"pixels": request("float32 images 3 4 4", "media")},
        components={name: onnx_file(f"{name}.onnx") for name in ("vision", "embedding")},
        encode=[invoke("vision", {"image_features": "features"}, pixel_values="pixels")],
        feeds={},
        embed={"image_features": "features"},
    )


def copied(shared, name, folder, *left_out):
    """A shared export with no other description of itself, and its cases."""
    source = shared / "encoders" / name
    ignored = shutil.ignore_patterns("genai_config.json", "inference_metadata.yaml", *left_out)
    shutil.copytree(source, folder, ignore=ignored, dirs_exist_ok=True, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return json.loads((source / "expected.json").read_text())["cases"]


def speech_loop(folder, encoder, decoder, port, feeds, outputs):
    manifest = greedy_loop(
        folder,
        decoder,
        inputs={"audio": request("uint8 bytes", "media")},
        components={"prepare": adapter("audio-preprocess"), "encoder": onnx_file(encoder, **{port: "audio_features"})},
        encode=[
            invoke("prepare", {"out": "features"}, encoded="audio"),
            invoke("encoder", outputs, **{port: "features"}),
        ],
        feeds=feeds,
    )
    features = {"name": "features", "source": "mel", "content": "audio_features", "dtype": "float32"}
    return manifest | {"preprocessing": {"audio": {"transforms": WHISPER, "outputs": [features]}}}


def onnxruntime_tokens(folder, encoder, decoder, features, prompt, count):
    """Greedy tokens with no logit rules, each from an uncached pass."""
    encode, decode = (require("onnxruntime").InferenceSession(folder / name) for name in (encoder, decoder))
    results = encode.run(None, {encode.get_inputs()[0].name: features})
    made = {port.name.replace("present", "past"): x for port, x in zip(encode.get_outputs(), results, strict=True)}
    tokens = list(prompt)
    for _ in range(count):
        inputs = {}
        for port in decode.get_inputs():
            if port.name in made:
                inputs[port.name] = made[port.name]
            elif "past" in port.name:
                inputs[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
            else:
                values = range(len(tokens)) if "position" in port.name else tokens
                inputs[port.name] = np.array([values], np.int32 if "32" in port.type else np.int64)
        tokens.append(int(decode.run(["logits"], inputs)[0][0, -1].argmax()))
    return tokens[len(prompt) :]


def test_images_give_the_results_of_the_literal_path(tmp_path, caplog):
    served = Workflow(save_manifest(tmp_path, picture_loop(tmp_path)), **SIZES)
    assert served.path == "served", served.reason
    as_written = LiteralWorkflow(open_package(locate(tmp_path)))
    prompt, found = [5, *[IMAGE] * 3, 9, 4, *[IMAGE] * 3, 7], []
    for seed in range(2):
        pixels = np.random.default_rng(seed).normal(size=(2, 3, 4, 4))
        inputs = {"prompt": [prompt], "limit": [6], "pixels": pixels}
        found.append(plain(served(inputs)))
        assert found[-1] == plain(as_written(inputs))
    assert found[0] != found[1]
    uneven = inputs | {"prompt": [prompt[:-2]]}
    assert plain(served(uneven)) == plain(as_written(uneven))
    assert f"runs literally, with no paging: row 0: the prompt has 5 image tokens ({IMAGE})" in caplog.text


def _rescaled(workflow, folder):
    save_graph(folder / "negate.onnx", "(float[b, 3, 4, 4] x) => (float[b, 3, 4, 4] y) { y = Neg(x) }")
    workflow["components"]["negate"] = onnx_file("negate.onnx")
    setup = workflow["steps"][0]["setup"]
    setup[0]["inputs"]["pixel_values"] = "negative"
    setup.insert(0, invoke("negate", {"y": "negative"}, x="pixels"))


def _repeated(workflow, folder):
    workflow["steps"][0]["steps"].insert(0, invoke("vision", {"image_features": "again"}, pixel_values="pixels"))


def _emitted(workflow, folder):
    workflow["outputs"]["seen"] = tensor("float32 rows 32")
    workflow["steps"][0]["setup"].append({"kind": "emit", "value": "features", "output": "seen", "mode": "replace"})


def _scaled(workflow, folder):
    text = EMBEDDING.replace("rows = Gather(image_features,", "more = Neg(image_features) rows = Gather(more,")
    save_graph(folder / "embedding.onnx", text, table=np.ones((VOCAB, 32), np.float32))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (_rescaled, "the encoder reads 'negative', which is neither an input nor made by preprocessing"),
        (_repeated, "'vision' does not run exactly once"),
        (_emitted, "'features' belongs to the encoder, and another step reads it too"),
        (_scaled, "does not put an image's features in the places of one token"),
    ],
)
def test_a_loop_that_does_more_with_its_encoder_is_not_served(tmp_path, edit, reason):
    manifest = picture_loop(tmp_path)
    edit(manifest["pipeline"]["workflow"], tmp_path)
    workflow = Workflow(save_manifest(tmp_path, manifest), **SIZES)
    assert workflow.path == "literal"
    assert reason in workflow.reason


CROSS = {f"past_{part}_cross_{n}": f"{part}.{n}" for part in ("key", "value") for n in range(2)}
SPEECH = {
    "whisper-mobius": (
        *("encoder/model.onnx", "decoder/model.onnx", "input_features"),
        *[{"encoder_hidden_states": "states"}] * 2,
    ),
    "whisper-builder": (
        *("encoder.onnx", "decoder.onnx", "audio_features"),
        CROSS,
        {port.replace("past", "present"): value for port, value in CROSS.items()},
    ),
}


@pytest.mark.parametrize("name", ["whisper-mobius", pytest.param("whisper-builder", marks=pytest.mark.slow)])
def test_audio_gives_the_tokens_of_onnxruntime(shared, tmp_path, name):
    soundfile = require("soundfile")
    extractor = require("transformers.models.whisper.feature_extraction_whisper").WhisperFeatureExtractor()
    cases = copied(shared, name, tmp_path, "preprocessor_config.json", "config.json")
    workflow = Workflow(save_manifest(tmp_path, speech_loop(tmp_path, *SPEECH[name])), **SIZES)
    assert workflow.path == "served", workflow.reason
    for case in cases[:2]:
        path = shared / "encoders" / name / case["audio"]
        features = extractor(soundfile.read(path)[0], sampling_rate=16000, return_tensors="np")["input_features"]
        expected = onnxruntime_tokens(tmp_path, *SPEECH[name][:2], features, case["prompt_ids"], 8)
        outputs = workflow({"media": path.read_bytes(), "prompt": [case["prompt_ids"]], "limit": [8]})
        assert plain(outputs) == {"tokens": [[expected]]}


@pytest.mark.slow
def test_llm_transcribes_with_the_loop_and_front_end_of_the_manifest(shared, tmp_path):
    require("soundfile")
    cases = copied(shared, "whisper-mobius", tmp_path, "preprocessor_config.json")[:3]
    manifest = speech_loop(tmp_path, *SPEECH["whisper-mobius"])
    llm = LLM(save_manifest(tmp_path, manifest), **SIZES)
    assert not llm._engine.program.is_builtin
    paths = [shared / "encoders" / "whisper-mobius" / case["audio"] for case in cases]
    assert [list(x.token_ids) for x in llm.transcribe(paths, max_tokens=24)] == [case["new_ids"] for case in cases]

    manifest["preprocessing"]["audio"]["transforms"] = [*WHISPER[:3], {"op": "rescale", "scale": 2}, *WHISPER[3:]]
    with pytest.raises(UnsupportedError, match=r"only accel\.Workflow runs it"):
        LLM(save_manifest(tmp_path, manifest), **SIZES).transcribe(paths)


def test_memory_that_changes_between_calls_is_not_served(shared, tmp_path):
    copied(shared, "whisper-builder", tmp_path)
    manifest = speech_loop(tmp_path, *SPEECH["whisper-builder"])
    manifest["pipeline"]["workflow"]["state"]["past_key_cross_0"]["initializer"] = "key.1"
    package = open_package(locate(save_manifest(tmp_path, manifest)))
    with pytest.raises(NotServable, match="'past_key_cross_0' does not come from the encoder unchanged"):
        cut_loop(package.manifest.workflow, find_decoder(package), package.graph)


def text_loop(folder):
    """The manifest's prompt is the source, and the decoder starts from a literal."""
    return greedy_loop(
        folder,
        "decoder_model_merged.onnx",
        inputs={
            "prompt": literal("int64 batch n", 0),
            "source": request("int64 batch s", "prompt_tokens"),
            "heard": tensor("int64 batch s"),
        },
        components={"encoder": onnx_file("encoder_model.onnx")},
        encode=[invoke("encoder", {"last_hidden_state": "states"}, input_ids="source", attention_mask="heard")],
        feeds={"encoder_hidden_states": "states", "encoder_attention_mask": "heard"},
    )


def test_padded_sources_give_the_goldens(shared, tmp_path, caplog):
    cases = copied(shared, "t5-optimum", tmp_path)[:3]
    workflow = Workflow(save_manifest(tmp_path, text_loop(tmp_path)), **SIZES)
    assert workflow.path == "served", workflow.reason
    sources = [case["encoder_prompt_ids"] for case in cases]
    source = np.array([row + [0] * (30 - len(row)) for row in sources])
    inputs = {"source": source, "heard": (source > 0).astype(int), "limit": [24]}
    assert plain(workflow(inputs)) == {"tokens": [[case["new_ids"]] for case in cases]}
    with pytest.raises(UnsupportedError):  # as this merged decoder is on the literal path
        workflow(inputs | {"heard": inputs["heard"][:, ::-1]})
    assert "this call runs literally, with no paging: row 0: 'heard' is not ones" in caplog.text


@pytest.mark.slow
def test_llm_uses_the_loop_of_a_text_package(shared, tmp_path):
    cases = copied(shared, "t5-optimum", tmp_path)[:3]
    llm = LLM(save_manifest(tmp_path, text_loop(tmp_path)), **SIZES)
    assert not llm._engine.program.is_builtin
    results = llm.generate([case["encoder_prompt"] for case in cases], SamplingParams(temperature=0, max_tokens=24))
    assert ids(results) == [case["new_ids"] for case in cases]
