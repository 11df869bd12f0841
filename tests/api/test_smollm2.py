"""A pretrained model, from the hub to text, against transformers' float32 tokens."""

import json

import pytest

from accel import SamplingParams

pytestmark = pytest.mark.hub
GREEDY = SamplingParams(temperature=0, max_tokens=48)


@pytest.fixture(scope="module")
def generations(shared):
    return json.loads((shared / "exports" / "smollm2-135m-instruct.json").read_text())["generations"]


def test_each_prompt_alone(generations, smol):
    for case in generations:
        smol.reset_prefix_cache()
        (result,) = smol.chat(case["messages"], GREEDY) if "messages" in case else smol.generate(case["prompt"], GREEDY)
        output = result.outputs[0]
        assert (result.prompt_token_ids, output.token_ids) == (case["prompt_ids"], case["new_ids"])
        assert (output.text, output.finish_reason) == (case["text"], case["finish"].replace("eos", "stop"))


def test_all_prompts_as_one_batch(generations, smol):
    results = smol.generate([case["prompt_ids"] for case in generations], GREEDY)
    assert [result.outputs[0].token_ids for result in results] == [case["new_ids"] for case in generations]


def test_it_answers_a_question(smol):
    (result,) = smol.chat([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in result.outputs[0].text
