"""4-bit products under a 16-bit dtype on the Triton kernels: repacked, merged and sharded."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from accel import LLM
from accel.convert import convert
from accel.model.nodes import QUANTISED_LINEAR, is_linear
from accel_kernels import compile_for
from benchmarks import quantize
from tests.engine.test_tensor_parallel import CONFIG
from tests.tiny_models import Reference, decoder_model, save

pytest.importorskip("triton")
OPTIONS = {"dtype": "float16", "max_num_seqs": 2, "max_num_batched_tokens": 8, "num_pages": 4}
PROMPT = [5, 9, 3, 7]
SHARDED = """
import json, sys
from accel import LLM
llm = LLM(sys.argv[1], backend="interpret", tensor_parallel_size=2, **json.loads(sys.argv[2]))
logits = llm.sequence(json.loads(sys.argv[3])).logits.tolist()
shares = [x.addressable_shards[0].data.size / x.size for name, x in llm._engine.weights.items() if "int4" in name]
print(json.dumps([logits, shares]))
"""


def assert_close(logits, folder):
    expected = Reference(folder)(PROMPT)[0][-1]
    np.testing.assert_allclose(logits, expected, atol=8 * 2**-11 * np.abs(expected).max())  # a few roundings


def widths(llm):
    return [node.attributes["widths"] for node in llm._engine.model.source.nodes if is_linear(node)]


def test_separate_products_are_merged(tmp_path):
    save(quantize.quantize(decoder_model(layers=1)), tmp_path / "model.onnx")
    llm = LLM(tmp_path, backend="interpret", **OPTIONS)
    assert widths(llm) == [(64 + 32 + 32,), (32,), (64, 64), (32,), (96,)]
    assert not any(node.kind == QUANTISED_LINEAR for node in llm._engine.model.source.nodes)
    assert_close(llm.sequence(PROMPT).logits, tmp_path)
    (scored,) = llm.score([(PROMPT, [1])])
    logits = Reference(tmp_path)(PROMPT)[0][-1]
    assert scored.token_logprobs == pytest.approx([logits[1] - np.logaddexp.reduce(logits)], abs=0.05)


def test_a_real_exports_products_are_all_repacked(shared):
    folder = shared / "exports" / "llama-builder-int4"
    llm = LLM(folder, backend="interpret", **OPTIONS)
    assert not llm._engine.model.is_quantised
    case = json.loads((folder / "expected.json").read_text())["cases"][0]
    assert llm.sequence(case["prompt_ids"]).logits.argmax() == case["new_ids"][0]


def test_a_product_that_cannot_be_repacked_is_named(tmp_path, caplog):
    save(quantize.quantize(decoder_model(layers=1, vocab=95)), tmp_path / "model.onnx")
    with compile_for(90):
        llm = LLM(tmp_path, **OPTIONS)
    assert sum(node.kind == QUANTISED_LINEAR for node in llm._engine.model.source.nodes) == 1
    assert "Some quantised products take a slower kernel" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "matrices"), [({}, 8), ({"num_attention_heads": 16, "head_dim": 10}, None)])
def test_two_devices_hold_half_each_and_give_the_logits_of_one(tmp_path, heads, matrices):
    """With heads of 10, K and V do not end where the packed matrix can be cut."""
    shape = CONFIG | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.1}
    (tmp_path / "shape.json").write_text(json.dumps(shape | heads))  # with biases, and with Q, K and V in one matrix
    quantize.main(convert(tmp_path / "shape.json", tmp_path / "float", dtype="float32"), folder := tmp_path / "int4")
    command = [sys.executable, "-c", SHARDED, str(folder), json.dumps(OPTIONS), json.dumps(PROMPT)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    logits, shares = json.loads(done.stdout)
    if matrices:
        assert shares == [0.5] * matrices
        assert_close(logits, folder)
    else:  # onnxruntime has no such head size
        expected = LLM(folder, backend="xla").sequence(PROMPT).logits
        np.testing.assert_allclose(logits, expected, atol=8 * 2**-11 * np.abs(expected).max())
