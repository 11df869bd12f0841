"""Each form that a decoder comes in, from its files to its tokens, against onnxruntime."""

import shutil

import numpy as np
import pytest

import accel
from accel import LLM, SamplingParams
from accel.api import loading
from accel.api.inspection import inspect_package
from accel.errors import AccelError, PackageError, UnsupportedError
from accel.options import EngineOptions
from tests.package.llama2_dump import llama2_model
from tests.tiny_models import (
    QUIRKS,
    VOCAB,
    Reference,
    decoder_model,
    gemma4_model,
    save,
    tiny_model,
    with_port_names,
)

# One token budget, so that the model compiles once; the longest prompt takes several chunks.
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "page_size": 4, "deterministic": True}
PROMPTS = [np.random.default_rng(length).integers(VOCAB, size=length).tolist() for length in (1, 6, 19)]


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, logprobs=0)


def path_of(folder):
    return inspect_package(loading.open_model(folder), EngineOptions(**SIZES))["path"]


def assert_generates_as(llm, reference, prompts=PROMPTS, count=12, *, cached=True, atol=1e-3):
    """Replays our tokens on onnxruntime. Each must be its best, within `atol`, and have the same log-probability."""
    for prompt, result in zip(prompts, llm.generate(prompts, greedy(count), use_tqdm=False), strict=True):
        tokens, logprobs, caches = result.outputs[0].token_ids, result.outputs[0].logprobs, None
        assert len(tokens) == count
        for step, token in enumerate(tokens):
            before = tokens[:step]
            logits, caches = reference(before[-1:] or prompt, caches) if cached else reference(prompt + before)
            expected = logits[-1] - np.logaddexp.reduce(logits[-1])
            place = f"step {step} after a prompt of {len(prompt)}"
            assert expected[token] >= expected.max() - atol, place
            assert logprobs[step][token].logprob == pytest.approx(expected[token], abs=atol), place


@pytest.mark.parametrize(
    "options",
    [
        {"form": "attention", "window": (5, None)},
        {"form": "primitives", "merged": True},
        {"form": "gqa", "embeds": True, "logits_to_keep": True},
    ],
    ids=["standard attention", "merged", "embedding apart and num_logits_to_keep"],
)
def test_hub_forms_are_paged(tmp_path, options):
    folder = tiny_model(tmp_path, **options)
    assert path_of(folder) == "served"
    assert_generates_as(LLM(folder, **SIZES), Reference(folder))


def test_a_chosen_variant_with_meaningless_port_names(tmp_path):
    path = save(with_port_names(decoder_model("primitives")), tmp_path / "onnx/model_fp32.onnx", external=True)
    for head in ("int8", "bnb4"):
        save(decoder_model(head=head), tmp_path / f"onnx/model_{head}.onnx")
    with pytest.raises(PackageError, match=r"onnx/model_bnb4\.onnx, onnx/model_fp32\.onnx, onnx/model_int8\.onnx"):
        LLM(tmp_path)
    with pytest.raises(UnsupportedError, match=r"DynamicQuantizeLinear.*may mix"):  # its product has no weight scale
        LLM(tmp_path, file="model_int8.onnx")
    assert_generates_as(LLM(tmp_path, file="onnx/model_fp32.onnx", **SIZES), Reference(path))


@pytest.fixture
def gemma4(tmp_path, shared):
    shutil.copy(shared / "seeds/gemma4-e2b-decoder.yaml", tmp_path / "inference_metadata.yaml")
    save(gemma4_model(window=8), tmp_path / "gemma4_e2b/decoder.onnx.textproto")
    return tmp_path


def test_the_gemma4_manifest_gives_logits(gemma4):
    reference, workflow = Reference(gemma4_model(window=8)), accel.Workflow(gemma4)
    _, past = reference(PROMPTS[2])
    for caches in (None, past):
        feeds = reference.feeds(PROMPTS[1], caches)
        inputs = {f"request.{name}": value for name, value in feeds.items()}
        logits = workflow(inputs | {"active": True, "done": False, "accepted_len": 0})["logits"]
        assert logits.dtype == np.float16
        np.testing.assert_allclose(logits[0], reference(PROMPTS[1], caches)[0], atol=0.1)


def test_the_gemma4_manifest_generates(gemma4):
    report = inspect_package(loading.open_model(gemma4), EngineOptions(**SIZES))
    groups = {(group["layers"], group["head_dim"], group["window"]) for group in report["groups"]}
    assert (report["path"], groups) == ("served", {(1, 16, 8), (2, 32, None)})
    llm, reference = LLM(gemma4, enable_prefix_caching=False, **SIZES), Reference(gemma4_model(window=8))
    assert_generates_as(llm, reference, atol=0.1)
    assert_generates_as(llm, reference, PROMPTS[1:2], count=74, atol=0.1)  # to ten windows
    full, sliding = 80 // 4, 8 // 4 + 2
    assert full < llm.stats.peak_pages <= full + sliding


def test_llama2_as_dumped_is_refused(tmp_path):
    with pytest.raises(AccelError, match=r"node 'GroupQueryAttention_\w+'.*past_key.*'l_position_ids_'"):
        LLM(save(llama2_model("dumped"), tmp_path / "model.onnx"))


def test_llama2_rewired_matches_prefill_and_cannot_generate(tmp_path):
    path = save(llama2_model("rewired"), tmp_path / "model.onnx")
    reference, (forward, weights) = Reference(path), accel.trace(path)
    logits = forward(weights, reference.feeds(PROMPTS[2]))["lm_head_1"]
    np.testing.assert_allclose(logits[0], reference(PROMPTS[2])[0], atol=1e-3)
    with pytest.raises(
        UnsupportedError, match="cannot be paged"
    ):  # its mask would hide the whole past but for the first token
        LLM(path, **SIZES)


def test_llama2_with_a_past_aware_mask_is_served(tmp_path):
    path = save(llama2_model("past_aware"), tmp_path / "model.onnx")
    assert path_of(path) == "served"
    assert_generates_as(LLM(path, **SIZES), Reference(path), cached=False)


@pytest.mark.parametrize("quirk", QUIRKS)
def test_graphs_that_only_look_pageable_are_never_wrong(tmp_path, quirk):
    folder = tiny_model(tmp_path, "primitives", quirk=quirk)
    assert path_of(folder) != "served"
    if quirk == "alibi":  # the only one that is a causal model
        assert_generates_as(LLM(folder, **SIZES), Reference(folder))
    else:
        with pytest.raises(UnsupportedError, match=r"neither causal nor a window|mix the tokens"):
            LLM(folder, **SIZES)


def test_generation_does_not_cross_a_longrope_switch(tmp_path):
    folder, prompts = tiny_model(tmp_path, rope_switch=16), [PROMPTS[2][:12], PROMPTS[2][-4:]]
    llm = LLM(folder, **SIZES)
    assert llm.max_model_len == 16
    assert_generates_as(llm, Reference(folder), prompts, count=4, cached=False)
    crossing, short = (result.outputs[0] for result in llm.generate(prompts, greedy(10), use_tqdm=False))
    assert (len(crossing.token_ids), crossing.finish_reason) == (4, "length")
    assert short.token_ids == Reference(folder).generate(prompts[1], 10, cached=False)[0]
    with pytest.raises(AccelError, match="16"):
        LLM(folder, max_model_len=22, **SIZES)
