"""Each family, saved by transformers and converted, against that model's logits: on onnxruntime and on accel."""

import json

import numpy as np
import pytest

from accel import LLM, UnsupportedError
from accel.convert import convert
from accel.convert.families import FAMILIES
from tests.convert.checkpoints import BASE, onnxruntime_logits, write_checkpoint
from tests.engine.checks import greedy, ids, random_prompts
from tests.peers import require

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
# What each family has to itself, set away from its default.
SETTINGS = {
    "gemma2": WINDOWS | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 9},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40, "num_key_value_heads": None},
    "gpt_oss": WINDOWS | {"num_local_experts": 5, "num_experts_per_tok": 2, "rope_parameters": YARN},
    "granite": {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
    | {"logits_scaling": 2.0},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 8},
    "ministral": WINDOWS,
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "olmo2": {},
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 6, "original_max_position_embeddings": 64},
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_5_text": DELTA,
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "smollm3": {"no_rope_layers": [1, 0]},
}
PROMPTS = random_prompts(0, [21, 3])


def saved_model(folder, family, **settings):
    torch, transformers = require("torch"), require("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | SETTINGS[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.12))
    model.save_pretrained(folder)
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0].detach().numpy()


def test_every_family_is_tested():
    assert set(FAMILIES) - set(SETTINGS) == {"llama", "mistral", "qwen2", "qwen3"}  # test_graph.py has those


@pytest.mark.slow
@pytest.mark.parametrize("family", SETTINGS)
def test_logits_and_tokens_are_those_of_transformers(tmp_path, family):
    reference = saved_model(tmp_path / "checkpoint", family)
    package = convert(tmp_path / "checkpoint", tmp_path / "package")
    np.testing.assert_allclose(onnxruntime_logits(package, PROMPTS[0]), reference(PROMPTS[0]), atol=2e-4)

    llm = LLM(package, max_num_seqs=4, max_num_batched_tokens=4, page_size=8)
    assert llm._engine.model.path == "served"
    for prompt, tokens in zip(PROMPTS, ids(llm.generate(PROMPTS, greedy(6))), strict=True):
        assert reference(prompt + tokens[:-1])[len(prompt) - 1 :].argmax(1).tolist() == tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields"),
    [("gpt_oss", {"rope_parameters": None}), ("qwen3_moe", WINDOWS | {"use_sliding_window": True})],
)
def test_an_edited_config_means_what_it_does_to_transformers(tmp_path, family, fields):
    saved_model(folder := tmp_path / "checkpoint", family)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    model = require("transformers").AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    expected = model(require("torch").tensor(PROMPTS[:1]), use_cache=False).logits[0].detach().numpy()
    np.testing.assert_allclose(onnxruntime_logits(convert(folder, tmp_path / "out"), PROMPTS[0]), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "falcon"}, "optimum-cli export onnx"),
        ({"model_type": "mixtral"}, "mobius build"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ({"is_causal": False}, "is_causal is false"),
        ({"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config is"),
        ({"model_type": "lfm2", "layer_types": ["conv", "mamba"]}, "layer_types has 'mamba'"),
        ({"model_type": "qwen3_moe", "hidden_act": "gelu", "moe_intermediate_size": 8}, "hidden_act is 'gelu'"),
    ],
    ids=str,
)
def test_what_does_not_convert_is_named(tmp_path, fields, message):
    with pytest.raises(UnsupportedError, match=message):
        convert(write_checkpoint(tmp_path / "checkpoint", BASE | fields), tmp_path / "package")


@pytest.mark.parametrize("name", ["gemma3", "phi3", "qwen3moe", "qwen35", "lfm2", "gpt2", "gptoss"])
def test_onnxruntime_runs_the_converted_checkpoints(shared, tmp_path, name):
    folder = shared / "architectures" / f"{name}-checkpoint"
    case = json.loads((folder / "expected.json").read_text())["cases"][2]
    logits = onnxruntime_logits(convert(folder, tmp_path / "package"), case["prompt_ids"] + case["new_ids"][:-1])
    assert logits[len(case["prompt_ids"]) - 1 :].argmax(1).tolist() == case["new_ids"]


@pytest.mark.slow
def test_gpt2_by_its_hub_id():
    torch, transformers, name = require("torch"), require("transformers"), "openai-community/gpt2"
    llm = LLM(name, max_num_seqs=4, max_num_batched_tokens=4)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for result in llm.generate(["The capital of France is", "def main():\n"], greedy(12)):
        prompt = tokenizer(result.prompt).input_ids
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0].tolist()
        assert result.prompt_token_ids + result.outputs[0].token_ids == expected
