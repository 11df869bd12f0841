"""A user's first run on a GPU, on the mock driver: default options, a card of real size, a process of its own."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from tests import mock_cuda
from tests.engine.gpu_scenarios import CONTINUATION, PROMPTS
from tests.tiny_models import Reference, tiny_model

REASON = mock_cuda.unavailable()
pytestmark = [pytest.mark.mock, pytest.mark.slow, pytest.mark.skipif(REASON is not None, reason=str(REASON))]

GIB = 1 << 30
POOL_FILL = 1 << 24  # threads; only zeroing a pool takes more, and that would touch all of its memory
COMPLAINT = re.compile(r"^(?:[WEF]\d{4}|nanobind:) .*", re.MULTILINE)  # of XLA, and of Triton's bindings


@pytest.fixture(scope="module")
def hungry(tmp_path_factory):
    """A model with few weights, whose cache for 256 requests would take 64 GiB."""
    shape = {"heads": 8, "kv_heads": 8, "head_size": 128, "max_positions": 16_384}
    return tiny_model(tmp_path_factory.mktemp("hungry"), **shape)


def greedy_tokens(folder):
    return [Reference(folder).generate(prompt, 3)[0] for prompt in PROMPTS]


def run(cache, *arguments, **card):
    """Runs Python on the mock, and checks that neither XLA nor Triton had anything to say."""
    environment = mock_cuda.environment(cache=cache, skip_over=POOL_FILL, **card)
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not COMPLAINT.findall(done.stderr)
    return done


def scenario(cache, name, folder, **card):
    done = run(cache, "-m", "tests.engine.gpu_scenarios", name, folder, **card)
    return json.loads(done.stdout), done.stderr


def test_generation_scoring_and_a_sequence_with_default_options(hungry, tmp_path):
    results, _ = scenario(tmp_path, "defaults", hungry)
    assert results["pool_bytes"] > 50 * GIB
    assert results["skipped"] <= 2, "all but the zeroing of K and V was executed"
    assert results["tokens"] == greedy_tokens(hungry)
    logits = Reference(hungry)(PROMPTS[0] + CONTINUATION)[0].astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    np.testing.assert_allclose(results["logprobs"], logprobs[[2, 3], CONTINUATION], atol=1e-4)
    np.testing.assert_allclose(results["logits"], logits[-1], atol=1e-4)


def test_a_batch_job_with_default_options(hungry, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))  # as on a first run, it compiles the kernels
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    requests.write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in PROMPTS))
    run(tmp_path / "cache", "-m", "accel", "batch", hungry, requests, "-o", results, "--max-tokens", 3)
    rows = {tuple(row["prompt_token_ids"]): row["outputs"][0]["token_ids"] for row in map(json.loads, results.open())}
    assert [rows[tuple(prompt)] for prompt in PROMPTS] == greedy_tokens(hungry)


def test_8b_parameters_fit_a_card_of_24_gb(tmp_path):
    report = json.loads(run(tmp_path, "-m", "accel", "inspect", "llama-3.1-8b", "--json", arch=86).stdout)
    assert (report["backend"], report["dtype"]) == ("triton", "bfloat16")
    assert report["groups"][0]["pages"] * report["page_size"] >= 4096
    assert sum(report["memory"].values()) < 0.8 * 24e9


def test_two_models_share_a_card(hungry, tmp_path):
    results, log = scenario(tmp_path, "two_models", hungry, memory_mib=22_503)
    assert results["tokens"] == [greedy_tokens(hungry)] * 3
    first, second = results["pool_bytes"]
    assert first > 12 * GIB and second > GIB
    assert "give each LLM a part of the card with gpu_memory_utilization" in log
    assert results["pool_bytes_after"] >= first


def test_a_loop_is_captured_in_a_first_process_and_in_a_second(tmp_path):
    folder = tiny_model(tmp_path / "model")
    for _ in range(2):
        results, _ = scenario(tmp_path / "cache", "captured", folder)
        assert results == {"tokens": greedy_tokens(folder), "waits": 0}


def test_a_gpu_older_than_ampere_runs_without_our_kernels_and_says_so(tmp_path):
    folder = tiny_model(tmp_path / "model")
    results, log = scenario(tmp_path / "cache", "small", folder, arch=75)
    assert results == {"tokens": greedy_tokens(folder), "backend": "xla"}
    assert "compute capability 8.0" in log
