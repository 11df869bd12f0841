import json
import logging
import shutil

import jax
import numpy as np
import pytest

import accel
from accel import LLM, PackageError, RequestError, SamplingParams, UnsupportedError
from accel.api import machine
from accel.api.params import over_config
from tests.conftest import TINY_OPTIONS
from tests.engine.checks import greedy, ids
from tests.tiny_models import reference_generate, tiny_model


def test_a_vllm_script_runs_with_only_its_import_changed(tiny):
    from accel import LLM, SamplingParams

    llm = LLM(model=str(tiny), trust_remote_code=True, dtype="auto", gpu_memory_utilization=0.9, seed=0, **TINY_OPTIONS)
    tokenizer = llm.get_tokenizer()
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True)
        for text in ("Hello", "Why?")
    ]
    params = SamplingParams(temperature=0.8, top_p=0.95, top_k=-1, stop="e", max_tokens=None, logprobs=2)
    outputs = llm.generate(prompts, sampling_params=params, use_tqdm=False)

    assert [output.prompt for output in outputs] == prompts
    for output in outputs:
        completion = output.outputs[0]
        assert output.prompt_token_ids == tokenizer.encode(output.prompt)
        assert (completion.finish_reason, completion.stop_reason) in {("stop", "e"), ("stop", None)}
        assert "e" not in completion.text
        for token, step in zip(completion.token_ids, completion.logprobs, strict=True):
            assert isinstance(step[token], accel.Logprob)
            assert step[token].decoded_token == tokenizer.decode([token])


def test_every_form_of_prompt(tiny, tiny_llm):
    tokens = tiny_llm.get_tokenizer().encode("hi")
    forms = ["hi", {"prompt": "hi"}, tokens, tuple(tokens), np.array(tokens), {"prompt_token_ids": tokens}]
    expected = reference_generate(tiny, tokens, 4)
    assert ids(tiny_llm.generate(forms, greedy(4))) == [expected] * len(forms)
    assert [ids(tiny_llm.generate(form, greedy(4))) for form in forms] == [[expected]] * len(forms)
    assert tiny_llm.generate([], greedy(4)) == []


def test_chat_options(tiny_llm):
    template = "{{ tools[0].name }}{{ mood }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    options = {"chat_template": template, "chat_template_kwargs": {"mood": "!"}, "tools": [{"name": "f"}]}
    results = tiny_llm.chat([messages, messages[:1]], greedy(1), **options)
    assert [result.prompt for result in results] == ["f![a][b]", "f![a]"]
    assert tiny_llm.chat(messages, greedy(1), continue_final_message=True, **options)[0].prompt == "f![a][b"


def test_chat_takes_arrays_of_messages_and_of_conversations(tiny_llm):
    messages = np.array([{"role": "developer", "content": "a", "tool_calls": None}, {"role": "user", "content": "b"}])
    expected = "<s>system\na</s>\n<s>user\nb</s>\n<s>assistant\n"
    assert [result.prompt for result in tiny_llm.chat(messages, greedy(1))] == [expected]
    assert [result.prompt for result in tiny_llm.chat([messages, messages], greedy(1))] == [expected] * 2


def test_a_stop_string_that_is_a_special_token_stops(tiny_llm):
    (output,) = tiny_llm.generate("a", greedy(8, logit_bias={1: 100}, stop=["<s>"]))[0].outputs
    assert (output.token_ids, output.text, output.finish_reason, output.stop_reason) == ([1], "", "stop", "<s>")


def test_a_token_keeps_its_leading_space_in_log_probabilities(tiny, tmp_path):
    vocab = {"<unk>": 0, "a": 3, "▁yes": 4}
    decoder = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "decoder": decoder, "model": model}))
    llm = LLM(tiny, tokenizer=tmp_path, **TINY_OPTIONS)
    (output,) = llm.generate("a", greedy(3, logit_bias={4: 100}, logprobs=0))[0].outputs
    assert [step[4].decoded_token for step in output.logprobs] == [" yes"] * 3
    assert output.text == " yes yes yes"


def test_samples_differ_where_the_config_lists_a_filter_and_does_not_sample(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    search = {"do_sample": False, "top_k": 1}
    (folder / "genai_config.json").write_text(json.dumps({"search": search}))
    llm = LLM(folder, **TINY_OPTIONS)
    params = over_config(llm.get_default_sampling_params(), {"temperature": 1.5, "n": 8, "max_tokens": 8})
    assert len({tuple(output.token_ids) for output in llm.generate("a", params)[0].outputs}) == 8


def test_output_ends_at_the_context_limit(tiny_llm):
    (result,) = tiny_llm.generate([[7] * (tiny_llm.max_model_len - 2)], greedy(50))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (2, "length")


def test_the_generation_config_applies_when_no_params_are_given(tmp_path):
    folder = tiny_model(tmp_path)
    assert LLM(folder).get_default_sampling_params() == SamplingParams(temperature=0)
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.7, "top_k": 20}')
    assert LLM(folder).get_default_sampling_params() == SamplingParams(temperature=0.7, top_k=20)
    with pytest.raises(RequestError, match=r"no tokenizer\.json, so it cannot take text"):
        LLM(folder).generate("hello")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "prompt 1: the prompt is empty"),
        ([], "prompt 1: the prompt is empty"),
        ([1] * 2048, "prompt 1: the prompt has 2048 tokens, but max_model_len is 2048"),
        ([1, 320], "prompt 1: token id 320 at index 1 of the prompt is outside the vocabulary of 320"),
        ([-1], "token id -1 at index 0"),
        ([2**32 + 5], "token id 4294967301 at index 0"),
        ([1.5], "must be text or a list of token ids"),
        ([[1], [2, 3]], "must be text or a list of token ids"),
        (None, "must be text or a list of token ids"),
    ],
)
def test_a_bad_prompt_is_named(tiny_llm, prompt, message):
    with pytest.raises(RequestError, match=message):
        tiny_llm.generate(["a", prompt, "b"], greedy(2))


