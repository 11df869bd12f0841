"""Converted encoder-decoders in `LLM`, against transformers' greedy `generate`."""

import json

import pytest

from accel import LLM, SamplingParams
from tests.conftest import TINY_OPTIONS
from tests.convert.test_encoders import saved_model, tensors
from tests.engine.checks import greedy, ids, random_prompts

pytestmark = pytest.mark.slow

NEW_TOKENS = 14  # past the last bucket of the tiny T5


@pytest.mark.parametrize(("family", "forced"), [("t5", None), ("bart", 7)])
def test_a_ragged_batch_gives_the_tokens_of_transformers(tmp_path, family, forced):
    model = saved_model(tmp_path, family, "AutoModelForSeq2SeqLM")
    model.generation_config.update(forced_bos_token_id=forced, forced_eos_token_id=None, eos_token_id=None)
    model.generation_config.save_pretrained(tmp_path)
    sources = random_prompts(0, [21, 3, 9, 1, 30])

    llm = LLM(tmp_path, **TINY_OPTIONS)
    assert llm._engine.model.path == "served"
    results = llm.generate(sources, greedy(NEW_TOKENS, logprobs=0), use_tqdm=False)
    for source, result, tokens in zip(sources, results, ids(results), strict=True):
        whole = result.prompt_token_ids + tokens
        options = {"max_length": len(whole), "output_logits": True, "return_dict_in_generate": True}
        feed = tensors(input_ids=[source], attention_mask=[[1] * len(source)])
        expected = model.generate(**feed, do_sample=False, use_cache=False, **options)
        assert len(tokens) == NEW_TOKENS and whole == expected.sequences[0].tolist()
        best = sum(logits.log_softmax(-1).max().item() for logits in expected.logits[-NEW_TOKENS:])
        assert result.outputs[0].cumulative_logprob == pytest.approx(best, abs=1e-3)


@pytest.mark.hub
def test_flan_t5_by_its_hub_id(shared):
    golden = json.loads((shared / "encoders/flan-t5-small/expected.json").read_text())
    llm = LLM(golden["model"], max_num_seqs=4, max_num_batched_tokens=4)
    params = SamplingParams(temperature=0, max_tokens=golden["max_new_tokens"])
    results = llm.generate([case["encoder_prompt"] for case in golden["cases"]], params, use_tqdm=False)
    assert ids(results) == [case["new_ids"] for case in golden["cases"]]
    assert [result.outputs[0].text for result in results] == [case["text"] for case in golden["cases"]]
