"""Encoder-decoders in the loop and in sequences, against onnxruntime's tokens in the shared goldens."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import accel
from accel import LLM, LoRARequest, SamplingParams
from accel.api.inspection import inspect_package
from accel.api.loading import open_model
from accel.api.prompts import parts_of
from accel.errors import RequestError, UnsupportedError
from accel.options import EngineOptions
from accel.package import find_decoder
from tests.engine.encoder_goldens import GREEDY, SMALL, assert_golden_logits, assert_golden_tokens, golden_cases

SPEECH = "whisper-optimum", "whisper-builder", "whisper-mobius"


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "encoders" / "t5-optimum"


@pytest.fixture(scope="module")
def cases(folder):
    return golden_cases(folder)


@pytest.fixture(scope="module")
def llm(folder):
    """Too few pages of either kind for all its slots."""
    return LLM(folder, **SMALL, max_model_len=104, num_pages=10, num_memory_pages=14)


@pytest.mark.parametrize("name", [SPEECH[0], *(pytest.param(name, marks=pytest.mark.slow) for name in SPEECH[1:])])
def test_speech_from_each_exporter_alone_and_together(shared, name):
    folder = shared / "encoders" / name
    llm, cases = LLM(folder, **SMALL), golden_cases(folder)
    assert llm.runtime.engine.model.path == "served"
    assert_golden_tokens(llm, cases)
    assert llm.stats.encoded_items == len({case["audio"] for case in cases})
    for case in cases:
        llm.reset_prefix_cache()
        assert_golden_tokens(llm, [case])
        with llm.sequence(case["prompt_ids"], memory=folder / case["audio"]) as sequence:
            assert_golden_logits(sequence.logits, case)

    (opened,) = llm.generate({"multi_modal_data": {"audio": folder / cases[0]["audio"]}}, GREEDY)
    assert opened.prompt_token_ids + opened.outputs[0].token_ids == cases[0]["prompt_ids"] + cases[0]["new_ids"][:21]
    assert {"audio_wav_encoder", "encoder_memory", "timestamps"} <= set(llm.descriptor.capabilities)
    assert llm.descriptor.encoder_memory_tokens == 1500
    with pytest.raises(RequestError, match="prompt 0: this model listens"):
        llm.generate("text")
    with pytest.raises(UnsupportedError, match="allowed_token_ids needs a decoder_prompt"):
        llm.generate({"multi_modal_data": {"audio": folder / cases[0]["audio"]}}, SamplingParams(allowed_token_ids=[9]))


@pytest.mark.slow
def test_in_the_interpreter(folder, cases):
    assert_golden_tokens(LLM(folder, **SMALL, max_model_len=64, backend="interpret"), cases[:2], tokens=3)


def test_each_text_alone(llm, cases):
    for case in cases:
        llm.reset_prefix_cache()
        assert_golden_tokens(llm, [case])


def test_requests_wait_for_memory_and_keep_it_when_preempted(llm, cases):
    llm.reset_prefix_cache()
    assert_golden_tokens(llm, cases * 3)
    assert llm.stats.preemptions > 0
    assert len(cases) < llm.stats.encoded_items <= 3 * len(cases), "some were evicted, and none while in use"


def test_plain_text_goes_to_the_encoder_once_for_all_samples(llm, cases):
    llm.reset_prefix_cache()
    (result,) = llm.generate(cases[1]["encoder_prompt"], SamplingParams(n=3, top_k=1, max_tokens=8))
    assert result.encoder_prompt_token_ids == cases[1]["encoder_prompt_ids"]
    assert [output.token_ids for output in result.outputs] == [cases[1]["new_ids"][:8]] * 3
    assert llm.stats.encoded_items == 1


def test_a_decoder_prefix_is_shared_only_under_the_same_source(llm, cases):
    llm.reset_prefix_cache()
    forced = cases[-1]
    llm.generate(forced["request"] | {"encoder_prompt": cases[0]["encoder_prompt"]}, GREEDY)
    assert_golden_tokens(llm, [forced])
    assert llm.stats.prefix_hit_tokens == 0
    assert_golden_tokens(llm, [forced])
    assert llm.stats.prefix_hit_tokens == (len(forced["prompt_ids"]) - 1) // 8 * 8 > 0


def test_sequences_with_their_own_memories_advance_together(llm, cases, tmp_path):
    cases = cases[:3]
    sequences = [llm.sequence(memory=case["encoder_prompt"]) for case in cases]
    for sequence, case in zip(sequences, cases, strict=True):
        assert_golden_logits(sequence.logits, case)
    for step in range(4):
        llm.reset_prefix_cache()  # which takes their memories' pages
        logits = accel.advance(llm, zip(sequences, (case["new_ids"][step] for case in cases), strict=True))
        assert logits.argmax(1).tolist() == [case["new_ids"][step + 1] for case in cases]

    sequences[1].save(tmp_path / "saved")
    for sequence in sequences:
        sequence.close()
    with llm.sequence(load=tmp_path / "saved") as loaded:
        assert loaded.append(cases[1]["new_ids"][4]).argmax() == cases[1]["new_ids"][5]
        assert_golden_logits(loaded.rewrite([]), cases[1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda llm: llm.generate([[5] * 105]), RequestError, "105 tokens, but the encoder's limit is 104"),
        (lambda llm: llm.generate(""), RequestError, "prompt 0: the prompt is empty"),
        (lambda llm: llm.generate([[5, 999]]), RequestError, "token id 999 at index 1"),
        (lambda llm: llm.generate({"multi_modal_data": {"image": b"x"}}), UnsupportedError, "'image'.* no encoder"),
        (lambda llm: llm.generate({"encoder_prompt": "a", "decoder": "b"}), UnsupportedError, "no option decoder"),
        (lambda llm: llm.sequence([0]), RequestError, "needs memory="),
        (lambda llm: llm.score([("a", "b")]), UnsupportedError, "scoring is for a decoder alone"),
        (lambda llm: llm.embed("a"), UnsupportedError, "embed is for an encoder alone"),
    ],
)
def test_what_cannot_run_is_refused_by_name(llm, call, error, message):
    with pytest.raises(error, match=message):
        call(llm)


def test_a_decoder_alone_takes_no_source(tiny_llm):
    with pytest.raises(UnsupportedError, match="encoder_prompt is for an encoder-decoder"):
        tiny_llm.generate({"encoder_prompt": "a"})
    with pytest.raises(UnsupportedError, match="memory is for an encoder-decoder"):
        tiny_llm.sequence(memory="a")


def test_a_missing_encoder_is_named(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("encoder_model.onnx"))
    with pytest.raises(UnsupportedError, match=r"attends to an encoder, and .* has none"):
        LLM(tmp_path / "model")


def test_inspect_verifies_cross_attention_and_names_the_encoder(folder):
    report = inspect_package(open_model(folder), EngineOptions(max_model_len=64), check=True)
    assert (report["path"], report["encoder"]["takes"], report["verify"]["passed"]) == ("served", "text", True)


@pytest.mark.slow
def test_guesses_change_no_token(shared):
    folder = shared / "encoders" / SPEECH[0]
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    llm = LLM(folder, **SMALL, speculative_config=config)
    for case in golden_cases(folder)[2:5]:
        assert_golden_tokens(llm, [case])
    assert llm.stats.guessed_tokens > 0


def test_an_item_that_fails_to_load_spoils_no_later_call(llm, cases, monkeypatch):
    llm.reset_prefix_cache()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("accel.package.encoder.Encoder.bound", lambda *_: np.zeros(1 << 60, np.int8))
        llm.generate(cases[0]["request"])
    assert_golden_tokens(llm, cases[:2])


def test_a_paused_caller_takes_no_pages_from_the_one_that_runs(llm, cases, monkeypatch):
    """As on a GPU, where the encoder runs beside a call in flight."""
    runtime, engine = llm.runtime, llm.runtime.engine
    llm.reset_prefix_cache()
    monkeypatch.setattr("accel.engine.engine.on_cpu", lambda: False)
    monkeypatch.setattr(type(engine), "is_busy", True)
    monkeypatch.setattr(engine, "sizes", replace(engine.sizes, steps=4))

    def begin(*own):
        caller = engine.new_caller()
        for case in own:
            prompt = runtime.prompts.read(parts_of(case["request"]))
            (request,) = runtime.maker.requests(prompt.ids, GREEDY, 24, seed=0, media=prompt.media)
            engine.add_request(caller, request)
        return caller, engine.step(caller)

    paused, _ = begin(cases[1], cases[3])  # the second has to wait for pages
    running, updates = begin(cases[2], cases[1])
    engine.step(paused)
    while engine.has_unfinished_requests(running):
        updates += engine.step(running)
    first = updates[0].request
    tokens = [token for update in updates if update.request is first for token in update.tokens]
    assert tokens == cases[2]["new_ids"]


def test_an_adapter_of_the_encoder_is_not_put_on_the_decoder(folder, tmp_path):
    files = LLM(folder, enable_lora=True, max_model_len=16).runtime.adapters

    def adapter_of(stack):
        module = f"base_model.model.{stack}.block.0.layer.0.SelfAttention.q"
        factors = {"A": np.ones((2, 32), np.float32), "B": np.ones((48, 2), np.float32)}
        (path := tmp_path / stack).mkdir()
        (path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
        save_file(
            {f"{module}.lora_{name}.weight": x for name, x in factors.items()}, path / "adapter_model.safetensors"
        )
        return files.adapter(LoRARequest(stack, 1, path))

    assert list(adapter_of("decoder").modules) == ["0.layer.0.SelfAttention.q"]
    with pytest.raises(UnsupportedError, match=r"encoder\.block\.0.* only a decoder takes adapters"):
        adapter_of("encoder")


def test_inspect_reports_a_decoder_whose_image_encoder_is_damaged(shared, tmp_path):
    shutil.copytree(shared / "encoders" / "smolvlm-dynamo", tmp_path / "model", copy_function=shutil.copyfile)
    (tmp_path / "model" / "onnx" / "vision_encoder.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    report = inspect_package(open_model(tmp_path / "model"), EngineOptions())
    assert (report["path"], report["encoder"]["path"]) == ("served", None)
    assert "Git LFS pointer" in report["encoder"]["reason"]


def test_a_cache_that_a_setup_graph_makes_is_no_memory(shared, tmp_path):
    """Even where its update cannot be seen from the first nodes that read it."""
    shutil.copytree(shared / "conformance" / "decoder-gqa", tmp_path / "model", copy_function=shutil.copyfile)
    path = tmp_path / "model" / "model.onnx.textproto"
    model = onnx.load(path, format="textproto", load_external_data=False)
    pasts = [port.name for port in model.graph.input if port.name.startswith("past_key_values")]
    for node in model.graph.node:
        node.input[:] = [f"{name}/moved" if name in pasts else name for name in node.input]
    for name in pasts:
        model.graph.node.insert(0, onnx.helper.make_node("Transpose", [name], [f"{name}/moved"], perm=[0, 1, 2, 3]))
    onnx.save(model, path, format="textproto")
    decoder = find_decoder(open_model(tmp_path / "model"))
    assert ([port.input for port in decoder.caches], decoder.encoder) == (pasts, None)
