"""Real exporters' graphs, unmodified, on the paged path."""

import json
from functools import cache

import numpy as np
import pytest

from accel import LLM, SamplingParams
from tests.conftest import SHARED
from tests.engine.checks import greedy, ids

FOLDERS = sorted(path.parent.name for path in SHARED.glob("exports/*/expected.json")) or ["missing"]
# The builder's three, then each other form: Attention with a past, after Concat, after TensorScatter; primitives.
OTHERS = ["llama-builder-cuda-fp16", "qwen2-builder-fp32"]
OTHERS += ["llama-mobius", "llama-dynamo-opset23", "llama-mobius-static", "llama-optimum"]
INTERPRETED = ["llama-builder-fp32", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 4, "page_size": 8, "num_pages": 32}


@cache
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def assert_expected_tokens(folder, model, **options):
    llm, cases = LLM(model, **SIZES | options), expected(folder)["cases"]
    assert llm._engine.model.path == "served"
    results = llm.generate([case["prompt_ids"] for case in cases], greedy(expected(folder)["max_new_tokens"]))
    assert ids(results) == [case["new_ids"] for case in cases]


@pytest.mark.parametrize("name", FOLDERS)
def test_expected_tokens_with_and_without_copied_files(shared, tmp_path, name):
    folder = shared / "exports" / name
    assert_expected_tokens(folder, folder, max_model_len=64)
    for file in expected(folder)["files_from_exporter"]:
        (tmp_path / file).write_bytes((folder / file).read_bytes())
    assert_expected_tokens(folder, tmp_path, max_model_len=64)  # the same program, so it comes from the cache


@pytest.mark.parametrize("name", INTERPRETED)
@pytest.mark.slow
def test_expected_tokens_through_the_triton_kernels(shared, name):
    folder = shared / "exports" / name
    dtype = "float16" if name.endswith("fp16") else "auto"
    assert_expected_tokens(
        folder, folder, backend="interpret", dtype=dtype, deterministic=True, max_num_batched_tokens=8
    )


@pytest.mark.parametrize("name", ["tiny-llm", "tiny-llm-sharedbuffer", "tiny-llm-scatter-workflow"])
def test_packages_without_a_loop(shared, name):
    folder = shared / "conformance" / name
    llm, file = LLM(folder, **SIZES), expected(folder)
    for case in file["cases"]:
        inputs, wanted = case["inputs"], case["outputs"]
        stops = [] if inputs["eos_token_id"] is None else np.ravel(inputs["eos_token_id"]).tolist()
        params = SamplingParams(
            temperature=0, max_tokens=inputs["max_new_tokens"], ignore_eos=True, stop_token_ids=stops
        )
        assert ids(llm.generate([inputs["prompt"]], params)) == [wanted["tokens"]]
        if logits := wanted.get("prefill_logits"):
            logits = np.reshape(logits["data"], logits["shape"])[0]
            prefixes = [inputs["prompt"][: end + 1] for end in range(len(logits))]
            for row, result in zip(logits, llm.generate(prefixes, greedy(1, logprobs=20)), strict=True):
                found = result.outputs[0].logprobs[0]
                logprobs = (row - np.log(np.exp(row).sum()))[list(found)]
                tolerance = {"atol": file["atol"], "rtol": file["rtol"]}
                np.testing.assert_allclose([entry.logprob for entry in found.values()], logprobs, **tolerance)
