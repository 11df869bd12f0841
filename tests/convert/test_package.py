import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from accel.cli.convert import convert as command
from accel.convert import cache, cache_folder, cached_conversion, convert, shape_names, weights
from accel.convert.sources import read_source
from accel.errors import PackageError, RequestError, UnsupportedError
from tests.convert.checkpoints import BASE, make_weights, onnxruntime_logits, write_checkpoint

# As the model cards and safetensors headers of the real checkpoints give them, a tied head counted once.
PARAMETERS = {
    "llama-2-7b": 6_738_415_616,
    "llama-3.1-8b": 8_030_261_248,
    "qwen2.5-0.5b": 494_032_768,
    "qwen3-0.6b": 596_049_920,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3.5-0.8b": 752_393_024,  # its decoder, as transformers builds it
    "smollm2-135m": 134_515_008,
}


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE", str(tmp_path / "cache"))
    return write_checkpoint(tmp_path / "checkpoint")


def test_shapes_have_the_size_of_their_models():
    assert shape_names() == [*PARAMETERS, "tiny"]
    for name, count in PARAMETERS.items():
        assert sum(math.prod(tensor.shape) for tensor in read_source(name, 0, None).weights.values()) == count


def test_random_weights_follow_the_seed_and_give_clear_winners(tmp_path):
    packages = [convert("tiny", tmp_path / str(i), seed=seed) for i, seed in enumerate([0, 0, 1])]
    first, again, other = ((package / "model.onnx.data").read_bytes() for package in packages)
    assert first == again != other
    logits = onnxruntime_logits(packages[0], list(range(3, 103)))
    assert np.median(np.diff(np.sort(logits)[:, -2:])) > 0.5
    assert len(set(logits.argmax(-1))) > 40


def test_the_command_takes_a_config_file(tmp_path):
    (tmp_path / "shape.json").write_text(json.dumps(BASE))
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(app, [str(tmp_path / "shape.json"), str(tmp_path / "a/b"), "--dtype", "float16"])
    assert result.stdout == f"{tmp_path / 'a/b'}\n"
    logits = onnxruntime_logits(tmp_path / "a/b", [1, 2, 3, 4, 5])
    assert logits.shape == (5, 50) and logits.dtype == np.float16 and np.isfinite(logits).all()


@pytest.mark.parametrize(("generation", "expected"), [(None, 2), ({"eos_token_id": [4, 2], "top_k": 5}, [4, 2])])
def test_stop_tokens_and_the_chat_template_are_carried_over(tmp_path, checkpoint, generation, expected):
    (checkpoint / "chat_template.jinja").write_text("{{ messages }}")
    if generation:
        (checkpoint / "generation_config.json").write_text(json.dumps(generation))
    package = convert(checkpoint, tmp_path / "out")
    assert json.loads((package / "generation_config.json").read_text()) == {
        **(generation or {}),
        "eos_token_id": expected,
    }
    assert (package / "chat_template.jinja").read_text() == "{{ messages }}"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model_type": "bloom"}, UnsupportedError, "model_type is 'bloom'.*optimum-cli"),
        ({"model_type": None}, PackageError, "no model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, UnsupportedError, "not a causal language model"),
        ({"quantization_config": {"bits": 4}}, UnsupportedError, "quantization_config"),
        ({"hidden_act": "mish"}, UnsupportedError, "hidden_act is 'mish'"),
        ({"hidden_size": "wide"}, PackageError, "config.json.*hidden_size"),
        ({"num_key_value_heads": 3}, PackageError, "no multiple"),
        ({"num_key_value_heads": 1}, PackageError, r"k_proj.weight' has shape \(32, 32\).*\(16, 32\)"),
        ({"num_hidden_layers": 3}, PackageError, "model.layers.2.*lacks"),
        ({"num_hidden_layers": 1}, UnsupportedError, "no place for 9 tensor.*model.layers.1"),
        ({"rope_scaling": {"rope_type": "spiral"}}, UnsupportedError, "rope_type is 'spiral'"),
        ({"rope_scaling": {"rope_type": "linear"}}, PackageError, "factor is missing"),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, checkpoint, change, error, message):
    (checkpoint / "config.json").write_text(json.dumps(BASE | change))
    with pytest.raises(error, match=message):
        convert(checkpoint, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", 20, "config.json: not valid JSON"),
        ("model-1.safetensors", None, "lists model-1.safetensors"),
        ("model-1.safetensors", -100, "model-1.safetensors: cut off"),
        ("model-1.safetensors", 0, "model-1.safetensors: cut off"),
    ],
)
def test_a_missing_or_cut_off_file_is_named(tmp_path, name, keep, message):
    path = write_checkpoint(tmp_path / "checkpoint", shards=2) / name
    if keep is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(PackageError, match=message):
        convert(path.parent, tmp_path / "out")


