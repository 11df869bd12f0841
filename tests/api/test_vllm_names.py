"""What a vLLM script imports and passes."""

from dataclasses import fields

import pytest

import accel
from accel import LLM, SamplingParams, UnsupportedError, vllm_options
from accel.inputs import TextPrompt, TokensPrompt
from accel.options import EngineOptions


def test_every_public_name_can_be_imported():
    from accel import inputs, outputs, sampling_params
    from accel.lora import request

    assert all(getattr(accel, name).__name__ == name for name in accel.__all__)
    for module in (sampling_params, outputs, request):
        assert all(getattr(module, name) is getattr(accel, name) for name in module.__all__)
    assert inputs.ExplicitEncoderDecoderPrompt is accel.ExplicitEncoderDecoderPrompt


def test_typed_prompts_are_the_plain_ones(tiny_llm):
    ids = tiny_llm.get_tokenizer().encode("once upon")
    prompts = ["once upon", TextPrompt(prompt="once upon"), TokensPrompt(prompt_token_ids=ids, multi_modal_data=None)]
    results = tiny_llm.generate(prompts, SamplingParams(temperature=0, max_tokens=3), priority=None)
    assert [result.prompt_token_ids for result in results] == [ids] * 3


def test_options_that_mean_nothing_here_leave_the_defaults(tiny):
    idle = {"enforce_eager": True, "swap_space": 4, "disable_log_stats": False, "cpu_offload_gb": 0.0}
    unset = dict.fromkeys(["quantization", "dtype", "enable_prefix_caching", "tensor_parallel_size", "runner"])
    assert LLM(tiny, task="generate", **idle, **unset).runtime.options == EngineOptions()


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"block_size": 16}, "For block_size: use page_size"),
        ({"pipeline_parallel_size": 2}, "use tensor_parallel_size"),
        ({"quantization": "awq", "hf_token": "secret"}, "hf_token, quantization. For hf_token: set HF_TOKEN.*file="),
        ({"max_model_length": 8}, "the nearest is max_model_len"),
    ],
)
def test_the_others_name_an_alternative(options, advice):
    with pytest.raises(UnsupportedError, match=f"LLM has no option .*{advice}") as raised:
        LLM("no-model-is-opened", **options)
    assert "secret" not in str(raised.value)


def test_the_tables_leave_our_own_options_alone():
    listed = {*vllm_options.WITHOUT_EFFECT, *vllm_options.USUAL_VALUES, *vllm_options.ALTERNATIVES}
    assert listed.isdisjoint(option.name for option in (*fields(EngineOptions), *fields(SamplingParams)))


def test_vllms_score_points_to_rerank(tiny_llm):
    with pytest.raises(accel.RequestError, match=r"vLLM's score is llm\.rerank"):
        tiny_llm.score("query", ["document"])
