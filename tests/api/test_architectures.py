"""Experts, recurrent layers, latent attention, adapters and quantised files from real exporters, on the served path."""

import json

import pytest

from accel import LLM, LoRARequest, UnsupportedError
from accel.errors import RequestError
from tests.conftest import SHARED
from tests.engine.checks import greedy, ids

FOLDERS = sorted(path.parent.name for path in SHARED.glob("architectures/*/expected.json")) or ["missing"]
CROWDED = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "page_size": 8}


def assert_expected_tokens(folder, **options):
    """All cases as one batch, in a pool that holds little more than the longest."""
    file = json.loads((folder / "expected.json").read_text())
    pairs = [(case, None) for case in (*file["cases"], *filter(None, [file.get("long_case")]))]
    for number, (name, adapter) in enumerate(file.get("adapters", {}).items()):
        pairs += [(case, LoRARequest(name, number, folder / adapter["path"])) for case in adapter["cases"]]
    if folder.name == "phi3-checkpoint":  # its long case starts past the point where its rotary tables change
        too_long, _ = pairs.pop()
    longest = max(len(case["prompt_ids"]) + len(case["new_ids"]) for case, _ in pairs)
    options |= {"dtype": "float32"} if folder.name.endswith("checkpoint") else {}
    options |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8} if "adapters" in file else {}
    llm = LLM(folder, max_model_len=longest, num_pages=longest // 8 + 3, **CROWDED | options)
    assert llm._engine.model.path == "served"

    cases, adapters = zip(*pairs, strict=True)
    params = [greedy(len(case["new_ids"])) for case in cases]
    results = llm.generate([case["prompt_ids"] for case in cases], params, lora_request=list(adapters))
    assert ids(results) == [case["new_ids"] for case in cases]
    if folder.name == "phi3-checkpoint":
        with pytest.raises((RequestError, UnsupportedError), match="128"):
            LLM(folder, max_model_len=len(too_long["prompt_ids"]))


@pytest.mark.parametrize("name", FOLDERS)
def test_expected_tokens(shared, name):
    assert_expected_tokens(shared / "architectures" / name)


@pytest.mark.slow  # up to a minute each, so one folder stands for each set of kernels
@pytest.mark.parametrize("name", ["deepseek3-dynamo", "gptoss-builder-int4", "qwen35-builder-fp32"])
def test_expected_tokens_through_the_triton_kernels(shared, name):
    assert_expected_tokens(shared / "architectures" / name, backend="interpret", deterministic=True)