def test_a_stream_reports_bad_prompts_and_goes_on(tiny_llm):
    results = list(tiny_llm.stream(["a", *[""] * 3000, "b"], greedy(2)))
    assert sorted(int(result.request_id) for result in results) == list(range(3002))
    assert {result.prompt for result in results if result.error is None} == {"a", "b"}
    assert {result.error for result in results} == {None, "the prompt is empty"}


def test_a_later_call_ends_an_open_stream(tiny_llm):
    stream = tiny_llm.stream([[1], [2]], greedy(2))
    next(stream)
    assert len(ids(tiny_llm.generate([[3]], greedy(2)))[0]) == 2
    with pytest.raises(RequestError, match="ended by a later call"):
        next(stream)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"n": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop_token_ids": [320]},
        {"logit_bias": {"x": 1}},
        {"logit_bias": {999: 1}},
        {"logprobs": 21},
        {"ignore_eos": "no"},
    ],
)
def test_a_bad_setting_is_named(tiny_llm, options):
    with pytest.raises(RequestError, match=next(iter(options))):
        tiny_llm.generate("a", SamplingParams(**options))


def test_an_option_that_we_lack_is_refused_by_name(tiny, tiny_llm):
    with pytest.raises(UnsupportedError, match="SamplingParams has no option best_of"):
        SamplingParams(best_of=2)
    with pytest.raises(UnsupportedError, match="LLM has no option cpu_offload_gb"):
        LLM(tiny, cpu_offload_gb=1)
    with pytest.raises(UnsupportedError, match="generate has no option priority"):
        tiny_llm.generate("a", priority=1)
    with pytest.raises(UnsupportedError, match="prompt 0: a prompt has no option prompt_embeds"):
        tiny_llm.generate({"prompt": "a", "prompt_embeds": [[0.5]]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "backend must be one of"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"page_size": 12}, "page_size must be a power of two"),
        ({"num_pages": 0}, "num_pages must be an integer at least 1"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, "must be at least max_num_seqs"),
        ({"max_model_len": 5000}, "max_model_len is 5000, but the limit is 2048"),
    ],
)
def test_a_bad_engine_option_is_named(tiny, options, message):
    with pytest.raises(RequestError, match=message):
        LLM(tiny, **options)


def test_missing_and_cut_off_files_are_named(tiny, tmp_path):
    data = shutil.copytree(tiny, tmp_path / "model") / "model.onnx.data"
    data.write_bytes(data.read_bytes()[:5000])
    with pytest.raises(PackageError, match=r"model\.onnx\.data.*cut off"):
        LLM(data.parent)
    data.unlink()
    with pytest.raises(PackageError, match=r"model\.onnx\.data.*missing"):
        LLM(data.parent)


def test_bfloat16_stays_close_to_float32(tiny, tiny_llm):
    params = greedy(1, logprobs=5)
    narrow = LLM(tiny, dtype="bfloat16", **TINY_OPTIONS)
    held = {weight.dtype.name for weight in narrow._engine.weights.values() if weight.size > 4096}
    assert held & {"bfloat16", "uint16"}  # packed, it is held as its bits
    wide, found = (llm.generate([[3, 9, 4, 200] * 5], params)[0].outputs[0] for llm in (tiny_llm, narrow))
    assert found.token_ids == wide.token_ids
    assert found.cumulative_logprob == pytest.approx(wide.cumulative_logprob, abs=0.1)


def test_a_caller_in_64_bit_mode_gets_the_same_tokens(tiny, tiny_llm):
    with jax.enable_x64(True):
        found = ids(LLM(tiny, **TINY_OPTIONS).generate([[5, 6]], greedy(5)))
    assert found == ids(tiny_llm.generate([[5, 6]], greedy(5)))


def test_the_callers_compilation_cache_is_left_alone(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    try:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path))
        machine.keep_compiled_programs()
        assert jax.config.jax_compilation_cache_dir == str(tmp_path)
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


def test_an_unused_gpu_is_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(machine, "NVIDIA_DEVICES", [tmp_path])
    monkeypatch.setattr(machine, "_cpu_was_chosen", lambda: False)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with caplog.at_level(logging.WARNING):
        machine.warn_of_unused_gpu()
    assert 'pip install ".[cuda]"' in caplog.text