def test_bad_arguments_are_refused(tmp_path, checkpoint):
    with pytest.raises(PackageError, match=r"tinny: not a folder.*smollm2-135m, tiny"):
        convert("tinny", tmp_path / "out")
    with pytest.raises(RequestError, match="dtype is 'int4'"):
        convert("tiny", tmp_path / "out", dtype="int4")
    with pytest.raises(RequestError, match="not an empty folder"):
        convert("tiny", checkpoint)
    with pytest.raises(PackageError, match="cannot be written"):
        convert("tiny", checkpoint / "config.json" / "out")


def test_a_conversion_that_fails_half_way_leaves_nothing(tmp_path):
    tensors = make_weights(BASE)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = 1e6
    checkpoint = write_checkpoint(tmp_path / "checkpoint", BASE, tensors)
    with pytest.raises(UnsupportedError, match=r"layers.1.mlp.up_proj.*overflows float16"):
        convert(checkpoint, tmp_path / "out", dtype="float16")
    assert list(tmp_path.iterdir()) == [checkpoint]


@pytest.mark.parametrize("kept", [0, 1])
def test_a_checkpoint_that_is_cut_or_rewritten_half_way_leaves_nothing(tmp_path, checkpoint, monkeypatch, kept):
    path, read = checkpoint / "model.safetensors", weights._read_tensor

    def change_then_read(tensors, name):
        if "layers.1" in name:
            path.write_bytes(bytes(kept * path.stat().st_size))
        return read(tensors, name)

    monkeypatch.setattr(weights, "_read_tensor", change_then_read)
    with pytest.raises(PackageError, match=r"model\.safetensors changed after"):
        convert(checkpoint, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_a_killed_conversion_is_cleared_away_and_done_again(checkpoint):
    script = (
        "import os, sys; from accel.convert import cached_conversion, weights\n"
        "read = weights._read_tensor\n"
        "weights._read_tensor = lambda path, name: os._exit(9) if 'layers.1' in name else read(path, name)\n"
        "cached_conversion(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, checkpoint]).returncode == 9
    assert [path.name for path in cache_folder().rglob("model.onnx*")] == ["model.onnx.data"]
    package = cached_conversion(checkpoint)
    assert [path.parent for path in cache_folder().rglob("model.onnx.data")] == [package]


def test_racing_callers_convert_once(checkpoint, monkeypatch):
    reads, read = [], weights._read_tensor
    monkeypatch.setattr(weights, "_read_tensor", lambda path, name: reads.append(name) or read(path, name))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(cached_conversion, [checkpoint] * 8))) == 1
    assert sorted(reads) == sorted(make_weights(BASE))


def test_the_cache_follows_the_checkpoint_and_the_format(checkpoint, monkeypatch):
    seen = {cached_conversion(checkpoint)}
    os.utime(checkpoint / "model.safetensors", (1, 1))
    seen.add(cached_conversion(checkpoint))
    (checkpoint / "chat_template.jinja").write_text("new")
    seen.add(cached_conversion(checkpoint))
    monkeypatch.setattr(cache, "FORMAT_VERSION", 0)
    seen.add(cached_conversion(checkpoint))
    assert len(seen) == 4


def test_cache_folder(monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE", "/a")
    monkeypatch.setenv("XDG_CACHE_HOME", "/b")
    assert cache_folder() == Path("/a")
    monkeypatch.delenv("ACCEL_CACHE")
    assert cache_folder() == Path("/b/accel")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path.home() / ".cache/accel"


@pytest.mark.hub
def test_a_hub_checkpoint_continues_as_transformers_does(tmp_path, shared):
    golden = json.loads((shared / "exports/smollm2-135m-instruct.json").read_text())
    case = golden["generations"][1]
    logits = onnxruntime_logits(convert(golden["model"], tmp_path / "out"), case["prompt_ids"] + case["new_ids"][:-1])
    assert logits[len(case["prompt_ids"]) - 1 :].argmax(-1).tolist() == case["new_ids"]
